"""The usual faults of a loader, each with its evidence and one remedy."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations, pairwise
from statistics import fmean, median
from typing import Any

from loaderbench import system
from loaderbench.cgroups import core_quota
from loaderbench.memory import available_memory
from loaderbench.stages import Span
from loaderbench.timing import guard, remedies
from loaderbench.timing.attribution import STARVED
from loaderbench.timing.calls import Function, SeenFunction
from loaderbench.timing.evidence import (
    MOST_ITEMS,
    RISES,
    Drawn,
    Fetched,
    Streamed,
    Vitals,
    least_growth,
)
from loaderbench.timing.load import Machine
from loaderbench.timing.series import Series
from loaderbench.units import duration, long_duration, number, plural, size

# These bound the memory of a long run.
_MOST_WORKERS = 64  # workers whose vitals are kept
_MOST_SLOW = 200  # slow items that are kept
_MOST_DRAWS = 1000  # states of generators that are kept
_MOST_FUNCTIONS = 1000  # functions whose calls are kept
_ITEM_WINDOW = 200  # batches over which the usual time of an item is taken

_SLOW_FACTOR = 10  # times the usual item, for one to stand out
_LEAST_LOST = 0.1  # seconds lost to slow items. One short delay is as likely the machine's
_NAMED_ITEMS = 5  # slow items that a warning lists, so that it stays short
_COMPARED_WORKERS = 4  # whose streams are compared in pairs. If those are sharded, all are
_FEWEST_REPEATS = 4  # items that two workers share. Fewer may be chance
_REPEATED_SHARE = 0.1  # of the compared items. Real data holds a few duplicates too
_LABEL_FACTOR = 4  # times as many shared values as repeats within a worker, or they are labels
_IDLE_ROUNDS = 2  # batches for each worker, by when even a slow one has had its turn
_LEAST_RISE = 0.05  # of a worker's whole growth, for a rise between two readings to count
_LEAST_DEMAND = 0.5  # of the workers' cores that they want. Those that mostly sleep need no more
BUSY_CORES = 0.4  # of our cores that other programs take: nearly one of two
_BUSY_QUEUE = 0.2  # of our time in line for a core, from which that shows in the figures

# A wait is a stall if it exceeds all three of these.
_LEAST_STALL = 0.005  # seconds. The scheduler causes shorter ones
_OVER_USUAL = 5  # times the 40th percentile, which is a usual wait even if every second one stalls
_OF_LONGEST = 0.3  # of the 99th percentile, so that lesser delays do not hide the period
_FEWEST_STALLS = 3  # stalls, which give two gaps to compare
_REGULAR_GAPS = 0.6  # of the gaps that must be equal, which leaves room for chance delays


class Symptoms:
    """Collects what the fetchers and workers of one loader have noted, in bounded memory.

    Each method that is named for a fault returns the warning about it, or None.
    """

    def __init__(self) -> None:
        self.item_ns = Series(_ITEM_WINDOW)  # the usual time of an item, in each batch
        self._slow: dict[str, list[int]] = {}  # by index: how often, and the ns in all
        self._items: dict[int, list[list[str]]] = defaultdict(list)
        self._know_themselves = False
        self._draws: dict[tuple[str, str], set[int]] = defaultdict(set)
        self._vitals: dict[int, list[Vitals]] = {}
        self.functions: dict[Function, SeenFunction] = {}
        self._batches_by_worker = Counter[str]()

    def add(self, facts: Iterable[Any]) -> None:
        """Take in the facts of one batch, and pass over those of other kinds."""
        for fact in facts:
            if type(fact) is Fetched and fact.usual is not None:
                self.item_ns.add(fact.usual)
                for index, ns in fact.slowest:
                    times, total = self._slow.get(index, (0, 0))
                    self._slow[index] = [times + 1, total + ns]
                if len(self._slow) > 2 * _MOST_SLOW:
                    self._slow = dict(self._slowest()[:_MOST_SLOW])
            elif type(fact) is Streamed and len(self._items[fact.worker]) < MOST_ITEMS:
                self._items[fact.worker] += fact.digests
                self._know_themselves |= fact.knows_itself
            elif type(fact) is Drawn and len(self._draws) < _MOST_DRAWS:
                self._draws[fact.kind, fact.state].add(fact.worker)
            elif type(fact) is SeenFunction and len(self.functions) < _MOST_FUNCTIONS:
                if self.functions.get(fact.function, fact).is_fixed:  # one draw is evidence enough
                    self.functions[fact.function] = fact
            elif type(fact) is Vitals:
                self._vitals.setdefault(fact.pid, []).append(fact)
                if len(self._vitals) > _MOST_WORKERS:
                    del self._vitals[next(iter(self._vitals))]

    def add_spans(self, spans: Iterable[Span]) -> None:
        """Note which worker has made a batch with these spans."""
        self._batches_by_worker.update({row[1] for *_, row in spans if row[1].startswith("worker")})

    def idle_workers(self, workers: int, is_stream: bool) -> str | None:
        """Warn if some of a loader's worker processes gave no batch, though their turn had come."""
        busy = len(self._batches_by_worker)
        if not 0 < busy < workers or self._batches_by_worker.total() < _IDLE_ROUNDS * workers:
            return None
        cause = (
            f"The stream seems to have fewer shards than workers. {remedies.MORE_SHARDS}"
            if is_stream
            else f"An epoch has fewer batches than workers. {remedies.FEWER_WORKERS}"
        )
        numbers = sorted(int(name.removeprefix("worker")) for name in self._batches_by_worker)
        idle = [str(number) for number in range(workers) if number not in numbers]
        return (
            f"Some workers are idle: only {busy} of the {workers} gave batches, and none came from "
            f"worker {', '.join(idle)}. {cause}"
        )

    def _slowest(self) -> list[tuple[str, list[int]]]:
        """List the slow items by their mean time, the slowest first."""
        return sorted(self._slow.items(), key=lambda one: -one[1][1] / one[1][0])

    def slow_items(self, fetching: float) -> str | None:
        """Warn of single items that take much of `fetching`, the seconds of all fetches."""
        usual = median(self.item_ns.recent) if self._slow else 0
        slow = [
            (index, n, ns / 1e9)
            for index, (n, ns) in self._slowest()
            if ns > _SLOW_FACTOR * usual * n
        ]
        lost = sum(seconds for _, _, seconds in slow)
        if lost < STARVED * fetching or lost < _LEAST_LOST:
            return None
        shown, rest = slow[:_NAMED_ITEMS], slow[_NAMED_ITEMS:]
        named = ", ".join(f"{index} ({duration(seconds / n)})" for index, n, seconds in shown)
        more = f" and {len(rest)} more" if rest else ""
        return (
            f"Some items are slow: index {named}{more}, where the usual one takes "
            f"{duration(usual / 1e9)}. Look for the work that sets them apart. "
            f"{remedies.PREPARE_ITEMS}"
        )

    def repeated_items(self) -> str | None:
        """Warn if two workers of a stream give the same items."""
        streams = sorted(self._items.items())[:_COMPARED_WORKERS]
        for (one, first), (other, second) in combinations(streams, 2):
            fewest = min(len(first), len(second))
            same = _in_common([tuple(item) for item in first], [tuple(item) for item in second])
            if not self._know_themselves:  # after augmentation, only an index or a name may match
                fields = zip(zip(*first, strict=False), zip(*second, strict=False), strict=False)
                same = max([same, *(_in_common(*pair) for pair in fields)])
            if same >= max(_FEWEST_REPEATS, _REPEATED_SHARE * fewest):
                return (
                    f"The workers give the same items: {same} of the first {fewest} of worker "
                    f"{one} came from worker {other} too, so an epoch holds duplicates and the "
                    f"rates count them. {remedies.SHARD_STREAM}"
                )
        return None

    @property
    def is_sharded(self) -> bool:
        """Return whether a stream's workers asked who they are, and gave different items."""
        return self._know_themselves and len(self._items) > 1 and not self.repeated_items()

    def repeated_draws(self) -> str | None:
        """Warn if a random generator has the same state in several workers."""
        for (kind, _), workers in self._draws.items():
            if len(workers) > 1:
                return (
                    f"The workers draw the same random numbers: a {kind} begins in the same state "
                    f"in {len(workers)} of them. {remedies.SEED_WORKERS}"
                )
        return None

    def growth(self, batch_bytes: float, workers: int) -> str | None:
        """Warn if a worker's private memory keeps growing."""
        least = least_growth(batch_bytes)
        grown = list(filter(None, (_growth(every, least) for every in self._vitals.values())))
        if not grown:
            return None
        total, batches, seconds = max(grown)
        rate = total / seconds * min(len(grown), workers)
        return (
            f"The workers' memory grows: one gained {size(total)} of its own in "
            f"{plural(batches, 'batch')}. {outlook(rate, free_memory())} A worker copies a Python "
            f"list or dict as it reads it, and keeps whatever it caches. {remedies.HOLD_IN_ARRAYS}"
        )

    def too_few_cores(self, workers: int, machine: Machine) -> str | None:
        """Warn if a CPU quota or an affinity leaves busy workers less than a core each."""
        latest = self._latest(workers)
        allowed, quota = len(set().union(*(one.cores for one in latest))), core_quota()
        cores = min(allowed, quota)
        wanted = sum((one.running + one.queued) / one.age for one in latest)
        if len(latest) < min(workers, _MOST_WORKERS) or not latest:
            return None
        if math.ceil(cores) >= min(workers, machine.cores) or wanted < _LEAST_DEMAND * cores:
            return None
        cause = "the container's CPU quota" if quota < allowed else "their CPU affinity"
        return (
            f"The {workers} workers have fewer cores than it seems: {cause} leaves them "
            f"{number(cores)} of the machine's {machine.cores}. {remedies.MORE_CORES}"
        )

    def too_many_threads(self, workers: int, machine: Machine) -> str | None:
        """Warn if the workers' pools together have more threads than there are cores."""
        most = max((one.threads for one in self._latest(workers)), default=1)
        if most == 1 or workers * most <= math.ceil(machine.usable_cores):
            return None
        return (
            f"The workers start more threads than there are cores: {workers} × {most}, on "
            f"{number(machine.usable_cores)}. {remedies.ONE_THREAD}"
        )

    def busy_machine(self, workers: int, machine: Machine) -> str | None:
        """Warn if other programs took the cores, and we had to wait for them."""
        shares = [one.queued / one.age for one in self._latest(workers)]
        queued = max(machine.queued, fmean(shares or [0]))
        cores = len(system.allowed_cores())
        if (machine.other_work or 0) < BUSY_CORES * cores or queued < _BUSY_QUEUE:
            return None
        return (
            f"The machine is busy: other processes took {min(machine.other_work or 0, cores):.1f} "
            f"of its {plural(cores, 'usable core')}, and loading or training waited for a "
            f"core {queued:.0%} of the time. {remedies.MORE_CORES}"
        )

    def _latest(self, workers: int) -> list[Vitals]:
        """List the last reading of each of the latest `workers` workers."""
        return [every[-1] for every in self._vitals.values()][-workers:] if workers else []


