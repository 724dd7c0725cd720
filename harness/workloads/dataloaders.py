"""The library's dataset and loaders, and our own loaders over its dataset."""

import gc
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import harness
from harness.library import Library, measured, tensors
from harness.workloads import configs
from harness.workloads.data import SYNTHETIC, Data
from harness.workloads.operation import over
from loaderbench import process
from loaderbench.memory import tree_pss
from loaderbench.operation import Operation

EPOCH_ITEMS = 8  # from each session, in the workloads that run a whole epoch
MEMORY_BATCHES = 8  # over which a peak is taken, so that the workers fill their queues anew
READING_SECONDS = 0.1  # between two readings of PSS, which are dear


def _depth(sessions: int, config: Any) -> int:
    """Return how many batches the workers make before anyone asks."""
    loading = config["dataloader"]
    return sessions * loading["num_workers"] * (loading.get("prefetch_factor") or configs.PREFETCH)


def builder(
    kind: str,
    sessions: int = 2,
    library: Library | None = None,
    data: Data = SYNTHETIC,
    **settings: Any,
) -> Callable[..., Any]:
    """Return a function that makes a new loader of a kind. Its keywords override the settings."""
    import torch

    chosen = library or measured()
    chosen.module("datasets")
    folders = data.sessions(1 if kind == "multi_epoch" else sessions, data.config(**settings))

    def build(**changes: Any) -> Any:
        torch.manual_seed(0)
        return chosen.loader(kind, folders, chosen.config(data.config(**settings | changes)))

    return build


def _epochs(loader: Any) -> Iterator[Any]:
    """Yield batches without end. It never asks for more than an epoch has: some commits raise."""
    if not len(loader):
        raise RuntimeError("the loader has no batches")
    while True:
        yield from itertools.islice(loader, len(loader))


def _steady(build: Callable[..., Any], depth: int, burst: int) -> Operation:
    """Make an operation that takes the next batch, once `depth` prefetched ones are used up."""
    batches = _epochs(build())
    for _ in range(depth):
        next(batches)
    return Operation(
        call=lambda: next(batches),
        output=lambda: tensors(next(iter(build(shuffle=False)))),
        burst=burst,  # parallel workers deliver in bursts
        loader=build,
        epoch=build,
    )


def steady(
    kind: str,
    workers: int,
    sessions: int = 2,
    library: Library | None = None,
    data: Data = SYNTHETIC,
    **settings: Any,
) -> Operation:
    """Take one batch from a running loader of the library's, as a consumer that never pauses."""
    sessions = 1 if kind == "multi_epoch" else sessions
    build = builder(kind, sessions, library, data, workers=workers, **settings)
    depth = _depth(sessions, data.config(workers=workers))
    return _steady(build, depth, burst=max(1, sessions * workers))


def batch_size(size: int, data: Data = SYNTHETIC) -> Operation:
    """Take one steady batch of this size, with no workers."""
    return steady("multisession", workers=0, data=data, batch_size=size)


def sessions(count: int, data: Data = SYNTHETIC) -> Operation:
    """Take one steady batch from so many sessions, each with one worker."""
    data.require_sessions(count)
    return steady("multisession", workers=1, sessions=count, data=data)


def cached(workers: int, data: Data = SYNTHETIC) -> Operation:
    """Take one steady batch from a loader with cache_data."""
    return steady("multisession", workers, data=data, cache_data=True)


def _dataset(library: Library, data: Data, cache_data: bool = False) -> Callable[[], Any]:
    """Return a function that opens one session as a ChunkDataset."""
    library.module("datasets")
    config = library.config(data.config(cache_data=cache_data))
    [folder] = data.sessions(1, config)
    return lambda: library.dataset(folder, config)


def opening(cache_data: bool, data: Data = SYNTHETIC) -> Operation:
    """Open one session as a ChunkDataset."""
    build = _dataset(measured(), data, cache_data)
    return Operation(build, output=lambda: len(build()))


def items(dataset: Any) -> Operation:
    """Make an operation that takes one item of a dataset, at seeded random places."""
    import torch

    indices = np.random.default_rng(0).integers(len(dataset), size=64).tolist()
    epoch = partial(torch.utils.data.DataLoader, dataset, batch_size=None)
    operation = over(indices, dataset.__getitem__, burst=4)
    return replace(operation, loader=partial(epoch, sampler=indices), epoch=epoch)


def item(cache_data: bool, library: Library | None = None, data: Data = SYNTHETIC) -> Operation:
    """Take one item of a ChunkDataset."""
    return items(_dataset(library or measured(), data, cache_data)())


def default_config(unit: str, data: Data = SYNTHETIC) -> Operation:
    """Take an "item" or a "batch" under the configuration that the commit itself ships."""
    library = measured()
    config = library.default_config()
    folders = data.sessions(1, config)
    if unit == "item":
        # A commit's own settings can make an epoch too large to check, even of a small recording.
        return replace(items(library.dataset(folders[0], config)), epoch=None)

    def build(**changes: Any) -> Any:
        arguments = {**config["dataloader"], **changes}
        changed = library.config({**config, "dataloader": arguments})
        return library.loader("multisession", folders, changed)

    burst = max(1, config["dataloader"]["num_workers"])
    return replace(_steady(build, _depth(1, config), burst), epoch=None)


