"""Comparing two revisions: what the change reaches, then output, then work, and the clock last."""

import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from harness.errors import UserError
from harness.timing import paired
from loaderbench.cases import Case, check_patterns, matches
from loaderbench.gate.change import Change, Checkout, Part
from loaderbench.gate.evidence import Examiner, not_measured
from loaderbench.gate.instruments import profile, timing
from loaderbench.gate.instruments.exact import Evidence
from loaderbench.gate.instruments.profiler import TimeChange, changes
from loaderbench.gate.sequential import PairedTest, next_test
from loaderbench.gate.sides import Repository, Side, dependencies
from loaderbench.gate.suites import Listing, Suite
from loaderbench.gate.verdicts import Comparison, Verdict
from loaderbench.gate.worker import client, forks, server
from loaderbench.gate.worker.messages import Failure, Pair, Task
from loaderbench.progress import Progress, silent

THRESHOLD = 0.02
SECONDS_A_CASE = 6
LEAST_BUDGET, MOST_BUDGET = 60, 120  # by default
HINT = 1.5  # times the base's rough time, beyond which a case is timed early
ROUGHLY_SLOWER, RUNS_A_CHANGE = 0.05, 0.02  # weigh as much as counts that moved by these shares


def check(
    patterns: Sequence[str], budget: float | None = None, threshold: float = THRESHOLD
) -> None:
    check_patterns(patterns)
    if budget is not None and not 0 < budget < math.inf:
        raise UserError(f"the budget is {budget:g}. Give a number of seconds above 0.")
    if not 0 < threshold < math.inf:
        raise UserError("the threshold must be a number above 0. The default is 2 %.")


@contextmanager
def opened(
    repository: Repository,
    suite: Suite,
    progress: Progress = silent,
    cache_key: object = None,
    least_budget: float = LEAST_BUDGET,
) -> Iterator["Gate"]:
    """One worker for any number of comparisons: its imports take seconds.

    Evidence is kept between runs only with a `cache_key`, which must stand for all that it
    depends on beside the side's files.
    """
    if sys.platform != "linux":
        raise UserError("paired comparisons need Linux. Use `asv continuous` here.")
    progress("Starting the measuring process")
    with client.started(*repository.interpreter()) as worker:
        yield Gate(repository, suite, worker, progress, cache_key, least_budget)


