"""The one list of what each commit did: steps, memory, work, output, failures and fixes.

Every page, table and summary shows this list, so that one thing has one figure.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Literal

from loaderbench.cases import Case, matches
from loaderbench.history import steps
from loaderbench.history.entries import Confirmation, ExactEvidence
from loaderbench.history.rows import Point
from loaderbench.history.series import History, Series, numbers
from loaderbench.history.steps import StoredChange
from loaderbench.units import duration, times

# Each kind with its heading, the gravest first.
KINDS = {
    "failure": "New failures",
    "wrong": "Wrong output",
    "slower": "Slower",
    "more memory": "More memory",
    "changed": "Changed output",
    "stopped": "No longer runs",
    "slightly slower": "Slower, by less than a step",
    "fix": "Fixes",
    "faster": "Faster",
    "less memory": "Less memory",
    "open": "Open steps",
    "work": "Other work, with no step in time",
}
# Stored evidence has its findings only as sentences. These are their first words.
_BEGINNINGS = {
    "newly fails": "failure",
    "wrong output": "wrong",
    "output fixed": "fix",
    "no longer fails": "fix",
    "output changed": "changed",
}
_COUNTS = {"allocated": "bytes allocated", "read": "bytes read", "calls": "calls"}
_BYTES = (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")
_EPOCH_END = "dataloaders.EpochEnd"


@dataclass(frozen=True)
class Finding:
    kind: str
    case: Case
    base: int | None  # places in the list of commits. None if it was so from the first
    head: int
    text: str  # what is known of it, and of its cause
    ratio: float | None = None  # head's time or memory over base's
    source: Literal["paired", "stored", ""] = ""  # of the ratio
    undone_at: int | None = None
    # Whether it is known to hold at the newest commit. One comparison cannot tell of later ones.
    stands: bool = False
    step: StoredChange | None = None

    @property
    def figure(self) -> str:
        """The ratio in words."""
        if self.ratio is None:
            return ""
        if self.case.timed or self.case.quantity == "time":
            return factor(self.ratio)
        return f"{times(max(self.ratio, 1 / self.ratio))} {'more' if self.ratio > 1 else 'less'}"

    @property
    def is_broken(self) -> bool:
        return self.stands and self.kind in ("failure", "wrong", "more memory")


def of(
    history: History, changes: Mapping[Case, Sequence[StoredChange]] | None = None
) -> list[Finding]:
    """Newest first, and then gravest and largest first."""
    changes = steps.changes(history) if changes is None else changes
    found, evidence = list(map(_of_a_step, steps.among(changes))), steps.evidence(history)
    stepped = defaultdict[Case, set[int]](set)
    for step in found:
        stepped[step.case].add(step.head)
    for case, series in sorted(history.merged.items()):
        if case.is_control or case.is_count:
            continue
        found += _of_the_outcomes(history, case, series, evidence[case.name])
        stored = list(_of_the_memory(history, case)) if case.unit == "bytes" else []
        told = {(one.kind, one.head) for one in stored} | {("work", at) for at in stepped[case]}
        exact = () if case.is_check else _of_the_evidence(case, evidence[case.name])
        found += *stored, *(one for one in exact if (one.kind, one.head) not in told)
    for case in history.scenarios:
        found += _of_the_evidence(case, evidence[case.name])
    found += _of_paired_runs(history, {(one.case, one.head) for one in found if not one.step})
    found += _of_small_slowdowns(history, changes)
    order = list(KINDS)
    found.sort(key=lambda one: (-one.head, order.index(one.kind), -abs(math.log(one.ratio or 1))))
    return [_with_its_cause(history, one) for one in found]


def _with_its_cause(history: History, finding: Finding) -> Finding:
    for cause in history.extras.causes:
        is_its_commit = history.commits[finding.head].hash.startswith(cause.commit.strip().lower())
        if (
            is_its_commit
            and cause.kind == finding.kind
            and matches(finding.case.name, [cause.cases])
        ):
            sentences = cause.text.strip().removesuffix("."), finding.text
            return replace(finding, text=". ".join(filter(None, sentences)))
    return finding


def state_of(case: Case, point: Point) -> str:
    """One of ok, wrong, failed and skipped."""
    return "wrong" if case.is_check and point.value > 0 else point.outcome


def _of_a_step(step: StoredChange) -> Finding:
    is_paired = bool(step.paired and step.paired.ratio)
    return Finding(
        kind="open" if step.status == "open" else "slower" if step.ratio > 1 else "faster",
        case=step.case,
        base=step.base,
        head=step.head,
        text=" ".join(why(step)),
        ratio=step.ratio,
        source="paired" if is_paired else "stored",
        undone_at=step.undone_at,
        stands=step.status == "standing",
        step=step,
    )


def _of_the_outcomes(
    history: History, case: Case, series: Series, evidence: Mapping[steps.Span, ExactEvidence]
) -> Iterator[Finding]:
    """Where a case began to fail, to be wrong or to be skipped, and where that was fixed."""
    runs = [
        (state, list(run)) for state, run in groupby(series, lambda at: state_of(case, series[at]))
    ]
    for number, (state, places) in enumerate(runs):
        # A case that is skipped from the first waits for a feature that comes later.
        if state == "ok" or (state == "skipped" and number == 0):
            continue
        base = runs[number - 1][1][-1] if number else None
        following, end = (
            (runs[number + 1][0], runs[number + 1][1][0]) if runs[number + 1 :] else ("", None)
        )
        # A skip does not show that it was undone, and neither does a failure after wrong output.
        better = ("ok",) if state == "wrong" else ("ok", "wrong")
        undone = next((later[0] for kind, later in runs[number:] if kind in better), None)
        if state == "skipped":
            text = f"It is skipped: {series[places[0]].reason}"
            yield Finding(
                "stopped", case, base, places[0], text, undone_at=undone, stands=end is None
            )
            continue
        if state == "wrong":
            span = (history.code[base], history.code[places[0]]) if base is not None else None
            text = _wrongness(
                case, [series[at] for at in places], evidence.get(span) if span else None
            )
            yield Finding(
                "wrong", case, base, places[0], text, undone_at=undone, stands=end is None
            )
        else:
            # The line of an error moves from commit to commit.
            for _, run in groupby(places, lambda at: series[at].reason.partition(" (at ")[0]):
                same = list(run)
                text, stands = f"It fails: {series[same[0]].reason}", same[-1] == max(series)
                yield Finding("failure", case, base, same[0], text, undone_at=undone, stands=stands)
                base = same[-1]
        if end is not None and following in better:
            words = "It no longer fails." if state == "failed" else "Its output is right again."
            yield Finding("fix", case, places[-1], end, words)


def _wrongness(case: Case, points: Sequence[Point], exact: ExactEvidence | None) -> str:
    if case.group != _EPOCH_END:
        error = max(point.value for point in points)
        return f"Its values differ from the reference library's by up to {error:.3g}."
    symptom = "A plain loop over the loader raises after the last batch"
    if exact and "failure" in exact.worse:
        return f"{symptom}: {exact.findings[0].split(': ', 2)[-1]}"
    return f"{symptom}, or goes on."


def _of_the_memory(history: History, case: Case) -> Iterator[Finding]:
    """On the machine that has the newest commit."""
    machines = history.machines[case]
    peaks = numbers(max(reversed(machines.values()), key=max))
    for base, head in pairwise(peaks):
        ratio = peaks[head] / peaks[base]
        if history.code[base] == history.code[head] or max(ratio, 1 / ratio) <= steps.MEMORY_STEP:
            continue
        shares = ((at, peak / peaks[base]) for at, peak in peaks.items() if at > head)
        back = (
            at for at, share in shares if share ** math.copysign(1, ratio - 1) <= steps.MEMORY_STEP
        )
        undone = next(back, None)
        old, new = (amount(peaks[place], "bytes") for place in (base, head))
        yield Finding(
            kind="more memory" if ratio > 1 else "less memory",
            case=case,
            base=base,
            head=head,
            text=f"Its peak memory {'rose' if ratio > 1 else 'fell'} from {old} to {new}.",
            ratio=ratio,
            source="stored",
            undone_at=undone,
            stands=undone is None,
        )


def _of_the_evidence(case: Case, evidence: Mapping[steps.Span, ExactEvidence]) -> Iterator[Finding]:
    for (base, head), exact in evidence.items():
        for sentence in exact.findings:
            kinds = (kind for words, kind in _BEGINNINGS.items() if sentence.startswith(words))
            other = (
                "changed" if exact.output_changed and "memory" not in exact.worse else "more memory"
            )
            text = f"{sentence[:1].upper()}{sentence[1:]}."
            yield Finding(next(kinds, other), case, base, head, text)
        if exact.output_changed and not exact.findings:
            yield Finding("changed", case, base, head, "The output changed.")
        if exact.moved:
            yield Finding("work", case, base, head, f"In a call: {_moves(exact)}.")


def _of_paired_runs(history: History, known: set[tuple[Case, int]]) -> Iterator[Finding]:
    """Changes of output that only a timed comparison has seen."""
    cases = {case.name: case for case in history.merged}
    for run in history.confirmations:
        case, span = cases.get(run.case), steps.span_of(history, run)
        if run.output_changed and case and span and (case, span[1]) not in known:
            known.add((case, span[1]))
            yield Finding("changed", case, *span, "The output changed.")


def _of_small_slowdowns(history: History, timed: Iterable[Case]) -> Iterator[Finding]:
    """Nightly raises an alarm for less than a step. Each is listed at its narrowest range."""
    cases = {case.name: case for case in timed}
    latest: dict[Case, dict[steps.Span, Confirmation]] = defaultdict(dict)
    for run in history.confirmations:
        if run.ratio and run.case in cases and (span := steps.span_of(history, run)):
            latest[cases[run.case]][span] = run
    for case, runs in latest.items():
        slower = {span: run for span, run in runs.items() if run.verdict == "slower"}
        for (base, head), run in slower.items():
            within = [span for span in slower if base <= span[0] and span[1] <= head]
            if run.ratio and run.ratio < steps.STEP and len(within) == 1:
                interval = (
                    f" (interval {run.low:.3g} to {run.high:.3g})" if run.low and run.high else ""
                )
                text = f"Paired timing on {run.machine}: {factor(run.ratio)}{interval}."
                yield Finding("slightly slower", case, base, head, text, run.ratio, "paired")


def _moves(counts: ExactEvidence) -> str:
    return ", ".join(
        f"{_COUNTS.get(key, key)} "
        + " → ".join(amount(count, "" if key == "calls" else "bytes") for count in pair)
        for key, pair in (counts.moved or {}).items()
    )


def why(step: StoredChange) -> list[str]:
    """Sentences on what is known of a step, and where it was measured."""
    said = []
    if step.counts:
        moves = _moves(step.counts)
        whose = "In a call" if step.counts is step.evidence else "With no workers or threads"
        said.append(f"{whose}: {moves or 'the same counts'} (on {step.counts.machine}).")
    if any(each and each.output_changed for each in (step.evidence, step.paired)):
        said.append("Its output changed too.")
    if step.shift and not step.confirmed:
        said.append(f"The stored times stay {factor(step.shift)}.")
    if step.paired:
        # The interval reads in the same direction as the factor.
        ends = sorted(end ** math.copysign(1, step.ratio - 1) for end in _ends(step))
        interval = " (interval {:.3g} to {:.3g})".format(*ends) if ends else ""
        result = factor(step.ratio) + interval + ("" if step.confirmed else ", inconclusive")
        said.append(f"Paired timing on {step.paired.machine}: {result}.")
    else:
        said.append("It has had no paired timing yet.")
    return said


def _ends(step: StoredChange) -> list[float]:
    return [step.low, step.high] if step.low and step.high else []


def amount(value: float, unit: str = "") -> str:
    """Three digits, in a unit that suits them."""
    if unit == "seconds":
        return duration(value)
    if unit == "bytes":
        value = float(f"{value:.3g}")
        scale, name = next((step for step in _BYTES if value >= step[0]), _BYTES[-1])
        return f"{value / scale:.4g} {name}"
    if unit.startswith("times") and value:
        return times(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def factor(ratio: float) -> str:
    return f"{times(max(ratio, 1 / ratio))} {'slower' if ratio > 1 else 'faster'}"
