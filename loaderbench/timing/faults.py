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
from loaderbench.timing import guard, remedies
from loaderbench.timing.attribution import STARVED
from loaderbench.timing.evidence import Drawn, Fetched, Streamed, Vitals
from loaderbench.timing.load import Machine
from loaderbench.timing.series import Series
from loaderbench.units import duration, long_duration, number, plural, size

_MOST_WORKERS, _MOST_SLOW = 64, 200  # that are remembered
_GROWTH = 20e6  # bytes of one worker; less may be the allocator settling


class Symptoms:
    """What the fetchers and workers of one loader have noted, in bounded memory."""

    def __init__(self) -> None:
        self.item_ns = Series(200)  # the usual time of an item, in each batch
        self._slow: dict[str, list[int]] = {}  # by index: how often, and the ns in all
        self._items: dict[int, list[list[str]]] = defaultdict(list)
        self._know_themselves = False
        self._draws: dict[tuple[str, str], set[int]] = defaultdict(set)
        self._vitals: dict[int, list[Vitals]] = {}

    def add(self, facts: Iterable[Any]) -> None:
        for fact in facts:
            if type(fact) is Fetched and fact.usual is not None:
                self.item_ns.add(fact.usual)
                for index, ns in fact.slowest:
                    times, total = self._slow.get(index, (0, 0))
                    self._slow[index] = [times + 1, total + ns]
                if len(self._slow) > 2 * _MOST_SLOW:
                    self._slow = dict(self._slowest()[:_MOST_SLOW])
            elif type(fact) is Streamed and len(self._items[fact.worker]) < 200:
                self._items[fact.worker] += fact.digests
                self._know_themselves |= fact.knows_itself
            elif type(fact) is Drawn and len(self._draws) < 1000:
                self._draws[fact.kind, fact.state].add(fact.worker)
            elif type(fact) is Vitals:
                self._vitals.setdefault(fact.pid, []).append(fact)
                if len(self._vitals) > _MOST_WORKERS:
                    del self._vitals[next(iter(self._vitals))]

    def _slowest(self) -> list[tuple[str, list[int]]]:
        return sorted(self._slow.items(), key=lambda one: -one[1][1] / one[1][0])

    def slow_items(self, fetching: float) -> str | None:
        """`fetching` is the seconds of all fetches."""
        usual = median(self.item_ns.recent) if self._slow else 0
        slow = [(index, n, ns / 1e9) for index, (n, ns) in self._slowest() if ns > 10 * usual * n]
        lost = sum(seconds for _, _, seconds in slow)
        # One short delay is as likely the machine's as the item's.
        if lost < STARVED * fetching or lost < 0.1:
            return None
        named = ", ".join(f"{index} ({duration(seconds / n)})" for index, n, seconds in slow[:5])
        more = f" and {len(slow) - 5} more" if slow[5:] else ""
        return (
            f"Some items are slow: index {named}{more}, where the usual one takes "
            f"{duration(usual / 1e9)}. Look for the work that sets them apart. "
            f"{remedies.PREPARE_ITEMS}"
        )

    def repeated_items(self) -> str | None:
        for (one, first), (other, second) in combinations(sorted(self._items.items())[:4], 2):
            fewest = min(len(first), len(second))
            same = _in_common([tuple(item) for item in first], [tuple(item) for item in second])
            if not self._know_themselves:  # after augmentation, only an index or a name may match
                fields = zip(zip(*first, strict=False), zip(*second, strict=False), strict=False)
                same = max([same, *(_in_common(*pair) for pair in fields)])
            if same >= max(4, fewest / 10):
                return (
                    f"The workers give the same items: {same} of the first {fewest} of worker "
                    f"{one} came from worker {other} too, so an epoch holds duplicates and the "
                    f"rates count them. {remedies.SHARD_STREAM}"
                )
        return None

    @property
    def is_sharded(self) -> bool:
        """Whether a stream's workers asked who they are, and then gave different items."""
        return self._know_themselves and len(self._items) > 1 and not self.repeated_items()

    def repeated_draws(self) -> str | None:
        for (kind, _), workers in self._draws.items():
            if len(workers) > 1:
                return (
                    f"The workers draw the same random numbers: a {kind} begins in the same state "
                    f"in {len(workers)} of them. {remedies.SEED_WORKERS}"
                )
        return None

    def growth(self, batch_bytes: float, workers: int) -> str | None:
        grown = []
        for first, *later in (every[1:] for every in self._vitals.values() if len(every) > 4):
            total = later[-1].memory - first.memory
            rises = [b.memory - a.memory for a, b in pairwise([first, *later])]
            if total > _GROWTH + 3 * batch_bytes and sum(r > total / 20 for r in rises) >= 3:
                grown.append((total, later[-1].batches - first.batches, later[-1].age - first.age))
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
        latest = self._latest(workers)
        allowed, quota = len(set().union(*(one.cores for one in latest))), core_quota()
        cores = min(allowed, quota)
        # Workers that mostly sleep need no core each.
        wanted = sum((one.running + one.queued) / one.age for one in latest)
        if len(latest) < min(workers, _MOST_WORKERS) or not latest:
            return None
        if math.ceil(cores) >= min(workers, machine.cores) or wanted < 0.5 * cores:
            return None
        cause = "the container's CPU quota" if quota < allowed else "their CPU affinity"
        return (
            f"The {workers} workers have fewer cores than it seems: {cause} leaves them "
            f"{number(cores)} of the machine's {machine.cores}. {remedies.MORE_CORES}"
        )

    def too_many_threads(self, workers: int, machine: Machine) -> str | None:
        most = max((one.threads for one in self._latest(workers)), default=1)
        if most == 1 or workers * most <= math.ceil(machine.usable_cores):
            return None
        return (
            f"The workers start more threads than there are cores: {workers} × {most}, on "
            f"{number(machine.usable_cores)}. {remedies.ONE_THREAD}"
        )

    def busy_machine(self, workers: int, machine: Machine) -> str | None:
        shares = [one.queued / one.age for one in self._latest(workers)]
        queued = max(machine.queued, fmean(shares or [0]))
        cores = len(system.allowed_cores())
        if (machine.other_work or 0) < 0.4 * cores or queued < 0.2:
            return None
        return (
            f"The machine is busy: other processes took {min(machine.other_work or 0, cores):.1f} "
            f"of its {plural(cores, 'usable core')}, and loading or training waited for a "
            f"core {queued:.0%} of the time. {remedies.MORE_CORES}"
        )

    def _latest(self, workers: int) -> list[Vitals]:
        return [every[-1] for every in self._vitals.values()][-workers:] if workers else []


