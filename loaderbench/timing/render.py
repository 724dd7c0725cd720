"""The pieces of plain text that all reports share, and the Chrome trace."""

import os
import textwrap
from collections.abc import Sequence
from typing import Any

from loaderbench.stages import Row, Span
from loaderbench.timing import remedies
from loaderbench.timing.attribution import Line
from loaderbench.timing.result import VERSION

_BAR = 30  # characters of the longest bar, which fits beside a table's figures
_WIDTH = 88  # characters of a line of text
_MOST_LINES = 5  # lines of code that are shown, so that the verdict stays on the screen
_LEAST_SHARE = 0.05  # of the time, below which a line of code is not worth showing


def advice_text(advice: str) -> str:
    """Wrap advice into paragraphs, each of which ends with one remedy."""
    return "\n\n".join(wrapped([part]) for part in remedies.paragraphs(printable(advice)))


def bar(share: float) -> str:
    return "█" * round(share * _BAR)


def lines_text(lines: Sequence[Line]) -> str:
    """Show the costliest line of code, and those of the next few that matter."""
    shown = []
    for line in lines[:_MOST_LINES]:
        if line.share >= _LEAST_SHARE or line is lines[0]:
            shown.append(f"{line.share:5.0%}  {place(line)}")
            shown += [f"         {line.code}"[:_WIDTH]] if line.code else []
    return "\n".join(map(printable, shown))


def place(line: Line) -> str:
    return f"{short(line.file)}:{line.line} in {line.function}"


def short(file: str) -> str:
    """Return a file's path from its package, or from the current folder if it lies there."""
    return file.rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)


def chrome_trace(spans: Sequence[tuple[int, Span]]) -> dict[str, Any]:
    """Turn spans, each after its batch's number, into a trace with a row for each thread."""
    origin = min((span[1] for _, span in spans), default=0)
    rows: dict[Row, dict[str, int]] = {}
    events: list[dict[str, Any]] = []
    for batch, (path, start, end, row) in spans:
        if row not in rows:
            pid, process, thread = row
            rows[row] = {"pid": pid, "tid": len(rows) + 1}
            for kind, name in ("process_name", process), ("thread_name", thread):
                events.append({"ph": "M", "name": kind, "args": {"name": name}, **rows[row]})
        times = {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
        events.append({"ph": "X", "name": path[-1], "args": {"batch": batch}, **times, **rows[row]})
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"version": VERSION}}


def wrapped(paragraphs: list[str]) -> str:
    """Wrap each paragraph for a terminal, with no empty line between them."""
    return "\n".join(
        textwrap.fill(printable(text), _WIDTH, break_on_hyphens=False) for text in paragraphs
    )


def printable(text: str) -> str:
    """Replace control characters by spaces, so that a user's text cannot steer a terminal."""
    return "".join(c if c.isprintable() else " " for c in text)
