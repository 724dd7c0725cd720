"""The one reader and writer of a results folder, for asv, nightly, merge and publish alike.

Every write holds the folder's lock, and replaces a whole file. So readers need no lock.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from loaderbench.cases import Case, Extras
from loaderbench.errors import UserError
from loaderbench.folders import SUITE, home, write_atomically
from loaderbench.history import jsonl, variants
from loaderbench.history.entries import (
    Baseline,
    CheckResults,
    Commit,
    Confirmation,
    ExactEvidence,
    Note,
    Origin,
    ReportedFinding,
)
from loaderbench.history.jsonl import Entry, Kind
from loaderbench.history.rows import ResultFile, Row
from loaderbench.project.library import RECORDED

LISTING = "benchmarks.json"
MACHINE_FILES = "*/machine.json"
RESULT_FILES = "*/" + "[0-9a-f]" * 8 + "-*.json"
HARDWARE = "os", "arch", "cpu", "num_cpu", "ram"
_UNREADABLE = ValueError, TypeError, KeyError, AttributeError, RecursionError


class Busy(UserError):
    """Another process holds the lock."""


@cache
def _lock(folder: Path) -> FileLock:
    """Return a folder's lock, always the same object, so that its holder may take it again."""
    return FileLock(folder / ".lock", timeout=0)


