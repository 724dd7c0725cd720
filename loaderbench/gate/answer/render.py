"""Comparisons and bisections for the terminal and for a pull request."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from loaderbench.gate import answer
from loaderbench.gate.answer import summary
from loaderbench.gate.verdicts import (
    LARGEST_DOUBT,
    NOT_TIMED,
    ONLY_IMPORTS,
    UNFINISHED,
    Bisection,
    Comparison,
    TimeChange,
    Verdict,
    short,
)
from loaderbench.markup import code
from loaderbench.markup import table as markdown_table
from loaderbench.terminal import printable
from loaderbench.units import duration, number, size

_COLUMNS = "Case", "Verdict", "Ratio", "Interval", "Time", "Page faults", "Memory, MB"
_WORK = {"allocated": size, "read": size, "calls": "{:,.0f}".format}
MOST_GAPS = 10  # lines on what is not covered, so that the answer stays on the screen


def _text(words: str = "", style: str = "") -> Text:
    """Make text for the terminal in which control characters are only shown."""
    return Text(printable(words), style)


def terminal(result: Comparison) -> Group:
    """Lay a comparison out for the terminal: the answer, the cases that matter, and the gaps."""
    shown, rest = _divided(result)
    parts: list[Text | Table] = [_text(answer.of(result), "bold"), *map(_text, _remarks(result))]
    if rows := summary.rows(result):
        parts += [
            _text(),
            counts := Table("Checked", Column("Cases", justify="right"), box=None, pad_edge=False),
        ]
        for row in rows:
            counts.add_row(*map(_text, row))
    if shown:
        parts += [_text(), table := Table(box=None, pad_edge=False)]
        columns, lines = _table(shown)
        for column in columns:
            table.add_column(column, overflow="fold", no_wrap=column in ("Verdict", "Ratio"))
        for case, (name, verdict, *figures) in zip(shown, lines, strict=True):
            style = "bold red" if case.worse else "green"
            table.add_row(
                _text(name), _text(verdict.replace(", ", ",\n"), style), *map(_text, figures)
            )
    for notes, names in _notes(shown).items():
        parts.append(_text("\n".join(["", *names, *(f"  {line}" for line in notes)])))
    if gaps := result.not_covered:
        more = [f"and {len(gaps) - MOST_GAPS} more: see --json"] if gaps[MOST_GAPS:] else []
        parts.append(_text("\n  ".join(["\nNot covered:", *gaps[:MOST_GAPS], *more]), "yellow"))
        parts += [_text(f"{remedy}.") for remedy in result.remedies]
    last = "\n".join(filter(None, [_method(result), _spent(result)]))
    return Group(*parts, *([_text(f"\n{last}")] if last else []))


def markdown(result: Comparison) -> str:
    """Write a comparison for a pull request, with the cases that do not matter folded away."""

    def table(cases: Sequence[Verdict]) -> list[str]:
        columns, rows = _table(cases)
        lines = ["", markdown_table(columns, ([code(name), *rest] for name, *rest in rows))]
        for notes, names in _notes(cases).items():
            lines += ["", ", ".join(map(code, names)), *(f"- {code(note)}" for note in notes)]
        return lines if cases else []

    def folded(title: str, lines: Sequence[str]) -> list[str]:
        return ["", f"<details><summary>{title}</summary>", *lines, "", "</details>"]

    shown, rest = _divided(result)
    lines = [
        f"**{answer.of(result, code)}**",
        *(f"\n{remark}" for remark in _remarks(result, code)),
    ]
    if labels := ", ".join(map(code, answer.labels(result))):
        lines.append(f"\nIn loaderbench's workflow, label the pull request instead: {labels}.")
    if rows := summary.rows(result):
        lines += ["", markdown_table(["Checked", "Cases"], rows)]
    lines += table(shown)
    if gaps := [f"- {code(gap)}" for gap in result.not_covered]:
        lines += ["", "Not covered:", *gaps[:MOST_GAPS]]
    if more := gaps[MOST_GAPS:]:
        lines += folded(f"{len(more)} more", ["", *more])
    lines += [f"\n{remedy}." for remedy in result.remedies[1:]]
    method = ["", _method(result, code), _spent(result)]
    lines += folded(_counts(shown, rest), [*method, *table(rest)]) if result.cases else []
    return "\n".join(lines) + "\n"


def bisection(result: Bisection) -> str:
    """Write a bisection's outcome and each of its steps as plain text."""
    lines = [result.message]
    for step in result.steps:
        lines += ["", f"After {short(step.before)}: {_found(step.case)}"]
        for commit, subject in zip(step.candidates, step.subjects, strict=True):
            mark = "(broken)" if commit in result.broken else ""
            lines.append("  " + " ".join(filter(None, [short(commit), subject, mark])))
    if followed := next((case for case in result.ends.cases if case.name == result.case), None):
        lines += ["", f"From end to end: {_found(followed)}"]
    if result.broken:
        lines.append(f"Stepped over: {', '.join(short(commit) for commit in result.broken)}")
    return "\n".join(lines)


def _remarks(result: Comparison, quote: answer.Quote = str) -> list[str]:
    """Return the sentences under the answer: on the revisions, the packages and an early stop."""
    versions = [
        quote(f"{name} {old or 'none'} → {new or 'none'}")
        for name, (old, new) in result.packages.items()
    ]
    remarks = [*result.remarks, *([f"Packages: {', '.join(versions)}."] if versions else [])]
    is_unfinished = any(case.state == "unchecked" for case in result.cases)
    if result.decision == "do not merge" and is_unfinished:
        remarks.append("It stopped at this answer, so more may be worse. --thorough goes on.")
    return remarks


