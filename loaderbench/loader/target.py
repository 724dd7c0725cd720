"""Finding the user's loader from FILE.py:NAME or module:NAME, and reporting their code's errors."""

import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.errors import UserError

_OURS = r"site-packages|<frozen|harness/|loaderbench/(loader|runner)/"


def find(target: str) -> Any:
    place, _, name = target.rpartition(":")
    if not place or not name.isidentifier():
        raise UserError(f"{target!r} names nothing. Write FILE.py:NAME or module:NAME.")
    module = _run_file(Path(place)) if place.endswith(".py") else _import(place)
    if not hasattr(module, name):
        raise UserError(
            f"{place} has no {name!r}. Define it at the top level, outside any "
            "`if __name__ == '__main__'`."
        )
    return getattr(module, name)


def find_loader(target: str) -> Any:
    """The loader that `target` names, or the one that the function of that name returns."""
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


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Report an exception in one line, with the place where it was raised."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # torch puts a worker's traceback into the message, so look for the place in all the text.
        text = "".join(traceback.format_exception(error, chain=False)).replace("\\n", "\n")
        places = re.findall(r'File "([^"]+)", line (\d+)', text)
        theirs = [p for p in places if not re.search(_OURS, p[0])]
        where = " at {}:{}".format(*theirs[-1]) if theirs else ""
        said = text.strip().splitlines()[-1] if "Original Traceback" in text else None
        raise UserError(
            f"{what} failed{where}: {said or f'{type(error).__name__}: {error}'}"
        ) from error


def _run_file(path: Path) -> ModuleType:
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
    with users_code(path.name):
        spec.loader.exec_module(module)
    return module


def _import(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    del sys.argv[1:]
    with users_code(f"importing {name}"):
        return importlib.import_module(name)
