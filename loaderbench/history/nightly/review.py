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
from loaderbench.history import coverage
from loaderbench.history.entries import Alarm, Baseline, Commit, Confirmation
from loaderbench.history.nightly.measure import Values
from loaderbench.history.steps import MEMORY_STEP

CLEARLY_WORSE = 1.2  # than a known alarm
ATTEMPTS = 2  # for one question
_DOUBTS = {"fixed": "it failed at its baseline", "failed": "it fails on both commits"}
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


def _is_open(answer: Confirmation) -> bool:
    """asv had numbers on both commits, so what kept the gate from them may pass."""
    return answer.verdict in ("inconclusive", "failed", "skipped") and not answer.is_skipped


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
        # A case with no open question ends in one of these four, unless it has stopped working.
        self.checked: list[str] = []
        self.skipped: list[str] = []  # by the suite itself
        self.unchecked: dict[str, str] = {}  # with the reason
        self.numberless: list[str] = []  # they gave no number at the baseline, and give none now
        self.settled: list[str] = []  # the cases whose baseline can move up to the head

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
            if behind and (case.is_scenario or case.name in self.values.get(head, {})):
                check = self._check_scenario if case.is_scenario else self._check_benchmark
                if answer := check(case, baseline, head):
                    question = Question(baseline.commit, head, case.name)
                    found += [(question, kind) for kind in worse(answer)]
        for question, kind in found:
            self._narrow(question, kind)

    def _check_scenario(self, case: Case, baseline: Baseline, head: str) -> Confirmation | None:
        """Give a scenario its state, and return the comparison that it rests on."""
        if not self._differ(baseline.commit, head):
            self._settle(case.name)
            return None
        answer = self._ask_with_no_clock(Question(baseline.commit, head, case.name))
        # One that newly fails keeps its baseline, as a benchmark does.
        if answer and not (answer.verdict == "failed" and worse(answer)):
            self._settle(case.name, answer)
        return answer

    def _check_benchmark(self, case: Case, baseline: Baseline, head: str) -> Confirmation | None:
        """Give a benchmark its state, and return the comparison that it rests on."""
        before, after = baseline.value, self.values[head][case.name]
        if after is None:  # the baseline stays where it last worked, to judge the repair by
            if before is None:
                self.numberless.append(case.name)
            else:
                self._from_stored(baseline, head, "stopped", lambda value: value is not None)
        elif case.is_check and after > 0 and not before:
            self._from_stored(baseline, head, "wrong", lambda value: not value)
            self._settle(case.name)
        elif before is None:
            self._settle(case.name, doubt="it gave no number at its baseline")
        elif case.is_check and after > before:
            self._settle(case.name, doubt=f"its error rose from {before:.3g} to {after:.3g}")
        elif coverage.has_grown(case, before, after):
            is_as_before = partial(_is_below, MEMORY_STEP * before)
            self._from_stored(baseline, head, "more memory", is_as_before)
            self._settle(case.name)
        elif coverage.needs_comparison(case, before, after) and self._differ(baseline.commit, head):
            question = Question(baseline.commit, head, case.name)
            if not (case.timed or case.quantity == "time"):
                self.exact.add(question)
            if answer := self._ask(question):
                # Where the suite keeps a size from the gate, its stored values were the check.
                is_stored = case.unit == "bytes" and answer.is_skipped
                self._settle(case.name, None if is_stored else answer)
            return answer
        else:
            self._settle(case.name)
        return None

    def _settle(self, name: str, answer: Confirmation | None = None, doubt: str = "") -> None:
        """Let a case's baseline move. With no answer or doubt, stored values have checked it."""
        self.settled.append(name)
        if answer and not worse(answer):
            doubt = answer.why_unchecked or _DOUBTS.get(answer.verdict, "")
        if doubt:
            self.unchecked[name] = doubt
        elif answer and answer.is_skipped:
            self.skipped.append(name)
        else:
            self.checked.append(name)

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
        if attempts and (not _is_open(attempts[-1]) or worse(attempts[-1])):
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
