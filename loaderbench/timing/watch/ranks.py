"""How long the ranks of one job wait for each other, and for whom."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from loaderbench.timing.attribution import STARVED
from loaderbench.timing.watch.account import Loop
from loaderbench.timing.watch.activities import ACTIVITIES, DATA, GPU, RANKS, STEP


@dataclass(frozen=True)
class Ranks:
    """Lists have an entry for each loop that was given."""

    shares: list[dict[str, float]]  # by activity, with waiting for others taken out of the step
    stall: float | None  # the share in which any rank waited for data, where their steps align

    @property
    def stragglers(self) -> list[int]:
        """Those that wait least, if another waits clearly more."""
        waiting = [own[RANKS] for own in self.shares]
        if max(waiting) - min(waiting) < STARVED:
            return []
        near = min(0.05, (max(waiting) - min(waiting)) / 2)
        found = [number for number, share in enumerate(waiting) if share <= min(waiting) + near]
        return sorted(found, key=waiting.__getitem__)

    def others(self, activity: str) -> float:
        """The mean share of those that are no stragglers."""
        stragglers = self.stragglers
        return fmean(own[activity] for n, own in enumerate(self.shares) if n not in stragglers)

    @property
    def cause(self) -> str:
        """The activity in which the worst straggler differs most from the others."""
        own = self.shares[self.stragglers[0]]
        names = (name for name in ACTIVITIES if name != RANKS)
        return max(names, key=lambda name: own[name] - self.others(name))


def compared(loops: Sequence[Loop]) -> Ranks:
    """Ranks in one process group compute the same backward pass, and leave it together.

    So what a rank spends there, or waiting for its GPU, beyond the quickest rank is waiting for
    the others. Only on the CPU does a sample show that by itself.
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
    return Ranks(shares, _joint_stall(loops))


def _joint_stall(loops: Sequence[Loop]) -> float | None:
    """Each optimizer step waits for the rank whose batch comes last, which may be any of them."""
    first = max(1, *(loop.updates - len(loop.update_waits) for loop in loops))  # 0 is the start
    last = min(loop.updates for loop in loops)
    if last - first < 5:
        return None
    waits = []
    for loop in loops:
        offset = loop.updates - len(loop.update_waits)
        idle = loop.lost / loop.share(DATA) if loop.share(DATA) else 1
        waits.append([idle * wait for wait in loop.update_waits[first - offset : last - offset]])
    longest = fmean(map(max, zip(*waits, strict=True)))
    seconds_an_update = fmean(loop.seconds / max(1, loop.updates - 1) for loop in loops)
    return min(1, longest / seconds_an_update)
