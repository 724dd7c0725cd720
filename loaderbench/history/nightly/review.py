"""What got worse since each case's baseline, and which comparisons are still wanted to say so.

Nothing here measures or writes, so a run that starts again comes to the same conclusions.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from loaderbench.cases import Case
from loaderbench.gate.bisection import Search, Span
from loaderbench.history import coverage
from loaderbench.history.entries import Baseline, Commit, Confirmation, ReportedFinding
from loaderbench.history.nightly.measure import Values
from loaderbench.history.steps import MEMORY_STEP

# After a force-push, a slowdown alarms again only if its ratio is this many times the known one.
# The same code is timed anew under its new hash, and noise alone must not repeat the alarm.
CLEARLY_WORSE = 1.2
ATTEMPTS = 2  # comparisons for one question: a second may escape the noise that spoilt the first
_DOUBTS = {"fixed": "it failed at its baseline", "failed": "it fails on both commits"}
# For each thing that the gate can find worse, the kind of alarm that it raises.
ALARMS = {
    "failure": "stopped",
    "output": "output changed",
    "memory": "more memory",
    "time": "slower",
}


class Question(NamedTuple):
    """A request to compare one case on two commits."""

    base: str
    head: str
    case: str


def worse(answer: Confirmation) -> list[str]:
    """Return the kinds of alarm that a comparison gives cause for."""
    if answer.worse is not None:
        return [ALARMS[kind] for kind in answer.worse]
    kinds = {"slower": answer.verdict == "slower", "output changed": answer.output_changed}
    return [kind for kind, found in kinds.items() if found]


def _is_open(answer: Confirmation) -> bool:
    """Whether a comparison left its question open, so that another attempt is worthwhile.

    A failure counts too: asv had numbers on both commits, so what kept the gate from them may pass.
    """
    return answer.verdict in ("inconclusive", "failed", "skipped") and not answer.is_skipped


def _is_below(limit: float, value: float | None) -> bool:
    return value is not None and value <= limit


class Review:
    """Works out, from stored values and comparisons, what got worse and what to compare next.

    `line` is the branch's commits, oldest first. `available` says whether the clone has a commit.
    Call `check`, and then read the attributes.
    """

    def __init__(
        self,
        line: Sequence[Commit],
        values: Values,
        confirmations: Iterable[Confirmation],
        available: Callable[[str], bool],
    ) -> None:
        self.line, self.values, self.available = line, values, available
        self.position = {commit.hash: index for index, commit in enumerate(line)}
        # For each commit, how many up to it changed the library. Equal counts mean equal code.
        self._changes = list(accumulate(not commit.passed_over for commit in line))
        self.attempts: dict[Question, list[Confirmation]] = defaultdict(list)
        for each in confirmations:
            self.attempts[Question(each.base, each.head, each.case)].append(each)
        self.wanted: list[Question] = []  # the most urgent first
        self.undecided: list[Question] = []  # tried as often as we will
        self.findings: list[ReportedFinding] = []  # what is worse than at the baselines
        self.exact: set[Question] = set()  # the questions that need no timing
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
        """Sort a scenario into one of the review's lists, and return its comparison, if any."""
        if not self._differ(baseline.commit, head):
            self._settle(case.name)
            return None
        answer = self._ask_with_no_clock(Question(baseline.commit, head, case.name))
        # One that newly fails keeps its baseline, as a benchmark does.
        if answer and not (answer.verdict == "failed" and worse(answer)):
            self._settle(case.name, answer)
        return answer

    def _check_benchmark(self, case: Case, baseline: Baseline, head: str) -> Confirmation | None:
        """Sort a benchmark into one of the review's lists, and return its comparison, if any."""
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
        """Let a case's baseline move to the head, and list it as checked, skipped or unchecked.

        Without an `answer` or a `doubt`, its stored values have checked it.
        """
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
        """Return the cases of which it is not known whether they got worse at `head`."""
        questions = (*self.wanted, *self.undecided)
        return sorted({question.case for question in questions if question.head == head})

    def next_comparison(self) -> list[Question]:
        """Return the most urgent question, with all that one run of the gate can answer beside it.

        They share its pair of commits, and either all need timing or none does.
        """
        if not self.wanted:
            return []
        wanted = sorted(self.wanted, key=lambda question: len(self.attempts[question]))
        first = wanted[0]
        return [
            question
            for question in wanted
            if (question.base, question.head) == (first.base, first.head)
            and (question in self.exact) == (first in self.exact)
        ]

    def is_known(self, finding: ReportedFinding, alarms: Iterable[ReportedFinding]) -> bool:
        """Whether one of the earlier `alarms` has reported this finding."""
        return any(self._covers(alarm, finding) for alarm in alarms)

    def _covers(self, alarm: ReportedFinding, finding: ReportedFinding) -> bool:
        """Whether an alarm told of this finding, perhaps with a wider range or older hashes."""
        kind = "stopped" if alarm.kind == "failed" else alarm.kind
        if (alarm.case, kind) != (finding.case, finding.kind):
            return False
        if alarm.head == finding.head:
            return True
        if alarm.head not in self.position:  # a force-push has replaced that commit
            return alarm.base == finding.base and not self._is_clearly_worse(finding, alarm)
        if finding.base not in self.position:
            return False
        later_base = max(self.position.get(alarm.base, -1), self.position[finding.base])
        earlier_head = min(self.position[alarm.head], self.position[finding.head])
        return later_base < earlier_head  # the two ranges overlap

    def _is_clearly_worse(self, finding: ReportedFinding, alarm: ReportedFinding) -> bool:
        """Whether the finding's interval lies well above that of an earlier alarm."""
        now = self.attempts.get(Question(finding.base, finding.head, finding.case))
        then = self.attempts.get(Question(alarm.base, alarm.head, alarm.case))
        least_now = now[-1].low if now else finding.ratio
        most_then = (then and then[-1].high) or alarm.ratio
        return (least_now or 1) > (most_then or 1) * CLEARLY_WORSE

    def _differ(self, base: str, head: str) -> bool:
        """Whether the library's code differs between two commits, or may do so."""
        if base not in self.position:
            return True
        return self._changes[self.position[base]] != self._changes[self.position[head]]

    def _ask(self, question: Question) -> Confirmation | None:
        """Return the comparison that settles a question, or list it as wanted or undecided."""
        attempts = self.attempts[question]
        if attempts and (not _is_open(attempts[-1]) or worse(attempts[-1])):
            return attempts[-1]
        pending = self.wanted if len(attempts) < ATTEMPTS else self.undecided
        if question not in pending:
            pending.append(question)
        return None

    def _ask_with_no_clock(self, question: Question) -> Confirmation | None:
        """Return the answer to a question that needs no timing, or list it as wanted.

        One attempt is enough, since such an answer has no noise.
        """
        if attempts := self.attempts[question]:
            return attempts[-1]
        if question not in self.wanted:
            self.exact.add(question)
            self.wanted.append(question)
        return None

    def _between(self, base: str, head: str) -> Sequence[Commit]:
        """Return the commits after `base` and before `head`, or none if `base` left the branch."""
        return self.line[self.position.get(base, len(self.line)) + 1 : self.position[head]]

    def _from_stored(
        self, baseline: Baseline, head: str, kind: str, good: Callable[[float | None], bool]
    ) -> None:
        """Add a finding at the commit where the case's stored values stopped being `good`."""
        base = baseline.commit
        for commit in reversed(self._between(base, head)):
            if baseline.case in (values := self.values.get(commit.hash, {})):
                if good(values[baseline.case]):
                    base = commit.hash
                    break
                head = commit.hash
        self.findings.append(ReportedFinding(base, head, baseline.case, kind))

    def _narrow(self, question: Question, kind: str) -> None:
        """Bisect a range in which a case got worse, and add a finding for each smallest part.

        The comparisons that the bisection still lacks are listed as wanted.
        """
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
            self.findings.append(ReportedFinding(commits[0], commits[-1], case, kind, ratio))
