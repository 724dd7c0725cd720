"""The one module that replaces functions of torch's. Each patch lasts for a `with` block."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib import import_module
from types import FrameType
from typing import Any

import torch
from torch.utils.data import dataloader

from loaderbench import clock
from loaderbench.loaders.epoch import Epoch
from loaderbench.timing import guard, iterators, recorder, workers
from loaderbench.timing.recorder import Advance, Detail, Listener, Recorder


def _is_dynamo_compiling() -> bool:
    """Stand in for `torch.compiler.is_compiling`, which came with torch 2.3."""
    return "torch._dynamo" in sys.modules and torch._dynamo.is_compiling()


is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", _is_dynamo_compiling)


def _replace(owner: Any, name: str, new: Any, undo: ExitStack) -> None:
    """Set an attribute of a class or a module until `undo` is closed."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, new)


class _SharedPatch:
    """A patch that goes in once, and stays for as long as any recorder needs it."""

    def __init__(self, detail: Detail, part: str, install: Callable[[ExitStack], None]) -> None:
        """Recorders need the patch from `detail` on. If `install` fails, `part` is turned off."""
        self.detail, self._part, self._install = detail, part, install
        self._lock, self._undo, self._users = threading.Lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                guard.attempt(self._part, self._install, self._undo)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@contextmanager
def for_recording(detail: Detail) -> Iterator[None]:
    """Make torch report all that a recorder needs at this level of detail."""
    with ExitStack() as undo:
        for patch in _FOR_RECORDING:
            if detail >= patch.detail:
                undo.enter_context(patch)
        yield


# Iterators, from Detail.WAITS on


def _torchs_iterator() -> Any:
    """Return the base class of torch's iterators, or None if it is not as we know it."""
    base = getattr(dataloader, "_BaseDataLoaderIter", None)
    return base if {"__init__", "__next__"} <= getattr(base, "__dict__", {}).keys() else None


def _patch_iterators(undo: ExitStack) -> None:
    for kind in filter(None, (Epoch, _torchs_iterator())):
        init, advance = vars(kind)["__init__"], vars(kind)["__next__"]
        _replace(kind, "__init__", _adopting(init, advance), undo)
        _replace(kind, "__next__", _adopting_late(advance), undo)


