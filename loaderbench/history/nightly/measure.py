"""Having asv measure a commit in a staging folder, and moving whole files into the results."""

import re
import shutil
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from loaderbench import git
from loaderbench.cases import Case, variant_of
from loaderbench.errors import UserError
from loaderbench.history import machine, variants
from loaderbench.history.entries import Note
from loaderbench.history.rows import ResultFile, note_on
from loaderbench.history.store import LISTING, Store
from loaderbench.history.workspace import Workspace
from loaderbench.project import Project

# Values by commit and then by case. A case that failed or was skipped has None.
Values = dict[str, dict[str, float | None]]


class Measurer:
    """Lists a project's benchmarks, and has asv measure them, one commit at a time.

    asv writes into a staging folder under `folder`. Only a finished result enters the store.
    """

    def __init__(self, project: Project, store: Store, folder: Path) -> None:
        self.store, self.staging = store, Store(folder / "staging", project.extras)
        self.workspace = Workspace(folder, project, self.staging.folder, folder / "unused")
        self.machine = machine.describe(store)["machine"]
        # After a kill during a checkout, asv would believe that the commit before is still there.
        for status in folder.glob(".asv/env/*/asv-install-status.json"):
            status.unlink()
        shutil.rmtree(self.staging.folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        self.workspace.log.write_text("")
        self._combinations = project.variables
        self.listing = variants.listing_of_all([self._discover(one) for one in self._combinations])
        self.staging.save(LISTING, self.listing)
        self.cases = {case.name: case for case in self.staging.suite()}
        self.values: Values = {}  # of this machine, with today's packages and revisions
        self.anywhere: Values = {}  # of any machine, with today's revisions
        self._files: dict[tuple[str, str], Path] = {}  # by commit and variant
        for name, result in store.results():
            self._take_in(name, result)

    def measure(self, commit: str, cases: Sequence[Case], worked_at: dict[str, str]) -> None:
        """Measure cases at a commit, and store the results.

        `worked_at` has, for some cases, a commit where they gave a number. Such a case is run again
        if it gives none now.
        """
        for variant in dict.fromkeys(case.variant for case in cases):
            self._measure(commit, [case for case in cases if case.variant == variant], worked_at)

    def _discover(self, variables: dict[str, str]) -> tuple[dict[str, str], dict[str, Any]]:
        """Have asv list the benchmarks under these variables, and return both."""
        self._asv("HEAD", ["just-discover"], variables)
        return variables, self.staging.load(LISTING)

    def _measure(self, commit: str, cases: Sequence[Case], worked_at: dict[str, str]) -> None:
        """Measure cases that share their variables, and so their file of results."""
        values = self._stage(commit, cases)
        if lost := [case for case in cases if case.name in worked_at and values[case.name] is None]:
            if all(values[case.name] is None for case in cases):
                self._check_machine(worked_at[lost[0].name], lost[0])
                lost = list(cases)  # the check emptied the staging folder
            self._stage(commit, lost)  # a passing failure is no breakage
        # The result goes last: once it is there, all that belongs to it is.
        self.store.add_notes(commit, self._notes(commit, cases[0].variant).values())
        name, result = self._staged(commit)
        for file in (name.with_name("machine.json"), name):
            self.store.save(file, self.staging.load(file))
        self._take_in(name, result)

    def _check_machine(self, commit: str, case: Case) -> None:
        """Raise an error if a case now fails even on a commit where it used to work."""
        present = git.find(self.workspace.project.clone, commit)
        if present and self._stage(commit, [case])[case.name] is None:
            note = note_on(case, self._notes(commit, case.variant))
            raise UserError(
                f"no case gives a number, not even {case.name} on {commit[:8]}, where it did "
                f"before ({note.reason if note else 'no reason given'}). See {self.workspace.log}"
            )

    def _asv(self, commit: str, patterns: Sequence[str], variables: dict[str, str]) -> None:
        """Have asv run the benchmarks that match at a commit, into the staging folder."""
        options = [f"--machine={self.machine}", *(f"--bench={pattern}" for pattern in patterns)]
        replace(self.workspace, variables=variables).measure(commit, "--show-stderr", *options)

    def _stage(self, commit: str, cases: Sequence[Case]) -> dict[str, float | None]:
        """Run cases into a staged copy of the commit's results, and return all values in it."""
        variant = cases[0].variant
        variables = next(one for one in self._combinations if self._variant(one) == variant)
        if not any(result.env_vars == variables for _, result in self.staging.results(commit)):
            shutil.rmtree(self.staging.folder)
            if old := self._files.get((commit, variant)):
                self.staging.save(old, self.store.load(old))
        self._asv(commit, [f"^{re.escape(case.plain_name)}$" for case in cases], variables)
        values = self._values(self._staged(commit)[1], self._notes(commit, variant))
        # In asv's file a skip looks like a case that was never run. The note tells them apart.
        silent = [case for case in cases if case.name not in values]
        reason = "it gave no number, and no reason"
        self.staging.add_notes(commit, (Note(c.plain_name, "skipped", reason) for c in silent))
        return values | {case.name: None for case in silent}

    def _staged(self, commit: str) -> tuple[Path, ResultFile]:
        """Return the name and content of the commit's result file in the staging folder."""
        for found in self.staging.results(commit):
            return found
        raise UserError(f"asv stored nothing for {commit[:8]}. See {self.workspace.log}")

    def _variant(self, variables: dict[str, str]) -> str:
        return variant_of(variables, self._combinations)

    def _notes(self, commit: str, variant: str) -> dict[str, Note]:
        """Return the staged notes, which have asv's names, under those of a variant's cases."""
        staged = self.staging.notes(commit).values()
        notes = (replace(note, case=variants.named(note.case, variant)) for note in staged)
        return {note.case: note for note in notes}

    def _values(self, result: ResultFile, notes: dict[str, Note]) -> dict[str, float | None]:
        """Return a result file's values for today's benchmarks, by the name of each case."""
        values: dict[str, float | None] = {}
        for name, row in result.rows.items():
            entry = self.listing.get(name, {})
            variant = variants.variant_in(entry, row.variables)
            if entry and variant is not None and row.columns["version"] == entry["version"]:
                for params, point in row.points(notes, variant):
                    case = Case(name, params, variant=variant)
                    values[case.name] = point.value if point.outcome == "ok" else None
        return values

    def _take_in(self, name: Path, result: ResultFile) -> None:
        """Add a stored file's values to `anywhere`, and to `values` if this setup measured them."""
        commit = result.commit_hash
        values = self._values(result, self.store.notes(commit))
        self.anywhere.setdefault(commit, {}).update(values)
        ours = self.machine, sysconfig.get_python_version(), self.workspace.project.pins
        is_ours = (name.parent.name, result.python, result.requirements) == ours
        if is_ours and result.env_vars in self._combinations:
            self.values.setdefault(commit, {}).update(values)
            self._files[commit, self._variant(result.env_vars)] = name
