"""Reading the stack of a thread while it runs."""

import gc
import os
import sys
from functools import partial
from itertools import accumulate, chain, repeat, takewhile
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any, NamedTuple

from loaderbench import clock

_MOST_FRAMES = 20_000  # lines that are cached, which bounds the memory at some MB
_HANDING_OVER = {"put", "put_nowait", "set", "set_result", "notify", "notify_all", "release"}
_INSTALLED_IN = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_OURS = tuple(os.path.join(_INSTALLED_IN, package, "") for package in ("harness", "loaderbench"))


class Frame(NamedTuple):
    """One line of a stack. Unlike Python's own frame, it keeps no variable alive."""

    file: str
    line: int
    function: str
    module: str
    hands_over: bool = False  # whether its code may wake another thread, as `queue.put` does

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_ours(self) -> bool:
        return self.file.startswith(_OURS)

    @property
    def is_standard(self) -> bool:
        """Return whether it is in Python's standard library."""
        return self.package in sys.stdlib_module_names or self.file.startswith("<frozen")


Stack = tuple[Frame, ...]  # outermost first

# Hashing a code object is slow, so its id is the key. It is kept, so that no other gets that id.
_frames: dict[tuple[int, int | None], tuple[Frame, CodeType]] = {}


def stack_of(thread: int) -> Stack:
    """Return the stack of the thread with this `threading.get_ident()`; none if it has ended."""
    stack = []
    for code, line, offset, names in reversed(_raw_frames(thread)):
        stack.append(frame_at(code, line or _line_before(code, offset), names))
    return tuple(stack)


def _line_before(code: CodeType, offset: int) -> int:
    """Return the last line before an instruction that has none itself.

    The jump at the end of a loop may be such a one, and a thread often gives up the GIL there.
    """
    earlier = [line for start, _, line in code.co_lines() if line and start <= offset]
    return earlier[-1] if earlier else code.co_firstlineno


def frame_at(code: CodeType, line: int | None, names: dict[str, Any]) -> Frame:
    """Return the Frame for a line of code, from a cache. `names` are the code's globals."""
    if known := _frames.get((id(code), line)):
        return known[0]
    if len(_frames) > _MOST_FRAMES:
        _frames.clear()
    frame = Frame(
        file=code.co_filename,
        line=line or 0,
        function=getattr(code, "co_qualname", code.co_name),
        module=str(names.get("__name__")),
        hands_over=not _HANDING_OVER.isdisjoint(code.co_names),
    )
    _frames[id(code), line] = frame, code
    return frame


def _raw_frames(thread: int) -> list[tuple[CodeType, int | None, int, dict[str, Any]]]:
    """List the code, line, instruction and globals of a thread's frames, innermost first.

    Before Python 3.12, a garbage collection while another thread's frames are read can deadlock or
    crash. So the collector is off meanwhile, and all of it is one call with no bytecode in it: no
    other thread moves on, and none forks with the collector off.
    """
    call = methodcaller("__call__")
    innermost = map(methodcaller("get", thread), map(call, [clock.frames]))
    frames = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    read: Any = partial(list, map(attrgetter("f_code", "f_lineno", "f_lasti", "f_globals"), frames))
    return list(map(call, [gc.disable, read, gc.enable if gc.isenabled() else gc.disable]))[1]