def _adopting(init: Callable[..., None], advance: Advance) -> Callable[..., None]:
    """Wrap an iterator's `__init__`, so that each new iterator reports to the recorders."""

    def __init__(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        began = clock.now_ns()
        init(self, loader, *args, **kwargs)
        guard.attempt(guard.BATCHES, iterators.add_up_waits, self, loader, advance)
        guard.attempt(guard.BATCHES, iterators.adopt_new, self, loader, began, _patch_new_python)

    return __init__


def _adopting_late(advance: Advance) -> Advance:
    """Wrap an iterator's `__next__`, so that one which is older than a recorder reports too."""

    def __next__(self: Any) -> Any:
        may_be_new = (recorder.of_stages or recorder.on_demand) and not hasattr(self, "_pass")
        if may_be_new and guard.attempt(guard.BATCHES, iterators.adopt_old, self):
            return next(self)
        return getattr(self, "_timed_advance", advance)(self)

    return __next__


# Fetchers, from Detail.STAGES on


def _patch_fetchers(undo: ExitStack) -> None:
    kind = getattr(dataloader, "_DatasetKind", None)
    if kind and _torchs_iterator() and "create_fetcher" in vars(kind):
        timed = workers.timed_creation(kind.create_fetcher)
        _replace(kind, "create_fetcher", staticmethod(timed), undo)
    else:
        guard.turn_off(guard.STAGES, "finding that this torch's internals differ from those known")


def _patch_new_python() -> None:
    """Patch the fetchers of a spawned worker for good. A forked one inherits the patch."""
    _patch_fetchers(ExitStack())


# Steps and CUDA, at Detail.LOOP. Modules get no hook, since it would change what torch.compile
# makes of a model. The forward pass is found by sampling.


def _listener_of(found: Recorder | None) -> Listener | None:
    """Return the listener of a recorder, if that recorder follows a whole loop."""
    return found.listener if found and found.detail is Detail.LOOP else None


def _patch_steps(undo: ExitStack) -> None:
    original = torch.autograd.backward

    @wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        listener = guard.attempt(guard.STEPS, _tell_of_backward, args)
        try:
            return original(*args, **kwargs)
        finally:
            if listener:
                guard.attempt(guard.STEPS, listener.after_backward)

    def after_update(*_: Any) -> None:
        if not is_compiling():
            guard.attempt(guard.STEPS, _tell_of_update)

    _replace(torch.autograd, "backward", backward, undo)
    optimizers = import_module("torch.optim.optimizer")
    undo.callback(optimizers.register_optimizer_step_post_hook(after_update).remove)


def _tell_of_backward(args: tuple[Any, ...]) -> Listener | None:
    """Tell of a backward pass that begins. Return the listener if it wants to hear of the end."""
    listener = _listener_of(recorder.current())
    return listener if listener and listener.before_backward(*args[:1]) else None


def _tell_of_update() -> None:
    if listener := _listener_of(recorder.current()):
        listener.after_update()


def _patch_cuda(undo: ExitStack) -> None:
    _tell_after(torch.cuda, "set_stream", "on_stream", undo)
    _tell_after(torch.cuda.CUDAGraph, "capture_begin", "on_capture_begin", undo)
    _tell_after(torch.cuda.CUDAGraph, "capture_end", "on_capture_end", undo)
    _tell_after(torch.cuda.CUDAGraph, "replay", "on_replay", undo)


def _tell_after(owner: Any, name: str, method: str, undo: ExitStack) -> None:
    """After each call of `owner.name`, call the listener's `method` with the first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def telling(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        # The use of a stream alone does not start a recorder.
        if not is_compiling() and (listener := _listener_of(recorder.begun())):
            guard.attempt(guard.GPU, getattr(listener, method), (*args, *kwargs.values())[0])
        return result

    _replace(owner, name, telling, undo)


_FOR_RECORDING = (
    _SharedPatch(Detail.WAITS, guard.BATCHES, _patch_iterators),
    _SharedPatch(Detail.STAGES, guard.BATCHES, _patch_fetchers),
    _SharedPatch(Detail.LOOP, guard.STEPS, _patch_steps),
    _SharedPatch(Detail.LOOP, guard.GPU, _patch_cuda),
)


# Patches that one command needs. Each lasts until `undo` is closed.


def wrap_passes(around: Callable[[str, Any, Any, Any], Any], undo: ExitStack) -> None:
    """Have `around(name, function, args, kwargs)` make every forward and backward pass."""

    def wrap(owner: Any, attribute: str, name: str) -> None:
        original = getattr(owner, attribute)

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            return around(name, original, args, kwargs)

        _replace(owner, attribute, wrapped, undo)

    # Global module hooks would put every inner module on torch's slow path.
    wrap(torch.nn.Module, "__call__", "forward")
    wrap(torch.autograd, "backward", "backward")


def tell_of_loaders(tell: Callable[[Any, FrameType], object], undo: ExitStack) -> None:
    """Call `tell` with each DataLoader that is built, and with the frame of its `__init__`."""
    # torch's `__init__` ends with this call. It is not wrapped itself, as Lightning reads its
    # signature.
    check = dataloader.DataLoader.check_worker_number_rationality

    @wraps(check)
    def built(loader: Any) -> None:
        tell(loader, sys._getframe(1))
        check(loader)

    _replace(dataloader.DataLoader, "check_worker_number_rationality", built, undo)


def steer_iterators(
    context_for: Callable[[Any, Any], Any], tell: Callable[[Any, Any], object], undo: ExitStack
) -> None:
    """Have torch's iterators start their workers with `context_for(loader, its own context)`.

    All other code still sees the loader's own. `tell` gets each loader with its new iterator.
    """
    kind = dataloader.DataLoader
    make_iterator, own_context = kind._get_iterator, vars(kind)["multiprocessing_context"]

    def _get_iterator(loader: Any) -> Any:
        iterator = make_iterator(loader)
        tell(loader, iterator)
        return iterator

    def multiprocessing_context(loader: Any) -> Any:
        chosen = own_context.fget(loader)
        torch_asks = sys._getframe(1).f_globals is vars(dataloader)
        return context_for(loader, chosen) if torch_asks else chosen

    _replace(kind, "_get_iterator", _get_iterator, undo)
    _replace(kind, "multiprocessing_context", own_context.getter(multiprocessing_context), undo)


def tell_of_spawned_ranks(tell: Callable[[list[Any]], object], undo: ExitStack) -> None:
    """Call `tell` with the processes that `torch.multiprocessing.spawn` starts."""
    context = import_module("torch.multiprocessing").ProcessContext
    init = context.__init__

    def __init__(self: Any, processes: list[Any], *args: Any, **kwargs: Any) -> None:
        tell(processes)
        init(self, processes, *args, **kwargs)

    _replace(context, "__init__", __init__, undo)
