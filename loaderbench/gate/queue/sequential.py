"""The sequential test: what the blocks of a case add up to, and when there are enough."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median, stdev

from loaderbench.cases import Case
from loaderbench.gate.instruments.resources import LIMITS
from loaderbench.gate.instruments.timing import TimedPair
from loaderbench.gate.queue.failures import after_a_failure, not_measured
from loaderbench.gate.verdicts import LARGEST_DOUBT, Measure, Verdict, Worsening
from loaderbench.gate.worker.messages import Failures, Pair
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
# A large slowdown is ruled out in fewer blocks than it takes to learn their spread. So that is
# taken as below, and the case's own blocks correct it. Measured spreads are about 5 % and 9 %.
USUAL_SPREAD = 0.07  # the standard deviation of a block's log ratio
SPREAD_WITH_WORKERS = 0.1
WEIGHT_OF_THE_USUAL = 8  # blocks
SCREENING = 0.1  # the two-sided chance for each reading, which is 5 % on the side that matters
# The first call in a process comes only once, and meets cold caches. So it is held to less.
FIRST_CALL_FLOOR = 0.002  # seconds that are added on both sides, about the noise of a new process
FIRST_CALL = "in its first call"
FIRST_EPOCH = "in its first epoch"


@dataclass(eq=False)
class PairedTest:
    """The timing of one case so far. Each block is the ratio from one pair of processes."""

    name: str
    error: float
    threshold: float
    blocks: list[TimedPair] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)  # seconds for each block
    estimate: paired.Estimate = paired.Estimate(1.0)
    failures: Failures | None = None
    expected: float = 0  # seconds for a block, until one has run
    first: "PairedTest | None" = None  # of the first call in each process, or of the first epoch
    sought: float | None = None  # a slowdown, as a share. With none, it seeks the threshold
    stops_at_a_suspicion: bool = False  # as a second test will follow, or a first has gone before
    of_a_size: bool = False  # its blocks hold bytes in place of seconds

    @classmethod
    def of(cls, case: Case, error: float, threshold: float) -> "PairedTest":
        """Make a case's test. A size is held to the limit for sizes, and not to `threshold`."""
        if case.quantity == "size":
            return cls(case.name, error, LIMITS["size"].share, of_a_size=True)
        return cls(case.name, error, threshold)

    def add(self, block: TimedPair | Failures, cost: float) -> None:
        """Add a block that took `cost` seconds, or the failures that came in its place."""
        self.costs.append(cost)
        if not isinstance(block, TimedPair):
            self.failures = block
        else:
            self.blocks.append(block)
            self.estimate = paired.estimate(self._logs, EARLY * self.error)
            if block.first:
                self._add_first(block, block.first, cost)

    def _add_first(self, block: TimedPair, times: Pair[float], cost: float) -> None:
        threshold = self.threshold if block.seen else max(LARGEST_DOUBT, self.threshold)
        self.first = self.first or PairedTest(self.name, self.error, threshold)
        base, head = (one + (0 if block.seen else FIRST_CALL_FLOOR) for one in times)
        self.first.add(
            replace(block, ratio=head / base, seconds=times, first=None, in_turns=False), cost
        )

    @property
    def _slower_start(self) -> "PairedTest | None":
        """The test of the first call or epoch, if that looks slower and the later ones do not."""
        if not (first := self.first):
            return None
        if self.blocks[0].seen:
            base, head = _medians([block.seconds for block in first.blocks])
            is_slower = head - base > max(SLOWER_START, self.threshold * base)
            return (
                first if is_slower and self.estimate.verdict(self.threshold) != "slower" else None
            )
        is_slower = median(block.ratio for block in first.blocks) > 1 + first.threshold
        return first if is_slower and self.estimate.ratio <= 1 + first.threshold else None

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
        if self.failures or (deciding is self and self._is_cleared):
            return False
        if self.stops_at_a_suspicion and deciding._looks_slower:
            return False
        return deciding.estimate.verdict(deciding.threshold) == "inconclusive"

    @property
    def is_only_screened(self) -> bool:
        """Whether it seeks only a large slowdown."""
        return self.sought is not None and self.sought >= LARGEST_DOUBT

    @property
    def is_screened(self) -> bool:
        """Whether a large slowdown is ruled out, and there is no sign of a smaller one either."""
        blocks, largest = len(self.blocks), max(LARGEST_DOUBT, self.threshold)
        if not blocks or self.failures or self.of_a_size or self._slower_start:
            return False
        if blocks < paired.LEAST_BLOCKS and not self.blocks[0].in_turns:
            return False
        mean, freedom = math.log(self.estimate.ratio), WEIGHT_OF_THE_USUAL + blocks - 1
        usual = SPREAD_WITH_WORKERS if self.blocks[0].parallel else USUAL_SPREAD
        squares = WEIGHT_OF_THE_USUAL * usual**2 + sum((one - mean) ** 2 for one in self._logs)
        margin = paired.student_t(freedom, SCREENING) * math.sqrt(squares / freedom / blocks)
        is_near = self.estimate.ratio <= 1 + max(NEAR_ENOUGH * largest, self.threshold)
        return is_near and mean + margin < math.log1p(largest)

    @property
    def looks_much_faster(self) -> bool:
        """Whether every block so far is faster, and by a large share on the whole."""
        is_steady = all(block.ratio < 1 / (1 + SPREAD_WITH_WORKERS) for block in self.blocks)
        return is_steady and not self.of_a_size and self.estimate.ratio < 1 / (1 + LARGEST_DOUBT)

    @property
    def is_a_large_gain(self) -> bool:
        """Whether it is so much faster that the answer should say by how much.

        One block is not enough, since much further work follows from this.
        """
        return len(self.blocks) > 1 and self.looks_much_faster

    @property
    def rough(self) -> bool:
        """Whether its interval is still too wide to give the size of a large change."""
        low, high = self.estimate.low, self.estimate.high
        if self.failures or len(self.blocks) >= MOST_FOR_A_SIZE:
            return False
        if not (low and high):
            return self.looks_much_faster
        if self.is_a_large_gain and high >= 1:
            return True
        is_settled = self._is_cleared or self.stops_at_a_suspicion
        return high / low > ROUGH and (self.is_a_large_gain or not is_settled)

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
    def _is_cleared(self) -> bool:
        """Whether it is clear that there is no slowdown of the size that is sought."""
        ratio, limit = self.estimate.ratio, 1 + self.threshold
        if self.is_only_screened:
            return self.is_screened
        if not (sought := self.sought) or self.failures or ratio > 1 + NEAR_ENOUGH * sought:
            return False
        # A clear gain is worth its proof, since other cases may pay for it.
        is_a_gain = ratio < 1 / (1 + sought) and self._is_beyond(1 / limit - 1, SUSPECTING) < 0
        return self._is_beyond(sought, CLEARING) < 0 and not is_a_gain

    @property
    def ruled_out(self) -> float | None:
        """The slowdown that was sought if there is none such, or else the large one."""
        if self._is_cleared:
            return self.sought
        return max(LARGEST_DOUBT, self.threshold) if self.is_screened else None

    @property
    def _looks_slower(self) -> bool:
        """Whether the ratio is above the threshold, and is probably above 1."""
        return self.estimate.ratio > 1 + self.threshold and self._is_beyond(0, SUSPECTING) > 0

    @property
    def is_suspect(self) -> bool:
        """Whether it is slower, or may be so that a second test should decide."""
        deciding = self._slower_start or self
        if self.failures or not self.blocks or (deciding is self and self._is_cleared):
            return False
        if deciding._final_estimate.verdict(deciding.threshold) == "slower":
            return True
        if not self.sought:
            return False
        return deciding._looks_slower or deciding.estimate.ratio > 1 + max(
            self.threshold, self.sought / 2
        )

    @property
    def _final_estimate(self) -> paired.Estimate:
        """The estimate to report. It is narrower if time ended the test, not what it showed."""
        return (
            paired.estimate(self._logs, LAST * self.error, once=True)
            if self.open
            else self.estimate
        )

    def agrees_with(self, earlier: "PairedTest") -> bool:
        """Tell whether it shows the slowdown that an earlier test proved, or at least half."""
        if earlier._slower_start and earlier.first and self.first:
            return self.first.agrees_with(earlier.first)
        return self._looks_slower or self.estimate.ratio > math.sqrt(earlier.estimate.ratio)

    def result(self, case: Verdict | None = None) -> Verdict:
        """Add the outcome of the timing to `case`, which is what the exact evidence said."""
        case = case or Verdict(self.name, "inconclusive")
        if self.failures:
            return after_a_failure(case, not_measured(self.name, *self.failures))
        if not self.blocks:
            return replace(case, verdict="inconclusive", reason=case.reason or self._remedy())
        later = self._measured(case)
        if start := self._slower_start:
            first, when = start.result(case), FIRST_EPOCH if start.blocks[0].seen else FIRST_CALL
            if first.verdict == "slower":
                return replace(first, reason=when)
            if not first.is_bounded(self.threshold):
                return replace(first, reason=f"{when}, {first.reason}")
        return _as_a_size(later) if self.of_a_size else later

    def _measured(self, case: Verdict) -> Verdict:
        """Add the figures of the blocks, and the verdict that they give, to a case's verdict."""
        estimate = self._final_estimate
        verdict = estimate.verdict(self.threshold)
        is_unknown = verdict == "inconclusive" and not self._is_cleared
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
