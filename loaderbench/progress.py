"""A line of progress on the standard error, which leaves the output clean for a pipe."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from loaderbench.terminal import printable

Progress = Callable[[str], object]


def silent(_: str) -> None:
    """Ignore a message of progress."""


@contextmanager
def status() -> Iterator[Progress]:
    """Give a function that shows a text in one line, which is erased at the end."""
    # No spinner: its thread would take the processor from what is measured.
    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as line:

        def show(text: str) -> None:
            line.update(Text(printable(text), no_wrap=True, overflow="ellipsis"), refresh=True)

        yield show
