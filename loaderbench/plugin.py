"""The asv plugin: it supplies the project, its environment and an offline dashboard.

asv imports it in the folder of asv.conf.json, and finds the classes as subclasses of its own.
"""

import atexit
import contextlib
import itertools
import os
import re
import sys
import sysconfig
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from asv import commands, util
from asv.config import Config
from asv.console import log
from asv.environment import Environment
from asv.machine import Machine
from asv.plugins.git import Git
from asv.plugins.virtualenv import Virtualenv
from asv.results import Results
from filelock import FileLock, Timeout

from loaderbench import git
from loaderbench.cases import Case
from loaderbench.errors import UserError, without_paths
from loaderbench.folders import digest, importable
from loaderbench.gate.sides.imports import import_environment, prove_for_new_processes
from loaderbench.gate.suites.configuration import Configuration
from loaderbench.history import jsonl, machine
from loaderbench.history.entries import Note, Origin
from loaderbench.history.store import Store
from loaderbench.history.workspace import as_asv_errors
from loaderbench.process import clean_environment, thread_limits
from loaderbench.project import Project, library, own, packages
from loaderbench.site.publish import Overview  # noqa: F401 (asv finds it as a subclass)

RESULTS_LINK = ".asv/results"
MEASURING_COMMANDS = {"Run", "Continuous", "Find", "Profile", "Check", "Setup"}
WRITING_COMMANDS = {"Run", "Continuous", "Find", "Rm"}
_EXISTING = re.compile(r"^existing|:same$")  # as -E or --python name a Python that is there
_held = contextlib.ExitStack()  # until asv exits
atexit.register(_held.close)


@cache
def _arguments() -> Namespace:
    """Return the command line of the asv process that has imported this plugin."""
    return commands.make_argparser()[0].parse_known_args()[0]


@cache
def _project() -> Project:
    """Return the project to measure: the one that the configuration names, or the library."""
    if file := getattr(Config.load(_arguments().config), own.SETTING, None):
        # The command that started asv has protected the user's files already.
        return own.OwnSuite(Configuration.read(Path(file)), writable=[Path("/")])
    return _library()


@cache
def _library() -> library.ChosenLibrary:
    return library.chosen(Path.cwd())


@cache
@as_asv_errors()
def setup() -> None:
    """Prepare the variables, the results folder, the locks and the machine for a command.

    asv calls this before any command that reads the configuration.
    """
    args = _arguments()
    command, results_dir = args.func.__self__.__name__, Config.load(args.config).results_dir
    environment = clean_environment() | {"LOADERBENCH_PACKAGE": _project().name}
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
    for remark in _held.enter_context(store.opened_for(Origin(*_project().origin))):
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
    """Put the chosen library on the path of an existing Python.

    asv installs nothing in such a Python, which would otherwise import whatever version it has.
    """
    revision = getattr(args, "set_commit_hash", None) or _library().default_revision
    side = _held.enter_context(_library().side(revision))
    os.environ["ASV_PYTHONPATH"] = os.pathsep.join(map(str, [importable(), side.folder]))
    log.info(f"Measuring {revision or 'its working tree'} with that Python's own packages")


def _lock() -> None:
    """Keep other asv commands out of this folder's environments until this one exits."""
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
    """asv's git repository, pointed at the project's clone and its present branch."""

    dvcs = "loaderbench"

    @as_asv_errors()
    def __init__(self, url: str, mirror_path: str) -> None:
        super().__init__(str(_project().clone), mirror_path)
        self._default_branch = git.branch(_project().clone)
        self.project = _project()  # for the overview


class _Notes:
    """Collects why the cases of the commit that is being measured were skipped or failed.

    Our base classes write the reason into a file. For any other benchmark, it is the last line that
    asv has from its process.
    """

    def __init__(self, conf: Config, environment: Environment) -> None:
        self._store, self._environment = Store(Path(conf.results_dir).resolve()), environment
        self._pending = Path(environment._path, "notes.jsonl")
        self._from_asv: dict[Case, Note] = {}
        environment._global_env_vars["LOADERBENCH_NOTES"] = str(self._pending)

    def begin(self) -> None:
        """Start to note each result that asv adds. A value that is no number becomes a failure."""
        self._pending.unlink(missing_ok=True)
        _held.callback(self.report)
        add_result = Results.add_result

        def noting(results: Results, benchmark: Any, result: Any, *args: Any, **kw: Any) -> None:
            self._from_asv.update(_failures(benchmark, result))
            numbers = [value if _is_storable(value) else None for value in result.result]
            add_result(results, benchmark, result._replace(result=numbers), *args, **kw)

        Results.add_result = noting

    def report(self) -> None:
        """Say why cases of the commit just measured were skipped or failed, and store that."""
        commit = self._environment.installed_commit_hash
        new = {note.case: note for note in jsonl.read(self._pending, Note)}
        new |= {c.name: note for c, note in self._from_asv.items() if c.name_in_notes not in new}
        self._from_asv.clear()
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


