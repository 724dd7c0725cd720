"""Which DataLoaders a script builds, where, and how long it waits for each: at almost no cost.

`--fast` and `--tune` need no more than that, and must not be slowed by stage timers.
"""

import linecache
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile, takewhile
from types import FrameType
from typing import Any

from torch.utils.data import IterableDataset

from loaderbench.loaders.introspection import is_users
from loaderbench.timing import guard, patches
from loaderbench.timing.recorder import Advance, Detail, Listener, Recorder, WaitAdder, WaitTotals
from loaderbench.timing.render import short
from loaderbench.training.script import execution
from loaderbench.training.stand_in import StepTimes

NOTING = "noting the DataLoaders"
_MOST_SITES = 500  # lines that build loaders, which bounds the memory
_MOST_STEPS = 1000  # of a loader, whose times are kept for the tuner: enough for a steady mean


@dataclass(eq=False)
class Use(WaitTotals):
    """Adds up the batches of the loaders that one line builds. Times are in seconds."""

    file: str
    line: int
    loader: Any = None  # the latest that was looped over, if there is an `on_request`
    # The times of each step, if there is an `on_request`.
    steps: deque[StepTimes] = field(default_factory=lambda: deque(maxlen=_MOST_STEPS))

    @property
    def place(self) -> str:
        return f"{short(self.file)}:{self.line}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def stall(self) -> float:
        """Return the share of the loop that waited for these loaders."""
        return self.waited / (self.waited + self.between or 1)


class _StepKeeper:
    """Keeps the length of each step of an iterator's loop, and tells of each request."""

    def __init__(self, advance: Advance, use: Use, on_request: Callable[[Use], None]) -> None:
        self._adder, self._use, self._on_request = WaitAdder(advance, use), use, on_request
        self._began = StepTimes.now()  # the latest step

    def next(self, iterator: Any) -> Any:
        """Return the iterator's next batch."""
        if self._adder.step_began is not None and iterator._num_yielded:
            self._use.steps.append(self._began.until_now())
        self._on_request(self._use)
        batch = self._adder.next(iterator)
        self._began = StepTimes.now()
        return batch


class Uses(Listener):
    """Adds up a recorder's waits for torch's DataLoaders, by the line that built each loader."""

    def __init__(self, on_request: Callable[[Use], None] | None = None) -> None:
        """`on_request` is called before a loader is asked for a batch. It may end the script."""
        self.by_site: dict[tuple[str, int, object], Use] = {}
        self._on_request = on_request
        self._sites: weakref.WeakKeyDictionary[Any, tuple[str, int]] = weakref.WeakKeyDictionary()

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Note every DataLoader that is built or looped over within `with`."""
        recorder = Recorder(Detail.WAITS, self)
        with patches.for_recording(recorder.detail), recorder.recording(), ExitStack() as undo:
            note_site = partial(guard.attempt, NOTING, self._note_site)
            guard.attempt(NOTING, patches.tell_of_loaders, note_site, undo)
            yield

    def on_iterator(self, loader: Any, advance: Advance) -> Advance:
        is_torchs = not getattr(loader, "uses_threads", False)
        if not (is_torchs and (use := guard.attempt(NOTING, self.of, loader))):
            return advance
        if self._on_request:
            return _StepKeeper(advance, use, self._on_request).next
        return WaitAdder(advance, use).next

    def _note_site(self, loader: Any, init: FrameType) -> None:
        """Note the user's innermost line on the way to `init`, the frame that builds a loader.

        A framework that rebuilds a loader keeps its dataset, by which the first line is found.
        """
        if loader in self._sites:
            return
        stack = (frame for frame, _ in traceback.walk_stack(init))
        frames = takewhile(lambda frame: frame.f_globals is not vars(execution), stack)
        callers = list(dropwhile(partial(_builds, loader), frames))
        own = next((frame for frame in callers if is_users(frame.f_code.co_filename)), callers[0])
        site = own.f_code.co_filename, own.f_lineno
        if own is not callers[0]:  # a framework built it
            earlier = [other for other in self._sites if other.dataset is loader.dataset]
            alike = [other for other in earlier if other.batch_size == loader.batch_size]
            site = self._sites[(alike or earlier)[-1]] if earlier else site
        self._sites[loader] = site

    def of(self, loader: Any) -> Use | None:
        """Return the Use that a loader counts for, or None if there are too many."""
        file, line = self._sites.get(loader) or ("an unknown file", 0)
        # One line may build the loaders for training and for validation, and anew for each epoch.
        dataset = loader.dataset
        is_indexed = not isinstance(dataset, IterableDataset) and isinstance(dataset, Sized)
        key = file, line, (type(dataset), len(dataset) if is_indexed else None)
        if key not in self.by_site and len(self.by_site) < _MOST_SITES:
            self.by_site[key] = Use(file, line)
        if (use := self.by_site.get(key)) and self._on_request:
            use.loader = loader
        return use


def _builds(loader: Any, frame: FrameType) -> bool:
    """Return whether a frame is a method of this loader, or a framework's wrapper around one."""
    code = frame.f_code
    is_method = code.co_name == "__init__" or not is_users(code.co_filename)
    return is_method and code.co_argcount > 0 and frame.f_locals.get(code.co_varnames[0]) is loader
