"""What a workload hands to those who time, compare or profile it."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Operation:
    call: Callable[[], object]  # what is timed
    output: Callable[[], object] | None = None  # the same values whenever it is called
    prepare: Callable[[], object] | None = None  # untimed, before every call
    burst: int = 1  # calls that belong together: a sample is a whole number of bursts
    loader: Callable[[], Any] | None = None  # a new loader like the one timed, for diagnosis
    queries: Sequence[Any] = ()  # what successive calls ask for
    answer: Callable[[Any], object] | None = None  # to one of the queries
    epoch: Callable[..., Any] | None = None  # a new loader of all the data. It takes `shuffle`
    # Arrays by their check's name and their place, if they are read before any call.
    outputs: Callable[[], dict[str, dict[str, Any]]] | None = None
    alone: Callable[[], "Operation | None"] | None = None  # ends this one: the same with no workers

    def time(self, calls: int) -> float:
        """The mean seconds of so many calls."""
        total = 0.0
        for _ in range(calls):
            if self.prepare:
                self.prepare()
            start = time.perf_counter()
            self.call()
            total += time.perf_counter() - start
        return total / calls

    def warm_up(self, seconds: float) -> int:
        """Run until warm, and return the number of calls that takes about `seconds`."""
        deadline = time.perf_counter() + 0.03
        best = self.time(self.burst)
        while time.perf_counter() < deadline:
            best = min(best, self.time(self.burst))
        return self.burst * max(1, round(seconds / best / self.burst))


def over(queries: Sequence[Any], answer: Callable[[Any], object], burst: int = 1) -> Operation:
    """Answer the queries in rotation, so that no cache is flattered by one repeated query."""
    rotation = itertools.cycle(queries)
    call, output = lambda: answer(next(rotation)), lambda: answer(queries[0])
    return Operation(call, output, burst=burst, queries=queries, answer=answer)
