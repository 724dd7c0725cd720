"""Timing cases on two sides, and confirming a slowdown in a new Python before it counts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from loaderbench import clock
from loaderbench.cases import Case
from loaderbench.gate.instruments import epochs, measures, profile, timing
from loaderbench.gate.instruments.profiler import changes
from loaderbench.gate.queue.order import next_test
from loaderbench.gate.queue.sequential import PairedTest
from loaderbench.gate.sides import Side
from loaderbench.gate.suites import Suite
from loaderbench.gate.verdicts import TimeChange, Verdict
from loaderbench.gate.worker import pythons
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.messages import Failure, Pair, Task
from loaderbench.progress import Progress
from loaderbench.timing import paired

CONFIRMING = 90  # seconds at least, so that a suspicion is seldom left open
PROFILING = 0.5  # seconds of calls on each side, to name the functions of a slower case
MOST_FUNCTIONS = 5  # that are named for a slower case
LEAST_GROWTH = 0.1  # of the first one's. A function that grew by less is noise beside it
EXPLAINED = 0.25  # of a loader's slowdown, at least, must show in its profile
UNCONFIRMED = "it was slower at first, but not in new processes"
_numbers = count(1)  # of new Pythons


@dataclass
class PairTimer:
    """Has the worker time cases in pairs of processes, one on each side."""

    suite: Suite
    worker: Worker
    progress: Progress
    sides: Pair[Side]
    cases: Mapping[str, Case]
    added: Pair[float] | None = None  # shares by which calibration slows head
    two_epochs: float = 0  # about the seconds that both sides take for them, for a user's loader
    imports: Callable[[str], set[str] | None] = lambda _: None  # of a case, where known
    spent: float = 0

    @property
    def has_two_pythons(self) -> bool:
        """Whether the sides have different packages, and so cannot be forks of one Python."""
        return self.sides[0].upgrades != self.sides[1].upgrades

    def run(
        self, tests: Sequence[PairedTest], budget: float, doing: str = "Timing", python: int = 0
    ) -> None:
        """Add blocks until every test is settled, or `budget` seconds are spent.

        `doing` begins each line of progress, and `python` is the number of the Python to fork from.
        Forks of one Python share its bias. So where the sides cannot have the same one, they get
        new ones for each round, in which a case has one block.
        """
        spent, this_round = 0.0, list[PairedTest]()
        imports = None
        while True:
            left = budget - spent
            test = next_test(this_round or tests, left) or next_test(tests, left)
            if not test:
                break
            state = f"{sum(not one.open for one in tests)} of {len(tests)} cases"
            self.progress(f"{doing}: {state} in {spent:.0f} of at most {budget:.0f} s. {test.name}")
            began = clock.now()
            if self.has_two_pythons and test not in this_round:
                python, this_round = next(_numbers), list(tests)
                imports = self._imports_of([one for one in tests if one.open])
            elif python and imports is None:
                imports = self._imports_of(tests)
            this_round = [one for one in this_round if one is not test]
            tasks = self.tasks(test.name, python=python, imports=imports)
            self.start_pythons(tasks)
            if self.has_two_pythons:  # their imports then take most of the time
                spent += clock.now() - began
            spent += self._add_block(test, tasks, budget)
        self.spent += spent

    def _imports_of(self, tests: Sequence[PairedTest]) -> frozenset[str] | None:
        """Return the packages that these tests' cases use, or None if that is not known."""
        each = [self.imports(test.name) for test in tests]
        return None if None in each else frozenset[str]().union(*filter(None, each))

    def _add_block(self, test: PairedTest, tasks: Pair[Task], budget: float) -> float:
        """Add one block to a test, and return the seconds that count against the budget."""
        began, generation = clock.now(), self.suite.generation()
        block = self.block(tasks, budget)
        # Generating data, on first use, is not what the budget is for.
        generated = self.suite.generation() != generation
        test.add(block, 0 if generated else clock.now() - began)
        return test.costs[-1]

    def start_pythons(self, tasks: Pair[Task]) -> None:
        """Have the tasks' Pythons ready, so that their imports do not count as a block's time."""
        self.worker.call(pythons.prepare, tasks)

    def block(self, tasks: Pair[Task], budget: float) -> timing.TimedPair | Pair[Failure | None]:
        """Measure one pair of processes in the way that suits the case, or say why they failed."""
        if tasks[0].case.is_measure:
            return self.worker.call(measures.block, tasks)
        if not tasks[0].case.is_loader:
            return self.worker.call(timing.block, tasks, self.added)
        tasks = replace(tasks[0], seconds=budget), replace(tasks[1], seconds=budget)
        block = self.worker.call(epochs.block, tasks, self.two_epochs, budget)
        if isinstance(block, timing.TimedPair) and block.first_epoch:
            self.two_epochs = sum(block.first_epoch + block.seconds)
        return block

    def tasks(
        self, name: str, python: int = 0, imports: frozenset[str] | None = None
    ) -> Pair[Task]:
        """Make the tasks that run the named case on the base and on head."""
        case = self.cases.get(name, Case(name))
        base, head = (
            Task(self.suite, side, case, python=python, imports=imports) for side in self.sides
        )
        return base, head

    def confirmed(self, first: PairedTest, exact: Verdict, budget: float) -> Verdict:
        """Time a case that looked slower again, in a new Python, and return its verdict.

        A mere suspicion must be proven by the second test alone. A proof only needs it to agree.
        `exact` is the case's verdict before any timing.
        """
        found = first.result(exact)
        is_proven = found.verdict == "slower"
        second = PairedTest(
            first.name,
            paired.error_rate(1),
            first.threshold,
            sought=first.sought,
            stops_at_a_suspicion=is_proven,
            expected=first.cost,
        )
        # A loader's budget decides how much of an epoch is timed, so it stays the same.
        seconds = budget
        if not self.cases[first.name].is_loader:
            # With two Pythons, half of the first budget was for the imports of all cases.
            seconds = max(CONFIRMING, budget / 2 if self.has_two_pythons else budget)
        self.run([second], seconds, "Confirming", next(_numbers))
        if not is_proven or second.failures:
            return second.result(exact)
        if second.agrees_with(first):
            return found
        again = second.result(exact)
        return replace(again, reason=UNCONFIRMED) if again.verdict == "inconclusive" else again

    def explained(self, verdict: Verdict) -> Verdict:
        """Profile a slower case on both sides, and add the stage and functions that grew."""
        if self.cases[verdict.name].is_measure:  # only the benchmark knows what it timed
            return verdict
        self.progress(f"Profiling {verdict.name}")
        functions, stages = self.worker.call(profile.of_both, self.tasks(verdict.name), PROFILING)
        before, after = (sum(times.values()) for times in functions)
        slowdown = (verdict.ratio or 1) - 1
        if verdict.time_seen and after < before * (1 + EXPLAINED * slowdown):
            return verdict  # the profile is of a few batches, and the cause lies elsewhere
        stage = next(iter(_grown(*stages)), None)
        return replace(verdict, stage=stage, functions=_grown(*functions))


def _grown(before: Mapping[str, float], after: Mapping[str, float]) -> tuple[TimeChange, ...]:
    """Return the few functions or stages whose time grew most, the largest growth first."""
    every = changes(before, after, limit=len(before) + len(after))
    grown = [one for one in every if one.after > one.before][:MOST_FUNCTIONS]
    least = LEAST_GROWTH * (grown[0].after - grown[0].before) if grown else 0
    return tuple(one for one in grown if one.after - one.before >= least)
