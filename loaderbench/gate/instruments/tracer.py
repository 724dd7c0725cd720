"""Which of the library's lines run, and which of its files are opened.

It follows threads, forks and new Python processes. Each appends what it sees for the first time to
one file, so nothing is lost when a worker is killed. A new Python runs a copy of this module, which
therefore imports only the standard library.
"""

import json
import os
import sys
import threading
from types import FrameType
from typing import Any

_STARTS_A_PROGRAM = {"os.exec", "os.posix_spawn", "os.spawn", "os.system", "subprocess.Popen"}
# These open a source file to import, compile or quote it. Code is judged by what ran.
_OF_CODE = "<frozen importlib", "/importlib/metadata/", "/tokenize.py", "/numba/core/caching.py"


def start(checkout: str, log: str) -> None:
    top, seen = os.path.join(checkout, ""), set()

    def note(*event: str | int) -> None:
        seen.add(event)
        with open(log, "ab", buffering=0) as file:
            file.write(json.dumps(event).replace(json.dumps(top)[1:-1], "").encode() + b"\n")

    def on_line(frame: FrameType, *_: object) -> Any:
        code = frame.f_code
        name = getattr(code, "co_qualname", code.co_name)  # from Python 3.11 on
        if (event := ("line", code.co_filename, name, frame.f_lineno)) not in seen:
            note(*event)
        return on_line

    def on_call(frame: FrameType, *_: object) -> Any:
        return on_line(frame) if frame.f_code.co_filename.startswith(top) else None

    def on_audit(event: str, args: tuple[Any, ...]) -> None:
        if event in ("open", "os.listdir", "os.scandir") and not isinstance(args[0], int | None):
            path = os.path.abspath(os.fsdecode(args[0]))
            ours = os.path.join(path, "").startswith((top, "/dev/shm/"))
            opener = sys._getframe(1).f_code.co_filename if ours else ""
            if ours and not any(name in opener for name in _OF_CODE):
                note("file", path + "/" if path == checkout else path)
        elif event in _STARTS_A_PROGRAM and not follows(event, args):
            note("blind")

    def follows(event: str, args: tuple[Any, ...]) -> bool:
        if event != "subprocess.Popen" or os.fsdecode(args[0]) != sys.executable:
            return False
        isolated = any(str(word)[:1] == "-" and set(str(word)) & set("EIS") for word in args[1])
        return not isolated and os.path.dirname(log) in (args[3] or os.environ).get(
            "PYTHONPATH", ""
        )

    sys.addaudithook(on_audit)
    threading.settrace(on_call)
    sys.settrace(on_call)


def start_everywhere(checkout: str, log: str) -> None:
    """The log's folder must be empty."""
    folder = os.path.dirname(log)
    with open(__file__) as source, open(f"{folder}/sitecustomize.py", "w") as copy:
        copy.write(f"{source.read()}\nstart({checkout!r}, {log!r})\n")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
    start(checkout, log)
