"""What got worse since each case's baseline, and which comparisons are still wanted to say so.

Nothing here measures or writes, so a run that starts again comes to the same conclusions.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from loaderbench.cases import Case
from loaderbench.gate.bisection import Search, Span
from loaderbench.history.entries import Alarm, Baseline, Commit, Confirmation
from loaderbench.history.nightly.measure import Values
from loaderbench.history.steps import MEMORY_STEP

CLEARLY_WORSE = 1.2  # than a known alarm
ATTEMPTS = 2  # for one question
OPEN = ("inconclusive", "failed")  # asv had numbers, so a failure here may be a passing one
ALARMS = {
    "failure": "stopped",
    "output": "output changed",
    "memory": "more memory",
    "time": "slower",
}


class Question(NamedTuple):
    base: str
    head: str
    case: str


@dataclass(frozen=True)
class Regression:
    """A case that got worse since its baseline. It raises an alarm unless one is known."""

    base: str
    head: str
    case: str
    kind: str
    ratio: float | None = None
    reason: str = ""
    figure: str = ""  # the ratio in words, with its source


def worse(answer: Confirmation) -> list[str]:
    if answer.worse is not None:
        return [ALARMS[kind] for kind in answer.worse]
    kinds = {"slower": answer.verdict == "slower", "output changed": answer.output_changed}
    return [kind for kind, found in kinds.items() if found]


def _is_below(limit: float, value: float | None) -> bool:
    return value is not None and value <= limit


class Review:
    def __init__(
        self,
        line: Sequence[Commit],
        values: Values,
        confirmations: Iterable[Confirmation],
        available: Callable[[str], bool],
    ) -> None:
        self.line, self.values, self.available = line, values, available
        self.position = {commit.hash: index for index, commit in enumerate(line)}
        self._changes = list(accumulate(not commit.passed_over for commit in line))
        self.attempts: dict[Question, list[Confirmation]] = defaultdict(list)
        for each in confirmations:
            self.attempts[Question(each.base, each.head, each.case)].append(each)
        self.wanted: list[Question] = []  # the most urgent first
        self.undecided: list[Question] = []  # tried as often as we will
        self.regressions: list[Regression] = []
        self.exact: set[Question] = set()  # those that place a change which needs no clock
        self.checked: list[str] = []  # the cases whose baseline can move up to the head

    def check(self, head: str, cases: Sequence[Case], baselines: dict[str, Baseline]) -> None:
        """Find what is worse at `head` than at each case's baseline."""
        newest = self._changes[self.position[head]] == self._changes[-1]
        found = []
        # The case that has waited longest goes first.
        for case in sorted(
            (c for c in cases if c.name in baselines), key=lambda c: baselines[c.name].date
        ):
            baseline = baselines[case.name]
            if baseline.commit in self.position:
                behind = self.position[baseline.commit] <= self.position[head]
            else:  # force-pushed away
                behind = newest
            if behind and case.is_scenario:
                if self._differ(baseline.commit, head):
                    question = Question(baseline.commit, head, case.name)
                    if not (answer := self._ask_with_no_clock(question)):
                        continue
                    found += [(question, kind) for kind in worse(answer)]
                    if answer.verdict == "failed" and worse(answer):
                        continue  # as for a benchmark that fails, below
                self.checked.append(case.name)
                continue
            if not behind or case.name not in self.values.get(head, {}):
                continue
            value = self.values[head][case.name]
            if value is None:  # the baseline stays where it last worked, to judge the repair by
                if baseline.value is not None:
                    self._from_stored(baseline, head, "stopped", lambda value: value is not None)
                continue
            if case.is_check and baseline.value == 0 and value > 0:
                self._from_stored(baseline, head, "wrong", lambda value: value == 0)
            if case.unit == "bytes" and value > (limit := MEMORY_STEP * (baseline.value or value)):
                self._from_stored(baseline, head, "more memory", partial(_is_below, limit))
            if case.timed and baseline.value is not None and self._differ(baseline.commit, head):
                question = Question(baseline.commit, head, case.name)
                if not (answer := self._ask(question)):
                    continue
                found += [(question, kind) for kind in worse(answer)]
            self.checked.append(case.name)
        for question, kind in found:
            self._narrow(question, kind)

    def unsettled(self, head: str | None) -> list[str]:
        """The cases of which it is not known whether they got worse at `head`."""
        questions = (*self.wanted, *self.undecided)
        return sorted({question.case for question in questions if question.head == head})

    def next_comparison(self) -> list[Question]:
        """The questions on one pair of commits."""
        wanted = sorted(self.wanted, key=lambda question: len(self.attempts[question]))
        return [
            question
            for question in wanted
            if question[:2] == wanted[0][:2]
            and (question in self.exact) == (wanted[0] in self.exact)
        ]

    def is_known(self, regression: Regression, alarms: Iterable[Alarm]) -> bool:
        """Whether an alarm has been raised for it, perhaps under a wider range or older hashes."""
        for alarm in alarms:
            kind = "stopped" if alarm.kind == "failed" else alarm.kind
            if (alarm.case, kind) != (regression.case, regression.kind):
                continue
            if alarm.head == regression.head:
                return True
            if alarm.head in self.position:
                start = max(self.position.get(each.base, -1) for each in (alarm, regression))
                on_line = regression.base in self.position
                if on_line and start < min(self.position[e.head] for e in (alarm, regression)):
                    return True
            elif (
                alarm.base == regression.base
            ):  # force-pushed: known unless it is clearly worse now
                answers = self.attempts.get(
                    Question(regression.base, regression.head, regression.case)
                )
                least = answers[-1].low if answers else regression.ratio
                earlier = self.attempts.get(Question(alarm.base, alarm.head, alarm.case))
                most = (earlier and earlier[-1].high) or alarm.ratio
                if (least or 1) <= (most or 1) * CLEARLY_WORSE:
                    return True
        return False

    def _differ(self, base: str, head: str) -> bool:
        if base not in self.position:
            return True
        return self._changes[self.position[base]] != self._changes[self.position[head]]

    def _ask(self, question: Question) -> Confirmation | None:
        attempts = self.attempts[question]
        if attempts and (attempts[-1].verdict not in OPEN or worse(attempts[-1])):
            return attempts[-1]
        pending = self.wanted if len(attempts) < ATTEMPTS else self.undecided
        if question not in pending:
            pending.append(question)
        return None

    def _ask_with_no_clock(self, question: Question) -> Confirmation | None:
        """One answer is enough, since no noise is in it."""
        if attempts := self.attempts[question]:
            return attempts[-1]
        if question not in self.wanted:
            self.exact.add(question)
            self.wanted.append(question)
        return None

    def _between(self, base: str, head: str) -> Sequence[Commit]:
        return self.line[self.position.get(base, len(self.line)) + 1 : self.position[head]]

    def _from_stored(
        self, baseline: Baseline, head: str, kind: str, good: Callable[[float | None], bool]
    ) -> None:
        """No time is involved, so the stored values say where it began."""
        base = baseline.commit
        for commit in reversed(self._between(base, head)):
            if baseline.case in (values := self.values.get(commit.hash, {})):
                if good(values[baseline.case]):
                    base = commit.hash
                    break
                head = commit.hash
        self.regressions.append(Regression(base, head, baseline.case, kind))

    def _narrow(self, question: Question, kind: str) -> None:
        base, head, case = question
        inner = [
            commit.hash
            for commit in self._between(base, head)
            if not commit.passed_over
            and self.values.get(commit.hash, {}).get(case, True) is not None
            and self.available(commit.hash)
        ]

        def ask(old: str, new: str) -> Confirmation | None:
            part = Question(old, new, case)
            if kind == "slower":
                self.exact.discard(part)
                return self._ask(part)
            return self._ask_with_no_clock(part)

        search = Search[Confirmation](
            ask,
            lambda answer: kind in worse(answer),
            lambda half, whole: kind == "slower" and (half.high or 0) >= (whole.low or 0),
        )
        for span in search.narrow(Span([base, *inner, head], self.attempts[question][-1])):
            commits, answer = span.commits, span.answer
            ratio = answer.ratio if kind == "slower" else None
            self.regressions.append(Regression(commits[0], commits[-1], case, kind, ratio))
