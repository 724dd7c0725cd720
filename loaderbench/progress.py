"""A line of progress on the standard error, which leaves the output clean, and a deadline."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from loaderbench import clock
from loaderbench.terminal import printable

Progress = Callable[[str], object]
LOG_SECONDS = 15  # between two lines in a log, so that a CI job shows that it is alive


class TimeIsUp(BaseException):
    """The deadline has come. Like Ctrl-C, this is raised wherever the program is."""


def silent(_: str) -> None:
    """Ignore a message of progress."""


class StatusLine:
    """Shows the latest message: at once on a terminal, and every few seconds in a log.

    It uses a timer's signal. A thread would take the processor from what is measured, and would
    keep this process from protecting the user's files.
    """

    def __init__(self, line: Live) -> None:
        self._line, self._text, self._began = line, "Starting", clock.monotonic()
        self._deadline, self._next_line = math.inf, self._began + LOG_SECONDS
        self._has_a_timer = False

    def __call__(self, text: str) -> None:
        self._text = printable(text)
        self._line.update(Text(self._text, no_wrap=True, overflow="ellipsis"), refresh=True)

    def stop_in(self, seconds: float | None) -> float:
        """Raise TimeIsUp after so many seconds, or never, and return that time."""
        self._deadline = clock.monotonic() + (seconds or math.inf)
        self._set_the_timer()
        return self._deadline

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Have the timer's signal within this block."""
        usual = signal.signal(signal.SIGALRM, self._on_alarm)
        self._has_a_timer = True
        try:
            self._set_the_timer()
            yield
        finally:
            self._has_a_timer = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, usual)

    def _set_the_timer(self) -> None:
        if self._has_a_timer:
            seconds = min(self._deadline, self._next_line) - clock.monotonic()
            signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))

    def _on_alarm(self, *_: object) -> None:
        now = clock.monotonic()
        if now >= self._deadline:
            raise TimeIsUp
        if now >= self._next_line:
            self._next_line = now + LOG_SECONDS
            if not (console := self._line.console).is_terminal:
                print(f"[{now - self._began:.0f} s] {self._text}", file=console.file, flush=True)
        self._set_the_timer()


@contextmanager
def status(logs: bool = False) -> Iterator[StatusLine]:
    """Give a function that shows a text in one line, which is erased at the end.

    With `logs`, it takes the timer's signal, for lines in a log and for a deadline.
    """
    with ExitStack() as closing:
        live = Live(console=Console(stderr=True), auto_refresh=False, transient=True)
        line = StatusLine(closing.enter_context(live))
        if logs:
            closing.enter_context(line.timed())
        yield line