def _is_storable(value: object) -> bool:
    """Whether a value is a finite number, or the NaN that marks a skip.

    asv stores whatever a `track_` benchmark returns, but can draw only numbers.
    """
    return isinstance(value, int | float) and not abs(value) > sys.float_info.max


def _failures(benchmark: Any, result: Any) -> Iterator[tuple[Case, Note]]:
    """Yield each failed case in asv's result of one benchmark, with a note of the reason."""
    for params, value in zip(itertools.product(*benchmark["params"]), result.result, strict=False):
        said = result.stderr
        if params:  # asv joins what the processes of all parameters said, each under a heading
            said = said.partition(f"For parameters: {', '.join(params)}\n")[2]
            said = said.partition("For parameters: ")[0]
        case = Case(benchmark["name"], params)
        if value is None and result.errcode:
            if lines := said.strip().splitlines():
                yield case, Note(case.name, "failed", without_paths(lines[-1]))
        elif not _is_storable(value):
            reason = f"it returned {value!r:.60}, and a history holds only finite numbers"
            yield case, Note(case.name, "failed", reason)


class PinnedEnvironment(Virtualenv):
    """asv's virtualenv, whose path file adds the pinned packages, the suite and the checkout."""

    tool_name = "loaderbench"

    def __init__(self, conf: Config, python: str, requirements: dict, env_vars: dict) -> None:
        conf.project = _project().name
        super().__init__(conf, python, _project().pins | requirements, env_vars)
        self._notes = _Notes(conf, self)

    @property
    def name(self) -> str:
        """The name in the results' files. A digest stands for asv's long list of packages."""
        return f"{_project().name}-py{self._python}-{digest(super().name)}"

    def _install_requirements(self) -> None:
        """Do nothing, since `create` links the packages on every run.

        asv would install them only once, but the cache may have been emptied or the folder moved
        since.
        """

    @as_asv_errors()
    def create(self) -> None:
        """Make the virtualenv if it is missing, and link it to the packages and the suite."""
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
            f"{importable()}\n../../../project\n"
        )
        self._notes.begin()

    def install_project(self, conf: Config, repo: Git, commit_hash: str) -> None:
        """Store the notes on the commit before, and then check this one out."""
        self._notes.report()
        super().install_project(conf, repo, commit_hash)


class OwnEnvironment(Environment):
    """The environment of a project with its own suite: this Python, with one commit on its path.

    The commit is exported and built in the same way as for the gate.
    """

    tool_name = "loaderbench-own"
    _is_setup: bool

    def __init__(self, conf: Config, python: str, requirements: dict, env_vars: dict) -> None:
        project = _project()
        assert isinstance(project, own.OwnSuite)
        conf.project = project.name
        self._requirements = project.pins  # asv needs them before it sets them
        super().__init__(conf, python, project.pins, env_vars)
        for_builds = {name: self.env_vars.get(name) for name in project.repository.build_variables}
        self._repository = replace(project.repository, build_variables=for_builds)
        self._notes, self._side = _Notes(conf, self), _held.enter_context(contextlib.ExitStack())

    @classmethod
    def matches(cls, python: str) -> bool:
        return python == sysconfig.get_python_version() and isinstance(_project(), own.OwnSuite)

    @property
    def name(self) -> str:
        """The name in the results' files. A digest stands for asv's long list of packages."""
        return f"{_project().name}-py{self._python}-{digest(super().name)}"

    def create(self) -> None:
        """Make the environment's folder and start taking notes. Nothing needs installing."""
        if not self._is_setup:
            Path(self._path).mkdir(parents=True, exist_ok=True)
            self._set_installed_commit_hash(None)  # an earlier run's side is gone
            self._notes.begin()
        self._is_setup = True

    @as_asv_errors()
    def install_project(self, conf: Config, repo: Git, commit_hash: str) -> None:
        """Export and build a commit in place of the one before, and put it on the path."""
        if commit_hash == self.installed_commit_hash:
            return
        self._notes.report()
        self._side.close()
        self._set_installed_commit_hash(None)
        side = self._side.enter_context(self._repository.side(commit_hash))
        if side.error:
            log.error(f"{commit_hash[:8]}: {side.error}")
            raise util.ProcessError(["build"], 1, "", side.error)
        prove_for_new_processes(side)
        paths = import_environment(side, os.environ)["PYTHONPATH"]
        # asv's runner drops what is in PYTHONPATH unless it has it under this name too.
        self._global_env_vars.update(PYTHONPATH=paths, ASV_PYTHONPATH=paths)
        self._set_commit_hash(commit_hash)
        self._set_installed_commit_hash(commit_hash)

    def run(self, args: list[str], **kwargs: Any) -> Any:
        environment = {**kwargs.pop("env", os.environ), **self._global_env_vars}
        return util.check_output([sys.executable, *args], env=environment, **kwargs)
