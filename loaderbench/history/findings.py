"""The one list of what each commit did: steps, memory, work, output, failures and fixes.

Every page, table and summary shows this list, so that one thing has one figure.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from loaderbench.cases import Case, matches
from loaderbench.gate.instruments.audit import CheckOutcome
from loaderbench.history import checks, faults, sizes, steps
from loaderbench.history.entries import Confirmation, ExactEvidence
from loaderbench.history.faults import Fault
from loaderbench.history.rows import Point
from loaderbench.history.series import History, Series, numbers
from loaderbench.history.steps import StoredChange
from loaderbench.units import duration, plural, times

# The heading of each kind of finding, the gravest first.
KINDS = {
    "failure": "New failures",
    "wrong": "Wrong output",
    "slower": "Slower",
    "more memory": "More memory",
    "changed": "Changed output",
    "stopped": "No longer runs",
    "slightly slower": "Slower, by less than a step",
    "fix": "Fixes",
    "new": "Works for the first time",
    "faster": "Faster",
    "less memory": "Less memory",
    "open": "Open steps",
    "work": "Other work, with no step in time",
}
FAULTS = {"failed": "failure", "wrong": "wrong", "skipped": "stopped"}  # the kind for each state
_FIXES = {"failed": "It no longer fails", "wrong": "Its output is right again"}
_COUNTS = {"allocated": "bytes allocated", "read": "bytes read", "calls": "calls"}
_BYTES = (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")
_EPOCH_END = "dataloaders.EpochEnd"


@dataclass(frozen=True)
class Finding:
    """One thing that happened to one case between two commits."""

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
    fault: Fault | None = None  # its commits, if the history of its check is known

    @property
    def figure(self) -> str:
        """The ratio in words."""
        return figure_of(self.case, self.ratio)

    @property
    def is_broken(self) -> bool:
        """Whether it is a failure, wrong output or more memory that holds at the newest commit."""
        return self.stands and self.kind in ("failure", "wrong", "more memory")

    @property
    def is_fault(self) -> bool:
        """Whether a case fails, is wrong or no longer runs."""
        return self.kind in FAULTS.values()


def of(
    history: History, changes: Mapping[Case, Sequence[StoredChange]] | None = None
) -> list[Finding]:
    """Return all findings of a history, newest first, and then gravest and largest first.

    `changes` saves time for a caller that already has `steps.changes(history)`.
    """
    changes = steps.changes(history) if changes is None else changes
    found, evidence = list(map(_of_a_step, steps.among(changes))), steps.evidence(history)
    stepped, outcomes = defaultdict[Case, set[int]](set), checks.stored(history)
    for step in found:
        stepped[step.case].add(step.head)
    for case, series in sorted(history.merged.items()):
        if case.is_control or case.is_count:
            continue
        found += _of_the_outcomes(history, case, series, evidence[case.name])
        stored = list(_of_the_memory(history, case)) if case.unit == "bytes" else []
        told = {(one.kind, one.head) for one in stored} | {("work", at) for at in stepped[case]}
        runs = outcomes.get(case.name, {})
        exact = () if case.is_check else _of_the_output(history, case, evidence[case.name], runs)
        found += *stored, *(one for one in exact if (one.kind, one.head) not in told)
    for case in history.scenarios:
        found += _of_the_output(history, case, evidence[case.name], outcomes.get(case.name, {}))
    found += _of_paired_runs(history, {(one.case, one.head) for one in found if not one.step})
    found += _of_small_slowdowns(history, changes)
    order = list(KINDS)
    found.sort(key=lambda one: (-one.head, order.index(one.kind), -abs(math.log(one.ratio or 1))))
    return [_with_its_cause(history, one) for one in found]


def _with_its_cause(history: History, finding: Finding) -> Finding:
    """Put the cause that a maintainer has noted for a finding, if any, before its text."""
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
    """Return what a case did at one commit: "ok", "wrong", "failed" or "skipped"."""
    return "wrong" if case.is_check and point.value > 0 else point.outcome


def _of_a_step(step: StoredChange) -> Finding:
    """Return a confirmed or open step in a case's time as a finding."""
    is_paired = bool(step.paired and step.paired.ratio)
    direction = "slower" if step.ratio > 1 else "faster"
    return Finding(
        kind="open" if step.status == "open" else direction,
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
    """Yield where a case began to fail, to be wrong or to be skipped, and where that was fixed."""
    states = {place: _state_and_way(case, point) for place, point in series.items()}
    for fault in faults.of(states):
        point = series[fault.first]
        if fault.state == "skipped" and fault.before is None:  # it waits for a later feature
            continue
        if fault.state == "wrong":
            span = history.code[fault.before or 0], history.code[fault.first]
            text = _wrongness(case, point, evidence.get(span))
        else:
            text = f"It {'fails' if fault.state == 'failed' else 'is skipped'}: {point.reason}"
        yield _of_a_fault(case, fault, text)
        if fault.fix and fault.state in _FIXES:
            yield Finding("fix", case, *fault.fix, f"{_FIXES[fault.state]}.")


def _state_and_way(case: Case, point: Point) -> tuple[str, str]:
    """Return what a case did at one commit, and a text that differs if it did so in another way."""
    state = state_of(case, point)
    # The line of an error moves from commit to commit, so it does not tell errors apart.
    ways = {"failed": point.reason.partition(" (at ")[0], "wrong": f"{point.value:.3g}"}
    return state, ways.get(state, "")


def _of_a_fault(case: Case, fault: Fault, text: str, is_current: bool = True) -> Finding:
    """Return a fault as a finding. `is_current`: its last result holds at the newest commit."""
    return Finding(
        kind=FAULTS[fault.state],
        case=case,
        base=fault.before,
        head=fault.first,
        text=text,
        undone_at=fault.fixed_at,
        stands=fault.after is None and is_current,
        fault=fault,
    )


def _wrongness(case: Case, point: Point, exact: ExactEvidence | None) -> str:
    """Say how the output of a check was wrong at one commit."""
    if case.group != _EPOCH_END:
        return f"Its values differ from the reference library's by up to {point.value:.3g}."
    symptom = "A plain loop over the loader raises after the last batch"
    if exact and "failure" in exact.worse:
        return f"{symptom}: {exact.findings[0].split(': ', 2)[-1]}"
    return f"{symptom}, or goes on."


def _of_the_output(
    history: History, case: Case, evidence: Mapping[steps.Span, ExactEvidence], runs: checks.Runs
) -> Iterator[Finding]:
    """Yield the findings of a case's checks, and those of its comparisons that they do not tell."""
    followed = list(_of_the_checks(history, case, evidence, runs)) if runs else []
    told = {(one.kind, one.head) for one in followed}
    yield from followed
    for one in _of_the_evidence(case, evidence):
        if (one.kind, one.head) in told or (one.kind == "fix" and ("new", one.head) in told):
            continue
        if one.kind == "fix" and {one.base, one.head} <= runs.keys():
            # No check was at fault before, so the output only took the form of the oracle's.
            text = one.text.replace("fixed", "changed", 1).removesuffix(" The base was wrong.")
            yield replace(one, kind="changed", text=text)
        else:
            yield one


def _of_the_checks(
    history: History, case: Case, evidence: Mapping[steps.Span, ExactEvidence], runs: checks.Runs
) -> Iterator[Finding]:
    """Yield the faults, fixes and new features of a case's checks. Checks that agree share one."""
    shared = defaultdict[Fault, dict[str, CheckOutcome]](dict)
    better = defaultdict[tuple[str, steps.Span, str], list[str]](list)
    for name, outcomes in checks.by_check(runs).items():
        for fault in checks.faults_of(outcomes):
            shared[fault][name] = outcomes[fault.first]
            if fault.fix:
                better["fix", fault.fix, _FIXES[fault.state]].append(name)
        if span := checks.first_success(outcomes):
            better["new", span, "It works for the first time"].append(name)
    newest = history.code[max(history.merged.get(case) or history.measured_places)]
    for fault, alike in shared.items():
        how = next(iter(alike.values())).how
        what = "It fails" if fault.state == "failed" else "It differs from the reference library"
        is_current = checks.same_until(fault.last, evidence) >= newest
        yield _of_a_fault(case, fault, f"{what} for {_some(list(alike))}: {how}.", is_current)
    for (kind, span, words), names in better.items():
        yield Finding(kind, case, *span, f"{words} for {_some(names)}.")


def _some(names: Sequence[str]) -> str:
    """Name the first of some checks, and say how many more there are."""
    return names[0] + (f" (and {plural(len(names) - 1, 'more check')})" if names[1:] else "")


def _of_the_memory(history: History, case: Case) -> Iterator[Finding]:
    """Yield the large changes of a stored size, on the machine that has the newest commit."""
    peaks = numbers(history.machines[case][history.newest_machine(case)])
    for base, head in sizes.jumps(peaks):
        if history.code[base] == history.code[head]:
            continue
        ratio, undone = peaks[head] / peaks[base], sizes.undone_at(peaks, base, head)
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
    """Yield what comparisons without timing found of a case: errors, output, memory and work."""
    for (base, head), exact in evidence.items():
        for sentence in exact.findings:
            text = f"{sentence[:1].upper()}{sentence[1:]}."
            yield Finding(checks.kind_of(sentence, exact), case, base, head, text)
        if exact.output_changed and not exact.findings:
            yield Finding("changed", case, base, head, "The output changed.")
        if exact.moved:
            yield Finding("work", case, base, head, f"In a call: {_moves(exact)}.")


def _of_paired_runs(history: History, known: set[tuple[Case, int]]) -> Iterator[Finding]:
    """Yield the changes of output that only a timed comparison has seen.

    `known` has the case and commit of each finding so far, and gains the new ones.
    """
    cases = {case.name: case for case in history.merged}
    for run in history.confirmations:
        case, span = cases.get(run.case), steps.span_of(history, run)
        if run.output_changed and case and span and (case, span[1]) not in known:
            known.add((case, span[1]))
            yield Finding("changed", case, *span, "The output changed.")


def _of_small_slowdowns(history: History, timed: Iterable[Case]) -> Iterator[Finding]:
    """Yield the confirmed slowdowns that are less than a step, each at its narrowest range.

    They are listed because `nightly` raises an alarm for them.
    """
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
    """Say how each count changed, as in "calls 10 → 20"."""
    parts = []
    for name, (old, new) in (counts.moved or {}).items():
        unit = "" if name == "calls" else "bytes"
        parts.append(f"{_COUNTS.get(name, name)} {amount(old, unit)} → {amount(new, unit)}")
    return ", ".join(parts)


def why(step: StoredChange) -> list[str]:
    """Return sentences on what is known of a step, and where it was measured."""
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
        result = factor(step.ratio) + _interval(step) + ("" if step.confirmed else ", inconclusive")
        said.append(f"Paired timing on {step.paired.machine}: {result}.")
    else:
        said.append("It has had no paired timing yet.")
    return said


def _interval(step: StoredChange) -> str:
    """Return a step's interval in brackets. For a gain it is inverted, as the factor is."""
    if not (step.low and step.high):
        return ""
    low, high = (step.low, step.high) if step.ratio >= 1 else (1 / step.high, 1 / step.low)
    return f" (interval {low:.3g} to {high:.3g})"


def amount(value: float, unit: str = "") -> str:
    """Format a value with three digits, in a unit that suits its size."""
    if unit == "seconds":
        return duration(value)
    if unit == "bytes":
        value = float(f"{value:.3g}")
        scale, name = next((step for step in _BYTES if value >= step[0]), _BYTES[-1])
        return f"{value / scale:.4g} {name}"
    if unit.startswith("times") and value:
        return times(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def figure_of(case: Case, ratio: float | None) -> str:
    """Put a ratio of a case's times or sizes in words, or return "" if there is none."""
    if ratio is None:
        return ""
    if case.timed or case.quantity == "time":
        return factor(ratio)
    return f"{times(max(ratio, 1 / ratio))} {'more' if ratio > 1 else 'less'}"


def factor(ratio: float) -> str:
    """Put a ratio of times in words, such as "2.0× slower" or "1.5× faster"."""
    return f"{times(max(ratio, 1 / ratio))} {'slower' if ratio > 1 else 'faster'}"
