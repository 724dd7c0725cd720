"""The one place where the history asks the gate, and stores its verdicts.

`confirm` and `nightly` both use it. Each verdict is stored as it comes, so a run can be resumed.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from loaderbench import clock, git
from loaderbench.cases import Case, matches
from loaderbench.gate import auditing, engine
from loaderbench.gate.answer import details
from loaderbench.gate.queue.timer import SECONDS_A_CASE
from loaderbench.gate.suites.calling import THE_CALL
from loaderbench.gate.verdicts import Verdict
from loaderbench.history import checks, coverage, machine, series, steps
from loaderbench.history.entries import CheckResults, Commit, Confirmation, ExactEvidence
from loaderbench.history.series import History
from loaderbench.history.store import Store
from loaderbench.progress import Progress
from loaderbench.project import Project
from loaderbench.units import plural

FIRST_BUDGET = 45  # seconds to time an open step at most, so that every step soon has its turn
SECOND_BUDGET = (
    180  # seconds for a step that is still open then. Four times as long halves the noise
)


@dataclass
class Scheduler:
    """Runs the comparisons that a stored history lacks, and stores their verdicts."""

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
        """The stored history. It is read once, and again only after `forget_results`."""
        if self._history is None:
            commits = self.store.read(Commit)
            self._history = series.load(self.store, commits, {commit.hash for commit in commits})
        return self._history

    def forget_results(self) -> None:
        self._history = None

    @contextmanager
    def comparing(self) -> Iterator[None]:
        """Let the gate start within this block when it is first needed, and stop it at the end.

        It must not run while asv measures, or its memory would count in asv's figures.
        """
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
        """Compare cases on two commits, store the exact evidence, and return the verdicts.

        `seconds` is the time for timing them. With 0, only output, counts and memory are compared.
        """
        left_out = [name for name in names if name not in self._todays_cases]
        verdicts = [self._left_out(name) for name in left_out]
        if asked := [name for name in names if name not in left_out]:
            options = {"final": False, "timing": seconds > 0, "thorough": True}
            compared = self.gate.compare(base, head, asked, seconds, threshold, **options)
            verdicts += map(_with_its_value_in_doubt, compared.cases)
        self._store_evidence(base, head, verdicts)
        self.asked.update((head, name) for name in names)
        return verdicts

    def _left_out(self, name: str) -> Verdict:
        """Return a verdict on a case that has stored values, but that the gate does not list."""
        if unimported := self.gate.unimported:  # it may be in one of those files
            return Verdict(name, "failed", why_unchecked=unimported[0])
        revision = next((case.revision for case in self.history.merged if case.name == name), 1)
        return Verdict(
            name, "skipped", reason=coverage.LEFT_OUT, revision=revision, state="skipped"
        )

    def confirmation(self, base: str, head: str, verdict: Verdict) -> Confirmation:
        """Return a verdict in the form in which it is stored."""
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
            date=int(clock.date()),
            revision=verdict.revision,
            worse=verdict.worse,
            why_unchecked=verdict.why_unchecked,
        )

    def add(self, confirmations: Iterable[Confirmation]) -> None:
        """Store these verdicts, and bring `history` up to date with them."""
        self.store.add(Confirmation, confirmations)
        self._read_verdicts()

    def settle(self, timing: bool = True, budget: float = math.inf) -> None:
        """Get exact evidence on each pair of commits, then time open steps for `budget` seconds."""
        with self.comparing():
            first = self.unexamined()
            self._examine(first)
            # That evidence may show a scenario that works again after some commits.
            if first and self._scenarios:
                later = self.unexamined().items()
                new = {
                    pair: names for pair, names in later if set(names) - set(first.get(pair, ()))
                }
                self._examine(new)
            self._follow_checks()
            self.deadline = min(self.deadline, clock.monotonic() + budget)
            for seconds in (FIRST_BUDGET, SECOND_BUDGET) if timing else ():
                for (base, head), step in self.untimed(seconds):
                    if clock.monotonic() > self.deadline:
                        return
                    self._time(base, head, step, seconds)

    def _examine(self, pairs: Mapping[tuple[str, str], list[str]]) -> None:
        """Compare the named cases on each pair of commits without timing, until the deadline."""
        for (base, head), names in pairs.items():
            if clock.monotonic() > self.deadline:
                return
            self.say(f"Checking {base[:8]} and {head[:8]}: {plural(len(names), 'case')}")
            self.compare(base, head, names)
            self.examined += 1

    def _follow_checks(self) -> None:
        """Run the checks of each case that had a fault or a fix, at the commits that lack them."""
        history = self.history
        known, done = steps.evidence(history), checks.stored(history)
        with ExitStack() as sides:  # which stay laid out for the next case
            for case in (*history.merged, *history.scenarios):
                if case.is_check or not matches(case.name, self.patterns):
                    continue
                results = checks.results_of(history, case)
                places = checks.lacking(results, known[case.name], done.get(case.name, {}))
                commits = list(filter(self.has, (history.commits[place].hash for place in places)))
                if clock.monotonic() > self.deadline:
                    break
                if set(commits) & set(self.commits) and case.name in self._todays_cases:
                    self.say(
                        f"Following the checks of {case.name}: {plural(len(commits), 'commit')}"
                    )
                    laid_out = sides.enter_context(self.gate.sides(*commits))
                    outcomes = auditing.outcomes(self.gate, case.name, laid_out)
                    runs = dict(zip(commits, outcomes, strict=True))
                    self.store.add(CheckResults, [checks.to_store(case, runs, int(clock.date()))])
        self._read_verdicts()

    def unexamined(self) -> dict[tuple[str, str], list[str]]:
        """Return the cases that lack exact evidence, by pair of commits, newest first."""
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
        self, seconds: float = SECOND_BUDGET
    ) -> list[tuple[tuple[str, str], steps.StoredChange]]:
        """Return the unconfirmed steps that were timed for less than `seconds`, by priority.

        Each comes with the hashes of its two commits.
        """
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
        """Return the hashes at two places, or None if those commits are not to be compared."""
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
        """The names of all cases that the gate lists in the suite as it is now."""
        return set(self.gate.cases([], controls=True))

    def _time(self, base: str, head: str, step: steps.StoredChange, seconds: float) -> None:
        """Time one open step for at most `seconds`, and store the verdict."""
        if step.case.name not in self._todays_cases:
            return
        self.say(f"Timing {base[:8]} and {head[:8]}: {step.case.name}")
        seconds = min(seconds, max(self.deadline - clock.monotonic(), SECONDS_A_CASE))
        [verdict] = self.gate.compare(
            base, head, [step.case.name], seconds, steps.STEP - 1, examining=False, final=False
        ).cases
        verdict = replace(verdict, why_unchecked="")  # an unclear time is stored as inconclusive
        found = replace(self.confirmation(base, head, verdict), budget=round(seconds, 1))
        if exact := step.evidence:
            worse = *exact.worse, *verdict.worse
            found = replace(found, output_changed=exact.output_changed, worse=worse)
        self.add([found])
        self.timed.append(found)
        self.asked.add((head, step.case.name))

    def _store_evidence(self, base: str, head: str, verdicts: Iterable[Verdict]) -> None:
        """Store what the verdicts say of reach, counts, output and memory. Equal ones share a line.

        A benchmark that could not be checked is left out, so that it is tried again: asv got a
        number from it on both commits. A scenario is always stored, since nothing says that it
        should run there.
        """
        alike: dict[bytes, ExactEvidence] = {}
        now = int(clock.date())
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
        """Bring the verdicts in `history` up to date, without reading its results again."""
        if self._history is not None:
            self._history = series.with_verdicts(self._history, self.store)


def _spans_of_a_scenario(
    places: Sequence[int], known: Mapping[steps.Span, ExactEvidence]
) -> Iterator[steps.Span]:
    """Yield the pairs of commits on which to compare a scenario.

    Each commit is paired with the one before it. One that repairs the scenario is also paired with
    the last commit on which it worked.
    """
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
    """Whether a check began to find an error. A comparison then tells how that error shows."""
    return case.is_check and before == 0 < after


def _priority(step: steps.StoredChange) -> float:
    """Score how likely an open step is to be real, so that the likeliest is timed first.

    The score adds up the relative changes of its counts, its stored times and any paired timing.
    """
    counts = (abs(new - old) / max(old, new) for old, new in step.moved.values())
    ratios = step.shift or step.stored, step.paired and step.paired.ratio
    return max(counts, default=0) + sum(abs(math.log(ratio or 1)) for ratio in ratios)


def _with_its_value_in_doubt(verdict: Verdict) -> Verdict:
    """Count a case as unchecked if its tracked value was left out, since the history is of that."""
    if THE_CALL not in verdict.not_comparable or verdict.why_unchecked or verdict.worse:
        return verdict
    why = f"its value is not comparable, as {verdict.why_not_comparable}"
    return replace(verdict, why_unchecked=why)
