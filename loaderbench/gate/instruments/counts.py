"""The instrument for the bytes that a call allocates and reads, and the functions that it calls."""

from contextlib import suppress
from dataclasses import replace

from loaderbench import counts
from loaderbench.counts import Work
from loaderbench.gate.instruments.instrument import Instrument
from loaderbench.gate.verdicts import Verdict
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.messages import Pair, Task

MOST_CALLS = 300_000  # of functions, in one call of a case. Counting so many takes about 10 s


class CountsInstrument(Instrument[Work]):
    """Counts the work of one call. The counts explain a change, and never block a merge."""

    reading_type, stage = Work, "work"

    def measure(self, case: OpenCase) -> Work | None:
        """There is no reading if workers or threads take part, or if a call is too slow."""
        return counts.work(case.operation, str(case.side.folder), most_calls=MOST_CALLS)

    def finish(self, case: OpenCase, reading: Work | None) -> Work | None:
        """Count the work of a user's loader with workers in the same loader with none."""
        if case.without_workers:
            # The dataset may count on being in a worker.
            with suppress(Exception):
                return counts.work(case.without_workers, str(case.side.folder)) or reading
        return reading

    def judge(
        self, verdict: Verdict, readings: Pair[Work], tasks: Pair[Task], worker: Worker
    ) -> Verdict:
        base, head = map(vars, readings)
        return replace(verdict, work={count: (base[count], head[count]) for count in base})
