"""Results as plain text for a terminal, as HTML for a notebook, and as a Chrome trace."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from harness.stages import Row, Span
from harness.timing.result import VERSION
from harness.units import duration, number, plural, size
from harness.units import milliseconds as _ms

if TYPE_CHECKING:
    from harness.timing.benchmark import Timing
    from harness.timing.compare import Comparison
    from harness.timing.report import Report
    from harness.timing.watch import Diagnoses

_BAR = 30
_WIDTH = 88
_MOST_REPORTS = 4  # of a run, that are shown in full


def timing_text(timing: "Timing") -> str:
    return _wrapped([*_timing_lines(timing), *(f"Warning: {note}" for note in timing.warnings)])


def report_text(report: "Report") -> str:
    rows = list(_rows(report))
    width = max((len(label) for label, *_ in rows), default=0)
    table = [f"{'ms a batch':{width}} {'mean':>9} {'p95':>9}"] if rows else []
    for label, mean, p95, share, worst in rows:
        bar = "█" * round(share * _BAR) + (" ◀ bottleneck" if worst else "")
        table.append(f"{label:{width}} {mean:>9} {p95:>9}  {bar}".rstrip())
    head, remarks = (
        _wrapped(_timing_lines(report.timing, report.batches)),
        _wrapped(_remarks(report)),
    )
    return "\n\n".join(filter(None, [head, "\n".join(table), _profile_text(report), remarks]))


def run_text(run: "Diagnoses") -> str:
    if not run.loaders:
        return _wrapped(["No DataLoader gave a batch.", *run.notes])
    waited = [report.stall * report.seconds_per_batch * report.batches for report in run.loaders]
    least = sorted(waited)[-_MOST_REPORTS:][0]
    parts = []
    for position, (report, seconds) in enumerate(zip(run.loaders, waited, strict=True), 1):
        one = report.settings[0]
        words = [
            f"{one.type} of {one.dataset}",
            "" if one.length is None else plural(one.length, "item"),
        ]
        words += [
            f"batches of {one.batch_size}" if one.batch_size else "",
            plural(one.num_workers, "thread" if one.threads else "worker"),
        ]
        title = f"Loader {position}: {', '.join(filter(None, words))}"
        brief = _wrapped([report.verdict, *(f"Warning: {text}" for text in report.warnings)])
        parts.append(f"{title}\n{report if seconds >= least else brief}")
    remarks = [f"Note: {note}" for note in run.notes]
    if run.loaders[1:] and run.stall >= 0:
        remarks.insert(0, f"Over all loaders, the run waits for data {run.stall:.0%} of the time.")
    return "\n\n".join(filter(None, [*parts, _wrapped(remarks)]))


def comparison_text(found: "Comparison") -> str:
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
    return _wrapped([*lines, *(f"Note: {note}" for note in found.notes)])


def _profile_text(report: "Report") -> str:
    if (profile := report.profile) is None:
        return ""
    states = (
        (profile.computing, "computing"),
        (profile.waiting_on_storage, "waiting on storage or asleep"),
        (profile.waiting_for_a_core, "waiting for a core"),
    )
    said = ", ".join(f"{share:.0%} {words}" for share, words in states if share and share >= 0.1)
    lines = [f"In {profile.stage}, by {plural(profile.samples, 'sample')}: {said}".rstrip(" ")]
    for line in profile.lines[:5]:
        if line.share >= 0.05 or line is profile.lines[0]:
            lines.append(f"{line.share:5.0%}  {_short(line.file)}:{line.line} in {line.function}")
            lines += [f"         {line.code}"[:_WIDTH]] if line.code else []
    return "\n".join(map(_printable, lines))


def _short(file: str) -> str:
    """From its package, or from the current folder if it lies there."""
    return file.rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)


def report_html(report: "Report") -> str:
    rows = "".join(
        f'<tr><td style="text-align:left;white-space:pre">{escape(label)}</td>'
        f'<td>{mean}</td><td>{p95}</td><td style="width:20em"><div style="height:1em;'
        f'width:{share:.1%};background:{"#d55e00" if worst else "#0072b2"}"></div></td>'
        f"<td>{'bottleneck' if worst else ''}</td></tr>"
        for label, mean, p95, share, worst in _rows(report)
    )
    head = '<tr><th style="text-align:left">ms a batch</th><th>mean</th><th>p95</th></tr>'
    before = "<br>".join(map(escape, _timing_lines(report.timing, report.batches)))
    after = "".join(f"<p>{escape(remark)}</p>" for remark in _remarks(report))
    lines = f"<pre>{escape(_profile_text(report))}</pre>" if report.profile else ""
    return f"<div><p>{before}</p><table>{head}{rows}</table>{lines}{after}</div>"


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
                for member, seconds in report.transforms.items() if name == "transform" else ():
                    yield (
                        f"{indent}  · {_printable(member)}",
                        _ms(seconds),
                        "",
                        seconds / longest,
                        False,
                    )
                if inner and (worst or stage.own > 0.01 * stage.mean):
                    yield f"{indent}  (the rest)", _ms(stage.own), "", stage.own / longest, worst

    return rows(None, "")


def _remarks(report: "Report") -> list[str]:
    remarks = [report.verdict]
    if usage := report.usage:
        source = f"{size(usage.storage_bytes / usage.batches)} read from storage"
        if usage.from_cache:
            source = "almost nothing from storage: the data was in memory or in the page cache"
        remarks.append(
            f"All processes: {size(usage.pss)} of memory (PSS); for each batch, "
            f"{usage.page_faults / usage.batches:,.0f} page faults and {source}."
        )
    remarks += [f"Note: {note}" for note in report.notes]
    return remarks + [f"Warning: {note}" for note in report.warnings]


def _wrapped(paragraphs: list[str]) -> str:
    return "\n".join(
        textwrap.fill(_printable(text), _WIDTH, break_on_hyphens=False) for text in paragraphs
    )


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)
