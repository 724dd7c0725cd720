"""The tracer notes which of a side's lines run, which files are opened, and whose code is read.

It follows threads, forks and new Python processes. Each appends what it sees for the first time to
one file, so nothing is lost when a worker is killed. A new Python runs a copy of this module, which
therefore imports only the standard library.
"""

import json
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from types import CodeType, FrameType, FunctionType
from typing import Any

LOG = "tracer/log"  # in a scratch folder
FORK = "os.fork"  # its key among the calls
# After so many lines of one function, only its calls are seen. A rare branch may then be reported
# as not covered, but a hot loop does not take a hundred times as long.
MOST_LINES = 100_000

_STARTS_A_PROGRAM = {"os.exec", "os.posix_spawn", "os.spawn", "os.system", "subprocess.Popen"}
# These open a source file to import, compile or quote it. Code is judged by what ran.
_OF_CODE = "<frozen importlib", "/importlib/metadata/", "/tokenize.py", "/numba/core/caching.py"
# These look at a function's code only for its arguments and its kind.
_OF_SIGNATURES = "/inspect.py", "/functools.py", "/dataclasses.py", "/typing.py", "/coroutines.py"
# These read a benchmark's code to name or call it, and compile nothing that it mentions.
_OF_BENCHMARKS = "/asv_runner/", "/suites/last_value.py"
INSPECT_DEPTH = 5  # frames, at most, between `inspect.findsource` and its opening of the file
_NAME = "co_qualname" if sys.version_info >= (3, 11) else "co_name"
_log = ""  # of this process
_latest: object = None  # what the one tracer that still notes anything has seen
# How often this process has called each function, by its file and name, or each file of another's.
calls: defaultdict[object, int] = defaultdict(int)


def name_of(code: CodeType) -> str:
    """Return a function's qualified name, or its plain one before Python 3.11."""
    return getattr(code, _NAME)


