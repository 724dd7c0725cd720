"""The gate: one worker, the sides that it has laid out, and the comparisons between them."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from loaderbench.cases import Case, check_patterns, matches
from loaderbench.errors import UserError
from loaderbench.folders import scratch_folder
from loaderbench.gate.answer import gaps, package_gaps, states
from loaderbench.gate.answer.states import Gap
from loaderbench.gate.change import Change, Checkout, edited_tests
from loaderbench.gate.change.plan import Plan
from loaderbench.gate.change.planner import plan_of
from loaderbench.gate.instruments.instrument import Evidence
from loaderbench.gate.queue import listing
from loaderbench.gate.queue.cache import EvidenceCache
from loaderbench.gate.queue.comparing import Comparing
from loaderbench.gate.queue.evidence import instruments_for
from loaderbench.gate.queue.examining import stages_of_one_run
from loaderbench.gate.queue.jobs import Job, Jobs
from loaderbench.gate.queue.options import LEAST_BUDGET, THRESHOLD, Options
from loaderbench.gate.queue.testing import ComparingTests
from loaderbench.gate.sides import Repository, Side, declarations, export
from loaderbench.gate.sides.layout import Layout, Wanted, revision_of
from loaderbench.gate.suites import Listing, Suite
from loaderbench.gate.suites.pytest_suite import PytestSuite
from loaderbench.gate.verdicts import Comparison
from loaderbench.gate.worker import client, pool, server, sharing
from loaderbench.gate.worker.messages import Pair, Task
from loaderbench.process import installed_versions
from loaderbench.progress import Progress, silent


def check(
    patterns: Sequence[str], budget: float | None = None, threshold: float = THRESHOLD
) -> None:
    """Refuse patterns, a budget or a threshold that no comparison could use."""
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
    tests: PytestSuite | None = None,
) -> Iterator["Gate"]:
    """Start a gate. Its one worker serves any number of comparisons, as its imports take seconds.

    Evidence is kept between runs only with a `cache_key`, which must stand for the suite's code and
    data.
    """
    if sys.platform != "linux":
        raise UserError("paired comparisons need Linux. Use `asv continuous` here.")
    progress("Starting the measuring process")
    python, environment = repository.interpreter()
    with client.started(python, environment, progress=progress) as worker:
        cache = None
        if cache_key:
            installed = sorted(worker.call(installed_versions).items())
            cache = EvidenceCache((cache_key, installed), environment)
        yield Gate(repository, suite, worker, progress, cache, least_budget, tests)


@dataclass
class Gate:
    """Lists a suite's cases, and compares them between any two revisions of a repository."""

    repository: Repository
    suite: Suite
    worker: client.Worker
    progress: Progress = silent
    cache: EvidenceCache | None = None
    least_budget: float = LEAST_BUDGET
    tests: PytestSuite | None = None  # beside the suite, for the code that it does not cover
    listed: dict[str, Case] = field(default_factory=dict)  # the cases so far, by name
    latest: Listing = Listing()  # what the suite gave when it was last asked
    # Gives the answer of the comparison that is under way, given why that is cut short.
    so_far: Callable[[str], Comparison] | None = None

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.repository, lambda: self.worker.call(installed_versions), self.progress)

    def sides(self, *wanted: Wanted) -> AbstractContextManager[list[Side]]:
        """Lay these sides out. Within `with`, all that needs one of them uses the same."""
        return self.layout.sides(*wanted)

    def cases(
        self,
        patterns: Sequence[str],
        controls: bool = False,
        revisions: Sequence[Wanted] = (),
    ) -> list[str]:
        """Return the names of the cases that match, among those of any of these revisions."""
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
        broken = self.latest.broken
        return [f"{file} cannot be imported: {reason}" for file, reason in broken.items()]

    def _list(self, revisions: Sequence[Wanted], patterns: Sequence[str] = ()) -> list[Case]:
        """List the cases that these revisions have, and remember them."""
        with self.sides(*revisions) as sides:
            self.progress("Listing the cases")

            def list_sides(suite: Suite, sides: Sequence[Side], blank: Case) -> listing.Replies:
                tasks = [Task(suite, side, blank) for side in sides]
                return self.worker.call(server.listings, tasks, patterns)

            self.latest = Listing()
            if not isinstance(self.suite, PytestSuite):
                of_the_suite = partial(list_sides, self.suite, sides)
                self.latest = listing.of_all(self.suite.combinations, of_the_suite)
            if tests := self._tests:
                found = listing.of_the_last(sides, lambda one: list_sides(tests, [one], Case("")))
                cases, heavy = self.latest.cases + found.cases, self.latest.heavy + found.heavy
                self.latest = replace(self.latest, cases=cases, heavy=heavy)
        self.listed.update({case.name: case for case in self.latest.cases})
        return list(self.latest.cases)

    @property
    def _tests(self) -> PytestSuite | None:
        """The suite of the project's tests, with the files in which it has found any."""
        tests = self.suite if isinstance(self.suite, PytestSuite) else self.tests
        files = frozenset(
            case.module for case in self.listed.values() if case.is_test and case.timed
        )
        return tests and replace(tests, modules=files)

    def _named(self, names: Sequence[str], revisions: Sequence[Wanted]) -> list[Case]:
        """Return the cases of these names. The suite is asked only if one is not known yet."""
        if not self.listed.keys() >= set(names):
            self._list(revisions)
        return [self.listed.get(name, Case(name)) for name in names]

    def compare(
        self,
        base: Wanted,
        head: Wanted,
        names: Sequence[str],
        budget: float | None = None,
        threshold: float = THRESHOLD,
        **more: Any,
    ) -> Comparison:
        """Compare the named cases between two sides, and decide whether head is safe to merge.

        `budget` is the seconds for timing, and `threshold` the share by which a case must be slower
        to count. `more` are the other fields of `Options`.
        """
        options = Options(budget, threshold, least_budget=self.least_budget, **more)
        with self.sides(base, head) as (old, new), ExitStack() as closing:
            if options.examining:
                export.require_the_same_absent(old, new)
            cases = self._named(names, [base, head])
            if not (old.upgrades or new.upgrades or self.suite.preloaded):
                self.worker.call(sharing.share, self.latest.heavy, {*old.packages, *new.packages})
            left = [Gap(sentence, "It must be importable") for sentence in self.unimported]
            left += package_gaps.of_declarations(old, new, self.layout) if options.examining else ()
            result = partial(self._result, base, head, options, names, left)
            tests = [case for case in cases if case.is_test]
            cases = [case for case in cases if not case.is_test]
            run = self._comparing((old, new), cases, options, closing)
            self.so_far = partial(result, [run])
            run.run()
            # The base may fail only for want of data that is new in the working tree.
            if revision_of(head) is None and old.withheld and run.examiner.only_head_runs:
                with_new_files = closing.enter_context(self.layout.side(base, new_files=True))
                again = self._comparing((with_new_files, new), cases, options, closing)
                again.run()
                if again.examiner.only_head_runs < run.examiner.only_head_runs:
                    run = again
                    left.append(gaps.of_new_files(old.withheld))
            runs = [run] if cases or not tests else []
            if tests and (not cases or (run.uncovered() and not run.is_blocked)):
                runs.append(self._testing(base, head, run, tests, options, closing))
                self.so_far = partial(result, runs)
                runs[-1].run()
            self.worker.call(pool.clear)
            return result(runs, "")

    def _testing(
        self,
        base: Wanted,
        head: Wanted,
        run: Comparing,
        tests: Sequence[Case],
        options: Options,
        closing: ExitStack,
    ) -> ComparingTests:
        """Return a comparison of tests, with the change and the probes of the benchmarks' `run`."""
        suite, change, plan = self._tests, run.examiner.change, run.examiner.plan
        assert suite
        edits, old = change, change.base.side
        if old.only_package:
            sides = (replace(one.side, only_package="") for one in (change.base, change.head))
            edits = Change(*map(Checkout, sides))
        if files := [file for file in edits.files if suite.owns(file)]:
            old = closing.enter_context(self.layout.side(base, revision_of(head) is not None))
            edited_tests.copy_files(files, change.head.side, old)
        folder = closing.enter_context(scratch_folder())
        return ComparingTests(
            old, edits, suite, self.worker, None, change, plan, folder, tests, options
        )

    def _comparing(
        self, sides: Pair[Side], cases: Sequence[Case], options: Options, closing: ExitStack
    ) -> Comparing:
        """Work out where the change's probes go, and return a comparison that is ready to run."""
        self.progress("Reading the change")
        change = Change(Checkout(sides[0]), Checkout(sides[1]))
        suites = [suite for suite in (self.suite, self._tests) if suite]
        callers = {
            one
            for one in change.files
            if any(suite.caller_name(sides[1], str(sides[1].folder / one)) for suite in suites)
        }
        plan = (
            plan_of(change, declarations.changed_files(*sides) | callers)
            if options.examining
            else Plan()
        )
        folder = closing.enter_context(scratch_folder())
        return Comparing(self.suite, self.worker, self.cache, change, plan, folder, cases, options)

    def _result(
        self,
        base: Wanted,
        head: Wanted,
        options: Options,
        names: Sequence[str],
        left: Sequence[Gap],
        runs: Sequence[Comparing],
        stopped: str,
    ) -> Comparison:
        """Draw the conclusion from what is known now. `stopped` says why it was cut short."""
        verdicts = [verdict for run in runs for verdict in run.verdicts]
        cases = [one.case for run in runs for one in run.standings.values()]
        change = runs[0].examiner.change
        if options.examining and all(run.has_compared_all for run in runs):
            checked = [one.name for one in verdicts if one.checked]
            imports = (run.examiner.imports(name) for run in runs for name in checked)
            unused = package_gaps.of_unused(change.packages, imports)
            uncovered = runs[0].uncovered(*runs[1:])
            left = [*gaps.of_the_code(uncovered, verdicts, bool(self._tests)), *unused, *left]
        found = states.conclude(verdicts, left, options.accepted, options.threshold, stopped)
        others = {case.name for case in self.latest.cases if not case.is_control} - set(names)
        return Comparison(
            base=revision_of(base) or "",
            head=revision_of(head),
            threshold=options.threshold,
            confidence=1 - max(run.timer.error for run in runs),
            seconds=sum(run.timer.spent for run in runs),
            cases=found.cases,
            decision=found.decision,
            left_out=len(others),
            files_left_out=len(self.latest.passed_over),
            not_covered=tuple(gap.what for gap in found.gaps),
            accepted=options.accepted,
            remedies=tuple(dict.fromkeys(gap.remedy for gap in found.gaps if gap.remedy)),
            of_a_loader=any(case.is_loader for case in cases),
            packages=self.layout.versions_that_differ(change.base.side, change.head.side),
            spent=dict(sum((Counter(run.stopwatch.seconds) for run in runs), Counter[str]())),
            stopped=stopped,
        )

    def prepare(self, base: str, names: Sequence[str]) -> int:
        """Examine a base and keep its evidence for later. Return how many cases ran."""
        if not self.cache:
            raise UserError("evidence is kept only for the bundled suite. Leave out --prepare.")
        failed: set[str] = set()

        def note(name: str, evidence: Evidence) -> None:
            failed.update([name] if evidence.failure else [])

        with self.sides(base) as [side]:
            cases, checkout = self._named(names, [base]), Checkout(side)
            jobs = Jobs(self.worker, self.cache, cases)
            for number, case in enumerate(cases):
                self.progress(f"Examining the base: {number} of {len(cases)}. {case.name}")
                is_small = bool(self.suite.small) and not case.is_scenario
                task = Task(self.suite, side, case, is_kept=True, is_small=is_small, probes="")
                # The first is for a change that the case only imports.
                both = {"output"}, stages_of_one_run(self.suite, case, ["output", "resources"])
                for instruments in set(map(instruments_for, both)):  # type: ignore[arg-type]
                    jobs.add(Job(task, checkout, instruments, partial(note, case.name)))
                while jobs and not (jobs.has_room and cases[number + 1 :]):
                    jobs.finish_one()
            self.worker.call(pool.clear)
        return len(cases) - len(failed)
