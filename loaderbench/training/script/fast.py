"""`run --fast`: torch's DataLoaders load as `harness.DataLoader` does, with the same batches.

The script's loaders are not changed. torch's iterator alone is given our multiprocessing context,
and only its private fetcher gathers rows.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from loaderbench.loaders import processes
from loaderbench.loaders.blocks import Lease
from loaderbench.loaders.context import ReusingContext, is_standard, reuses_memory, ways_of_travel
from loaderbench.loaders.introspection import setting
from loaderbench.loaders.processes import can_reuse_memory, knows_this_torch
from loaderbench.loaders.rows import FEWEST_ROWS, can_gather, gather_rows
from loaderbench.system import usable_cores
from loaderbench.timing import guard, patches
from loaderbench.timing.attribution import STARVED
from loaderbench.timing.render import wrapped
from loaderbench.training.script.uses import Use, Uses
from loaderbench.units import plural

SPEEDING = "--fast"
_REUSES = "its workers hand their batches over in memory that is used again"
_SENDS = "its workers send their small batches without a file of shared memory for each tensor"
_GATHERS = "the rows of a batch are gathered in one call"
_MOST_SHOWN = 10  # loaders that the report names, so that it stays short
_NOTABLE_WAIT = 0.1  # seconds in all. A user does not miss less, whatever its share


@contextmanager
def speeding_up(at_exit: Callable[[Callable[[], None]], None], root: int) -> Iterator[None]:
    """Make torch's DataLoaders load the quick way within `with`.

    `at_exit` takes the function that says what was done, in each process that loads. `root` is the
    process id of the command.
    """
    speeder = _Speeder(at_exit, root)
    with speeder.uses.noting(), ExitStack() as undo:
        guard.attempt(SPEEDING, speeder.patch, undo)
        yield


@dataclass
class _Treatment:
    """What was done to the latest iterator of a loader."""

    workers: int | None
    why_not: str  # for the case that nothing was changed
    gathers: bool = False
    ways: set[type] = field(default_factory=set)  # in which its batches have travelled

    def changes(self) -> list[str]:
        """List what really happened in another way than under torch."""
        handover = [_REUSES] if Lease in self.ways else [_SENDS] if bytes in self.ways else []
        return [*handover, _GATHERS] if self.gathers else handover


class _Speeder:
    """Changes how each new iterator loads, and reports at exit what it changed."""

    def __init__(self, at_exit: Callable[[Callable[[], None]], None], root: int) -> None:
        self.uses, self._root = Uses(), root
        self._at_exit, self._reporter = at_exit, 0
        self._done: dict[Use | None, _Treatment] = {}

    def patch(self, undo: ExitStack) -> None:
        patches.steer_iterators(_context_for, partial(guard.attempt, SPEEDING, self._note), undo)
        self._report_at_exit()

    def _report_at_exit(self) -> None:
        """Arrange for this process's report, once, unless it is a loader's worker."""
        if self._reporter != os.getpid() and not torch.utils.data.get_worker_info():
            self._reporter = os.getpid()
            self._at_exit(self._report)

    def _note(self, loader: Any, iterator: Any) -> None:
        """Gather rows where there are no workers to do so, and remember what was changed."""
        self._report_at_exit()
        reason = _why_not(loader)
        done = self._done[self.uses.of(loader)] = _Treatment(loader.num_workers, reason)
        if reason:
            return
        if reuses_memory(iterator):
            done.why_not = "its batches hold no tensor and no large array"
            done.ways = ways_of_travel(iterator)
            is_batched = loader.batch_sampler is not None
            done.gathers = is_batched and can_gather(loader.dataset, loader.collate_fn)
        elif loader.num_workers:
            done.why_not = "its workers are of its own kind"
        else:
            done.why_not = "it has no workers"
            done.gathers = gather_rows(iterator._dataset_fetcher)
        done.gathers &= setting(loader.batch_sampler, "batch_size", FEWEST_ROWS) >= FEWEST_ROWS

    def _report(self) -> None:
        """Print a sentence about each loader, the one with most waiting first."""
        if self._reporter != os.getpid():
            return
        self._reporter = -1
        uses = [use for use in self.uses.by_site.values() if use.batches]
        lines = [
            self._about(use) for use in sorted(uses, key=lambda use: -use.waited)[:_MOST_SHOWN]
        ]
        if uses[_MOST_SHOWN:]:
            lines.append(f"{plural(len(uses) - _MOST_SHOWN, 'more loader')} had less waiting.")
        if not lines and self._root == os.getpid():
            lines = ["--fast found no DataLoader to change in the script's own process."]
        if lines and (os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or "0") == "0":
            print(f"\n{wrapped(lines)}", file=sys.__stderr__, flush=True)

    def _about(self, use: Use) -> str:
        """Say what was done to a loader, and what to try if the loop still waited for it."""
        done = self._done.get(use) or _Treatment(None, "it starts its own kind of iterator")
        if changes := done.changes():
            said = f"--fast changed the loader of {use.place}: {', and '.join(changes)}."
        else:
            said = f"--fast changed nothing in the loader of {use.place}, as {done.why_not}."
        if use.stall >= STARVED and use.waited > _NOTABLE_WAIT:
            said += f" The loop still waited for it {use.stall:.0%} of the time."
            if done.workers is not None and done.workers < usable_cores():
                said += (
                    " More workers may help, but could change the random numbers, so that is "
                    "yours to choose: `run --tune` measures it."
                )
            else:
                said += " Plain `run` finds the line."
        return said


def _context_for(loader: Any, chosen: Any) -> Any:
    """Return a context that reuses memory in place of the `chosen` one, where that is safe."""
    return ReusingContext(chosen) if is_standard(chosen) and not _why_not(loader) else chosen


def _why_not(loader: Any) -> str:
    """Say why a loader must be left alone, or return "" if it need not be."""
    if isinstance(loader, processes.DataLoader):
        return "it is one of harness's already"
    if not knows_this_torch():
        return f"harness.DataLoader has not been checked against torch {torch.__version__}"
    if loader.num_workers and not can_reuse_memory():
        return "memory can be used again only on Linux"
    return ""
