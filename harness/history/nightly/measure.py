"""Having asv measure a commit in a staging folder, and moving whole files into the results."""

import os
import re
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from harness import notes
from harness.errors import UserError
from harness.folders import write_atomically
from harness.history import git, machine, packages
from harness.history.choice import Choice
from harness.history.nightly import stored
from harness.history.nightly.folder import HARDWARE
from harness.history.nightly.stored import Case, Values
from harness.history.workspace import Workspace

_FULL = re.compile(r"No space left on device|Disk quota exceeded|File too large")


class Measurer:
    def __init__(self, choice: Choice, results: Path, folder: Path) -> None:
        self.results, self.staging, self.log = results, folder / "staging", folder / "asv.log"
        self.workspace = Workspace(folder, choice, self.staging, folder / "unused")
        self.machine = os.environ["LOADERBENCH_MACHINE"] = _machine_name(results)
        packages.installed(choice.pins)
        # After a kill during a checkout, asv would believe that the commit before is still there.
        for status in folder.glob(".asv/env/*/asv-install-status.json"):
            status.unlink()
        self._clear()
        self.log.write_text("")
        self._asv("HEAD", ["just-discover"])
        self.cases = {case.name: case for case in stored.suite(self.staging)}
        self._listing = (self.staging / "benchmarks.json").read_text()
        self.values: Values = {}  # of this machine, with today's packages and benchmarks
        self.anywhere: Values = {}  # of any machine, with today's benchmarks
        self._files: dict[str, Path] = {}
        for file in sorted(results.glob(stored.RESULT_FILES)):
            self._take_in(file)

    def save_listing(self) -> None:
        write_atomically(self.results / "benchmarks.json", self._listing)

    def measure(self, commit: str, cases: Sequence[Case], worked_at: dict[str, str]) -> None:
        """Measure and store. `worked_at` has, for some cases, a commit that gave a number."""
        values = self._stage(commit, cases)
        if lost := [case for case in cases if case.name in worked_at and values[case.name] is None]:
            if all(value is None for value in values.values()):
                self._check_machine(worked_at[lost[0].name], lost[0])
                lost = list(cases)  # the check emptied the staging folder
            self._stage(commit, lost)  # a passing failure is no breakage
        self._keep(commit)

    def _check_machine(self, commit: str, case: Case) -> None:
        present = git.find(self.workspace.choice.clone, commit)
        if present and self._stage(commit, [case])[case.name] is None:
            note = notes.read(notes.path(self.staging, commit)).get(case.note)
            raise UserError(
                f"no case gives a number, not even {case.name} on {commit[:8]}, where it did "
                f"before ({note.reason if note else 'no reason given'}). See {self.log}"
            )

    def _clear(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir(parents=True)

    def _asv(self, commit: str, patterns: Sequence[str]) -> None:
        selection = [f"--bench={pattern}" for pattern in patterns]
        with self.log.open("a+", errors="replace") as log:
            start = log.tell()
            code = self.workspace.asv("run", f"{commit}^!", "--show-stderr", *selection, log=log)
            log.seek(start)
            said = log.read()
        if full := _FULL.search(said):  # not the commit's fault, so nothing of it is stored
            raise UserError(f"{full[0]}, while measuring {commit[:8]}. Make room, and run again.")
        if code not in (0, 2):  # 2: some benchmarks failed
            last = " ".join(said.strip().splitlines()[-1:])
            raise UserError(f"asv could not measure {commit[:8]} ({last}). See {self.log}")

    def _stage(self, commit: str, cases: Sequence[Case]) -> dict[str, float | None]:
        """Run the cases. asv adds them to a copy of the commit's results."""
        if not any(self.staging.glob(f"*/{commit[:8]}-*.json")):
            self._clear()
            if old := self._files.get(commit):
                write_atomically(self.staging / old.relative_to(self.results), old.read_text())
        self._asv(commit, [case.pattern for case in cases])
        file = self._staged(commit)
        values = {name: value for name, _, value in stored.cells(stored.load(file))}
        # In asv's file a skip looks like a case that was never run. The note tells them apart.
        noted = notes.read(notes.path(self.staging, commit))
        silent = {
            case.note: notes.Note(case.note, "skipped", "it gave no number, and no reason")
            for case in cases
            if stored.is_nan(values[case.name]) and case.note not in noted
        }
        if silent:
            notes.add(notes.path(self.staging, commit), silent)
        return {c.name: None if stored.is_nan(values[c.name]) else values[c.name] for c in cases}

    def _staged(self, commit: str) -> Path:
        for file in self.staging.glob(f"*/{commit[:8]}-*.json"):
            return file
        raise UserError(f"asv stored nothing for {commit[:8]}. See {self.log}")

    def _keep(self, commit: str) -> None:
        """The result goes last: once it is there, all that belongs to it is."""
        if new := notes.read(notes.path(self.staging, commit)):
            notes.add(notes.path(self.results, commit), new)
        result = self._staged(commit)
        for file in (result.with_name("machine.json"), result):
            write_atomically(self.results / file.relative_to(self.staging), file.read_text())
        self._take_in(self.results / result.relative_to(self.staging))

    def _take_in(self, file: Path) -> None:
        result = stored.load(file)
        commit, values = result["commit_hash"], {}
        noted = notes.read(notes.path(self.results, commit))
        for name, version, value in stored.cells(result):
            if (case := self.cases.get(name)) and case.version == version:
                if not stored.is_nan(value):
                    values[name] = value
                elif case.note in noted:
                    values[name] = None
        self.anywhere.setdefault(commit, {}).update(values)
        ours = self.machine, sysconfig.get_python_version(), self.workspace.choice.pins
        if (file.parent.name, result["python"], result["requirements"]) == ours:
            self.values[commit], self._files[commit] = values, file


def _machine_name(results: Path) -> str:
    """The name that is set, with a suffix if other hardware has it in these results."""
    here = machine.describe()
    file = results / here["machine"] / "machine.json"
    if file.exists() and any(stored.load(file).get(field) != here[field] for field in HARDWARE):
        return f"{here['machine'][:55]}-{packages.digest([here[field] for field in HARDWARE])}"
    return here["machine"]