def _spent(result: Comparison) -> str:
    """Say where the run's time went, without what rounds to no seconds."""
    parts = [
        f"{seconds:.0f} s for {what}" for what, seconds in result.spent.items() if seconds >= 0.5
    ]
    return f"It took {sum(result.spent.values()):.0f} s: {', '.join(parts)}." if parts else ""


def _divided(result: Comparison) -> tuple[list[Verdict], list[Verdict]]:
    """Divide the cases into those that matter, with the worse ones first, and the rest."""
    shown, rest = list[Verdict](), list[Verdict]()
    for case in result.cases:
        is_listed = case.output_changed or case.is_fix or case.verdict == "faster"
        (shown if case.worse or is_listed else rest).append(case)
    return sorted(shown, key=lambda c: not c.worse), sorted(rest, key=lambda c: not c.reached)


def _method(result: Comparison, quote: answer.Quote = str) -> str:
    """Say what the ratios mean, or return the empty string if no case was timed."""
    if not any(case.blocks and not case.size for case in result.cases):
        return ""
    head = result.head[:8] if result.head else "the working tree"
    text = (
        f"The ratio is how many times as long {head} takes as {result.base[:8]}, with "
        f"{result.confidence * 100:.4g} % intervals. "
        f"Changes under {result.threshold * 100:g} % do not count."
    )
    cleared = (case for case in result.cases if (case.ruled_out or 1) < LARGEST_DOUBT)
    if names := "; ".join(quote(case.name) for case in cleared):
        text += f" The sharpest cases, in which a small slowdown is ruled out, are {names}."
    return text


def _counts(shown: Sequence[Verdict], rest: Sequence[Verdict]) -> str:
    """Say how many of the cases that are not shown have each verdict."""
    counts = Counter(map(_verdict, rest)).most_common()
    words = ", ".join(f"{count} {what}" for what, count in counts)
    return f"{'Other cases' if shown else 'Cases'}: {words or 'none'}."


def _verdict(case: Verdict) -> str:
    """Return the few words that stand for a case in the table."""
    found = answer.findings(case)
    if case.state in ("unchecked", "accepted") and not found:
        return case.state
    if found or case.verdict in ("faster", "skipped"):
        return ", ".join(found + (["faster"] if case.verdict == "faster" else [])) or "skipped"
    if case.verdict == "inconclusive" and not case.blocks:
        return "checked but not timed"
    if case.checked and (case.size or not case.blocks):
        return "checked"
    if case.verdict == "inconclusive" and case.ruled_out:
        return f"not {100 * case.ruled_out:g} % slower"
    return case.verdict if case.reached or case.blocks else "not reached"


def _table(cases: Sequence[Verdict]) -> tuple[list[str], list[list[str]]]:
    """Return the headings and rows of a table of cases, without the columns that are empty."""
    rows = [
        [
            case.name,
            _verdict(case),
            _ratio(case.ratio) if case.ratio and not case.size else "",
            "" if case.size else _interval(case),
            " → ".join(map(duration, case.seconds or ())),
            " → ".join(f"{count:,.0f}" for count in case.faults or ()),
            " → ".join(f"{nbytes / 1e6:,.0f}" for nbytes in _memory(case)),
        ]
        for case in cases
    ]
    kept = [index for index in range(len(_COLUMNS)) if any(row[index] for row in rows)]
    return [_COLUMNS[index] for index in kept], [[row[index] for index in kept] for row in rows]


def _memory(case: Verdict) -> Sequence[float]:
    """Return the bytes of base and head: those that the case reports, or else its peak."""
    return (case.size.base, case.size.head) if case.size else case.memory or ()


def _interval(case: Verdict) -> str:
    return f"{_ratio(case.low)} to {_ratio(case.high)}" if case.low and case.high else ""


def _ratio(ratio: float) -> str:
    return f"{ratio:.3f}" if ratio < 2 else number(ratio)


def _found(case: Verdict) -> str:
    """Say in a line what a case did in one step of a bisection."""
    if case.verdict in ("slower", "faster") and case.ratio:
        return f"{_verdict(case)}, {_ratio(case.ratio)} times as long ({_interval(case)})"
    return "; ".join(answer.details(case)) or _verdict(case)


def _moved(count: str, base: float, head: float) -> str:
    """Say how a count moved: by both values, or in percent where they print alike."""
    old, new = _WORK[count](base), _WORK[count](head)
    return f"{count} {old} → {new}" if old != new else f"{count} {head / base - 1:+.0%}"


def _notes(cases: Sequence[Verdict]) -> dict[tuple[str, ...], list[str]]:
    """Return each set of lines to print under the table, with the cases of which it is true."""

    def grew(kind: str, change: TimeChange) -> str:
        return f"{kind} {change.function}: {duration(change.before)} → {duration(change.after)}"

    notes = defaultdict(list)
    for case in cases:
        lines = answer.details(case)
        has_a_reason = (
            case.reason not in ("", NOT_TIMED, ONLY_IMPORTS, UNFINISHED) and not case.newly_failed
        )
        if has_a_reason and not (lines and case.verdict == "inconclusive"):
            lines.append(f"{case.verdict}: {case.reason}")
        if moved := case.work_moved().items():
            counts = (_moved(key, *pair) for key, pair in moved)
            lines.append(f"work in a call: {', '.join(counts)}")
        lines += [grew("stage", case.stage)] if case.stage else []
        lines += [grew("function", change) for change in case.functions]
        if lines:
            notes[tuple(lines)].append(case.name)
    return notes
