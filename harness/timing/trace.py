"""Spans in Chrome's trace format, which Perfetto opens."""

from collections.abc import Sequence
from typing import Any

from harness.timing.record import VERSION
from harness.timing.stages import Row, Span


def chrome_trace(spans: Sequence[tuple[int, Span]]) -> dict[str, Any]:
    """`spans` pairs each with its batch's number. Every process and thread gets a row."""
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
