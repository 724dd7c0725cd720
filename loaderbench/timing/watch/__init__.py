"""Accounting for all of a training loop's time, while the loop runs as it is written."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module

from loaderbench.loaders import LoaderError
from loaderbench.timing import recorder
from loaderbench.timing.watch.run import Run


@contextmanager
def watch(sources: Iterable[str] = ()) -> Iterator[Run]:
    """Say where the time of the training within `with` goes. The training is not changed.

    with harness.watch() as run:
        train()
    print(run)

    `sources` are the names of functions that load data, where their names do not tell.
    """
    sources = [sources] if isinstance(sources, str) else sources
    outer = recorder.current()
    if outer and isinstance(outer.listener, Run):  # under `loaderbench run`, say
        outer.listener.sources.update(sources)
        yield outer.listener
        return
    try:
        import_module("torch.utils.data")
    except ModuleNotFoundError:
        raise LoaderError(
            "watch looks for torch's DataLoaders and steps, and there is no torch here. Give any "
            "other loader to harness.diagnose."
        ) from None
    from loaderbench.timing import patches

    with patches.for_recording(recorder.Detail.LOOP), Run(sources=sources).watching() as run:
        yield run