def free_memory() -> int | None:
    return guard.attempt(guard.LOAD, available_memory)


def outlook(rate: float, free: int | None) -> str:
    """Where memory that grows by so many bytes a second leads."""
    if free is None:
        return f"That is {size(60 * rate)} a minute."
    return (
        f"If it goes on at {size(60 * rate)} a minute, the free {size(free)} run out in "
        f"{long_duration(free / rate)}."
    )


def _in_common(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Values that both have. Those of a small set, such as labels, count for nothing."""
    repeats = len(first) + len(second) - len(set(first)) - len(set(second))
    same = len(set(first) & set(second) - {"", ("",), ()})
    return same if same > 4 * repeats else 0


def recurring_stall(waits: Series, numbers: Series, loop: float) -> tuple[int, float] | None:
    """Every how many batches a long wait comes, and its seconds. `loop` is the mean of a batch."""
    if not waits.count:
        return None
    long = max(0.005, 5 * waits.percentiles(40)[0], 0.3 * waits.percentiles(99)[0])
    stalls = [
        (n, wait) for n, wait in zip(numbers.recent, waits.recent, strict=True) if wait > long
    ]
    gaps = Counter(int(b[0] - a[0]) for a, b in pairwise(stalls))
    if len(stalls) < 3 or sum(wait for _, wait in stalls) < STARVED * loop * len(waits.recent):
        return None
    period, times = gaps.most_common(1)[0]
    # A few chance delays are often evenly spaced, but seldom over half of the run.
    regular = period > 1 and times >= max(2, 0.6 * gaps.total(), len(waits.recent) / period / 2)
    return (period, median(wait for _, wait in stalls)) if regular else None
