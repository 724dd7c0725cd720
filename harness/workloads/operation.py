"""The usual operation of a workload, which answers a list of queries."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from loaderbench.operation import Operation


def over(queries: Sequence[Any], answer: Callable[[Any], object], burst: int = 1) -> Operation:
    """Answer the queries in rotation, so that no cache is flattered by one repeated query."""
    rotation = itertools.cycle(queries)
    call, output = lambda: answer(next(rotation)), lambda: answer(queries[0])
    return Operation(call, output, burst=burst, queries=queries, answer=answer)
