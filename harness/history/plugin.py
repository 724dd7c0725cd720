"""The asv plugin: it supplies the chosen library, its environment and an offline dashboard.

asv imports it in the folder of asv.conf.json, and finds the classes as subclasses of its own.
"""

import atexit
import contextlib
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from asv import commands, util
from asv.config import Config
from asv.console import log
from asv.machine import Machine, MachineCollection
from asv.plugins.git import Git
from asv.plugins.virtualenv import Virtualenv
from filelock import FileLock, Timeout

from harness import notes
from harness.errors import UserError
from harness.history import git, machine, packages
from harness.history.choice import Choice, chosen
from harness.history.dashboard.site import Overview  # noqa: F401 (asv finds it as a subclass)
from harness.history.settings import asv_settings
from harness.workloads.process import thread_limits

RESULTS_LINK = ".asv/results"
MEASURING_COMMANDS = {"Run", "Continuous", "Find", "Profile", "Check", "Setup"}
_held = contextlib.ExitStack()  # until asv exits


@contextlib.contextmanager
def _as_asv_errors() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        raise util.UserError(str(error)) from None


@cache
def _choice() -> Choice:
    return chosen(Path.cwd())


@_as_asv_errors()
def setup() -> None:
    """Called by asv before any command that reads the configuration."""
    args = commands.make_argparser()[0].parse_known_args()[0]
    command = args.func.__self__.__name__
    if (file := Path(args.config or "asv.conf.json")).is_file():
        asv_settings(file)  # names a misspelt key, which asv would ignore
    environment = packages.clean_environment()
    os.environ.clear()
    os.environ.update(environment)
    # asv has read the configuration by now, so its results_dir is a link that we can point.
    link, results = Path(RESULTS_LINK), _choice().results(getattr(args, "quick", False))
    repoint = Config.load(args.config).results_dir == RESULTS_LINK and (
        link.resolve() != results.resolve() or not results.exists()
    )
    if repoint or command in MEASURING_COMMANDS:
        _lock()
    if repoint:
        results.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(results.resolve(), link.parent.resolve()))
    if command in MEASURING_COMMANDS:
        _save_machine(getattr(args, "machine", None))
    log.info(f"Library: {_choice().description}")


def _lock() -> None:
    Path(".asv").mkdir(exist_ok=True)
    try:
        _held.enter_context(FileLock(".asv/lock", timeout=0))
    except Timeout:
        raise UserError(
            f"another asv command is measuring in {Path.cwd()}. Wait until it ends."
        ) from None


def _save_machine(name: str | None) -> None:
    """Describe this machine, so that asv never prompts."""
    description = machine.describe(name)
    # asv rewrites ~/.asv-machine.json in place on every run, so a kill, or two shards that share
    # a home folder, would leave it unreadable. A file of our own is under our lock.
    file = Path(".asv/machine.json").absolute()
    file.unlink(missing_ok=True)
    MachineCollection.get_machine_file_path = lambda: str(file)
    MachineCollection.save(description["machine"], description)
    Machine.hardcoded_machine_name = description["machine"]


class ChosenRepository(Git):
    dvcs = "loaderbench"

    @_as_asv_errors()
    def __init__(self, url: str, mirror_path: str) -> None:
        super().__init__(str(_choice().clone), mirror_path)
        self._default_branch = git.branch(_choice().clone)
        self.choice = _choice()  # for the overview


class PinnedEnvironment(Virtualenv):
    """asv's virtualenv, whose path file adds the pinned packages, the suite and the checkout."""

    tool_name = "loaderbench"

    def __init__(self, conf: Config, python: str, requirements: dict, env_vars: dict) -> None:
        conf.project = _choice().package
        super().__init__(conf, python, _choice().pins | requirements, env_vars)
        self._results = Path(conf.results_dir).resolve()
        self._pending = Path(self._path, "notes.jsonl")
        # The suite imports NumPy before it could limit the threads itself.
        self._global_env_vars |= thread_limits() | {
            "LOADERBENCH_PACKAGE": _choice().package,
            "LOADERBENCH_NOTES": str(self._pending),
        }

    @property
    def name(self) -> str:
        return f"{_choice().package}-py{self._python}-{packages.digest(super().name)}"

    def _install_requirements(self) -> None:
        """`create` does it, on every run: the cache may have been emptied or the folder moved."""

    @_as_asv_errors()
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
        atexit.register(self._report_notes)

    def install_project(self, conf: Config, repo: Git, commit_hash: str) -> None:
        self._report_notes()
        super().install_project(conf, repo, commit_hash)

    def _report_notes(self) -> None:
        """Say why cases of the commit just measured were skipped or failed, and store that."""
        new, commit = notes.read(self._pending), self.installed_commit_hash
        self._pending.unlink(missing_ok=True)
        if not (new and commit):
            return
        if any(self._results.glob(f"*/{commit[:8]}-*.json")):
            notes.add(notes.path(self._results, commit), new)
        cases = defaultdict(list)
        for note in new.values():
            cases[note.outcome, note.reason].append(note.case)
        for (outcome, reason), names in cases.items():
            which = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            log.warning(f"{commit[:8]} {outcome} {which}: {reason}")
        log.flush()
