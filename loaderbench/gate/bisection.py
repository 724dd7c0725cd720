"""Finding the commits at which a case changed, by comparing both halves of ever smaller ranges."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from loaderbench.gate.answer.summary import checked
from loaderbench.gate.engine import Gate, Wanted
from loaderbench.gate.sides.upgrades import CannotInstall
from loaderbench.gate.verdicts import Bisection, Comparison, Outcome, Step, Verdict, short
from loaderbench.git import git

# What can be followed, in order of preference, by the words that report it.
SYMPTOMS: dict[str, Callable[[Verdict], bool]] = {
    "became slower": lambda case: case.verdict == "slower",
    "changed its output": lambda case: "output" in case.worse,
    "began to fail": lambda case: case.newly_failed,
    "began to use more memory or files": lambda case: "memory" in case.worse,
    "had its output fixed": lambda case: case.right == "head",
    "became faster": lambda case: case.verdict == "faster",
}
BY_THE_CLOCK = "became slower", "became faster"
SLIGHT = 1.1  # a ratio of times. A smaller slowdown takes long to place
LARGEST_THRESHOLD = 0.1  # a share. However large the change, a step of this size still counts


class Judged(Protocol):
    """The result of comparing two commits, in any form that has a verdict."""

    @property
    def verdict(self) -> str: ...


Answer = TypeVar("Answer", bound=Judged)


@dataclass(frozen=True)
class Span(Generic[Answer]):
    """A run of commits, with the result of comparing its two ends."""

    commits: Sequence[str]  # from base to head, oldest first
    answer: Answer  # of comparing those two


@dataclass
class Search(Generic[Answer]):
    """The one bisection, for `bisect` and `nightly`.

    `compare` takes two commits, and may give None for "not known yet". `shows` tells whether its
    result has the change that is sought.
    """

    compare: Callable[[str, str], Answer | None]
    shows: Callable[[Answer], bool]
    # Whether the first half accounts for the whole change, so that the second needs no comparison.
    accounts_for: Callable[[Answer, Answer], bool] = lambda half, whole: False
    broken: set[str] = field(default_factory=set)

    def narrow(self, span: Span[Answer]) -> list[Span[Answer]]:
        """Return the smallest parts of a span in which the change is confirmed."""
        halves = self._halves(span)
        suspects = [half for half in halves if self.shows(half.answer)]
        unclear = [half for half in halves if half.answer.verdict == "inconclusive"]
        if not suspects and len(unclear) == 1:  # it may yet be in the one half that is not cleared
            suspects = unclear
        found = [part for half in suspects for part in self.narrow(half)]
        return found or ([span] if self.shows(span.answer) else [])

    def _halves(self, span: Span[Answer]) -> list[Span[Answer]]:
        """Split a span at the working commit nearest to its middle, and compare each half."""
        commits, last = span.commits, len(span.commits) - 1
        between = (index for index in range(1, last) if commits[index] not in self.broken)
        for middle in sorted(between, key=lambda index: abs(2 * index - last)):
            first = self.compare(commits[0], commits[middle])
            if first and first.verdict in ("failed", "skipped") and not self.shows(first):
                self.broken.add(commits[middle])
                continue
            enough = first and self.shows(first) and self.accounts_for(first, span.answer)
            second = None if enough else self.compare(commits[middle], commits[last])
            halves = (commits[: middle + 1], first), (commits[middle:], second)
            return [Span(part, answer) for part, answer in halves if answer]
        return []


def bisect(
    gate: Gate,
    commits: list[str],
    names: list[str],
    budget: float | None,
    threshold: float,
    timing: bool = True,
    side_of: Callable[[str], Wanted] = str,
    thorough: bool = True,
) -> Bisection:
    """Compare the first and last commit, and find where the case that changed most did so.

    `budget` is for each comparison. In place of commits there may be the labels of releases, for
    which `side_of` gives the sides.
    """

    def run(base: str, head: str, names: list[str], threshold: float, timing: bool) -> Comparison:
        old, new = side_of(base), side_of(head)
        return gate.compare(
            old, new, names, budget, threshold, timing=timing, final=False, thorough=thorough
        )

    ends = run(commits[0], commits[-1], names, threshold, timing)
    if not (symptom := to_follow(ends.cases)):
        return _nothing_to_follow(ends, timing)
    case = max(filter(SYMPTOMS[symptom], ends.cases), key=_size)
    # Ruling out 2 % in every half takes long, and is beside the point in a large change.
    matters = max(threshold, min(LARGEST_THRESHOLD, math.expm1(_size(case) / 4)))

    def compare(base: str, head: str) -> Verdict:
        try:
            return run(base, head, [case.name], matters, symptom in BY_THE_CLOCK).cases[0]
        except CannotInstall as error:
            return Verdict(case.name, "skipped", reason=str(error))

    def subject(commit: str) -> str:
        is_a_commit = short(commit) != commit
        return git(gate.repository.clone, "log", "-1", "--format=%s", commit) if is_a_commit else ""

    search, steps = Search(compare, SYMPTOMS[symptom]), []
    for span in search.narrow(Span(commits, case)):
        before, *candidates = span.commits
        steps.append(Step(before, tuple(candidates), tuple(map(subject, candidates)), span.answer))
    largest = max(steps, key=lambda step: _size(step.case))
    commit = largest.candidates[0] if len(largest.candidates) == 1 else None
    broken = tuple(filter(search.broken.__contains__, commits))
    outcome, where = _outcome(steps, broken)
    message = f"{case.name} {symptom} {where}"
    return Bisection(outcome, commit, case.name, message, tuple(steps), broken, ends)


def to_follow(cases: Sequence[Verdict]) -> str:
    """Return the key of the symptom to search for, or the empty string if no case has any.

    A slight slowdown is hard to place, so it yields to a fault that needs no clock.
    """
    shown = [key for key, shows in SYMPTOMS.items() if any(map(shows, cases))]
    slight = all((case.ratio or 1) < SLIGHT for case in cases if case.verdict == "slower")
    if slight and any(set(case.worse) - {"time"} for case in cases):
        shown = [key for key in shown if key not in BY_THE_CLOCK]
    return shown[0] if shown else ""


def _size(case: Verdict) -> float:
    """Return how far a case's time moved in either direction, as a logarithm."""
    return abs(math.log(case.ratio or 1))


