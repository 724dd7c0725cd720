"""The report on a training job, as plain text."""

from collections.abc import Sequence

from loaderbench.timing import render
from loaderbench.timing.attribution import Line
from loaderbench.timing.report import Report, profile_text, stages_text
from loaderbench.timing.watch import ranks, verdict
from loaderbench.timing.watch.account import Loop
from loaderbench.timing.watch.activities import ACTIVITIES, GPU
from loaderbench.timing.watch.findings import ProcessFindings
from loaderbench.units import plural

_MOST_REPORTS = 4  # loaders or processes that are shown in full, so that a report stays short
_LEAST_SHOWN = 0.005  # of the loop. Less would be shown as 0 %
_LEADING_LINE = 0.2  # of an activity, for one line to be named as where its time goes


def verdict_text(runs: Sequence[ProcessFindings]) -> str:
    """Show the verdict, its lines of code, the remedy and the warnings."""
    found = verdict.verdict_on(runs)
    lines = render.lines_text(found.lines)
    warnings = [f"Warning: {text}" for text in verdict.warnings_on(runs)]
    parts = [
        render.wrapped([found.text]),
        f"Of {render.printable(found.lines_of)}:\n{lines}" if lines else "",
        render.advice_text(found.remedy),
        render.wrapped(verdict.caches_of(runs)),
        render.wrapped(warnings),
    ]
    return "\n\n".join(filter(None, parts))


def job_text(runs: Sequence[ProcessFindings]) -> str:
    """Show the whole report on a job: the verdict, the ranks, the loop and its loaders."""
    parts = [verdict_text(runs)]
    if runs[1:]:
        parts.append(_ranks_text(runs))
    for run in in_detail(runs):
        title = f"{run.process.name.capitalize()}, the loop" if runs[1:] else "The loop"
        parts.append(_loop_text(title, run.loop) if run.loop else "")
        parts += _loaders_texts(run, verdict.verdict_on(runs).lines)
    notes = dict.fromkeys(note for run in runs for note in run.notes)
    parts.append(render.wrapped([f"Note: {note}" for note in notes]))
    return "\n\n".join(filter(None, parts))


def in_detail(runs: Sequence[ProcessFindings]) -> list[ProcessFindings]:
    """Choose the processes to show in full.

    Ranks are much alike, so of those it is only the straggler, or the one that waits most.
    """
    ranked = [run for run in runs if run.process.rank is not None and run.loop]
    others = [run for run in runs if run.process.rank is None or not run.loop]
    together = verdict.joined(runs)
    stragglers = together and ranks.compared([run.loop for run in together if run.loop]).stragglers
    if stragglers:
        return [together[stragglers[0]], *others][:_MOST_REPORTS]
    others.sort(key=lambda run: -run.loop.lost * run.loop.seconds if run.loop else 0)
    return [*sorted(ranked, key=lambda run: -run.stall)[:1], *others][:_MOST_REPORTS]


def shares_by_process(runs: Sequence[ProcessFindings]) -> list[tuple[str, dict[str, float]]]:
    """List the name of each process with a loop, and its share of each activity."""
    together = verdict.joined(runs)
    compared = ranks.compared([run.loop for run in together if run.loop]).shares if together else []
    corrected = {id(run): shares for run, shares in zip(together, compared, strict=True)}
    several_hosts = len({run.process.host for run in runs}) > 1
    rows = []
    for run in runs:
        if run.loop:
            own = corrected.get(id(run)) or {name: run.loop.share(name) for name in ACTIVITIES}
            host = f" on {run.process.host}" if several_hosts else ""
            rows.append((run.process.name.capitalize() + host, own))
    shown = [name for name in ACTIVITIES if any(own[name] >= _LEAST_SHOWN for _, own in rows)]
    return [(label, {name: own[name] for name in shown}) for label, own in rows]


def _ranks_text(runs: Sequence[ProcessFindings]) -> str:
    """Show a table with a row for each process and a column for each activity."""
    if not (rows := shares_by_process(runs)):
        return ""
    width = max(len(label) for label, _ in rows)
    titles = ["GPU" if name == GPU else name for name in rows[0][1]]
    table = [" " * width + "".join(f"  {title:>5}" for title in titles)]
    for label, shares in rows:
        columns = zip(titles, shares.values(), strict=True)
        cells = [f"{share:.0%}".rjust(max(5, len(title))) for title, share in columns]
        table.append("  ".join([label.ljust(width), *cells]))
    return "\n".join(map(render.printable, table))


def _loop_text(title: str, loop: Loop) -> str:
    """Show a bar for each activity of a loop, with the line at which most of it goes."""
    shown = [name for name in loop.parts if loop.share(name) >= _LEAST_SHOWN]
    width = max(map(len, shown))
    table = [f"{title}: {verdict.extent_of(loop)}"]
    for name in shown:
        share, lines = loop.share(name), loop.parts[name].lines
        where = render.place(lines[0]) if lines and lines[0].share >= _LEADING_LINE else ""
        table.append(
            f"{name:{width}} {share:4.0%}  {render.bar(share * 2 / 3):20}  {where}".rstrip()
        )
    start = render.wrapped([verdict.start_of(loop)])
    return "\n".join(filter(None, [*map(render.printable, table), start]))


def _loaders_texts(run: ProcessFindings, shown: list[Line]) -> list[str]:
    """Show each loader, the slowest in full. Lines that were `shown` are not repeated."""
    waited = [verdict.seconds_waited(report) for report in run.loaders]
    least = min(sorted(waited)[-_MOST_REPORTS:], default=0)
    texts = []
    for number, (report, seconds) in enumerate(zip(run.loaders, waited, strict=True), 1):
        is_new = not (report.profile and report.profile.lines == shown)
        parts = [stages_text(report), profile_text(report, with_lines=is_new)]
        parts = parts if seconds >= least else []
        remarks = [report.verdict] if run.loaders[1:] or not run.loop else []
        parts.append(render.wrapped([*remarks, *(f"Note: {note}" for note in report.notes)]))
        title = render.printable(f"Loader {number}: {described(report)}")
        texts.append("\n".join([title, "\n\n".join(filter(None, parts))]))
    return texts


def described(report: Report) -> str:
    """Describe a report's loader in one line: its dataset, batch size and workers."""
    words = []
    for one in report.settings[:1]:
        words.append(f"{one.type} of {one.dataset}")
        words += [] if one.length is None else [plural(one.length, "item")]
        words += [f"batches of {one.batch_size}"] if one.batch_size else []
        words.append(plural(one.num_workers, "thread" if one.threads else "worker"))
    return ", ".join(words)
