"""Finding the user's loader from FILE.py:NAME or module:NAME, and reporting their code's errors."""

import importlib
import importlib.util
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from loaderbench.errors import UserError, cause_of, frames_of
from loaderbench.importing import once_imported
from loaderbench.loaders.generators import seed_globally
from loaderbench.loaders.introspection import is_users

MOST_PASSES = 2  # backward or over one dataset, on import. A warm-up or statistics need no more
_USE_RUN = "To diagnose a training script as it is written, use `loaderbench run SCRIPT`."


def find(target: str) -> Any:
    """Import the file or module that `target` names, and return its attribute of that name."""
    place, _, name = target.rpartition(":")
    if not place or not name.isidentifier():
        raise UserError(f"{target!r} names nothing. Write FILE.py:NAME or module:NAME.")
    module = _run_file(Path(place)) if place.endswith(".py") else _import(place)
    if not hasattr(module, name):
        raise UserError(
            f"{place} has no {name!r}. Define it at the top level, outside any "
            f"`if __name__ == '__main__'`. {_USE_RUN}"
        )
    return getattr(module, name)


def find_loader(target: str) -> Any:
    """Return the loader that `target` names, or the one that the function of that name returns."""
    found = find(target)
    if callable(found) and not hasattr(type(found), "__iter__"):
        with users_code(target):
            found = found()
    if isinstance(found, str) or not any(hasattr(found, n) for n in ("__iter__", "__getitem__")):
        raise UserError(
            f"{target} gives a {type(found).__name__}. "
            "Name a loader, or a function that returns one."
        )
    return found


def find_two(first: str, second: str) -> tuple[Any, Any]:
    """Return what two targets name. Files in two folders each get their own neighbours."""
    seed_globally(0)  # a file may build its loader as it is imported
    one = find(first)
    here, there = (Path(t.rpartition(":")[0]).resolve().parent for t in (first, second))
    if here != there:
        sys.path[:] = [folder for folder in sys.path if folder != str(here)]
        for name, module in list(sys.modules.items()):
            file = Path(getattr(module, "__file__", None) or "/")
            if file.is_relative_to(here / name.partition(".")[0]) or file.parent == here:
                del sys.modules[name]
    seed_globally(0)
    return one, find(second)


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Report an exception in one line, with the place where it was raised."""
    try:
        yield
    except UserError:
        raise
    except SystemExit as end:
        if end.code in (128 + signal.SIGTERM, 129):  # ours, on SIGTERM or SIGHUP
            raise
        raise UserError(f"{what} exited, with {end.code!r}. {_USE_RUN}") from None
    except Exception as error:
        ours = str(Path(__file__).parent)
        theirs = [f for f in frames_of(error) if is_users(f.file) and not f.file.startswith(ours)]
        where = f" at {theirs[-1].file}:{theirs[-1].line}" if theirs else ""
        raise UserError(f"{what} failed{where}: {cause_of(error)}") from error


def _run_file(path: Path) -> ModuleType:
    """Import a Python file by its path, with its folder on the import path."""
    if not path.is_file():
        raise UserError(f"there is no file {path}. Check the path.")
    path = path.resolve()
    # Under its own name where that is free, so that spawned workers can import it too.
    for name in path.stem, f"_loaderbench_{path.stem}":
        if name not in sys.modules:
            break
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    sys.argv[:] = [str(path)]  # a training script may parse them
    with users_code(path.name), _no_training(path.name):
        spec.loader.exec_module(module)
    return module


def _import(name: str) -> ModuleType:
    """Import a module by its name, with the current folder on the import path."""
    sys.path.insert(0, str(Path.cwd()))
    del sys.argv[1:]
    with users_code(f"importing {name}"), _no_training(name):
        return importlib.import_module(name)


class _Trains(BaseException):
    """Stops a script that trains on import. It is no Exception, which a loop may swallow."""


@contextmanager
def _no_training(what: str) -> Iterator[None]:
    """Stop a script with no main guard. It may warm a model up, or read its data for statistics."""
    counts: Counter[object] = Counter()

    def count(kind: object, most: int) -> None:
        counts[kind] += 1
        if counts[kind] > most:
            raise _Trains

    def guard() -> None:
        """Count torch's backward passes and finished epochs, from now until the import ends."""
        autograd = sys.modules["torch"].autograd
        loading = sys.modules.get("torch.utils.data.dataloader")
        if (kind := getattr(loading, "_BaseDataLoaderIter", None)) is None:
            return
        backward, advance = autograd.backward, kind.__next__

        def counted_backward(*args: Any, **kwargs: Any) -> None:
            count("backward", MOST_PASSES)
            backward(*args, **kwargs)

        def counted_next(batches: Any) -> Any:
            try:
                return advance(batches)
            except StopIteration:
                if not counts:
                    print(f"Note: {what} loops over a loader. {_USE_RUN}", file=sys.stderr)
                count(id(batches._dataset), MOST_PASSES)
                raise

        undo.enter_context(patch.object(autograd, "backward", counted_backward))
        undo.enter_context(patch.object(kind, "__next__", counted_next))

    try:
        with ExitStack() as undo, once_imported("torch", guard):
            yield
    except _Trains:
        raise UserError(
            f"{what} starts to train when it is imported. {_USE_RUN} Or put the training under "
            "`if __name__ == '__main__':`."
        ) from None