def _nothing_to_follow(ends: Comparison, timing: bool) -> Bisection:
    """Report on two ends with no confirmed change: they are alike, or it is unclear."""

    def is_same(case: Verdict) -> bool:
        has_its_time = case.verdict == "same" or (case.checked and not timing)
        return has_its_time and not case.not_comparable

    if any(map(is_same, ends.cases)):
        message = f"No change was found between the two ends: {checked(ends)}."
        return Bisection("no change", None, None, message, (), (), ends)
    first = ends.cases[0]
    why = f"{first.verdict}: {first.reason}"
    if first.not_comparable:
        why = f"Its output is not comparable, as {first.why_not_comparable}"
    message = f"No change between the two ends was confirmed. {why}."
    return Bisection("inconclusive", None, None, message, (), (), ends)


def _outcome(steps: Sequence[Step], broken: Sequence[str]) -> tuple[Outcome, str]:
    """Name the outcome of a search, and word where the change lies."""
    *others, last = steps[0].candidates
    if len(steps) > 1:
        return "several steps", f"in {len(steps)} steps."
    if not others:
        return "found", f"at {short(last)}."
    cause = "it came gradually or is too small to place. A larger --budget may narrow it"
    if set(others) <= set(broken):
        cause = "those between cannot be measured"
    return "range", f"somewhere in the range {short(steps[0].before)}..{short(last)}: {cause}."
