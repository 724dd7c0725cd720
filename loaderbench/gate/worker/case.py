"""One case on one side, as the fork that runs it sees it."""

import errno
import math
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from loaderbench.errors import cause_of, explain, frames_of
from loaderbench.folders import digest
from loaderbench.gate import observer
from loaderbench.gate.calls.recorder import Recorder
from loaderbench.gate.calls.rewriting import Compiler
from loaderbench.gate.sides.imports import Imports
from loaderbench.gate.sides.writes import Confinement
from loaderbench.gate.suites import CannotRun, Listing, Place
from loaderbench.gate.worker import heap
from loaderbench.gate.worker.messages import Failure, Reply, Task, failure_of
from loaderbench.loaders.generators import seed_globally
from loaderbench.operation import Checks, Operation
from loaderbench.output.entropy import Entropy

# What a machine says when it runs out of something. torch's workers pass on only the text.
_SHORTAGES = (
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE)),
    MemoryError.__name__,
)


class OpenCase:
    """A case in its fork. Once it is started, the instruments measure its `operation`."""

    operation: Operation

    def __init__(self, task: Task, scratch: Path) -> None:
        self._padding = [heap.pad()]
        self.task, self.side, self.scratch = task, task.side, scratch
        self.is_loaded = False
        self.recorder: Recorder | None = None
        self.inherited_bytes = 0  # that this process held before the case's imports
        self._entropy = Entropy(task.entropy)
        scratch.mkdir()
        self._confinement = Confinement(task.side, scratch.parent.parent)
        tempfile.tempdir = str(scratch)
        os.environ.update(task.suite.small if task.is_small else {})
        os.environ.update(task.side.environment)
        # The folders whose names differ between the sides, and so are no part of the output.
        self.own_folders: tuple[str, ...] = str(scratch), str(self.side.root)

    def continued(self, task: Task, scratch: Path) -> "OpenCase":
        """Turn to another case of the same module and side, in a fork of the one that loaded it."""
        self._padding.append(heap.pad())
        shutil.copytree(self.scratch, scratch)  # what the instruments have noted so far
        self.task, self.scratch = task, scratch
        self.own_folders = str(scratch), *self.own_folders
        tempfile.tempdir = str(scratch)
        if task.probes is not None:
            observer.go_on_in(str(scratch / observer.FOLDER))
        if self.recorder:
            self.recorder.go_on_in(scratch / observer.FOLDER, self.own_folders)
        return self

    def observe(self) -> None:
        """Have all that is imported from now on get its probes, and its calls be recorded."""
        task, folder = self.task, self.scratch / observer.FOLDER
        if task.probes is None or observer.is_started():
            return
        # The first proof reads thousands of modules' paths, which any audit hook would slow.
        self.prove_imports()
        observer.start(str(self.side.folder), task.probes, str(folder))
        if task.records:
            name_of = partial(task.suite.caller_name, self.side)
            compiler = Compiler(name_of, self.scratch.parent.parent)
            self.recorder = Recorder(str(self.side.folder), compiler, folder, self.own_folders)

    @cached_property
    def _imports(self) -> Imports:
        if self.side.error:
            raise RuntimeError(self.side.error)
        return Imports(self.side)

    @property
    def _place(self) -> Place:
        task = self.task
        # A run with other probes, or a repeat, must not take the `setup_cache` of another.
        run = "" if task.probes is None else digest(task.probes, task.round)
        return Place(self.side, self.scratch, self._imports, task.is_small, run, self.recorder)

    def list_cases(self, patterns: Sequence[str]) -> Listing:
        return self.task.suite.list(self._place, patterns)

    def start(self, seed: int) -> int:
        """Set the case up, and return the number of its calls that belong together.

        Both sides get one seed, so that they draw the same items.
        """
        seed_globally(seed)
        self.operation = self.task.suite.open(self.task.case, self._place)
        return self.operation.burst

    def load(self) -> None:
        """Do the imports that the case shares with its module, with every generator seeded."""
        if self.is_loaded:
            return
        self.observe()
        self._entropy.__enter__()
        if self.task.is_small:
            heap.keep_freed_memory()
        seed_globally(0)
        self.task.suite.load(self.task.case, self._place)
        self.is_loaded = True

    def start_seeded(self) -> None:
        """Set the case up so that its output is the same in every run."""
        self.load()
        if self.task.probes is not None:
            observer.take()  # what an import fires covers nothing
        if self.recorder:
            self.recorder.ledger.is_importing = False
        self._entropy.restart(self.task.entropy)
        self.start(0)

    def reseed(self, repeat: int = 0) -> None:
        """Put all random generators back to their start. Each `repeat` has another start."""
        seed_globally(0)
        self._entropy.restart(hash((self.task.entropy, repeat)))

    def prove_imports(self) -> None:
        """Raise an error if the library was imported from anywhere but this side."""
        self._imports.prove()

    @cached_property
    def first_checks(self) -> Checks:
        self.reseed()
        return self.operation.first_checks()

    @cached_property
    def last_checks(self) -> Checks:
        self.reseed()
        return self.operation.last_checks()

    @cached_property
    def without_workers(self) -> Operation | None:
        """A user's loader with its workers taken away, if it has any. This ends `operation`."""
        with suppress(Exception):  # the dataset may count on being in a worker
            return self.operation.alone() if self.operation.alone else None
        return None

    def step(self, work: Callable[..., Reply], *args: object) -> Reply:
        """Do one step of an untimed run. If it outlasts the time-out, this process ends."""
        signal.alarm(math.ceil(self.task.timeout))
        return work(*args)

    def end_steps(self) -> None:
        """Cancel the time-out of the last step."""
        signal.alarm(0)

    def close(self) -> None:
        if self.operation.close:
            self.operation.close()

    def describe(self, error: BaseException) -> str:
        """Word an error, with the place in the side's code at which it came."""
        top = f"{self.side.folder}/"
        frames = [frame for frame in frames_of(error) if frame.file.startswith(top)]
        if not frames:
            return explain(error)
        file, line, function = frames[-1]
        return f"{explain(error)} (at {file.removeprefix(top)}:{line}, in {function})"

    def is_the_machines(self, error: BaseException) -> bool:
        """Tell whether a write was refused or a resource ran out. Such an error is no output."""
        cause = cause_of(error)
        is_a_shortage = any(words in cause for words in _SHORTAGES)
        return is_a_shortage or self._confinement.refusal(error) is not None

    def failure_of(self, error: BaseException) -> Failure:
        """Turn an error into a failure or a skip. A refused write is no fault of the revision."""
        if refusal := self._confinement.refusal(error):
            return Failure("skipped", refusal)
        if isinstance(error, CannotRun):
            return Failure("skipped", str(error))
        if self.side.error:
            return Failure("failed", self.side.error)
        return failure_of(self.task.suite.as_skip(error) or error, self.describe)
