"""The report on a loader, as plain text for a terminal and as HTML for a notebook."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from loaderbench.stages import Span
from loaderbench.timing.attribution import Profile, Stage
from loaderbench.timing.benchmark import Timing, timing_lines
from loaderbench.timing.cacheable import Cacheable
from loaderbench.timing.caches import CacheUse
from loaderbench.timing.faults import Symptoms
from loaderbench.timing.load import Machine
from loaderbench.timing.render import advice_text, bar, chrome_trace, lines_text, printable, wrapped
from loaderbench.timing.result import Result
from loaderbench.timing.settings import LoaderSettings
from loaderbench.units import milliseconds as _ms
from loaderbench.units import plural, size

_LEAST_STATE = 0.1  # of a stage's samples. A rarer state is within their error
_LEAST_REST = 0.01  # of a stage, that must lie outside its inner stages to get a row


@dataclass(frozen=True)
class Usage(Result):
    """What all our processes used over `batches`, which include the warm-up."""

    pss: int  # bytes, at the last batch
    page_faults: int
    storage_bytes: int
    from_cache: bool
    batches: int


@dataclass(frozen=True, repr=False)
class Report(Result):
    """Where the time of a loader's batches goes, and what to do about it."""

    stages: dict[str, Stage]
    bottleneck: str | None  # None only when no batch was timed
    stall: float  # the share of the loop that is spent waiting for data
    verdict: str
    timing: Timing
    usage: Usage | None  # on Linux
    rebuilt: bool
    notes: list[str]  # how it was measured
    warnings: list[str]
    _spans: list[tuple[int, Span]] = field(default_factory=list)
    batches: int = 0
    seconds_per_batch: float = math.nan  # of the whole loop
    profile: Profile | None = None  # of the costliest stage of loading
    transforms: dict[str, float] = field(default_factory=dict)  # seconds a batch, for each member
    settings: list[LoaderSettings] = field(default_factory=list)  # of each DataLoader inside
    machine: Machine | None = None
    remedy: str = ""  # the part of the verdict that says what to do
    cacheable: list[Cacheable] = field(default_factory=list)  # the largest saving first
    caches: list[CacheUse] = field(default_factory=list)  # that were used meanwhile
    _evidence: Symptoms = field(default_factory=Symptoms)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, to open in Perfetto."""
        Path(path).write_text(json.dumps(chrome_trace(self._spans)))

    def __repr__(self) -> str:
        return report_text(self)

    def _repr_html_(self) -> str:
        return report_html(self)


def report_text(report: Report) -> str:
    remarks = [*_remarks(report), *(f"Warning: {text}" for text in report.warnings)]
    parts = advice_text(report.verdict), profile_text(report), stages_text(report), wrapped(remarks)
    return "\n\n".join(filter(None, parts))


def stages_text(report: Report) -> str:
    """Show the waits, and a table of the stages with a bar for each."""
    rows = list(stage_rows(report))
    width = max((len(label) for label, *_ in rows), default=0)
    table = [f"{'ms a batch':{width}} {'mean':>9} {'p95':>9}"] if rows else []
    for label, mean, p95, share, worst in rows:
        marked = bar(share) + (" ◀ bottleneck" if worst else "")
        table.append(f"{label:{width}} {mean:>9} {p95:>9}  {marked}".rstrip())
    head = wrapped(timing_lines(report.timing, report.batches))
    return "\n\n".join(filter(None, [head, "\n".join(table)]))


def profile_text(report: Report, with_lines: bool = True) -> str:
    """Say what the profiled stage was doing and, `with_lines`, at which lines."""
    if (profile := report.profile) is None:
        return ""
    states = (
        (profile.computing, "computing"),
        (profile.waiting_on_storage, "waiting on storage or asleep"),
        (profile.waiting_for_a_core, "waiting for a core"),
    )
    said = ", ".join(
        f"{share:.0%} {words}" for share, words in states if share and share >= _LEAST_STATE
    )
    title = f"In {profile.stage}, by {plural(profile.samples, 'sample')}: {said}".rstrip(": ")
    if not with_lines:
        return printable(title) if said else ""
    return f"{printable(title)}\n{lines_text(profile.lines)}"


def report_html(report: Report) -> str:
    rows = "".join(
        f'<tr><td style="text-align:left;white-space:pre">{escape(label)}</td>'
        f'<td>{mean}</td><td>{p95}</td><td style="width:20em"><div style="height:1em;'
        f'width:{share:.1%};background:{"#d55e00" if worst else "#0072b2"}"></div></td>'
        f"<td>{'bottleneck' if worst else ''}</td></tr>"
        for label, mean, p95, share, worst in stage_rows(report)
    )
    head = '<tr><th style="text-align:left">ms a batch</th><th>mean</th><th>p95</th></tr>'
    before = "<br>".join(map(escape, timing_lines(report.timing, report.batches)))
    remarks = [*_remarks(report), *(f"Warning: {text}" for text in report.warnings)]
    after = "".join(f"<p>{escape(remark)}</p>" for remark in remarks)
    lines = f"<pre>{escape(profile_text(report))}</pre>" if report.profile else ""
    verdict = f"<p>{escape(report.verdict)}</p>"
    return f"<div>{verdict}{lines}<p>{before}</p><table>{head}{rows}</table>{after}</div>"


def stage_rows(report: Report) -> Iterator[tuple[str, str, str, float, bool]]:
    """Yield the rows of the table of stages, each inner stage below the one that holds it.

    A row has a label, the mean, the p95, a bar's length from 0 to 1, and whether it is the
    bottleneck.
    """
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
                members = report.transforms if name == "transform" else {}
                for member, seconds in members.items():
                    label = f"{indent}  · {printable(member)}"
                    yield label, _ms(seconds), "", seconds / longest, False
                if inner and (worst or stage.own > _LEAST_REST * stage.mean):
                    yield f"{indent}  (the rest)", _ms(stage.own), "", stage.own / longest, worst

    return rows(None, "")


def _remarks(report: Report) -> list[str]:
    """List the sentences below the table: the use of memory and storage, and the notes."""
    remarks = []
    if usage := report.usage:
        source = f"{size(usage.storage_bytes / usage.batches)} read from storage"
        if usage.from_cache:
            source = "almost nothing from storage: the data was in memory or in the page cache"
        remarks.append(
            f"All processes: {size(usage.pss)} of memory (PSS); for each batch, "
            f"{usage.page_faults / usage.batches:,.0f} page faults and {source}."
        )
    return [*remarks, *map(str, report.caches), *(f"Note: {note}" for note in report.notes)]
