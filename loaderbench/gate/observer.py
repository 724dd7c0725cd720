"""The observer loads a side's changed files with probes in them, and notes which probes fire.

A probe sets one byte of a mapped file. So it is cheap, works in every thread and fork, and is not
lost when a worker is killed. The files on the disk stay as they are, so tracebacks and
`inspect.getsource` are right. A new Python runs a copy of this module, which therefore imports only
the standard library.
"""

import builtins
import inspect
import json
import mmap
import operator
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, FunctionType
from typing import Any

FOLDER = "observer"  # in a scratch folder
HITS = "hits"  # a byte for each probe: 0, FRESH or TAKEN
LOG = "log"  # a line of JSON for each package that is imported, and each file in /dev/shm
FRESH, TAKEN = 1, 2
BLIND = 0  # the probe that fires when a program is started which cannot be observed
# The names under which rewritten code finds what it needs, among the builtins.
PROBES, DEFAULT, BOUND, CALLS = "__probes__", "__default__", "__bound__", "__calls__"
OPERAND = "__operand__"

_STARTS_A_PROGRAM = {"os.exec", "os.posix_spawn", "os.spawn", "os.system", "subprocess.Popen"}
# These open a source file to import, compile or quote it. Code is judged by its probes.
_OF_CODE = "<frozen importlib", "/importlib/metadata/", "/tokenize.py", "/numba/core/caching.py"
_COMPILERS = {"numba", "cupyx", "transonic"}  # packages that read bytecode, and could not read ours
_NUMERIC = {"builtins", "numpy", "pandas", "torch"}
INSPECT_DEPTH = 5  # frames, at most, between `inspect.findsource` and its opening of the file

# Each takes a source file's real path and its path as imported, and gives rewritten code or None.
rewriters: list[Callable[[str, str], CodeType | None]] = []
plan: dict[str, Any] = {}  # as `Plan.write` describes it
_top = _plan_file = _folder = ""
_hits: Any = b""
_rewritten: dict[str, CodeType] = {}  # the code of each such module, by the name of its file
_noted: set[tuple[str, str]] = set()


class Default:
    """Stands in for a changed default value, so that a function can tell that it was used."""

    def __init__(self, value: object) -> None:
        self.value = value

    @staticmethod
    def hidden(function: Any) -> Any:
        """Give a function the signature that it would have without such stand-ins."""
        signature = inspect.signature(function)
        parameters = [
            one.replace(default=_real(one.default)) for one in signature.parameters.values()
        ]
        function.__signature__ = signature.replace(parameters=parameters)
        return function


def _real(default: object) -> object:
    return default.value if type(default) is Default else default


def compare(left: Any, right: Any, probe: int, new: str, old: str, *numbers: Any) -> Any:
    """Make a changed comparison, and fire its probe unless the old one would give the same.

    `new` and `old` name the operators. `numbers` are the old operands, where those are literal.
    """
    result = getattr(operator, new)(left, right)
    is_the_same = False
    # Comparing other objects again might have an effect, or be slow.
    if all(str(type(one).__module__).partition(".")[0] in _NUMERIC for one in (left, right)):
        operands = (
            one if number is None else number
            for one, number in zip((left, right), numbers, strict=True)
        )
        with suppress(Exception):
            same = result == getattr(operator, old)(*operands)
            is_the_same = bool(same.all() if hasattr(same, "all") else same)
    if not is_the_same:
        fire(probe)
    return result


def operand(value: Any, decides_if: bool, probe: int) -> Any:
    """Pass on an operand of `and` or `or`, and fire its probe unless it is the other bool."""
    if type(value) is not bool or value is decides_if:
        fire(probe)
    return value


