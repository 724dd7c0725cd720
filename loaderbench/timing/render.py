"""Results as plain text for a terminal, as HTML for a notebook, and as a Chrome trace."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from loaderbench.stages import Row, Span
from loaderbench.timing import remedies
from loaderbench.timing.result import VERSION
from loaderbench.units import duration, number, plural, size
from loaderbench.units import milliseconds as _ms

if TYPE_CHECKING:
    from loaderbench.timing.attribution import Line
    from loaderbench.timing.benchmark import Timing
    from loaderbench.timing.compare import LoaderComparison
    from loaderbench.timing.report import Report

_BAR = 30
_WIDTH = 88


def timing_text(timing: "Timing") -> str:
    return wrapped([*_timing_lines(timing), *(f"Warning: {note}" for note in timing.warnings)])


def report_text(report: "Report") -> str:
    remarks = [*_remarks(report), *(f"Warning: {text}" for text in report.warnings)]
    parts = advice_text(report.verdict), profile_text(report), stages_text(report), wrapped(remarks)
    return "\n\n".join(filter(None, parts))


def advice_text(advice: str) -> str:
    return "\n\n".join(wrapped([part]) for part in remedies.paragraphs(printable(advice)))


def stages_text(report: "Report") -> str:
    rows = list(stage_rows(report))
    width = max((len(label) for label, *_ in rows), default=0)
    table = [f"{'ms a batch':{width}} {'mean':>9} {'p95':>9}"] if rows else []
    for label, mean, p95, share, worst in rows:
        marked = bar(share) + (" ◀ bottleneck" if worst else "")
        table.append(f"{label:{width}} {mean:>9} {p95:>9}  {marked}".rstrip())
    head = wrapped(_timing_lines(report.timing, report.batches))
    return "\n\n".join(filter(None, [head, "\n".join(table)]))


def bar(share: float) -> str:
    return "█" * round(share * _BAR)


def comparison_text(found: "LoaderComparison") -> str:
    (a, b), unit = found.names, {"batch": "a batch", "item": "an item"}[found.unit]
    said = {"same": f"as fast as {a}, within {found.threshold:.0%}"}
    said |= {word: f"{word} than {a}" for word in ("slower", "faster")}
    interval = f" (95 % interval {found.low:.2f} to {found.high:.2f})" if found.low else ""
    lines = [
        f"{b} is {said.get(found.verdict, f'not yet told apart from {a}')}: it takes "
        f"{found.ratio:.2f} times as long{interval}.",
        f"Time: {' → '.join(map(duration, found.seconds))} {unit}, in "
        f"{plural(found.pairs, 'pair')} of turns over {found._timed} of an epoch."
        + (" Raise the budget for a verdict." if found.verdict == "inconclusive" else ""),
    ]
    if found.stage and found.stage_seconds:
        costs = " → ".join(map(duration, found.stage_seconds))
        lines.append(f"The stage that differs most is {found.stage}: it costs {costs} {unit}.")
    if found.memory:
        lines.append(f"Memory: {' → '.join(map(size, found.memory))}.")
    if found.output_changed:
        lines.append(f"The batches differ: {found.output_difference}.")
    elif found.not_comparable:
        parts = ", ".join(found.not_comparable[:5])
        lines.append(f"The output is not verified, as this is not comparable: {parts}.")
        lines.append(f"All else is the same in {found._compared} of two epochs.")
    elif found._compared:
        lines.append(f"The output is the same in {found._compared} of two epochs.")
    return wrapped([*lines, *(f"Note: {note}" for note in found.notes)])


def profile_text(report: "Report", with_lines: bool = True) -> str:
    if (profile := report.profile) is None:
        return ""
    states = (
        (profile.computing, "computing"),
        (profile.waiting_on_storage, "waiting on storage or asleep"),
        (profile.waiting_for_a_core, "waiting for a core"),
    )
    said = ", ".join(f"{share:.0%} {words}" for share, words in states if share and share >= 0.1)
    title = f"In {profile.stage}, by {plural(profile.samples, 'sample')}: {said}".rstrip(": ")
    if not with_lines:
        return printable(title) if said else ""
    return f"{printable(title)}\n{lines_text(profile.lines)}"


def lines_text(lines: Sequence["Line"]) -> str:
    """The first line, and those of the next four that matter."""
    shown = []
    for line in lines[:5]:
        if line.share >= 0.05 or line is lines[0]:
            shown.append(f"{line.share:5.0%}  {place(line)}")
            shown += [f"         {line.code}"[:_WIDTH]] if line.code else []
    return "\n".join(map(printable, shown))


def place(line: "Line") -> str:
    return f"{short(line.file)}:{line.line} in {line.function}"


def short(file: str) -> str:
    """From its package, or from the current folder if it lies there."""
    return file.rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)


def report_html(report: "Report") -> str:
    rows = "".join(
        f'<tr><td style="text-align:left;white-space:pre">{escape(label)}</td>'
        f'<td>{mean}</td><td>{p95}</td><td style="width:20em"><div style="height:1em;'
        f'width:{share:.1%};background:{"#d55e00" if worst else "#0072b2"}"></div></td>'
        f"<td>{'bottleneck' if worst else ''}</td></tr>"
        for label, mean, p95, share, worst in stage_rows(report)
    )
    head = '<tr><th style="text-align:left">ms a batch</th><th>mean</th><th>p95</th></tr>'
    before = "<br>".join(map(escape, _timing_lines(report.timing, report.batches)))
    remarks = [*_remarks(report), *(f"Warning: {text}" for text in report.warnings)]
    after = "".join(f"<p>{escape(remark)}</p>" for remark in remarks)
    lines = f"<pre>{escape(profile_text(report))}</pre>" if report.profile else ""
    verdict = f"<p>{escape(report.verdict)}</p>"
    return f"<div>{verdict}{lines}<p>{before}</p><table>{head}{rows}</table>{after}</div>"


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


def _timing_lines(timing: "Timing", batches: int = 0) -> list[str]:
    lines = ["No batch was timed."]
    if timing.batch_times:
        lines = [
            f"{plural(batches or len(timing.batch_times), 'batch')}: waited "
            f"{duration(timing.avg_time)} ± {duration(timing.std_time)} for each (median "
            f"{duration(timing.p50_time)}, p95 {duration(timing.p95_time)}, p99 "
            f"{duration(timing.p99_time)})"
        ]
    facts = []
    if timing.items_per_second is not None:
        facts.append(f"{number(timing.items_per_second)} items/s")
    if timing.bytes_per_second is not None:
        facts.append(f"{size(timing.bytes_per_second)}/s")
    if timing.first_batch_time >= 0:
        facts.append(f"first batch after {duration(timing.first_batch_time)}")
    if count := len(timing.restart_times):
        facts.append(f"{plural(count, 'restart')} of {duration(sum(timing.restart_times) / count)}")
    return [*lines, ", ".join(facts)] if facts else lines


def stage_rows(report: "Report") -> Iterator[tuple[str, str, str, float, bool]]:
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
                for member, seconds in report.transforms.items() if name == "transform" else ():
                    yield (
                        f"{indent}  · {printable(member)}",
                        _ms(seconds),
                        "",
                        seconds / longest,
                        False,
                    )
                if inner and (worst or stage.own > 0.01 * stage.mean):
                    yield f"{indent}  (the rest)", _ms(stage.own), "", stage.own / longest, worst

    return rows(None, "")


def _remarks(report: "Report") -> list[str]:
    remarks = []
    if usage := report.usage:
        source = f"{size(usage.storage_bytes / usage.batches)} read from storage"
        if usage.from_cache:
            source = "almost nothing from storage: the data was in memory or in the page cache"
        remarks.append(
            f"All processes: {size(usage.pss)} of memory (PSS); for each batch, "
            f"{usage.page_faults / usage.batches:,.0f} page faults and {source}."
        )
    return remarks + [f"Note: {note}" for note in report.notes]


def wrapped(paragraphs: list[str]) -> str:
    return "\n".join(
        textwrap.fill(printable(text), _WIDTH, break_on_hyphens=False) for text in paragraphs
    )


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)
