"""Results as plain text for a terminal, as HTML for a notebook, and as a Chrome trace."""

import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from harness.stages import Row, Span
from harness.timing.result import VERSION
from harness.units import milliseconds as _ms
from harness.units import plural, size

if TYPE_CHECKING:
    from harness.timing.benchmark import Timing
    from harness.timing.diagnose import Report

_BAR = 30
_WIDTH = 88


def timing_text(timing: "Timing") -> str:
    return _wrapped([*_timing_lines(timing), *(f"Warning: {note}" for note in timing.warnings)])


def report_text(report: "Report") -> str:
    rows = list(_rows(report))
    width = max((len(label) for label, *_ in rows), default=0)
    table = [f"{'ms a batch':{width}} {'mean':>9} {'p95':>9}"] if rows else []
    for label, mean, p95, share, worst in rows:
        bar = "█" * round(share * _BAR) + (" ◀ bottleneck" if worst else "")
        table.append(f"{label:{width}} {mean:>9} {p95:>9}  {bar}".rstrip())
    parts = _wrapped(_timing_lines(report.timing)), "\n".join(table), _wrapped(_remarks(report))
    return "\n\n".join(filter(None, parts))


def report_html(report: "Report") -> str:
    rows = "".join(
        f'<tr><td style="text-align:left;white-space:pre">{escape(label)}</td>'
        f'<td>{mean}</td><td>{p95}</td><td style="width:20em"><div style="height:1em;'
        f'width:{share:.1%};background:{"#d55e00" if worst else "#0072b2"}"></div></td>'
        f"<td>{'bottleneck' if worst else ''}</td></tr>"
        for label, mean, p95, share, worst in _rows(report)
    )
    head = '<tr><th style="text-align:left">ms a batch</th><th>mean</th><th>p95</th></tr>'
    before = "<br>".join(map(escape, _timing_lines(report.timing)))
    after = "".join(f"<p>{escape(remark)}</p>" for remark in _remarks(report))
    return f"<div><p>{before}</p><table>{head}{rows}</table>{after}</div>"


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


def _timing_lines(timing: "Timing") -> list[str]:
    lines = ["No batch was timed."]
    if timing.batch_times:
        lines = [
            f"{len(timing.batch_times)} batches: waited {_ms(timing.avg_time)} ± "
            f"{_ms(timing.std_time)} ms for each (median {_ms(timing.p50_time)}, "
            f"p95 {_ms(timing.p95_time)}, p99 {_ms(timing.p99_time)})"
        ]
    facts = []
    if timing.items_per_second is not None:
        facts.append(f"{timing.items_per_second:,.1f} items/s")
    if timing.bytes_per_second is not None:
        facts.append(f"{timing.bytes_per_second / 1e6:,.1f} MB/s")
    if timing.first_batch_time >= 0:
        facts.append(f"first batch after {_ms(timing.first_batch_time)} ms")
    if count := len(timing.restart_times):
        mean = sum(timing.restart_times) / count
        facts.append(f"{plural(count, 'restart')} of {_ms(mean)} ms")
    return [*lines, ", ".join(facts)] if facts else lines


def _rows(report: "Report") -> Iterator[tuple[str, str, str, float, bool]]:
    """Label, mean, p95, length of the bar from 0 to 1, and whether it is the bottleneck."""
    longest = max((stage.mean for stage in report.stages.values()), default=0) or 1

    def rows(parent: str | None, indent: str) -> Iterator[tuple[str, str, str, float, bool]]:
        for name, stage in report.stages.items():
            if stage.parent == parent:
                inner = list(rows(name, indent + "  "))
                worst = name == report.bottleneck
                label = indent + (name if name.isprintable() else repr(name))
                share = stage.mean / longest
                yield label, _ms(stage.mean), _ms(stage.p95), share, worst and not inner
                yield from inner
                if inner and (worst or stage.own > 0.01 * stage.mean):
                    yield f"{indent}  (the rest)", _ms(stage.own), "", stage.own / longest, worst

    return rows(None, "")


def _remarks(report: "Report") -> list[str]:
    remarks = [report.verdict]
    if usage := report.usage:
        remarks.append(
            f"All processes: {size(usage.pss)} of memory (PSS); for each batch, "
            f"{usage.page_faults / usage.batches:,.0f} page faults and "
            f"{usage.storage_bytes / usage.batches / 1e6:,.2f} MB read from storage."
        )
    remarks += [f"Note: {note}" for note in report.notes]
    return remarks + [f"Warning: {note}" for note in report.warnings]


def _wrapped(paragraphs: list[str]) -> str:
    printable = ("".join(c if c.isprintable() else " " for c in text) for text in paragraphs)
    return "\n".join(textwrap.fill(text, _WIDTH) for text in printable)
