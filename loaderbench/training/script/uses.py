"""Which DataLoaders a script builds, where, and how long it waits for each: at almost no cost.

`--fast` and `--tune` need no more than that, and must not be slowed by the full watcher.
"""

import linecache
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from itertools import dropwhile
from time import perf_counter, thread_time
from types import FrameType
from typing import Any

from torch.utils.data import IterableDataset, dataloader

from loaderbench.loaders.introspection import is_users
from loaderbench.loaders.rows import Rows
from loaderbench.timing import guard
from loaderbench.timing.render import short

NOTING = "noting the DataLoaders"
_MOST_SITES = 500


@dataclass
class Use:
    """The loaders that one line builds. Times are in seconds."""

    file: str
    line: int
    loader: Any = None  # the latest that was looped over, if there is an `on_request`
    batches: int = 0
    waited: float = 0
    between: float = 0  # from a batch to the request for the next of its epoch
    steps: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=1000))

    @property
    def place(self) -> str:
        return f"{short(self.file)}:{self.line}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def stall(self) -> float:
        return self.waited / (self.waited + self.between or 1)


class Uses:
    """`on_request` is called before a loader is asked for a batch. With it, the length of each step
    is noted too, on the clock and on the loop's thread."""

    def __init__(self, on_request: Callable[[Use], None] | None = None) -> None:
        self.by_site: dict[tuple[str, int, object], Use] = {}
        self._on_request = on_request
        self._sites: weakref.WeakKeyDictionary[Any, tuple[str, int]] = weakref.WeakKeyDictionary()

    @contextmanager
    def noting(self) -> Iterator[None]:
        with ExitStack() as undo:
            guard.attempt(NOTING, self._patch, undo)
            yield

    def _patch(self, undo: ExitStack) -> None:
        loaders: Any = dataloader.DataLoader
        iterators: Any = dataloader._BaseDataLoaderIter
        check, start, advance = (
            loaders.check_worker_number_rationality,
            iterators.__init__,
            iterators.__next__,
        )

        @wraps(check)
        def built(loader: Any) -> None:
            """torch's `__init__` ends with this call. Lightning reads that one's signature."""
            guard.attempt(NOTING, self._note_site, loader, sys._getframe())
            check(loader)

        def started(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            start(iterator, loader, *args, **kwargs)
            iterator._use, iterator._given = guard.attempt(NOTING, self.of, loader), None

        def timed(iterator: Any) -> Any:
            if (use := vars(iterator).get("_use")) is None:
                return advance(iterator)
            given, iterator._given = iterator._given, None
            if given:
                step = perf_counter() - given[0]
                use.between += step
                if self._on_request:
                    use.steps.append((step, thread_time() - given[1]))
            if self._on_request:
                self._on_request(use)
            asked = perf_counter()
            batch = advance(iterator)
            iterator._given = perf_counter(), thread_time() if self._on_request else 0
            use.batches += 1
            use.waited += iterator._given[0] - asked
            return batch

        for owner, name, new in (
            (loaders, "check_worker_number_rationality", built),
            (iterators, "__init__", started),
            (iterators, "__next__", timed),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, new)

    def _note_site(self, loader: Any, check: FrameType) -> None:
        """The user's innermost line. A framework that rebuilds a loader keeps its dataset, by
        which the first line is found again."""
        if loader in self._sites:
            return
        frames = [frame for frame, _ in traceback.walk_stack(check.f_back)]
        callers = list(dropwhile(partial(_builds, loader), frames))
        own = next((frame for frame in callers if is_users(frame.f_code.co_filename)), callers[0])
        site = own.f_code.co_filename, own.f_lineno
        same = (at for other, at in self._sites.items() if other.dataset is loader.dataset)
        self._sites[loader] = site if own is callers[0] else next(same, site)

    def of(self, loader: Any) -> Use | None:
        file, line = self._sites.get(loader) or ("an unknown file", 0)
        # One line may build the loaders for training and for validation, and anew for each epoch.
        dataset = loader.dataset.dataset if type(loader.dataset) is Rows else loader.dataset
        is_indexed = not isinstance(dataset, IterableDataset) and isinstance(dataset, Sized)
        key = file, line, (type(dataset), len(dataset) if is_indexed else None)
        if key not in self.by_site and len(self.by_site) < _MOST_SITES:
            self.by_site[key] = Use(file, line)
        if (use := self.by_site.get(key)) and self._on_request:
            use.loader = loader
        return use


def _builds(loader: Any, frame: FrameType) -> bool:
    return frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is loader