@dataclass(frozen=True)
class Store:
    """A results folder, which holds asv's files and ours."""

    folder: Path
    extras: Extras = Extras()  # of the suite, for the tags of its cases

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock during the block. Raises `Busy` if another process has it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = _lock(self.folder.resolve()).acquire()
        except Timeout:
            raise Busy(
                f"another run is writing to {self.folder}. Wait until it ends, or give each "
                "nightly run or shard a folder of its own with --results."
            ) from None
        with lock:
            if not (self.folder / ".gitignore").exists():
                write_atomically(self.folder / ".gitignore", ".lock\n.*.partial\n")
            yield

    @contextlib.contextmanager
    def opened_for(self, origin: Origin) -> Iterator[list[str]]:
        """Lock and repair the folder for results of this origin, and refuse any other origin.

        The block gets a sentence for each file that the repair set aside.
        """
        if self.folder.resolve() in [(top / "results").resolve() for top in (home(), SUITE)]:
            self._require(origin, [Origin(*RECORDED)])
        with self.locked():
            self._require(origin, self.read(Origin))
            yield self.repair()

    def _require(self, origin: Origin, present: list[Origin]) -> None:
        """Refuse `origin` unless it is the only one among those `present`."""
        if other := next((other for other in present if other != origin), None):
            raise UserError(
                f"{self.folder} is for {other.library} at the {other.size} size, and these numbers "
                f"are of {origin.library} at the {origin.size} size. Name another results folder."
            )

    def claim(self, origin: Origin, suite: list[Case], trusted: bool = False) -> None:
        """Record the origin of a folder that has none yet.

        Plain asv records no origin. So unless the folder is `trusted`, its results must show the
        same library in their environment's name, and the same size in their benchmarks' versions.
        """
        if self.read(Origin):
            return
        versions, library = {case.version for case in suite}, origin.library.split()[-1]
        for _, result in () if trusted else self.results():
            sized = any(row.columns["version"] in versions for row in result.rows.values())
            if not sized or result.env_name.partition("-")[0] != library:
                raise UserError(
                    f"{self.folder} holds numbers of another library, size or suite. "
                    "Name another folder with --results."
                )
        self.write(Origin, [origin])

    def read(self, kind: type[Kind]) -> list[Kind]:
        return jsonl.read(self.folder / kind.FILE, kind)

    def write(self, kind: type[Kind], entries: Iterable[Kind]) -> None:
        with self.locked():
            jsonl.write(self.folder / kind.FILE, kind, entries)

    def add(self, kind: type[Kind], entries: Iterable[Kind]) -> None:
        with self.locked():
            self.write(kind, [*self.read(kind), *entries])

    def notes(self, commit: str) -> dict[str, Note]:
        """Return the reasons why cases gave no number at a commit, by each case's name."""
        file = self.folder / f"notes/{commit[:8]}.jsonl"
        return {note.case: note for note in jsonl.read(file, Note)}

    def add_notes(self, commit: str, new: Iterable[Note]) -> None:
        """Store notes on a commit. A new note replaces an earlier one on the same case."""
        with self.locked():
            notes = self.notes(commit) | {note.case: note for note in new}
            file = self.folder / f"notes/{commit[:8]}.jsonl"
            jsonl.write(file, Note, (notes[case] for case in sorted(notes)))

    def names(self, pattern: str) -> list[Path]:
        """Return the files that match a glob pattern, relative to the folder."""
        return sorted(file.relative_to(self.folder) for file in self.folder.glob(pattern))

    def load(self, name: Path | str) -> dict[str, Any]:
        """Return the content of one of asv's files, or an empty dict if it is absent."""
        file = self.folder / name
        return json.loads(file.read_bytes()) if file.exists() else {}

    def save(self, name: Path | str, content: dict[str, Any]) -> None:
        """Write one of asv's files as asv would. A row of another version is kept aside."""
        with self.locked():
            if Path(name).match(RESULT_FILES):
                new = ResultFile(**content).rows
                old = ResultFile(**stored).rows if (stored := self.load(name)) else {}
                replaced = [
                    row
                    for key, row in old.items()
                    if key in new and row.columns["version"] != new[key].columns["version"]
                ]
                if replaced:
                    self.add(Row, replaced)
                text = json.dumps(content)
            else:
                text = json.dumps(content, indent=4, sort_keys=True)
            write_atomically(self.folder / name, text)

    def suite(self) -> list[Case]:
        """Return the cases of the benchmarks as asv last listed them."""
        listed = [entry for name, entry in self.load(LISTING).items() if name != "version"]
        return [case for entry in listed for case in variants.cases_of(entry, self.extras)]

    def results(self, commit: str = "") -> Iterator[tuple[Path, ResultFile]]:
        """Yield the name and content of each sound result file, of one commit or of all."""
        for name in self.names(f"*/{commit[:8]}-*.json" if commit else RESULT_FILES):
            with contextlib.suppress(*_UNREADABLE):
                result = ResultFile(**self.load(name))
                for row in result.rows.values():
                    list(row.points({}))  # this raises if the row is malformed
                expected = result.params["machine"], result.commit_hash[:8]
                if (name.parent.name, name.name[:8]) == expected:
                    yield name, result

    def damaged(self) -> list[Path]:
        """Return the files that asv or loaderbench cannot read whole."""
        sound = {name for name, _ in self.results()}
        with contextlib.suppress(*_UNREADABLE):
            self.suite()
            sound.add(Path(LISTING))
        for name in self.names(MACHINE_FILES):
            with contextlib.suppress(*_UNREADABLE):
                if self.load(name).items() >= {"version": 1, "machine": name.parent.name}.items():
                    sound.add(name)
        for name, kind in (ours := self._our_files()).items():
            if not jsonl.is_damaged(self.folder / name, kind):
                sound.add(name)
        names = *self.names(LISTING), *self.names(MACHINE_FILES), *self.names(RESULT_FILES), *ours
        return [name for name in names if name not in sound]

    def _our_files(self) -> dict[Path, type[Entry]]:
        """Return the name of each of our own files, with the type of its lines."""
        verdicts = Confirmation, ExactEvidence, CheckResults, ReportedFinding
        kinds = Origin, Commit, *verdicts, Baseline, Row
        return {Path(k.FILE): k for k in kinds} | dict.fromkeys(self.names("notes/*.jsonl"), Note)

    def repair(self) -> list[str]:
        """Set damaged files aside, and return a sentence on each. Ours keep their sound lines."""
        with self.locked():
            for partial in self.folder.rglob(".*.json*.partial"):
                partial.unlink()
            said, ours = [], self._our_files()
            for name in self.damaged():
                file = self.folder / name
                free = (Path(f"{file}.damaged{number or ''}") for number in count())
                aside = next(path for path in free if not path.exists())
                if kind := ours.get(name):
                    aside.write_bytes(file.read_bytes())
                    jsonl.write(file, kind, jsonl.read(file, kind))
                else:
                    file.rename(aside)
                said.append(f"A damaged file was set aside as {aside.relative_to(self.folder)}")
            for name in self.names(RESULT_FILES):
                if not self.load(machine := name.with_name("machine.json")):  # asv would skip them
                    about = self.load(name)["params"]
                    fields = {key: about[key] for key in ("machine", *HARDWARE) if key in about}
                    self.save(machine, fields | {"version": 1})
            return said
