"""The report on a job of several ranks: how long they wait for each other, and for whom.

The straggler is the rank that waits least for the others, since they all wait for it. `run` watches
that waiting happen. `loader` times each rank by itself, and works out what it would be.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from loaderbench.timing.attribution import STARVED
from loaderbench.timing.report import Report
from loaderbench.timing.watch.account import Loop
from loaderbench.timing.watch.activities import ACTIVITIES, DATA, GPU, RANKS, STEP

_NEAR_THE_STRAGGLER = 0.05  # of the time. Sampled shares that are closer may differ by chance
_FEWEST_SHARED_STEPS = 5  # optimizer steps. In fewer, one late batch would decide the mean


@dataclass(frozen=True)
class JobReport:
    """Where each rank's time goes, and which ranks hold the others up.

    A rank is given as its index in the list that the report was made from.
    """

    shares: list[dict[str, float]]  # of each rank's time, by activity. RANKS is waiting for others
    stall: float | None = None  # the share of the time in which some rank waits for data, if known

    @property
    def straggler(self) -> int:
        """The rank that the others wait for most."""
        waiting = [own[RANKS] for own in self.shares]
        return waiting.index(min(waiting))

    @property
    def stragglers(self) -> list[int]:
        """The straggler and the ranks that are about as slow, or none if nobody waits long."""
        waiting = [own[RANKS] for own in self.shares]
        gap = max(waiting) - min(waiting)
        if gap < STARVED:
            return []
        limit = waiting[self.straggler] + min(_NEAR_THE_STRAGGLER, gap / 2)
        slow = [rank for rank, share in enumerate(waiting) if share <= limit]
        return sorted(slow, key=lambda rank: waiting[rank])

    def others(self, activity: str) -> float:
        """Return the mean share of `activity` among the ranks that are not stragglers."""
        stragglers = self.stragglers
        return fmean(
            own[activity] for rank, own in enumerate(self.shares) if rank not in stragglers
        )

    @property
    def cause(self) -> str:
        """The activity in which the straggler exceeds the other ranks most."""
        own = self.shares[self.straggler]
        names = (name for name in ACTIVITIES if name != RANKS)
        return max(names, key=lambda name: own[name] - self.others(name))


def compared(loops: Sequence[Loop]) -> JobReport:
    """Report on the training loops of ranks that were watched in one process group.

    Such ranks compute the same backward pass, and leave it together. So the time that a rank spends
    there, or waiting for its GPU, beyond the quickest rank is time spent waiting for the others.
    Only on the CPU does a stack sample show that by itself.
    """
    blocking = [loop.blocking / loop.seconds for loop in loops]
    shares = []
    for loop, blocked in zip(loops, blocking, strict=True):
        own = {name: loop.share(name) for name in ACTIVITIES}
        waiting = blocked - min(blocking) if loop.uses_gpu else 0
        on_gpu = min(waiting, own[GPU])
        own[GPU] -= on_gpu
        own[STEP] -= waiting - on_gpu
        own[RANKS] += waiting
        shares.append(own)
    return JobReport(shares, _joint_stall(loops))


def in_lockstep(reports: Sequence[Report]) -> JobReport:
    """Report on ranks that were timed apart, as if each batch had to wait for the slowest rank."""
    slowest = max(report.seconds_per_batch for report in reports)
    shares = []
    for report in reports:
        busy = report.seconds_per_batch / slowest
        own = {DATA: busy * report.stall, STEP: busy * (1 - report.stall), RANKS: 1 - busy}
        shares.append(dict.fromkeys(ACTIVITIES, 0.0) | own)
    return JobReport(shares)


def _joint_stall(loops: Sequence[Loop]) -> float | None:
    """Return the share of the time that the job waits for data, or None if too few steps show it.

    Each optimizer step waits for the rank whose batch comes last, which may be any of them.
    """
    # A loop keeps only the waits of its latest steps. Step 0 is left out, as it holds the start.
    first_kept = [loop.updates - len(loop.update_waits) for loop in loops]
    first, last = max(1, *first_kept), min(loop.updates for loop in loops)
    if last - first < _FEWEST_SHARED_STEPS:
        return None
    waits = []
    for loop, offset in zip(loops, first_kept, strict=True):
        idle = loop.lost / loop.share(DATA) if loop.share(DATA) else 1  # with no GPU work under way
        waits.append([idle * wait for wait in loop.update_waits[first - offset : last - offset]])
    longest_wait = fmean(max(of_one_step) for of_one_step in zip(*waits, strict=True))
    seconds_a_step = fmean(loop.seconds / max(1, loop.updates - 1) for loop in loops)
    return min(1, longest_wait / seconds_a_step)
