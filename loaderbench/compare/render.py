"""Comparisons and bisections for the terminal and for a pull request."""

from collections import Counter, defaultdict

from rich.console import Group
from rich.table import Table
from rich.text import Text

from harness.units import duration
from loaderbench.compare.results import Bisection, CaseResult, Comparison
from loaderbench.markup import code
from loaderbench.markup import table as markdown_table
from loaderbench.runner.profiler import Change

_STYLES = {
    **{"slower": "bold red", "failed": "bold red", "faster": "green", "fixed": "green"},
    **{"inconclusive": "yellow", "same": "", "skipped": "dim"},
}
_COLUMNS = "Case", "Verdict", "Ratio", "Interval", "Time", "Page faults", "Memory, MB"


def terminal(result: Comparison) -> Group:
    table = Table(box=None, pad_edge=False)
    for column in _COLUMNS:
        table.add_column(column, overflow="fold", no_wrap=column in ("Verdict", "Ratio"))
    for case in _ordered(result):
        style = "bold red" if case.output_changed else _STYLES[case.verdict]
        name, verdict, *figures = _row(case)
        table.add_row(Text(name), Text(verdict.replace(", ", ",\n"), style), *map(Text, figures))
    notes = [
        "\n".join(["", *names, *(f"  {line}" for line in lines)])
        for lines, names in _notes(result).items()
    ]
    return Group(Text(_heading(result) + "\n"), table, *map(Text, notes), Text("\n" + _sum(result)))


def markdown(result: Comparison) -> str:
    rows = ([code(name), *rest] for name, *rest in map(_row, _ordered(result)))
    lines = [f"**{_sum(result)}**", "", _heading(result), "", markdown_table(_COLUMNS, rows)]
    for notes, names in _notes(result).items():
        lines += ["", ", ".join(map(code, names)), *(f"- {code(note)}" for note in notes)]
    return "\n".join(lines) + "\n"


def bisection(result: Bisection) -> str:
    lines = [result.message]
    for step in result.steps:
        lines += ["", f"After {step.before[:8]}: {_row(step.case)[1]}, {_ratio(step.case)}"]
        for commit, subject in zip(step.candidates, step.subjects, strict=True):
            lines.append(
                f"  {commit[:8]} {subject}{' (broken)' if commit in result.broken else ''}"
            )
    if followed := next((case for case in result.ends.cases if case.name == result.case), None):
        lines += ["", f"From end to end: {_row(followed)[1]}, {_ratio(followed)}"]
    if result.broken:
        lines.append(f"Stepped over: {', '.join(commit[:8] for commit in result.broken)}")
    return "\n".join(lines)


def _heading(result: Comparison) -> str:
    head = result.head[:8] if result.head else "the working tree"
    return (
        f"The ratio is how many times as long {head} takes as {result.base[:8]}, with "
        f"{result.confidence * 100:.4g} % intervals. "
        f"Changes under {result.threshold * 100:g} % do not count."
    )


def _sum(result: Comparison) -> str:
    counts: Counter[str] = Counter(case.verdict for case in _ordered(result))
    counts["with changed output"] = sum(case.output_changed for case in result.cases)
    words = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    return f"{words}, in {result.seconds:.0f} s."


def _ordered(result: Comparison) -> list[CaseResult]:
    return sorted(result.cases, key=lambda c: (not c.output_changed, [*_STYLES].index(c.verdict)))


def _row(case: CaseResult) -> list[str]:
    return [
        case.name,
        f"{case.verdict}, output changed" if case.output_changed else case.verdict,
        f"{case.ratio:.3f}" if case.ratio else "",
        _interval(case),
        " → ".join(map(duration, case.seconds or ())),
        " → ".join(f"{count:,.0f}" for count in case.faults or ()),
        " → ".join(f"{size / 1e6:,.0f}" for size in case.memory or ()),
    ]


def _interval(case: CaseResult) -> str:
    return f"{case.low:.3f} to {case.high:.3f}" if case.low and case.high else ""


def _ratio(case: CaseResult) -> str:
    if not case.ratio:
        return case.reason
    return f"{case.ratio:.3f} times the time ({_interval(case) or 'no interval'})"


def _notes(result: Comparison) -> dict[tuple[str, ...], list[str]]:
    """What there is to say beside the table, with the cases of which it is true."""

    def grew(kind: str, change: Change) -> str:
        return f"{kind} {change.function}: {duration(change.before)} → {duration(change.after)}"

    notes = defaultdict(list)
    for case in _ordered(result):
        lines = [f"{case.verdict}: {case.reason}"] if case.reason else []
        lines += [f"changed {case.output_difference}"] if case.output_changed else []
        lines += [grew("stage", case.stage)] if case.stage else []
        lines += [grew("function", change) for change in case.functions]
        if lines:
            notes[tuple(lines)].append(case.name)
    return notes
