"""The order in which cases get their pairs of timed processes, which are called blocks."""

from collections.abc import Sequence

from loaderbench.gate.change import Part
from loaderbench.gate.instruments import timing
from loaderbench.gate.instruments.batches import BatchesInstrument
from loaderbench.gate.instruments.resources import ResourcesInstrument
from loaderbench.gate.queue.evidence import Examination
from loaderbench.gate.queue.sequential import PairedTest
from loaderbench.timing import paired

FAVOUR = 3  # times the others' time, for a case that looks like a change
FIRST_BLOCKS = 6  # that a suspect gets before any other's turn, as a large change is clear by then
CLEARLY_SLOWER = 1.5  # times the base's untimed calls. Those ran beside other work, and are noisy
# A case's priority is the share by which its counts moved. These stand for such a share.
PRIORITY_IF_SLOWER = 0.05  # for one whose untimed calls were clearly slower
PRIORITY_IF_CHEAPEST = 0.02  # for the cheapest one that runs a changed function


def set_priorities(tests: Sequence[PairedTest], found: Examination) -> None:
    """Give each test its priority, and the expected seconds of a block, from the exact evidence.

    A case is a suspect if its counts moved, or if it is the cheapest that runs some changed part.
    """
    known = []
    for test in tests:
        if test.name not in found.evidence:
            continue
        base, head = found.evidence[test.name]
        old, new = base.of(ResourcesInstrument), head.of(ResourcesInstrument)
        if not (old and new):
            continue
        known.append((test, base.trace))
        if not base.of(BatchesInstrument):
            test.expected = timing.expected_seconds(head.setup, max(old.seconds, new.seconds))
        moved = found.verdicts[test.name].work_moved().values()
        shares = [abs(after - before) / max(before, after) for before, after in moved]
        is_slower = new.seconds > CLEARLY_SLOWER * old.seconds
        test.priority = max([*shares, PRIORITY_IF_SLOWER if is_slower else 0])
    seen: set[Part] = set()
    for test, trace in sorted(known, key=lambda each: each[0].expected):
        parts = found.change.reached(trace)
        if not parts <= seen:
            test.priority = max(test.priority, PRIORITY_IF_CHEAPEST)
        seen |= parts


def next_test(tests: Sequence[PairedTest], seconds: float) -> PairedTest | None:
    """Return the test that gets the next block, or None if no open one fits in `seconds`.

    Suspects go first, while they look like a change, but none begins in the second half of the
    budget. Then comes the test that has had least time. Whether the last reading would give a
    verdict must play no part, or that reading would err more often.
    """
    spent = sum(sum(test.costs) for test in tests)
    most = FAVOUR * (seconds + spent) / len(tests)

    def is_a_suspect(test: PairedTest) -> bool:
        """Tell whether a test has a priority, and should get its first few blocks now."""
        if not test.priority or len(test.blocks) >= FIRST_BLOCKS:
            return False
        return test.promising(FIRST_BLOCKS * test.cost) if test.blocks else spent < seconds

    def time_had(test: PairedTest) -> tuple[float, int]:
        """Return the time that a test has had, counted as if it had the blocks for an interval."""
        had = max(sum(test.costs), paired.LEAST_BLOCKS * test.cost)
        return had / (FAVOUR if test.promising(most) else 1), len(test.blocks)

    fitting = [test for test in tests if (test.open or test.rough) and test.cost < seconds]
    if suspects := list(filter(is_a_suspect, fitting)):
        return min(suspects, key=lambda test: test.cost / test.priority)
    return min(fitting, key=time_had, default=None)