@dataclass(frozen=True)
class Gate:
    repository: Repository
    suite: Suite
    worker: client.Worker
    progress: Progress = silent
    cache_key: object = None
    least_budget: float = LEAST_BUDGET
    listed: dict[str, Case] = field(default_factory=dict)  # the cases so far, by name
    broken: dict[str, str] = field(default_factory=dict)  # files that no side could import
    _open: dict[str | None, Side] = field(default_factory=dict)

    @contextmanager
    def sides(self, *revisions: str | None) -> Iterator[list[Side]]:
        """Lay these revisions out. Within `with`, all that needs one of them uses the same side."""
        with ExitStack() as closing:
            for revision in revisions:
                if revision not in self._open:
                    self.progress(f"Preparing {revision[:8] if revision else 'the working tree'}")
                    self._open[revision] = closing.enter_context(self.repository.side(revision))
                    closing.callback(self._open.pop, revision)
            yield [self._open[revision] for revision in revisions]

    def cases(
        self,
        patterns: Sequence[str],
        controls: bool = False,
        revisions: Sequence[str | None] = (),
    ) -> list[str]:
        """The names of the cases that match, among those of any of these revisions."""
        revisions = revisions or [self.repository.default_revision]
        found = [case for case in self._list(revisions, patterns) if matches(case.name, patterns)]
        if names := [case.name for case in found if controls or not case.is_control]:
            return names
        shown = " or ".join(map(repr, patterns))
        if found:
            raise UserError(
                f"{shown} matches only controls, which never call the library. "
                "To compare them all the same, add --controls."
            )
        every = self._list(revisions)
        groups = dict.fromkeys(case.group for case in every if not case.is_control)
        message = f"no case matches {shown}. Try one of: {', '.join(groups)}"
        raise UserError("\n".join([message if every else "there is no case.", *self.unimported]))

    @property
    def unimported(self) -> list[str]:
        """A sentence for each benchmark file whose cases are not known."""
        return [f"{file} cannot be imported: {reason}" for file, reason in self.broken.items()]

    def _list(self, revisions: Sequence[str | None], patterns: Sequence[str] = ()) -> list[Case]:
        with self.sides(*revisions) as sides:
            self.progress("Listing the cases")
            tasks = [Task(self.suite, side) for side in sides]
            replies = self.worker.call(server.listings, tasks, patterns)
        listings = [reply for reply in replies if isinstance(reply, Listing)]
        for reply in replies:
            if isinstance(reply, Failure) and (reply.for_user or not listings):
                raise UserError(reply.for_user or f"the cases cannot be listed: {reply.reason}.")
        found: dict[str, Case] = {}
        for listing in reversed(listings):  # head has the say on a benchmark's parameters
            known = {case.benchmark for case in found.values()}
            found |= {case.name: case for case in listing.cases if case.benchmark not in known}
        self.listed.update(found)
        self.broken.clear()
        for file, reason in listings[-1].broken.items():
            if all(file in listing.broken for listing in listings):
                self.broken[file] = reason
        return list(found.values())

    def _named(self, names: Sequence[str], revisions: Sequence[str | None]) -> list[Case]:
        if not self.listed.keys() >= set(names):
            self._list(revisions)
        return [self.listed.get(name, Case(name)) for name in names]

    def compare(
        self,
        base: str,
        head: str | None,
        names: Sequence[str],
        budget: float | None = None,
        threshold: float = THRESHOLD,
        *,
        explain: bool = True,
        timing: bool = True,
        everything: bool = False,
        added: Pair[float] | None = None,
    ) -> Comparison:
        """With no `head`, the working tree. `budget` is seconds of timing.

        `everything` times the cases that the change does not reach too. For calibration, `added`
        slows head by a share: in one process, and with workers.
        """
        with self.sides(base, head) as (old, new):
            cases, sides = self._named(names, [base, head]), (old, new)
            change = Change(Checkout(old), Checkout(new))
            verdicts, evidence, gaps = self._examine(change, cases, sides)
            gaps += dependencies.hidden(old.folder, new.folder)

            def is_timed(case: Case) -> bool:
                verdict = verdicts[case.name]
                asked_for = verdict.verdict == "same" and (everything or case.is_control)
                return case.timed and (verdict.checked or asked_for)

            timed = list(filter(is_timed, cases))
            error, spent = paired.error_rate(len(timed) or 1), 0.0
            tests = [PairedTest(case.name, error, threshold) for case in timed]
            _steer(tests, verdicts, evidence, change)
            if timing and tests:
                usual = min(max(self.least_budget, SECONDS_A_CASE * len(tests)), MOST_BUDGET)
                spent = self._time(tests, sides, budget or usual, added)
            for test in tests:
                verdict = test.result(verdicts[test.name])
                if not timing:
                    reason = verdicts[test.name].reason or "it was not timed"
                    verdict = replace(verdict, reason=reason)
                verdicts[test.name] = self._explained(verdict, sides) if explain else verdict
            self.worker.call(forks.reap)
        found = tuple(replace(verdicts[case.name], revision=case.revision) for case in cases)
        gaps = [*self.unimported, *gaps]
        return Comparison(base, head, threshold, 1 - error, spent, found, tuple(gaps))

    def time(self, base: str, head: str, name: str, budget: float, threshold: float) -> Verdict:
        """The clock alone, for a case whose exact evidence is known."""
        test = PairedTest(name, paired.error_rate(1), threshold)
        with self.sides(base, head) as (old, new):
            [case] = self._named([name], [base, head])
            self._time([test], (old, new), budget, None)
            self.worker.call(forks.reap)
        return replace(test.result(), revision=case.revision)

    def tasks(self, name: str, sides: Pair[Side]) -> Pair[Task]:
        case = self.listed.get(name, Case(name))
        return Task(self.suite, sides[0], case), Task(self.suite, sides[1], case)

    def _examine(
        self, change: Change, cases: Sequence[Case], sides: Pair[Side]
    ) -> tuple[dict[str, Verdict], dict[str, Pair[Evidence]], list[str]]:
        """Each case's verdict with no clock, the evidence on those reached, and what is left."""
        verdicts = {case.name: Verdict(case.name, "same", reached=False) for case in cases}
        if not (change or sides[0].error or sides[1].error):
            return verdicts, {}, []
        examiner = Examiner(self.suite, self.worker, self.progress, self.cache_key)
        base = examiner.evidence(change.base, cases, "the base")
        reached = {name for name in verdicts if sides[1].error or change.reached(base[name].trace)}
        # What stopped a case on the base may be something that no trace shows, as it is absent.
        wanted = [case for case in cases if case.name in reached or base[case.name].failure]
        worked = [case.name for case in wanted if not base[case.name].failure]
        head = examiner.evidence(change.head, wanted, "head", worked)
        for name in (case.name for case in wanted):
            old, new = base[name].failure, head[name].failure
            if name in reached or not new or not old or old.outcome != new.outcome:
                verdicts[name] = examiner.judge(self.tasks(name, sides), (base[name], head[name]))
            else:
                verdicts[name] = replace(not_measured(name, old, new), reached=False)
        ran = [case.name for case in wanted if verdicts[case.name].settled]
        gaps = list(change.not_covered([base[n].trace for n in ran], [head[n].trace for n in ran]))
        for name, verdict in verdicts.items():
            if verdict.reached and not verdict.settled and base[name].failure != head[name].failure:
                gaps.append(f"{name}: {verdict.verdict}, {verdict.reason}")
            if verdict.not_comparable:
                what = f"{name}: its output for {verdict.not_comparable[0]}"
                gaps.append(f"{what} is not comparable, as {verdict.why_not_comparable}")
        return verdicts, {name: (base[name], head[name]) for name in ran}, gaps

    def _time(
        self,
        tests: Sequence[PairedTest],
        sides: Pair[Side],
        budget: float,
        added: Pair[float] | None,
    ) -> float:
        self.worker.call(forks.preload, self.suite.preloaded)
        spent = 0.0
        while test := next_test(tests, budget - spent):
            state = f"{sum(not test.open for test in tests)} of {len(tests)} cases"
            self.progress(f"Timing: {state} in {spent:.0f} of {budget:.0f} s. {test.name}")
            began, generation = time.perf_counter(), self.suite.generation()
            block = self.worker.call(timing.block, self.tasks(test.name, sides), added)
            # Generating data, on first use, is not what the budget is for.
            generated = self.suite.generation() != generation
            test.add(block, 0 if generated else time.perf_counter() - began)
            spent += test.costs[-1]
        return spent

    def _explained(self, verdict: Verdict, sides: Pair[Side]) -> Verdict:
        if verdict.verdict != "slower":
            return verdict
        self.progress(f"Profiling {verdict.name}")
        functions, stages = self.worker.call(profile.of_both, self.tasks(verdict.name, sides))
        stage = next(iter(_grown(*stages)), None)
        return replace(verdict, stage=stage, functions=_grown(*functions))


