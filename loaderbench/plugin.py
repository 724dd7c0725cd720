"""The asv plugin: it supplies the chosen library, its environment and an offline dashboard.

asv imports it in the folder of asv.conf.json, and finds the classes as subclasses of its own.
"""

import atexit
import contextlib
import os
import re
import sys
import sysconfig
from argparse import Namespace
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

from asv import commands, util
from asv.config import Config
from asv.console import log
from asv.machine import Machine
from asv.plugins.git import Git
from asv.plugins.virtualenv import Virtualenv
from filelock import FileLock, Timeout

from harness.errors import UserError
from harness.folders import digest
from harness.process import thread_limits
from loaderbench import git
from loaderbench.gate.sides import checkouts
from loaderbench.history import jsonl, machine
from loaderbench.history.entries import Note
from loaderbench.history.store import Store
from loaderbench.history.workspace import as_asv_errors, asv_settings
from loaderbench.project import Project, chosen, packages
from loaderbench.site.publish import Overview  # noqa: F401 (asv finds it as a subclass)

RESULTS_LINK = ".asv/results"
MEASURING_COMMANDS = {"Run", "Continuous", "Find", "Profile", "Check", "Setup"}
WRITING_COMMANDS = {"Run", "Continuous", "Find", "Rm"}
_EXISTING = re.compile(r"^existing|:same$")  # as -E or --python name a Python that is there
_held = contextlib.ExitStack()  # until asv exits
atexit.register(_held.close)


@cache
def _project() -> Project:
    return chosen(Path.cwd())


@cache
@as_asv_errors()
def setup() -> None:
    """Called by asv before any command that reads the configuration."""
    args = commands.make_argparser()[0].parse_known_args()[0]
    command, results_dir = args.func.__self__.__name__, Config.load(args.config).results_dir
    if (file := Path(args.config or "asv.conf.json")).is_file():
        asv_settings(file)  # names a misspelt key, which asv would ignore
    environment = packages.clean_environment() | {"LOADERBENCH_PACKAGE": _project().package}
    os.environ.clear()
    os.environ.update(environment | thread_limits())  # the suite imports NumPy too early to do it
    existing = any(map(_EXISTING.search, getattr(args, "env_spec", None) or ()))
    variants = {"quick": getattr(args, "quick", False), "existing": existing}
    results = _project().results("-".join(name for name, asked in variants.items() if asked))
    # asv has read the configuration by now, so its results_dir is a link that we can point.
    link = Path(RESULTS_LINK)
    linked = results.exists() and link.resolve() == results.resolve()
    repoint = results_dir == RESULTS_LINK and not linked
    if repoint or command in MEASURING_COMMANDS:
        _lock()
    if repoint:
        results.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(results.resolve(), link.parent.resolve()))
    store = Store(Path(results_dir).resolve())
    if command in WRITING_COMMANDS:
        _write_through(store)
    if command in MEASURING_COMMANDS:
        _describe_machine(store, getattr(args, "machine", None))
    log.info(f"Library: {_project().description}")
    if existing and command in MEASURING_COMMANDS:
        _supply_library(args)


def _write_through(store: Store) -> None:
    """Hold the results for the whole command, and have the store write asv's files in them."""
    for remark in _held.enter_context(store.opened_for(_project().origin)):
        log.warning(remark)
    write_json = util.write_json

    @as_asv_errors()
    def write(path: str, data: Any, api_version: int | None = None, compact: bool = False) -> None:
        if (file := Path(path).resolve()).is_relative_to(store.folder):
            store.save(file.relative_to(store.folder), {**data, "version": api_version})
        else:
            write_json(path, data, api_version, compact)

    util.write_json = write


def _supply_library(args: Namespace) -> None:
    """asv installs nothing in an existing Python, which would then import whatever it has."""
    revision = getattr(args, "set_commit_hash", None) or _project().default_revision
    checkout = _held.enter_context(checkouts.exported(_project(), revision))
    os.environ["ASV_PYTHONPATH"] = os.pathsep.join(map(str, [packages.suite_path(), checkout]))
    log.info(f"Measuring {revision or 'its working tree'} with that Python's own packages")


def _lock() -> None:
    Path(".asv").mkdir(exist_ok=True)
    try:
        _held.enter_context(FileLock(".asv/lock", timeout=0))
    except Timeout:
        raise UserError(
            f"another asv command is measuring in {Path.cwd()}. Wait until it ends."
        ) from None


def _describe_machine(store: Store, name: str | None) -> None:
    """Describe this machine, so that asv never prompts."""
    here = Machine()
    vars(here).update(machine.describe(store, name))
    # asv's own `load` rewrites ~/.asv-machine.json in place on every run, so a kill, or two shards
    # that share a home folder, would leave it unreadable.
    Machine.load = lambda **_: here
    Machine.hardcoded_machine_name = here.machine


class ChosenRepository(Git):
    dvcs = "loaderbench"

    @as_asv_errors()
    def __init__(self, url: str, mirror_path: str) -> None:
        super().__init__(str(_project().clone), mirror_path)
        self._default_branch = git.branch(_project().clone)
        self.project = _project()  # for the overview


class PinnedEnvironment(Virtualenv):
    """asv's virtualenv, whose path file adds the pinned packages, the suite and the checkout."""

    tool_name = "loaderbench"

    def __init__(self, conf: Config, python: str, requirements: dict, env_vars: dict) -> None:
        conf.project = _project().package
        super().__init__(conf, python, _project().pins | requirements, env_vars)
        self._store = Store(Path(conf.results_dir).resolve())
        self._pending = Path(self._path, "notes.jsonl")
        self._global_env_vars["LOADERBENCH_NOTES"] = str(self._pending)

    @property
    def name(self) -> str:
        return f"{_project().package}-py{self._python}-{digest(super().name)}"

    def _install_requirements(self) -> None:
        """`create` does it, on every run: the cache may have been emptied or the folder moved."""

    @as_asv_errors()
    def create(self) -> None:
        if self._is_setup:
            return
        if self._python != sysconfig.get_python_version():
            raise UserError(f"to measure on Python {self._python}, install loaderbench in it.")
        self._executable = sys.executable
        site = f"lib/python{self._python}/site-packages"
        pinned = packages.installed(self.requirements) / site
        super().create()
        Path(self._path, site, "loaderbench.pth").write_text(
            f"import site; site.addsitedir({ascii(str(pinned))})\n"
            f"{packages.suite_path()}\n../../../project\n"
        )
        self._pending.unlink(missing_ok=True)
        _held.callback(self._report_notes)

    def install_project(self, conf: Config, repo: Git, commit_hash: str) -> None:
        self._report_notes()
        super().install_project(conf, repo, commit_hash)

    def _report_notes(self) -> None:
        """Say why cases of the commit just measured were skipped or failed, and store that."""
        commit = self.installed_commit_hash
        new = {note.case: note for note in jsonl.read(self._pending, Note)}
        self._pending.unlink(missing_ok=True)
        if not (new and commit):
            return
        if any(self._store.results(commit)):
            self._store.add_notes(commit, new.values())
        cases = defaultdict(list)
        for note in new.values():
            cases[note.outcome, note.reason].append(note.case)
        for (outcome, reason), names in cases.items():
            which = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            log.warning(f"{commit[:8]} {outcome} {which}: {reason}")
        log.flush()
