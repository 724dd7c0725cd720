"""The gate: one worker, the sides that it has laid out, and the comparisons between them."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from loaderbench.cases import Case, check_patterns, matches
from loaderbench.errors import UserError
from loaderbench.gate.answer import gaps, package_gaps, states
from loaderbench.gate.answer.states import Gap
from loaderbench.gate.change import Checkout
from loaderbench.gate.queue import listing
from loaderbench.gate.queue.cache import EvidenceCache
from loaderbench.gate.queue.comparing import (
    FEW_CASES,
    LEAST_BUDGET,
    MOST_BUDGET,
    THRESHOLD,
    Comparing,
    Options,
    Stopwatch,
)
from loaderbench.gate.queue.evidence import Examiner
from loaderbench.gate.sides import Repository, Side, export
from loaderbench.gate.sides.layout import Layout, Wanted, revision_of
from loaderbench.gate.suites import Listing, Suite
from loaderbench.gate.verdicts import Comparison
from loaderbench.gate.worker import client, pythons, server
from loaderbench.gate.worker.messages import Task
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
        yield Gate(repository, suite, worker, progress, cache, least_budget)


@dataclass
class Gate:
    """Lists a suite's cases, and compares them between any two revisions of a repository."""

    repository: Repository
    suite: Suite
    worker: client.Worker
    progress: Progress = silent
    cache: EvidenceCache | None = None
    least_budget: float = LEAST_BUDGET
    listed: dict[str, Case] = field(default_factory=dict)  # the cases so far, by name
    latest: Listing = Listing()  # what the suite gave when it was last asked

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

            def list_sides(blank: Case) -> listing.Replies:
                tasks = [Task(self.suite, side, blank) for side in sides]
                return self.worker.call(server.listings, tasks, patterns)

            self.latest = listing.of_all(self.suite.combinations, list_sides)
        self.listed.update({case.name: case for case in self.latest.cases})
        return list(self.latest.cases)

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
            examiner, stopwatch = self._examiner(budget), Stopwatch()
            run = Comparing(examiner, cases, (old, new), options, stopwatch)
            run.examine()
            left = [Gap(sentence, "It must be importable") for sentence in self.unimported]
            # The base may fail only for want of data that is new in the working tree.
            if revision_of(head) is None and old.withheld and run.only_head_runs():
                with_new_files = closing.enter_context(self.layout.side(base, new_files=True))
                again = Comparing(examiner, cases, (with_new_files, new), options, stopwatch)
                again.examine()
                if again.only_head_runs() < run.only_head_runs():
                    run = again
                    left.append(gaps.of_new_files(old.withheld))
            if options.examining:
                left += gaps.of_the_code(run.passes)
                imports = (one.imports(name) for one in run.passes for name in one.evidence)
                left += package_gaps.between(old, new, imports, self.layout)
            run.measure_sizes()
            run.time()
            self.worker.call(pythons.end_all)
        verdicts = [replace(run.verdicts[case.name], revision=case.revision) for case in cases]
        found = states.conclude(verdicts, left, options.accepted, threshold)
        others = {case.name for case in self.latest.cases if not case.is_control} - {*names}
        return Comparison(
            base=revision_of(base) or "",
            head=revision_of(head),
            threshold=threshold,
            confidence=1 - run.error,
            seconds=run.timer.spent,
            cases=found.cases,
            decision=found.decision,
            left_out=len(others),
            files_left_out=len(self.latest.passed_over),
            not_covered=tuple(gap.what for gap in found.gaps),
            accepted=options.accepted,
            remedies=tuple(dict.fromkeys(gap.remedy for gap in found.gaps if gap.remedy)),
            of_a_loader=any(case.is_loader for case in cases),
            packages=self.layout.versions_that_differ(old, new),
            spent=dict(stopwatch.seconds),
        )

    def _examiner(self, budget: float | None = None) -> Examiner:
        """Make an examiner, which reads a user's loader for half of the budget on each side."""
        seconds = (budget or MOST_BUDGET) / 2
        return Examiner(self.suite, self.worker, self.progress, self.cache, seconds)

    def prepare(self, base: str, names: Sequence[str]) -> int:
        """Examine a base and keep its evidence for later. Return how many cases ran."""
        if not self.cache:
            raise UserError("evidence is kept only for the bundled suite. Leave out --prepare.")
        with self.sides(base) as [side]:
            cases = self._named(names, [base])
            found = self._examiner().evidence(Checkout(side), cases, {}, len(cases) > FEW_CASES)
        return sum(not evidence.failure for evidence in found.values())