def _growth(vitals: list[Vitals], least: float) -> tuple[int, int, float] | None:
    """Return the bytes, batches and seconds of a worker's growth, if it rose again and again."""
    read = [one for one in vitals if one.memory is not None]
    rises = [(later.memory or 0) - (earlier.memory or 0) for earlier, later in pairwise(read)]
    total = sum(rises)
    if total <= least or sum(rise > _LEAST_RISE * total for rise in rises) < RISES:
        return None
    return total, read[-1].batches - read[0].batches, read[-1].age - read[0].age


def free_memory() -> int | None:
    """Return the bytes that can still be allocated, or None if that cannot be read."""
    return guard.attempt(guard.LOAD, available_memory)


def outlook(rate: float, free: int | None) -> str:
    """Say when the `free` bytes run out, if memory grows by `rate` bytes a second."""
    if free is None:
        return f"That is {size(60 * rate)} a minute."
    return (
        f"If it goes on at {size(60 * rate)} a minute, the free {size(free)} run out in "
        f"{long_duration(free / rate)}."
    )


def _in_common(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Count the values that both hold. Values of a small set, such as labels, give 0."""
    repeats = len(first) + len(second) - len(set(first)) - len(set(second))
    same = len(set(first) & set(second) - {"", ("",), ()})
    return same if same > _LABEL_FACTOR * repeats else 0


def recurring_stall(waits: Series, numbers: Series, loop: float) -> tuple[int, float] | None:
    """Return every how many batches a long wait comes, and its seconds, if one does.

    `numbers` are those of the batches that `waits` are for. `loop` is the mean seconds of a batch.
    """
    if not waits.count:
        return None
    usual, longest = waits.percentiles(40, 99)
    long = max(_LEAST_STALL, _OVER_USUAL * usual, _OF_LONGEST * longest)
    batches = zip(numbers.recent, waits.recent, strict=True)
    stalls = {int(number): wait for number, wait in batches if wait > long}
    if len(stalls) < _FEWEST_STALLS or sum(stalls.values()) < STARVED * loop * len(waits.recent):
        return None
    gaps = Counter(later - earlier for earlier, later in pairwise(stalls))
    period, times = gaps.most_common(1)[0]
    # A few chance delays are often evenly spaced, but seldom over half of the run.
    over_half_the_run = len(waits.recent) / period / 2
    regular = period > 1 and times >= max(2, _REGULAR_GAPS * gaps.total(), over_half_the_run)
    return (period, median(stalls.values())) if regular else None