class Calls(threading.local):
    """What a rewritten benchmark calls before and after each operation. See `calls/rewriting.py`.

    Only the thread that has set `recorder` records anything.
    """

    recorder: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}

    def before(self, site: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.recorder:
            self.recorder.enter(site, function, args, kwargs, sys._getframe(1))
        self.args, self.kwargs = args, kwargs
        return function

    def owner(self, value: Any) -> Any:
        if self.recorder:
            self.recorder.begin_lookup()
        return value

    def method(self, site: str, function: Any) -> Any:
        if self.recorder:
            self.recorder.end_lookup(site)
        return function

    def after(self, site: str, value: Any) -> Any:
        self.args, self.kwargs = (), {}
        return self.recorder.leave(site, value, sys._getframe(1)) if self.recorder else value

    def raised(self) -> None:
        self.args, self.kwargs = (), {}
        if self.recorder:
            self.recorder.raised(sys.exc_info()[1], sys._getframe(1))

    def produced(self, site: str, value: Any) -> Any:
        if self.recorder:
            self.recorder.produced(site, value)
        return value

    def managed(self, site: str, manager: Any) -> Any:
        return self.recorder.managed(site, manager) if self.recorder else manager

    operator, getattr, iter = operator, getattr, iter

    @staticmethod
    def is_in(item: Any, container: Any) -> bool:
        return item in container

    @staticmethod
    def is_not_in(item: Any, container: Any) -> bool:
        return item not in container

    @staticmethod
    def set_attribute(value: Any, owner: Any, name: str) -> None:
        setattr(owner, name, value)

    @staticmethod
    def set_item(value: Any, owner: Any, key: Any) -> None:
        owner[key] = value


calls = Calls()


def start(top: str, plan_file: str, folder: str) -> None:
    """Observe this process and the new Pythons that it starts, and keep the hits in `folder`.

    `top` is the side's checkout. With no `plan_file`, there are no probes.
    """
    _begin(top, plan_file)
    go_on_in(folder)


def join(top: str, plan_file: str, folder: str) -> None:
    """Observe a new Python, whose hits go to the folder of the process that started it."""
    _begin(top, plan_file)
    _map(folder)


def go_on_in(folder: str) -> None:
    """Keep the hits of this process, and of its children, in another folder from now on."""
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/{HITS}", "ab") as file:
        file.truncate(plan.get("count", 1))
    with open(__file__) as source, open(f"{folder}/sitecustomize.py", "w") as copy:
        copy.write(f"{source.read()}\njoin({_top!r}, {_plan_file!r}, {folder!r})\n")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
    _map(folder)


def is_started() -> bool:
    return bool(_folder)


def fire(probe: int) -> None:
    _hits[probe] = FRESH


def take() -> list[int]:
    """Return the probes that have fired since this was last called."""
    found, probe = [], _hits.find(b"\1", 0)
    while probe >= 0:
        _hits[probe] = TAKEN
        found.append(probe)
        probe = _hits.find(b"\1", probe + 1)
    return found


def fired(folder: str = "") -> list[int]:
    """Return the probes that have ever fired, here or where the hits were kept in `folder`."""
    if not os.path.exists(hits := f"{folder or _folder}/{HITS}"):
        return []
    with open(hits, "rb") as file:
        return [probe for probe, state in enumerate(file.read()) if state]


def note_file(path: str) -> None:
    """Fire the probe of a changed file that was opened or loaded, or of those in a folder."""
    for name in {path, os.path.realpath(path)}:
        if f"{name}/".startswith(f"{_top}/"):
            for probe in plan.get("files", {}).get(os.path.relpath(name, _top), ()):
                fire(probe)


def _map(folder: str) -> None:
    global _folder, _hits
    with open(f"{folder}/{HITS}", "r+b") as file:
        _folder, _hits = folder, mmap.mmap(file.fileno(), 0)
    setattr(builtins, PROBES, _hits)


def _begin(top: str, plan_file: str) -> None:
    """Read the plan, and hook into Python's imports and audit events."""
    global _top, _plan_file
    _top, _plan_file = top, plan_file
    if plan_file:
        with open(plan_file, "rb") as file:
            plan.update(pickle.load(file))
    setattr(builtins, DEFAULT, Default)
    setattr(builtins, BOUND, compare)
    setattr(builtins, OPERAND, operand)
    setattr(builtins, CALLS, calls)
    rewriters.append(_with_probes)
    usual = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = os.path.realpath(loader.path)
        if code := next(filter(None, (one(path, loader.path) for one in rewriters)), None):
            _rewritten[loader.path] = code
            return code
        return usual(loader, name)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    sys.addaudithook(_on_audit)


def _with_probes(path: str, shown: str) -> CodeType | None:
    tree = plan.get("trees", {}).get(path.removeprefix(f"{_top}/"))
    return compile(pickle.loads(tree), shown, "exec", dont_inherit=True) if tree else None


def _on_audit(event: str, args: tuple[Any, ...]) -> None:
    """Note the files, packages and programs that Python's audit events announce."""
    if event not in _EVENTS or not _folder:
        return
    if event == "object.__getattr__":
        if args[1] == "__code__" and type(args[0]) is FunctionType:
            _on_code_read(args[0], sys._getframe(1))
    elif event in ("open", "os.listdir", "os.scandir"):
        if not isinstance(args[0], int | None):
            _on_open(os.path.abspath(os.fsdecode(args[0])), sys._getframe().f_back)
    elif event == "exec":
        name = getattr(args[0], "co_filename", "")
        if name.startswith(_top) and _rewritten.get(name) is not args[0]:
            note_file(name)  # it runs without its probes, if it has any
    elif event == "import":
        _note("package", args[0].partition(".")[0])
        if isinstance(args[1], str):  # only compiled code has a path
            note_file(args[1])
    elif event == "ctypes.dlopen":
        if isinstance(args[0], str):
            note_file(os.path.abspath(args[0]))
    elif not _is_followed(event, args):
        fire(BLIND)


_EVENTS = {
    *("object.__getattr__", "open", "os.listdir", "os.scandir", "exec", "import", "ctypes.dlopen"),
    *_STARTS_A_PROGRAM,
}


def _note(kind: str, name: str, _open: Any = open) -> None:
    if (kind, name) not in _noted:
        _noted.add((kind, name))
        with _open(f"{_folder}/{LOG}", "ab", buffering=0) as file:
            file.write(json.dumps([kind, name]).encode() + b"\n")


def _on_open(path: str, opener: FrameType | None) -> None:
    """Note a file of the checkout or of shared memory, unless it is opened only as code.

    There is no `opener` where Python opens the script that it is to run.
    """
    if path.startswith("/dev/shm/") and not path.startswith(_folder):
        _note("shared", path)
    if opener and plan.get("files") and f"{path}/".startswith(f"{_top}/"):
        is_as_code = any(name in opener.f_code.co_filename for name in _OF_CODE)
        if not (is_as_code or opener.f_globals is globals()) or _is_inspected(opener):
            note_file(path)


def _is_inspected(frame: FrameType | None) -> bool:
    """Tell whether `inspect.getsource` opens the file, and not a traceback or a warning.

    asv reads the source of each benchmark too, but those files have no probes.
    """
    for _ in range(INSPECT_DEPTH):
        if frame is None:
            return False
        if frame.f_code.co_name == "findsource":
            return True
        frame = frame.f_back
    return False


def _is_followed(event: str, args: tuple[Any, ...]) -> bool:
    """Tell whether the program that is being started is a Python that will observe itself."""
    if event != "subprocess.Popen" or os.fsdecode(args[0]) != sys.executable:
        return False
    isolated = any(str(word)[:1] == "-" and set(str(word)) & set("EIS") for word in args[1])
    return not isolated and _folder in (args[3] or os.environ).get("PYTHONPATH", "")


def _on_code_read(function: FunctionType, reader: FrameType) -> None:
    """Give a function its plain code back, just before a compiler gets to read it."""
    if str(reader.f_globals.get("__name__")).partition(".")[0] not in _COMPILERS:
        return
    code = function.__code__
    inner = (code, *_code_in(code))
    if not any({PROBES, CALLS}.intersection(one.co_names) for one in inner):
        return
    note_file(code.co_filename)
    function.__code__ = _plain_code(code.co_filename)[code.co_name, code.co_firstlineno]
    function.__defaults__ = function.__defaults__ and tuple(map(_real, function.__defaults__))


@cache
def _plain_code(file: str) -> dict[tuple[str, int], CodeType]:
    """Compile a file as it is, and return each function's code by its name and first line."""
    with open(file, "rb") as source:
        module = compile(source.read(), file, "exec", dont_inherit=True)
    return {(code.co_name, code.co_firstlineno): code for code in _code_in(module)}


def _code_in(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of every function and class that is defined within this code."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _code_in(constant)