def first_batch(kind: str, workers: int, sessions: int = 1, data: Data = SYNTHETIC) -> Operation:
    """Go from nothing to the first batch, which opens the sessions and starts the workers."""
    build = builder(kind, sessions, data=data, workers=workers)
    running: list[Any] = []

    def call() -> Any:
        running.append(iter(build()))
        return next(running[0])

    def stop_workers() -> None:
        running.clear()
        gc.collect()

    return Operation(call, prepare=stop_workers)


def _short_epoch(kind: str, workers: int, data: Data) -> Any:
    """Make a loader whose epoch has about EPOCH_ITEMS items from each session."""
    starts = len(_dataset(measured(), data)())
    return builder(kind, data=data, workers=workers, stride=max(1, starts // EPOCH_ITEMS))()


def epoch(kind: str, data: Data = SYNTHETIC) -> Operation:
    """Run one short epoch after another, so that prefetching between them is paid in the next."""
    loader = _short_epoch(kind, workers=2, data=data)

    def call() -> int:
        return sum(1 for _ in itertools.islice(loader, len(loader)))

    def whole() -> None:
        # This loader resumes an epoch that was not run to its very end.
        if sum(1 for _ in loader) != len(loader):
            raise RuntimeError("the epoch did not have len(loader) batches")

    run = whole if kind == "concat" else call
    run()
    return Operation(run, output=lambda: len(loader))


def epoch_end(kind: str, data: Data = SYNTHETIC) -> int:
    """Return 0 if a plain loop ends after `len(loader)` batches, and 1 if it raises or goes on."""
    loader = _short_epoch(kind, workers=0, data=data)
    batches = iter(loader)
    for _ in range(len(loader)):
        next(batches)
    try:
        next(batches)
    except StopIteration:
        return 0
    except Exception:
        return 1
    return 1


def plain_loop(kind: str, data: Data = SYNTHETIC) -> Operation:
    """Run the loop of `epoch_end`, but raise an error at the end, so that the gate can show it."""

    def loop() -> int:
        loader = _short_epoch(kind, workers=0, data=data)
        return sum(1 for _ in itertools.islice(loader, len(loader) + 1)) - len(loader)

    measured().module("datasets")
    return Operation(loop, output=loop)


def peak_memory(start: Callable[[], Operation]) -> int:
    """Return the highest PSS, in bytes, while the operation that `start` makes is called.

    It covers this process, its workers and the process that holds their imports.
    """
    done, readings = threading.Event(), []

    def watch() -> None:
        while not done.wait(READING_SECONDS):
            readings.append(tree_pss(process.FIRST_PID))

    operation = start()  # forks, so before the thread
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        operation.time(MEMORY_BATCHES)
    finally:
        done.set()
        watcher.join()
    return max([*readings, tree_pss(process.FIRST_PID)])


def memory(kind: str, cache_data: bool) -> int:
    return peak_memory(lambda: steady(kind, workers=2, cache_data=cache_data))


def _own_loader(make: Callable[..., Any], data: Data, **arguments: Any) -> Callable[..., Any]:
    """Return a function that makes a loader of the class `make` over the library's dataset."""
    import torch

    dataset = _dataset(measured(), data)()

    def build(shuffle: bool = True) -> Any:
        torch.manual_seed(0)
        return make(dataset, batch_size=4, shuffle=shuffle, drop_last=True, **arguments)

    return build


def threaded(threads: int, data: Data = SYNTHETIC) -> Operation:
    """Take one steady batch from harness.ThreadedDataLoader."""
    build = _own_loader(harness.ThreadedDataLoader, data, num_workers=threads, thread_safe=True)
    return _steady(build, threads * configs.PREFETCH + 1, burst=2)


def threaded_memory() -> int:
    return peak_memory(lambda: threaded(2))


def reusing(workers: int, data: Data = SYNTHETIC) -> Operation:
    """Take one steady batch from harness.DataLoader, which reuses its shared memory."""
    build = _own_loader(harness.DataLoader, data, num_workers=workers)
    return _steady(build, workers * configs.PREFETCH + 1, burst=workers)


def reusing_memory() -> int:
    return peak_memory(lambda: reusing(2))


def split(shards: int, data: Data = SYNTHETIC) -> Operation:
    """Take one batch of a split loader, from each shard in turn."""
    import torch

    build = _own_loader(torch.utils.data.DataLoader, data)
    loaders = harness.split_dataloader(build(), ["cpu"] * shards, remainder="drop", reshuffle=False)
    turns = itertools.cycle([_epochs(loader) for loader in loaders])
    return Operation(lambda: next(next(turns)))
