"""Finding the commits at which a case changed, by comparing both halves of ever smaller ranges."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from harness.errors import UserError
from harness.history.choice import Choice
from harness.history.compare.driver import THRESHOLD, Progress, bench, check
from harness.history.compare.results import Bisection, CaseResult, Comparison, Outcome, Step
from harness.history.git import git, resolve

# What can be followed, in order of preference, by the words that report it.
SYMPTOMS: dict[str, Callable[[CaseResult], bool]] = {
    "became slower": lambda case: case.verdict == "slower",
    "changed its output": lambda case: case.output_changed,
    "began to fail": lambda case: case.newly_failed,
    "became faster": lambda case: case.verdict == "faster",
}

Span = tuple[int, int, CaseResult]  # two positions in the list of commits, and their comparison


def bisect(
    choice: Choice,
    good: str,
    bad: str,
    patterns: Sequence[str],
    *,
    budget: float | None = None,
    threshold: float = THRESHOLD,
    progress: Progress | None = None,
) -> Bisection:
    """Follow the matching case that changed most. `budget` is for each comparison."""
    check(patterns, budget, threshold)
    commits = _line(choice, good, bad)
    with bench(choice, progress) as opened:
        names = opened.cases(patterns)
        ends = opened.compare(commits[0], commits[-1], names, budget, threshold, explain=False)
        symptom = next((key for key, shows in SYMPTOMS.items() if any(map(shows, ends.cases))), "")
        if not symptom:
            return _nothing_to_follow(ends)
        case = max(filter(SYMPTOMS[symptom], ends.cases), key=_size)
        # Ruling out 2 % in every half takes long, and is beside the point in a large change.
        matters = max(threshold, min(0.1, math.expm1(_size(case) / 4)))

        def measure(low: int, high: int) -> CaseResult:
            pair = commits[low], commits[high]
            return opened.compare(*pair, [case.name], budget, matters, explain=False).cases[0]

        search = Search(measure, SYMPTOMS[symptom])
        spans = search.narrow((0, len(commits) - 1, case))

    steps = []
    for low, high, result in spans:
        candidates = tuple(commits[low + 1 : high + 1])
        subjects = (git(choice.clone, "log", "-1", "--format=%s", name) for name in candidates)
        steps.append(Step(commits[low], candidates, tuple(subjects), result))
    largest = max(steps, key=lambda step: _size(step.case))
    commit = largest.candidates[0] if len(largest.candidates) == 1 else None
    broken = tuple(commits[index] for index in sorted(search.broken))
    outcome, where = _outcome(steps, broken)
    message = f"{case.name} {symptom} {where}"
    return Bisection(outcome, commit, case.name, message, tuple(steps), broken, ends)


@dataclass
class Search:
    measure: Callable[[int, int], CaseResult]
    shows: Callable[[CaseResult], bool]
    broken: set[int] = field(default_factory=set)

    def narrow(self, span: Span) -> list[Span]:
        """The smallest parts of a span in which the change is confirmed."""
        halves = self._halves(*span[:2])
        suspects = [half for half in halves if self.shows(half[2])]
        if not suspects:  # it may yet be in the one half that is not cleared
            suspects = [half for half in halves if half[2].verdict == "inconclusive"]
            suspects *= len(suspects) == 1
        found = [part for half in suspects for part in self.narrow(half)]
        return found or [span] * self.shows(span[2])

    def _halves(self, low: int, high: int) -> list[Span]:
        """Split at the working commit that is nearest to the middle."""
        between = sorted(set(range(low + 1, high)) - self.broken)
        for middle in sorted(between, key=lambda index: abs(2 * index - low - high)):
            first = self.measure(low, middle)
            if first.verdict not in ("failed", "skipped") or self.shows(first):
                return [(low, middle, first), (middle, high, self.measure(middle, high))]
            self.broken.add(middle)
        return []


def _line(choice: Choice, good: str, bad: str) -> list[str]:
    """From `good` to `bad` along first parents, so that a merged branch counts as its merge."""
    first, last = resolve(choice.clone, good), resolve(choice.clone, bad)
    if first == last:
        raise UserError(f"{good} and {bad} are the same commit. Name an older one first.")
    path = git(choice.clone, "rev-list", "--ancestry-path", f"{first}..{last}").split()
    if not path:
        raise UserError(f"{good} is not an ancestor of {bad}. Name the older commit first.")
    main = git(choice.clone, "rev-list", "--first-parent", "--reverse", f"{first}..{last}").split()
    return [first, *(commit for commit in main if commit in path)]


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
