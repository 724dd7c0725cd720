"""The user's own loader, from one checkout, as a case: a call takes its next batch."""

import gc
import time
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from harness import library
from harness.loaders import LoaderError
from harness.loaders.generators import seed_globally
from harness.loaders.introspection import (
    burst_of,
    inner_loaders,
    is_one_shot,
    is_torch_loader,
    overwrite,
)
from harness.timing.outputs import first_batches
from harness.timing.timer import InTurn
from harness.workloads.counts import is_alone
from harness.workloads.operation import Operation
from loaderbench.gate.sides.isolation import Isolation
from loaderbench.gate.worker.messages import UsersLoader
from loaderbench.target import find_loader


def operation(checkout: Path, named: UsersLoader) -> Operation:
    isolation = Isolation(named, checkout)
    target = f"{checkout / named.file}:{named.name}"
    loader = InTurn.if_several(find_loader(target))
    isolation.prove()

    def again() -> Any:
        return InTurn.if_several(find_loader(target)) if is_one_shot(loader) else loader

    def epochs() -> Iterator[Any]:
        while True:
            empty = True
            for batch in islice(again(), length):  # a cycler raises when it is asked for more
                empty = False
                yield batch
            if empty:
                raise LoaderError(
                    "the loader gives no second epoch. Name a function that makes it."
                )

    @cache
    def outputs() -> dict[str, Any]:
        seed_globally(0)
        parts = first_batches(loader, folder=str(checkout))
        isolation.prove()
        return parts

    def alone() -> Operation | None:
        with_workers = [x for x in inner_loaders(loader) if is_torch_loader(x) and x.num_workers]
        if not with_workers:
            return None
        batches.close()  # type: ignore[attr-defined]
        for one in with_workers:
            overwrite(one, num_workers=0, prefetch_factor=None, timeout=0, _iterator=None)
        gc.collect()
        deadline = time.monotonic() + 5
        while not is_alone() and time.monotonic() < deadline:
            time.sleep(0.01)
        (serial := Operation(epochs().__next__)).time(2)
        return serial

    length, batches = len(loader) if library.repeats_sessions(loader) else None, epochs()
    return Operation(
        batches.__next__, burst=burst_of(loader), loader=again, outputs=outputs, alone=alone
    )
