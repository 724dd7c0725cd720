"""Adding up the time of a test's calls into the library, in the place of the recorder."""

from collections.abc import Callable
from types import FrameType, GeneratorType
from typing import Any

from loaderbench import clock
from loaderbench.gate import observer
from loaderbench.gate.calls.ownership import Ownership
from loaderbench.gate.calls.recorder import _Items
from loaderbench.gate.calls.rewriting import Compiler


class CallStopwatch:
    """Times the operations of rewritten files that call the library, or hand it one of its objects.

    `wall` and `cpu` are the seconds so far. The arguments are those of a `Recorder`, but the
    `compiler` must not see lookups, which are not timed.
    """

    def __init__(self, top: str, compiler: Compiler) -> None:
        self._ownership = Ownership(top, lambda file: bool(compiler.name_of(file)))
        # A test may freeze the time, which replaces these in every module.
        self._now, self._thread_time = clock.now, clock.thread_time
        self.restart()
        observer.rewriters.append(compiler)
        observer.calls.recorder = self

    def restart(self) -> None:
        self.wall = self.cpu = 0.0
        self._site: str | None = None  # of the operation that is being timed
        self._frame: FrameType | None = None

    def _is_the_librarys(self, value: Any) -> bool:
        ownership = self._ownership
        return ownership.has_object(value) or (callable(value) and ownership.has_function(value))

    def enter(
        self, key: str, function: Any, args: tuple[Any, ...], _: object, frame: FrameType
    ) -> None:
        """Start the clocks, if this operation may run the library."""
        if self._site is not None or self._ownership.is_the_callers(function):
            return
        if self._ownership.has_function(function) or any(map(self._is_the_librarys, args)):
            self._start(key, frame)

    def leave(self, key: str, value: Any, frame: FrameType) -> Any:
        """Stop the clocks if this operation has started them. A generator's items count too."""
        if frame is not self._frame or key != self._site:
            return value
        self._stop()
        return _Items(self, key, 0, value) if type(value) is GeneratorType else value  # type: ignore[arg-type]

    def raised(self, _: BaseException, frame: FrameType) -> None:
        if frame is self._frame:
            self._stop()

    def next_item(self, key: str, _: int, __: int, step: Callable[[], Any]) -> Any:
        if self._site is not None:
            return step()
        self._start(key, None)
        try:
            return step()
        finally:
            self._stop()

    def produced(self, key: str, value: Any) -> None:
        """A definition is not timed."""

    def managed(self, key: str, manager: Any) -> Any:
        return manager

    def _start(self, key: str, frame: FrameType | None) -> None:
        self._site, self._frame = key, frame
        self._cpu_began = self._thread_time()
        self._began = self._now()

    def _stop(self) -> None:
        ended = self._now()
        self.cpu += self._thread_time() - self._cpu_began
        self.wall += ended - self._began
        self._site = self._frame = None
