"""Finding the commits at which a case changed, by comparing both halves of ever smaller ranges."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from harness.errors import UserError
from loaderbench.compare.driver import Comparer
from loaderbench.compare.results import Bisection, CaseResult, Comparison, Outcome, Step
from loaderbench.project import Project
from loaderbench.project.git import first_parents, git, resolve

# What can be followed, in order of preference, by the words that report it.
SYMPTOMS: dict[str, Callable[[CaseResult], bool]] = {
    "became slower": lambda case: case.verdict == "slower",
    "changed its output": lambda case: case.output_changed,
    "began to fail": lambda case: case.newly_failed,
    "became faster": lambda case: case.verdict == "faster",
}


class Judged(Protocol):
    @property
    def verdict(self) -> str: ...


Answer = TypeVar("Answer", bound=Judged)


class Span(NamedTuple, Generic[Answer]):
    commits: Sequence[str]  # from base to head, oldest first
    answer: Answer  # of comparing those two


@dataclass
class Search(Generic[Answer]):
    """The one bisection, for `bisect` and `nightly`. `compare` gives None for "not known yet"."""

    compare: Callable[[str, str], Answer | None]
    shows: Callable[[Answer], bool]
    # Whether the first half accounts for the whole change, so that the second needs no comparison.
    accounts_for: Callable[[Answer, Answer], bool] = lambda half, whole: False
    broken: set[str] = field(default_factory=set)

    def narrow(self, span: Span[Answer]) -> list[Span[Answer]]:
        """The smallest parts of a span in which the change is confirmed."""
        halves = self._halves(span)
        suspects = [half for half in halves if self.shows(half.answer)]
        unclear = [half for half in halves if half.answer.verdict == "inconclusive"]
        if not suspects and len(unclear) == 1:  # it may yet be in the one half that is not cleared
            suspects = unclear
        found = [part for half in suspects for part in self.narrow(half)]
        return found or ([span] if self.shows(span.answer) else [])

    def _halves(self, span: Span[Answer]) -> list[Span[Answer]]:
        """Split at the working commit that is nearest to the middle."""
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
    comparer: Comparer, commits: list[str], names: list[str], budget: float | None, threshold: float
) -> Bisection:
    """Follow the case that changed most. `budget` is for each comparison."""
    ends = comparer.compare(commits[0], commits[-1], names, budget, threshold, explain=False)
    symptom = next((key for key, shows in SYMPTOMS.items() if any(map(shows, ends.cases))), "")
    if not symptom:
        return _nothing_to_follow(ends)
    case = max(filter(SYMPTOMS[symptom], ends.cases), key=_size)
    # Ruling out 2 % in every half takes long, and is beside the point in a large change.
    matters = max(threshold, min(0.1, math.expm1(_size(case) / 4)))

    def compare(base: str, head: str) -> CaseResult:
        return comparer.compare(base, head, [case.name], budget, matters, explain=False).cases[0]

    search, steps = Search(compare, SYMPTOMS[symptom]), []
    for (before, *candidates), result in search.narrow(Span(commits, case)):
        subjects = (git(comparer.project.clone, "log", "-1", "--format=%s", c) for c in candidates)
        steps.append(Step(before, tuple(candidates), tuple(subjects), result))
    largest = max(steps, key=lambda step: _size(step.case))
    commit = largest.candidates[0] if len(largest.candidates) == 1 else None
    broken = tuple(filter(search.broken.__contains__, commits))
    outcome, where = _outcome(steps, broken)
    message = f"{case.name} {symptom} {where}"
    return Bisection(outcome, commit, case.name, message, tuple(steps), broken, ends)


def between(project: Project, good: str, bad: str) -> list[str]:
    """From `good` to `bad` along first parents."""
    first, last = resolve(project.clone, good), resolve(project.clone, bad)
    if first == last:
        raise UserError(f"{good} and {bad} are the same commit. Name an older one first.")
    path = git(project.clone, "rev-list", "--ancestry-path", f"{first}..{last}").split()
    if not path:
        raise UserError(f"{good} is not an ancestor of {bad}. Name the older commit first.")
    line = first_parents(project.clone, f"{first}..{last}")
    return [first, *(commit for commit in reversed(line) if commit in path)]


def _size(case: CaseResult) -> float:
    return abs(math.log(case.ratio or 1))


def _nothing_to_follow(ends: Comparison) -> Bisection:
    verdicts = [case.verdict for case in ends.cases]
    if "same" in verdicts:
        message = f"No change between the two ends: {verdicts.count('same')} same"
        rest = len(verdicts) - verdicts.count("same")
        message += f", and {rest} could not be told." if rest else "."
        return Bisection("no change", None, None, message, (), (), ends)
    first = ends.cases[0]
    message = f"No change between the two ends was confirmed. {first.verdict}: {first.reason}."
    return Bisection("inconclusive", None, None, message, (), (), ends)


def _outcome(steps: Sequence[Step], broken: Sequence[str]) -> tuple[Outcome, str]:
    *others, last = steps[0].candidates
    if len(steps) > 1:
        return "several steps", f"in {len(steps)} steps."
    if not others:
        return "found", f"at {last[:8]}."
    cause = "it came gradually or is too small to place. A larger --budget may narrow it"
    if set(others) <= set(broken):
        cause = "the commits between cannot be measured"
    return "range", f"somewhere in the range {steps[0].before[:8]}..{last[:8]}: {cause}."