def start(checkout: str, log: str, by_line: Collection[tuple[str, str]] | None = None) -> None:
    """Trace this process from now on, and append to `log` what it uses of `checkout`.

    Lines are many times as slow to follow as calls, so `by_line` may name the only functions that
    need it. Each is a file and a qualified name, in which "" stands for the whole file.
    """
    global _log, _latest
    top, seen = os.path.join(checkout, ""), set[object]()
    _log, _latest = log, seen
    others: set[object] = set()  # the files of modules that are not the side's
    line_tracers: dict[tuple[str, str], Callable[..., Any] | None] = {}

    def note(*event: str | int) -> None:
        """Append an event to the log once, with paths from the top of the checkout."""
        if event not in seen and seen is _latest:
            seen.add(event)
            with open(_log, "ab", buffering=0) as file:
                file.write(json.dumps(event).replace(json.dumps(top)[1:-1], "").encode() + b"\n")

    def line_tracer(file: str, name: str, first: int) -> Callable[..., Any] | None:
        """Return a function that notes this function's lines, or None if they do not matter."""
        lines, left = set(), MOST_LINES

        def on_line(frame: FrameType, *_: object) -> Any:
            nonlocal left
            if frame.f_lineno not in lines:
                lines.add(frame.f_lineno)
                note("line", file, name, frame.f_lineno)
            left -= 1
            if left < 0:
                line_tracers[file, name] = None
                frame.f_trace_lines = False
            return on_line

        if not file.startswith(top):
            return None
        own = file.removeprefix(top)
        outermost = name.partition(".<locals>")[0]
        if by_line is None or (own, "") in by_line or (own, outermost) in by_line:
            return on_line
        note("line", file, name, first)
        return None

    def on_call(frame: FrameType, *_: object) -> Any:
        """Count a call, and return the tracer for its lines if it has one."""
        # Asking for a frame's code calls every audit hook, so the module comes first.
        module = frame.f_globals.get("__file__")
        if module in others:
            calls[module] += 1
            return None
        code = frame.f_code
        key = code.co_filename, getattr(code, _NAME)
        calls[key] += 1
        if key not in line_tracers:
            if isinstance(module, str) and os.path.isabs(module) and not module.startswith(top):
                others.add(module)
                note("package", str(frame.f_globals.get("__name__")).partition(".")[0])
            line_tracers[key] = line_tracer(*key, frame.f_lineno)
        on_line = line_tracers[key]
        return on_line and on_line(frame)

    def on_audit(event: str, args: tuple[Any, ...]) -> None:
        """Note the files, packages, forks and programs that Python's audit events announce."""
        if event == "object.__getattr__":
            if args[1] == "__code__" and type(args[0]) is FunctionType:
                on_code_read(args[0])
        elif event in ("open", "os.listdir", "os.scandir"):
            if not isinstance(args[0], int | None):
                on_open(os.path.abspath(os.fsdecode(args[0])))
        elif event in ("import", "ctypes.dlopen"):
            if event == "import":
                note("package", args[0].partition(".")[0])
            path = args[1] if event == "import" else args[0]  # only compiled code has one
            if isinstance(path, str) and path.startswith(top):
                note("file", path)
        elif event == FORK:
            calls[FORK] += seen is _latest
        elif event in _STARTS_A_PROGRAM and not follows(event, args):
            note("blind")

    def on_code_read(function: FunctionType) -> None:
        """Note that a function's code was read, as by a compiler, which never runs it."""
        reader = sys._getframe(2).f_code
        if reader is on_code_read_code:
            return
        code = function.__code__
        if code.co_filename.startswith(top) and not runs_benchmarks(sys._getframe(2)):
            signature = reader.co_filename.endswith(_OF_SIGNATURES) and reader.co_name != "getfile"
            note("signature" if signature else "body", code.co_filename, name_of(code))

    def runs_benchmarks(frame: FrameType) -> bool:
        """Tell whether this frame, or the one that called `inspect`, is asv's or our own."""
        while frame.f_code.co_filename.endswith("/inspect.py") and frame.f_back:
            frame = frame.f_back
        return any(name in frame.f_code.co_filename for name in _OF_BENCHMARKS)

    def on_open(path: str) -> None:
        """Note a file of the checkout or of shared memory, unless it is opened only as code."""
        if not os.path.join(path, "").startswith((top, "/dev/shm/")):
            return
        opener = sys._getframe(2)
        if not any(name in opener.f_code.co_filename for name in _OF_CODE) or inspects(opener):
            note("file", path + "/" if path == checkout else path)

    def inspects(frame: FrameType | None) -> bool:
        """Tell whether `inspect.getsource` opens the file, and not a traceback or a warning."""
        for _ in range(INSPECT_DEPTH):
            if frame is None:
                return False
            if frame.f_code.co_name == "findsource":
                return True
            frame = frame.f_back
        return False

    def follows(event: str, args: tuple[Any, ...]) -> bool:
        """Tell whether the program that is being started is a Python that will trace itself."""
        if event != "subprocess.Popen" or os.fsdecode(args[0]) != sys.executable:
            return False
        isolated = any(str(word)[:1] == "-" and set(str(word)) & set("EIS") for word in args[1])
        path = (args[3] or os.environ).get("PYTHONPATH", "")
        return not isolated and os.path.dirname(_log) in path

    on_code_read_code = on_code_read.__code__
    sys.addaudithook(on_audit)
    threading.settrace(on_call)
    sys.settrace(on_call)


def start_everywhere(
    checkout: str, log: str, by_line: Collection[tuple[str, str]] | None = None
) -> None:
    """Trace this process and the new Pythons that it starts. The log's folder must be empty."""
    go_on_in(checkout, log)
    start(checkout, log, by_line)


def go_on_in(checkout: str, log: str) -> None:
    """Have this process, and the new Pythons that it starts, add to another log."""
    global _log
    _log, folder = log, os.path.dirname(log)
    with open(__file__) as source, open(f"{folder}/sitecustomize.py", "w") as copy:
        copy.write(f"{source.read()}\nstart({checkout!r}, {log!r})\n")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))


def include(other: "os.PathLike[str]") -> None:
    """Count what another tracer's log holds for this process too, if it is being traced."""
    if _log and os.path.exists(other):
        with open(other, "rb") as source, open(_log, "ab") as log:
            log.write(source.read())
