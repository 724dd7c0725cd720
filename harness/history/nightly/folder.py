"""Taking hold of a results folder: one writer, one kind of numbers, and nothing unreadable."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from asv import util
from asv.results import Results
from filelock import FileLock, Timeout

from harness.errors import UserError
from harness.folders import SUITE, home, write_atomically
from harness.history import record
from harness.history.choice import chosen
from harness.history.nightly import stored

HARDWARE = ("os", "arch", "cpu", "num_cpu", "ram")


@contextlib.contextmanager
def held(results: Path, origin: record.Origin) -> Iterator[list[str]]:
    """Lock and mend the folder. Yields a sentence for each file that was set aside."""
    histories = [(folder / "results").resolve() for folder in (home(), SUITE)]
    only = [record.Origin("experanto", "standard")] * (results.resolve() in histories)
    with contextlib.ExitStack() as stack:
        _require(results, origin, only)
        results.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(results / ".lock", timeout=0))
        except Timeout:
            raise UserError(
                f"another run is writing to {results}. Wait until it ends, or give each run or "
                "shard a folder of its own with --results."
            ) from None
        _require(results, origin, record.read(results, record.Origin))
        if not (results / ".gitignore").exists():
            write_atomically(results / ".gitignore", ".lock\n.*.partial\n")
        yield _mend(results)


def claim(results: Path, origin: record.Origin, cases: list[stored.Case]) -> None:
    """Record the origin. asv alone records none, but a benchmark's version tells the size."""
    if record.read(results, record.Origin):
        return
    versions = {case.version for case in cases}
    usual = results.resolve() == chosen().results().resolve()
    for result in map(stored.load, [] if usual else results.glob(stored.RESULT_FILES)):
        library = result["env_name"].partition("-")[0]
        sized = any(version in versions for _, version, _ in stored.cells(result))
        if not sized or library != origin.library.removeprefix("bundled "):
            raise UserError(
                f"{results} holds numbers of another library, size or suite. "
                "Name another folder with --results."
            )
    record.write(results, record.Origin, [origin])


def _require(results: Path, origin: record.Origin, present: list[record.Origin]) -> None:
    if other := next((other for other in present if other != origin), None):
        raise UserError(
            f"{results} is for {other.library} at the {other.size} size, and these numbers are of "
            f"{origin.library} at the {origin.size} size. Name another folder with --results."
        )


def damaged(results: Path) -> list[Path]:
    """The files that asv or loaderbench cannot read."""
    files = [
        *results.glob("benchmarks.json"),
        *results.glob("*/machine.json"),
        *results.glob(stored.RESULT_FILES),
    ]
    found = [file for file in sorted(files) if not _readable(file)]
    return found + [results / k.FILE for k in record.KINDS if None in record.lines(results, k)]


def _readable(file: Path) -> bool:
    try:
        content = stored.load(file)
        if file.name == "benchmarks.json":
            stored.suite(file.parent)
            return True
        if file.name == "machine.json":
            return (content["version"], content["machine"]) == (1, file.parent.name)
        result = Results.load(str(file), machine_name=file.parent.name)
        numbers = all(isinstance(v, float | int | None) for _, _, v in stored.cells(content))
        return numbers and result.commit_hash.startswith(file.name[:8])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, util.UserError):
        return False


def _mend(results: Path) -> list[str]:
    for partial in [*results.glob(".*.json*.partial"), *results.glob("*/.*.json*.partial")]:
        partial.unlink()
    said, ours = [], {results / kind.FILE: kind for kind in record.KINDS}
    for file in damaged(results):
        names = (file.with_name(f"{file.name}.damaged{n or ''}") for n in itertools.count())
        aside = next(name for name in names if not name.exists())
        if kind := ours.get(file):  # its sound lines stay in use
            aside.write_bytes(file.read_bytes())
            record.write(results, kind, record.read(results, kind))
        else:
            file.rename(aside)
        said.append(f"A damaged file was set aside as {aside.relative_to(results)}")
    for file in results.glob(stored.RESULT_FILES):
        if not (machine := file.with_name("machine.json")).exists():  # asv would skip its results
            params = stored.load(file)["params"]
            fields = {name: params[name] for name in ("machine", *HARDWARE) if name in params}
            write_atomically(machine, json.dumps(fields | {"version": 1}, indent=4, sort_keys=True))
    return said
