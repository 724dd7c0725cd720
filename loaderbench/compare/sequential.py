"""What the blocks of a case add up to, and which case gets the next one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median, stdev

from harness.timing import paired
from loaderbench.compare.results import CaseResult
from loaderbench.runner.messages import Block, Failure, Pair

# Shares of the error rate: for all readings on the way, and for one more when the budget ends.
EARLY, LAST = 0.25, 0.75
FAVOUR = 3  # times the others' time, for a case that looks like a change
ROUGH = 1.5  # from one end of an interval to the other: beyond this, a change has no size yet


@dataclass
class PairedTest:
    """The blocks of one case so far."""

    name: str
    error: float
    threshold: float
    blocks: list[Block] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)  # seconds for each block
    estimate: paired.Estimate = paired.Estimate(1.0)
    failures: Pair[Failure | None] | None = None
    difference: str = ""

    def add(self, block: Block | Pair[Failure | None], cost: float) -> None:
        self.costs.append(cost)
        if not isinstance(block, Block):
            self.failures = block
        else:
            self.blocks.append(block)
            self.estimate = paired.estimate(self._logs, EARLY * self.error)

    @property
    def _logs(self) -> list[float]:
        return [math.log(block.ratio) for block in self.blocks]

    @property
    def open(self) -> bool:
        return not self.failures and self.estimate.verdict(self.threshold) == "inconclusive"

    @property
    def rough(self) -> bool:
        """A large change is certain after so few blocks that its interval is still very wide."""
        low, high = self.estimate.low, self.estimate.high
        return not self.failures and low is not None and high is not None and high / low > ROUGH

    def promising(self, seconds: float) -> bool:
        """Whether it looks like a change, and one that so many seconds in all could show."""
        size = abs(math.log(self.estimate.ratio))
        if size <= math.log1p(self.threshold):
            return False
        if len(self.blocks) < 2:  # its noise is not known yet
            return True
        blocks = max(paired.LEAST_BLOCKS, int(seconds / max(median(self.costs), 0.01)))
        return size > paired.margin(blocks, LAST * self.error, once=True) * stdev(self._logs)

    def result(self) -> CaseResult:
        if self.failures:
            return _not_measured(self.name, *self.failures)
        if not self.blocks:
            return CaseResult(self.name, "inconclusive", reason=self._remedy())
        estimate = self.estimate
        if self.open:
            estimate = paired.estimate(self._logs, LAST * self.error, once=True)
        verdict = estimate.verdict(self.threshold)
        return CaseResult(
            self.name,
            verdict,
            **vars(estimate),
            output_changed=bool(self.difference),
            output_difference=self.difference,
            reason=self._remedy() if verdict == "inconclusive" else "",
            blocks=len(self.blocks),
            parallel=self.blocks[0].parallel,
            seconds=_medians([block.seconds for block in self.blocks]),
            faults=_medians([block.faults for block in self.blocks]),
            memory=self.blocks[0].memory,
        )

    def _remedy(self) -> str:
        if len(self.blocks) < paired.LEAST_BLOCKS:
            return "the budget ran out first. Raise --budget, or choose fewer cases with --bench"
        needed = paired.blocks_needed(self._logs, self.error, self.threshold)
        seconds = 10 * math.ceil(needed * median(self.costs) / 10)
        return (
            f"too noisy for the time. Compare it alone with --budget {seconds}, raise --threshold, "
            "or stop other programs"
        )


def next_test(tests: Sequence[PairedTest], seconds: float) -> PairedTest | None:
    """The open or rough case that has had least time, among those whose block fits in `seconds`.

    Whether the last reading would give a verdict must play no part, or it would err more often.
    """
    most = FAVOUR * (seconds + sum(sum(test.costs) for test in tests)) / len(tests)

    def share(test: PairedTest) -> float:
        return sum(test.costs) / (FAVOUR if test.promising(most) else 1)

    wanted = (test for test in tests if test.open or test.rough)
    fitting = [test for test in wanted if median(test.costs or [0]) < seconds]
    return min(fitting, key=share, default=None)


def _medians(pairs: Sequence[Pair[float]]) -> Pair[float]:
    return median(base for base, _ in pairs), median(head for _, head in pairs)


def _not_measured(name: str, base: Failure | None, head: Failure | None) -> CaseResult:
    (was, old_reason), (now, reason) = (
        (side.outcome, side.reason) if side else ("ok", "") for side in (base, head)
    )
    if now == "failed":
        new = was != "failed"
        reason = reason if new else f"base fails too. On head: {reason}"
        return CaseResult(name, "failed", newly_failed=new, reason=reason)
    if now == "skipped":
        return CaseResult(name, "skipped", reason=reason if was == now else f"on head: {reason}")
    return CaseResult(
        name, "fixed" if was == "failed" else "skipped", reason=f"on base: {old_reason}"
    )
