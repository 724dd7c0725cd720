"""The sequential test: what the blocks of a case add up to, and when there are enough."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median, stdev

from loaderbench.cases import Case
from loaderbench.gate.instruments.resources import LIMITS
from loaderbench.gate.instruments.timing import TimedPair
from loaderbench.gate.queue.evidence import not_measured
from loaderbench.gate.verdicts import Measure, Verdict, Worsening
from loaderbench.gate.worker.messages import Failure, Pair
from loaderbench.timing import paired
from loaderbench.units import size

EARLY = 0.25  # of the error rate, for all readings of the interval on the way
LAST = 0.75  # of the error rate, for one more reading when the budget ends, which settles most
SLOWER_START = 0.1  # seconds by which a first epoch must be longer to count, as it comes once
ROUGH = 1.5  # from one end of an interval to the other: beyond this, a change has no size yet
MOST_FOR_A_SIZE = 12  # blocks, since the size of a change that is certain decides nothing
# A test that seeks one size of slowdown ends when that is ruled out, or suspected. These are the
# two-sided chances for each reading. The tests hold the first to 5 % over all readings.
CLEARING = 0.01
SUSPECTING = 0.05
NEAR_ENOUGH = 0.4  # of the slowdown that is sought. A ratio that is higher is never cleared early
CHEAPEST_BLOCK = 0.01  # seconds, for a block whose cost is not known


@dataclass(eq=False)
class PairedTest:
    """The timing of one case so far. Each block is the ratio from one pair of processes."""

    name: str
    error: float
    threshold: float
    blocks: list[TimedPair] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)  # seconds for each block
    estimate: paired.Estimate = paired.Estimate(1.0)
    failures: Pair[Failure | None] | None = None
    priority: float = 0  # the share by which its counts moved, or what stands for that
    expected: float = 0  # seconds for a block, until one has run
    first_epoch: "PairedTest | None" = None  # of a user's loader
    sought: float | None = None  # a slowdown, as a share. With none, it seeks the threshold
    stops_at_a_suspicion: bool = False  # as a second test will follow, or a first has gone before
    of_a_size: bool = False  # its blocks hold bytes in place of seconds

    @classmethod
    def of(cls, case: Case, error: float, threshold: float) -> "PairedTest":
        """Make a case's test. A size is held to the limit for sizes, and not to `threshold`."""
        if case.quantity == "size":
            return cls(case.name, error, LIMITS["size"].share, of_a_size=True)
        return cls(case.name, error, threshold)

    def add(self, block: TimedPair | Pair[Failure | None], cost: float) -> None:
        """Add a block that took `cost` seconds, or the failures that came in its place."""
        self.costs.append(cost)
        if not isinstance(block, TimedPair):
            self.failures = block
        else:
            self.blocks.append(block)
            self.estimate = paired.estimate(self._logs, EARLY * self.error)
            if times := block.first_epoch:
                first = self.first_epoch or PairedTest(self.name, self.error, self.threshold)
                first.add(
                    replace(block, ratio=times[1] / times[0], seconds=times, first_epoch=None), cost
                )
                self.first_epoch = first

    @property
    def _slower_start(self) -> "PairedTest | None":
        """The test of the first epoch, if that looks slower and the later ones are not."""
        if not self.first_epoch or self.estimate.verdict(self.threshold) == "slower":
            return None
        base, head = _medians([block.seconds for block in self.first_epoch.blocks])
        return self.first_epoch if head - base > max(SLOWER_START, self.threshold * base) else None

    @property
    def _logs(self) -> list[float]:
        return [math.log(block.ratio) for block in self.blocks]

    @property
    def cost(self) -> float:
        """The seconds that a block usually takes."""
        return median(self.costs or [self.expected])

    @property
    def open(self) -> bool:
        """Whether more blocks are needed for a verdict."""
        deciding = self._slower_start or self
        if self.failures or self.ruled_out:
            return False
        if self.stops_at_a_suspicion and deciding._looks_slower:
            return False
        return deciding.estimate.verdict(self.threshold) == "inconclusive"

    @property
    def rough(self) -> bool:
        """Whether its interval is still too wide to give the size of a change that is certain."""
        low, high = self.estimate.low, self.estimate.high
        if self.failures or self.ruled_out or self.stops_at_a_suspicion or not (low and high):
            return False
        return high / low > ROUGH and len(self.blocks) < MOST_FOR_A_SIZE

    def _is_beyond(self, share: float, chance: float) -> int:
        """Return 1 if the ratio is surely above 1 + `share`, -1 if surely below, and else 0.

        `chance` is how often that may be wrong.
        """
        blocks = len(self.blocks)
        if blocks <= paired.LEAST_BLOCKS:
            return 0
        distance = math.log(self.estimate.ratio) - math.log1p(share)
        margin = paired.student_t(blocks - 1, chance) * stdev(self._logs) / math.sqrt(blocks)
        if abs(distance) <= margin:
            return 0
        return 1 if distance > 0 else -1

    @property
    def ruled_out(self) -> float | None:
        """The slowdown that was sought, once it is clear that there is none such."""
        ratio, limit = self.estimate.ratio, 1 + self.threshold
        if not (sought := self.sought) or self.failures or ratio > 1 + NEAR_ENOUGH * sought:
            return None
        # A clear gain is worth its proof, since other cases may pay for it.
        is_a_gain = ratio < 1 / (1 + sought) and self._is_beyond(1 / limit - 1, SUSPECTING) < 0
        return sought if self._is_beyond(sought, CLEARING) < 0 and not is_a_gain else None

    @property
    def _looks_slower(self) -> bool:
        """Whether the ratio is above the threshold, and is probably above 1."""
        return self.estimate.ratio > 1 + self.threshold and self._is_beyond(0, SUSPECTING) > 0

    @property
    def is_suspect(self) -> bool:
        """Whether it may be slower, so that a second test should decide."""
        if not (sought := self.sought) or self.failures or self.ruled_out:
            return False
        return self._looks_slower or self.estimate.ratio > 1 + max(self.threshold, sought / 2)

    def agrees_with(self, first: "PairedTest") -> bool:
        """Tell whether it shows the slowdown that an earlier test proved, or at least half."""
        if first._slower_start and first.first_epoch and self.first_epoch:
            return self.first_epoch.agrees_with(first.first_epoch)
        return self._looks_slower or self.estimate.ratio > math.sqrt(first.estimate.ratio)

    def promising(self, seconds: float) -> bool:
        """Tell whether it looks like a change, and one that so many seconds in all could show."""
        change = abs(math.log(self.estimate.ratio))
        if change <= math.log1p(self.threshold):
            return False
        if len(self.blocks) < 2:  # its noise is not known yet
            return True
        blocks = max(paired.LEAST_BLOCKS, int(seconds / max(self.cost, CHEAPEST_BLOCK)))
        return change > paired.margin(blocks, LAST * self.error, once=True) * stdev(self._logs)

    def result(self, case: Verdict | None = None) -> Verdict:
        """Add the outcome of the timing to `case`, which is what the exact evidence said."""
        case = case or Verdict(self.name, "inconclusive")
        if self.failures:
            failed = not_measured(self.name, *self.failures)
            new = failed.newly_failed or case.newly_failed
            # The base has run this case before, so a failure now is nothing that the head fixed.
            status = "skipped" if failed.verdict == "fixed" else failed.verdict
            return replace(case, verdict=status, reason=failed.reason, newly_failed=new)
        if not self.blocks:
            return replace(case, verdict="inconclusive", reason=case.reason or self._remedy())
        later = self._measured(case)
        if start := self._slower_start:
            first = start.result(case)
            if first.verdict == "slower":
                return replace(first, reason="in its first epoch")
            if later.is_bounded(self.threshold) and not first.is_bounded(self.threshold):
                return replace(first, reason=f"in its first epoch, {first.reason}")
        return _as_a_size(later) if self.of_a_size else later

    def _measured(self, case: Verdict) -> Verdict:
        """Add the figures of the blocks, and the verdict that they give, to a case's verdict."""
        estimate = self.estimate
        if self.open:  # so the budget ended it, and not what it showed
            estimate = paired.estimate(self._logs, LAST * self.error, once=True)
        verdict = estimate.verdict(self.threshold)
        is_unknown = verdict == "inconclusive" and not self.ruled_out
        faults = [block.faults for block in self.blocks if block.faults]
        seen = [block.seen for block in self.blocks if block.seen]
        return replace(
            case,
            verdict=verdict,
            **vars(estimate),
            reason=case.reason or (self._remedy() if is_unknown else ""),
            ruled_out=self.ruled_out,
            blocks=len(self.blocks),
            parallel=self.blocks[0].parallel,
            seconds=_medians([block.seconds for block in self.blocks]),
            faults=_medians(faults) if faults else None,
            time_seen=min(seen, key=lambda one: one.share or 0, default=None),
        )

    def _remedy(self) -> str:
        """Say why the test is inconclusive, and what would settle it."""
        if len(self.blocks) < paired.LEAST_BLOCKS:
            what = "the budget ran out first" if self.blocks else "it never got a turn"
            is_a_loader = any(block.seen for block in self.blocks)
            fewer = "" if is_a_loader else ", or choose fewer cases with --bench"
            return f"{what}. Raise --budget{fewer}"
        needed = paired.blocks_needed(self._logs, self.error, self.threshold)
        seconds = 10 * math.ceil(needed * self.cost / 10)
        return (
            f"its times vary too much for this budget. Compare it alone with --budget {seconds}, "
            "raise --threshold, or stop other programs"
        )


def _as_a_size(case: Verdict) -> Verdict:
    """Turn the verdict on a ratio of bytes into one on memory."""
    assert case.seconds
    base, head = case.seconds
    if case.verdict == "slower":
        sentence = f"the size that it reports rose from {size(base)} to {size(head)}"
        worsenings = *case.worsenings, Worsening("memory", "larger size", sentence)
        case = replace(case, worsenings=worsenings)
    measure = Measure(base, head, "worse" if case.verdict == "slower" else "same")
    status = "same" if case.verdict in ("slower", "faster") else case.verdict
    return replace(case, verdict=status, size=measure, seconds=None)


def _medians(pairs: Sequence[Pair[float]]) -> Pair[float]:
    return median(base for base, _ in pairs), median(head for _, head in pairs)