def _steer(
    tests: Sequence[PairedTest],
    verdicts: Mapping[str, Verdict],
    evidence: Mapping[str, Pair[Evidence]],
    change: Change,
) -> None:
    """Favour a case whose counts moved, and the cheapest one that runs each changed part."""
    known = [(test, *evidence[test.name]) for test in tests if test.name in evidence]
    for test, base, head in known:
        assert base.usage and head.usage
        slowest = max(base.usage.seconds, head.usage.seconds)
        test.expected = head.setup + 4 * slowest + timing.block_seconds(head.setup, slowest)
        moved = verdicts[test.name].work_moved().values()
        shares = [abs(new - old) / max(old, new) for old, new in moved]
        slower = head.usage.seconds > HINT * base.usage.seconds
        test.priority = max([*shares, ROUGHLY_SLOWER if slower else 0])
    seen: set[Part] = set()
    for test, base, _ in sorted(known, key=lambda each: each[0].expected):
        parts = change.reached(base.trace)
        if not parts <= seen:
            test.priority = max(test.priority, RUNS_A_CHANGE)
        seen |= parts


def _grown(before: Mapping[str, float], after: Mapping[str, float]) -> tuple[TimeChange, ...]:
    """Up to five, and none that grew by less than a tenth of the first."""
    every = changes(before, after, limit=len(before) + len(after))
    grown = [change for change in every if change.after > change.before][:5]
    growth = [change.after - change.before for change in grown]
    return tuple(grown[: sum(amount >= growth[0] / 10 for amount in growth)])
