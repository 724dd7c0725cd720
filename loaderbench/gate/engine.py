"""Comparing two revisions: what the change reaches, then output, then work, and the clock last."""

import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from harness.errors import UserError
from harness.process import installed_packages
from harness.timing import paired
from loaderbench.cases import Case, check_patterns, matches
from loaderbench.gate import gaps
from loaderbench.gate.cache import EvidenceCache
from loaderbench.gate.change import Part
from loaderbench.gate.evidence import Examination, Examiner
from loaderbench.gate.gaps import Gap
from loaderbench.gate.instruments import epochs, profile, timing
from loaderbench.gate.instruments.profiler import TimeChange, changes
from loaderbench.gate.sequential import PairedTest, next_test
from loaderbench.gate.sides import Repository, Side, export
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

    Evidence is kept between runs only with a `cache_key`, which must stand for the suite's
    code and data.
    """
    if sys.platform != "linux":
        raise UserError("paired comparisons need Linux. Use `asv continuous` here.")
    progress("Starting the measuring process")
    python, environment = repository.interpreter()
    with client.started(python, environment) as worker:
        cache = None
        if cache_key:
            cache = EvidenceCache((cache_key, worker.call(installed_packages)), environment)
        yield Gate(repository, suite, worker, progress, cache, least_budget)


@dataclass(frozen=True)
class Gate:
    repository: Repository
    suite: Suite
    worker: client.Worker
    progress: Progress = silent
    cache: EvidenceCache | None = None
    least_budget: float = LEAST_BUDGET
    listed: dict[str, Case] = field(default_factory=dict)  # the cases so far, by name
    broken: dict[str, str] = field(default_factory=dict)  # files that no side could import
    _open: dict[str | None, Side] = field(default_factory=dict)

    @contextmanager
    def sides(self, *revisions: str | None) -> Iterator[list[Side]]:
        """Lay these revisions out. Within `with`, all that needs one of them uses the same side.

        The working tree's new files are part of its change. To two commits they are data.
        """
        with ExitStack() as closing:
            for revision in revisions:
                if revision not in self._open:
                    self.progress(f"Preparing {revision[:8] if revision else 'the working tree'}")
                    self._open[revision] = closing.enter_context(
                        self.repository.side(revision, None not in revisions)
                    )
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
        with self.sides(base, head) as (old, new), ExitStack() as closing:
            export.require_the_same_absent(old, new)
            cases, sides = self._named(names, [base, head]), (old, new)
            seconds = (budget or MOST_BUDGET) / 2
            examiner = Examiner(self.suite, self.worker, self.progress, self.cache, seconds)
            found = examiner.examine(cases, sides)
            left = [Gap(sentence, "It must be importable") for sentence in self.unimported]
            if head is None and old.withheld and _only_head_runs(found):
                sides = closing.enter_context(self.repository.side(base, True)), new
                again = examiner.examine(cases, sides)
                if _only_head_runs(again) < _only_head_runs(found):
                    found = again
                    left.append(gaps.of_new_files(old.withheld))
                else:
                    sides = old, new
            verdicts = dict(found.verdicts)
            left += gaps.of_the_code(found.change, verdicts.values(), found.evidence)
            for name, verdict in verdicts.items():
                left += gaps.of_a_case(verdict, found.evidence.get(name))

            def is_timed(case: Case) -> bool:
                verdict = verdicts[case.name]
                asked_for = verdict.verdict == "same" and (everything or case.is_control)
                return case.timed and (verdict.checked or asked_for)

            timed = list(filter(is_timed, cases))
            error, spent = paired.error_rate(len(timed) or 1), 0.0
            tests = [PairedTest(case.name, error, threshold) for case in timed]
            if timing and tests:
                _steer(tests, found)
                two_epochs = _two_epochs(found)
                wanted = max(SECONDS_A_CASE * len(tests), epochs.LEAST_BLOCKS * two_epochs)
                usual = min(max(self.least_budget, wanted), MOST_BUDGET)
                spent = self._time(tests, sides, budget or usual, added, two_epochs)
            for test in tests:
                verdict = test.result(verdicts[test.name])
                if not timing:
                    reason = verdicts[test.name].reason or "it was not timed"
                    verdict = replace(verdict, reason=reason)
                verdicts[test.name] = self._explained(verdict, sides) if explain else verdict
            self.worker.call(forks.reap)
        return Comparison(
            base=base,
            head=head,
            threshold=threshold,
            confidence=1 - error,
            seconds=spent,
            cases=tuple(replace(verdicts[case.name], revision=case.revision) for case in cases),
            not_covered=tuple(gap.what for gap in left),
            remedies=tuple(dict.fromkeys(gap.remedy for gap in left if gap.remedy)),
            of_a_loader=any(case.is_loader for case in cases),
        )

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

    def _time(
        self,
        tests: Sequence[PairedTest],
        sides: Pair[Side],
        budget: float,
        added: Pair[float] | None,
        two_epochs: float = 0,
    ) -> float:
        self.worker.call(forks.preload, self.suite.preloaded)
        spent = 0.0
        while test := next_test(tests, budget - spent):
            state = f"{sum(not test.open for test in tests)} of {len(tests)} cases"
            self.progress(f"Timing: {state} in {spent:.0f} of {budget:.0f} s. {test.name}")
            began, generation = time.perf_counter(), self.suite.generation()
            tasks = self.tasks(test.name, sides)
            if tasks[0].case.is_loader:
                tasks = replace(tasks[0], seconds=budget), replace(tasks[1], seconds=budget)
                block = self.worker.call(epochs.block, tasks, two_epochs, budget)
                if isinstance(block, timing.Block) and block.first_epoch:
                    two_epochs = sum(block.first_epoch + block.seconds)
            else:
                block = self.worker.call(timing.block, tasks, added)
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
        before, after = (sum(times.values()) for times in functions)
        if verdict.time_seen and verdict.ratio and after < before * (3 + verdict.ratio) / 4:
            return verdict  # the profile is of a few batches, and the cause lies elsewhere
        stage = next(iter(_grown(*stages)), None)
        return replace(verdict, stage=stage, functions=_grown(*functions))


def _only_head_runs(found: Examination) -> set[str]:
    return {
        name for name, (base, head) in found.evidence.items() if base.failure and not head.failure
    }


def _two_epochs(found: Examination) -> float:
    """About the seconds that both sides take for them, if the case is a user's loader."""
    readings = (side.reading for pair in found.evidence.values() for side in pair)
    return sum(one.seconds / (one.extent.seen.share or 1) for one in readings if one and one.extent)


def _steer(tests: Sequence[PairedTest], found: Examination) -> None:
    """Favour a case whose counts moved, and the cheapest one that runs each changed part."""
    verdicts, change = found.verdicts, found.change
    known = [(test, *found.evidence[test.name]) for test in tests if verdicts[test.name].checked]
    for test, base, head in known:
        assert base.usage and head.usage
        slowest = max(base.usage.seconds, head.usage.seconds)
        test.expected = (
            0
            if base.reading
            else head.setup + 4 * slowest + timing.block_seconds(head.setup, slowest)
        )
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
