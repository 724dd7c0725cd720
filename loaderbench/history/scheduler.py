"""The one place where the history asks the gate, and stores its verdicts.

`confirm` and `nightly` both use it. Each verdict is stored as it comes, so a run can be resumed.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from loaderbench import git
from loaderbench.cases import Case, matches
from loaderbench.gate import engine
from loaderbench.gate.answer import details
from loaderbench.gate.queue.comparing import SECONDS_A_CASE
from loaderbench.gate.verdicts import Verdict
from loaderbench.history import coverage, machine, series, steps
from loaderbench.history.entries import Commit, Confirmation, ExactEvidence
from loaderbench.history.series import History
from loaderbench.history.store import Store
from loaderbench.progress import Progress
from loaderbench.project import Project
from loaderbench.units import plural

BUDGETS = 45, 180  # seconds for a step at most, and for those that are still open then


@dataclass
class Scheduler:
    project: Project
    store: Store
    commits: Collection[str]  # those whose changes are to be settled
    patterns: Sequence[str]
    say: Progress
    deadline: float = math.inf
    examined: int = 0  # pairs of commits
    timed: list[Confirmation] = field(default_factory=list)
    asked: set[tuple[str, str]] = field(default_factory=set)  # the head and case of each verdict
    _history: History | None = None
    _gate: engine.Gate | None = None
    _closing: ExitStack = field(default_factory=ExitStack)

    @property
    def history(self) -> History:
        """The results are read once, and again only after `forget_results`."""
        if self._history is None:
            commits = self.store.read(Commit)
            self._history = series.load(self.store, commits, {commit.hash for commit in commits})
        return self._history

    def forget_results(self) -> None:
        self._history = None

    @contextmanager
    def comparing(self) -> Iterator[None]:
        """The gate starts when it is first needed. Its pages would count against asv's figures."""
        try:
            with self._closing:
                yield
        finally:
            self._gate = None

    @property
    def gate(self) -> engine.Gate:
        if self._gate is None:
            self._gate = self._closing.enter_context(self.project.gate())
        return self._gate

    def compare(
        self,
        base: str,
        head: str,
        names: Sequence[str],
        seconds: float = 0,
        threshold: float = 0.05,
    ) -> Sequence[Verdict]:
        """Compare, with so many `seconds` of timing, and store the exact evidence."""
        left_out = [name for name in names if name not in self._todays_cases]
        verdicts = [self._left_out(name) for name in left_out]
        if asked := [name for name in names if name not in left_out]:
            options = {"final": False, "timing": seconds > 0, "thorough": True}
            verdicts += self.gate.compare(base, head, asked, seconds, threshold, **options).cases
        self._store_evidence(base, head, verdicts)
        self.asked.update((head, name) for name in names)
        return verdicts

    def _left_out(self, name: str) -> Verdict:
        """The verdict on a case that has stored values, but that the gate does not list."""
        if unimported := self.gate.unimported:  # it may be in one of those files
            return Verdict(name, "failed", why_unchecked=unimported[0])
        revision = next((case.revision for case in self.history.merged if case.name == name), 1)
        return Verdict(
            name, "skipped", reason=coverage.LEFT_OUT, revision=revision, state="skipped"
        )

    def confirmation(self, base: str, head: str, verdict: Verdict) -> Confirmation:
        """A verdict in the form in which it is stored."""
        ratio, low, high = (x and round(x, 4) for x in (verdict.ratio, verdict.low, verdict.high))
        if verdict.verdict == "same" and not verdict.reached:
            ratio = low = high = 1.0
        return Confirmation(
            base=base,
            head=head,
            case=verdict.name,
            ratio=ratio,
            low=low,
            high=high,
            verdict=verdict.verdict,
            output_changed=verdict.output_changed,
            machine=self._machine,
            date=int(time.time()),
            revision=verdict.revision,
            worse=verdict.worse,
            why_unchecked=verdict.why_unchecked,
        )

    def add(self, confirmations: Iterable[Confirmation]) -> None:
        self.store.add(Confirmation, confirmations)
        self._read_verdicts()

    def settle(self, timing: bool = True, budget: float = math.inf) -> None:
        """Exact evidence on every pair of commits, then time for what is open, within `budget`."""
        with self.comparing():
            first = self.unexamined()
            self._examine(first)
            # That evidence may show a scenario that works again after some commits.
            later = self.unexamined().items() if first and self._scenarios else ()
            self._examine(
                {pair: names for pair, names in later if set(names) - set(first.get(pair, ()))}
            )
            self.deadline = min(self.deadline, time.monotonic() + budget)
            for seconds in BUDGETS if timing else ():
                for (base, head), step in self.untimed(seconds):
                    if time.monotonic() > self.deadline:
                        return
                    self._time(base, head, step, seconds)

    def _examine(self, pairs: Mapping[tuple[str, str], list[str]]) -> None:
        for (base, head), names in pairs.items():
            if time.monotonic() > self.deadline:
                return
            self.say(f"Checking {base[:8]} and {head[:8]}: {plural(len(names), 'case')}")
            self.compare(base, head, names)
            self.examined += 1

    def unexamined(self) -> dict[tuple[str, str], list[str]]:
        """The cases that lack exact evidence, by pair of commits, newest first."""
        wanted = defaultdict(list)
        code, known = self.history.code, steps.evidence(self.history)
        for case, base, head, *values in coverage.stored_pairs(self.history):
            needed = coverage.needs_comparison(case, *values) or _went_wrong(case, *values)
            is_new = (code[base], code[head]) not in known[case.name]
            if needed and is_new and matches(case.name, self.patterns):
                wanted[base, code[head]].append(case.name)
        places = sorted({code[place] for place in self.history.measured_places})
        for name in self._scenarios:
            for span in _spans_of_a_scenario(places, known[name]):
                if matches(name, self.patterns) and span not in known[name]:
                    wanted[span].append(name)
        pairs = ((self._pair(*span), wanted[span]) for span in sorted(wanted, reverse=True))
        return {pair: names for pair, names in pairs if pair}

    def untimed(
        self, seconds: float = BUDGETS[-1]
    ) -> list[tuple[tuple[str, str], steps.StoredChange]]:
        """The open steps that have not had so long, the likeliest first."""
        wanted = [
            (pair, step)
            for step in steps.among(steps.changes(self.history))
            if step.status == "open"
            and matches(step.case.name, self.patterns)
            and (step.paired.budget if step.paired else 0) < seconds
            and (pair := self._pair(step.base, step.head))
        ]
        return sorted(wanted, key=lambda each: -_priority(each[1]))

    def _pair(self, base: int, head: int) -> tuple[str, str] | None:
        old, new = self.history.commits[base].hash, self.history.commits[head].hash
        return (old, new) if new in self.commits and self.has(old) else None

    def has(self, commit: str) -> bool:
        """Whether the clone has this commit, on a branch or not."""
        return commit in self._on_branches or bool(git.find(self.project.clone, commit))

    @cached_property
    def _on_branches(self) -> set[str]:
        return set(git.git(self.project.clone, "rev-list", "--all", "HEAD").split())

    @cached_property
    def _machine(self) -> str:
        return machine.describe(self.store)["machine"]

    @cached_property
    def _scenarios(self) -> list[str]:
        return [case.name for case in self.project.scenarios]

    @cached_property
    def _todays_cases(self) -> set[str]:
        return set(self.gate.cases([], controls=True))

    def _time(self, base: str, head: str, step: steps.StoredChange, seconds: float) -> None:
        if step.case.name not in self._todays_cases:
            return
        self.say(f"Timing {base[:8]} and {head[:8]}: {step.case.name}")
        seconds = min(seconds, max(self.deadline - time.monotonic(), SECONDS_A_CASE))
        verdict = self.gate.time(base, head, step.case.name, seconds, steps.STEP - 1)
        found = replace(self.confirmation(base, head, verdict), budget=round(seconds, 1))
        if exact := step.evidence:
            worse = *exact.worse, *verdict.worse
            found = replace(found, output_changed=exact.output_changed, worse=worse)
        self.add([found])
        self.timed.append(found)
        self.asked.add((head, step.case.name))

    def _store_evidence(self, base: str, head: str, verdicts: Iterable[Verdict]) -> None:
        """A benchmark that could not be checked is left out, so that it is tried again.

        asv got a number from it on both commits. Nothing says that a scenario should run there.
        """
        alike: dict[bytes, ExactEvidence] = {}
        now = int(time.time())
        for verdict in verdicts:
            is_scenario = verdict.name in self._scenarios
            is_skipped = verdict.state == "skipped"
            if not (verdict.settled or is_scenario or is_skipped):
                continue
            findings = details(verdict)
            if is_scenario and verdict.verdict == "fixed":
                findings.append(f"no longer fails. The error {verdict.reason}")
            counts = verdict.work_moved().items()
            moved = {key: (round(old, 1), round(new, 1)) for key, (old, new) in counts}
            entry = ExactEvidence(
                base=base,
                head=head,
                machine=self._machine,
                date=now,
                reached=verdict.reached,
                moved=moved if verdict.work else None,
                output_changed=verdict.output_changed,
                worse=tuple(kind for kind in verdict.worse if kind != "time"),
                findings=tuple(findings),
                revision=verdict.revision,
                of_scenarios=is_scenario,
                ran=verdict.verdict == "same" if is_scenario else not is_skipped,
                why_unchecked=verdict.why_unchecked,
            )
            earlier = alike.get(entry.line(), entry)
            alike[entry.line()] = replace(entry, cases=(*earlier.cases, verdict.name))
        self.store.add(ExactEvidence, alike.values())
        self._read_verdicts()

    def _read_verdicts(self) -> None:
        if self._history is not None:
            self._history = series.with_verdicts(self._history, self.store)


def _spans_of_a_scenario(
    places: Sequence[int], known: Mapping[steps.Span, ExactEvidence]
) -> Iterator[steps.Span]:
    """Each commit with the one before. A repair is also judged by the last commit that worked."""
    last_working = None
    for span in pairwise(places):
        yield span
        if not (exact := known.get(span)) or exact.ran:
            continue
        if "failure" in exact.worse:
            last_working = span[0]
        elif exact.findings and last_working is not None:  # which say that it no longer fails
            yield last_working, span[1]
            last_working = None


def _went_wrong(case: Case, before: float, after: float) -> bool:
    """The evidence then tells how it shows."""
    return case.is_check and before == 0 < after


def _priority(step: steps.StoredChange) -> float:
    """How far the counts moved, the stored times jumped and an earlier comparison leant."""
    counts = (abs(new - old) / max(old, new) for old, new in step.moved.values())
    clocks = step.shift or step.stored, step.paired and step.paired.ratio
    return max(counts, default=0) + sum(abs(math.log(ratio or 1)) for ratio in clocks)
