"""A user's own loader as a suite of one case, whose call takes the next batch.

That call is for its work and its memory. Its output and its time are those of whole epochs.
"""

import gc
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from loaderbench import clock, process
from loaderbench.cases import Case
from loaderbench.counts import is_alone
from loaderbench.gate.sides import Side
from loaderbench.gate.suites import Listing, Place
from loaderbench.loaders import LoaderError
from loaderbench.loaders.introspection import (
    burst_of,
    inner_loaders,
    is_one_shot,
    is_torch_loader,
    overwrite,
    repeats_sessions,
)
from loaderbench.operation import Operation
from loaderbench.target import find_loader
from loaderbench.timing.consumer import InTurn
from loaderbench.timing.epochs import Epochs

TIMEOUT = 600  # seconds. A user's loader may open much data
ENDING_SECONDS = 5  # for its workers to end, which is as long as torch waits for one
POLL_SECONDS = 0.01  # between two checks of whether they have


@dataclass(frozen=True)
class LoaderSuite:
    """The suite for --loader FILE.py:NAME. Paths are from the top of the repository."""

    file: Path
    name: str
    cwd: Path | None  # None outside it

    runner = ()
    preloaded = process.THIRD_PARTY
    combinations = ((),)
    computed_in = ""

    @property
    def oracle(self) -> dict[str, str]:
        return {}

    @property
    def small(self) -> dict[str, str]:
        return {}

    def records_calls(self, case: Case) -> bool:
        return False

    def caller_name(self, side: Side, file: str) -> str:
        return ""

    def timeout(self, case: Case | None) -> float:
        return TIMEOUT

    def as_skip(self, error: BaseException) -> None:
        return None

    def generation(self) -> int:
        return 0

    def list(self, place: Place, patterns: Sequence[str]) -> Listing:
        return Listing((Case(f"{self.file.as_posix()}:{self.name}", type="loader"),))

    def load(self, case: Case, place: Place) -> None:
        """There is no other case to share anything with."""

    def open(self, case: Case, place: Place) -> Operation:
        if self.cwd:
            (place.side.folder / self.cwd).mkdir(parents=True, exist_ok=True)
            os.chdir(place.side.folder / self.cwd)
        return _operation(f"{place.side.folder / self.file}:{self.name}", place)


def _operation(target: str, place: Place) -> Operation:
    """Build the user's loader, and return an operation whose call takes its next batch."""
    loader = InTurn.if_several(find_loader(target))
    place.imports.prove()

    def again() -> Any:
        """Return the loader for a further epoch. One that can be read only once is built anew."""
        return InTurn.if_several(find_loader(target)) if is_one_shot(loader) else loader

    def endless() -> Iterator[Any]:
        """Yield the batches of one epoch after another."""
        while True:
            empty = True
            for batch in islice(again(), length):  # a cycler raises when it is asked for more
                empty = False
                yield batch
            if empty:
                raise LoaderError(
                    "the loader gives no second epoch. Name a function that makes it."
                )

    def alone() -> Operation | None:
        """End the loader's workers, and return its operation without them. None if it has none."""
        with_workers = [x for x in inner_loaders(loader) if is_torch_loader(x) and x.num_workers]
        if not with_workers:
            return None
        batches.close()  # type: ignore[attr-defined]
        for one in with_workers:
            overwrite(one, num_workers=0, prefetch_factor=None, timeout=0, _iterator=None)
        gc.collect()
        deadline = clock.monotonic() + ENDING_SECONDS
        while not is_alone() and clock.monotonic() < deadline:
            clock.sleep(POLL_SECONDS)
        serial = Operation(endless().__next__)
        serial.time(2)  # the first batches also start the epoch
        return serial

    length, batches = len(loader) if repeats_sessions(loader) else None, endless()
    return Operation(
        batches.__next__,
        burst=burst_of(loader),
        loader=again,
        epochs=partial(Epochs, loader, again),
        alone=alone,
    )
