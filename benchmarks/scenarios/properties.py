"""What must hold of every device, dataset and loader, however a caller goes on to use it.

These are the properties that caches, views and reused buffers break. Each returns the answers that
it got, so the base and the reference library say what they should have been.
"""

import multiprocessing
import pickle
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.scenarios.recordings import Recording, written
from harness.workloads.checks import is_writable
from loaderbench.batches import is_tensor
from loaderbench.errors import Skip, explain
from loaderbench.folders import digest
from loaderbench.operation import Checks


@dataclass(frozen=True)
class Subject:
    """A device, dataset or loader: its recording, how it is opened, and what it is asked."""

    recording: Recording
    open: Callable[[str], Any]  # takes the recording's folder
    ask: Callable[[Any, Any], Any]  # takes what was opened, and a query
    queries: Mapping[str, Any]

    def opened(self, twin: bool = False) -> Any:
        """Open the recording or its twin. Their folders have the same name, as two screens do."""
        recording = self.recording.twin() if twin else self.recording
        return self.open(written(recording, f"{digest(recording)}/recording"))

    def answer(self, opened: Any, name: str) -> Any:
        """Return the very result for the query of this name."""
        return self.ask(opened, deepcopy(self.queries[name]))

    def copies(self, opened: Any, names: Sequence[str] = ()) -> dict[str, Any]:
        """Ask the named queries or all, and copy each result before the next can change it."""
        return {name: deepcopy(self.answer(opened, name)) for name in names or self.queries}


def as_it_comes(subject: Subject) -> dict[str, Any]:
    """Ask each query once, and note whether its result can be written to."""
    opened, found = subject.opened(), dict[str, Any]()
    for name in subject.queries:
        result = subject.answer(opened, name)
        found |= {name: deepcopy(result), f"{name}, whether it is writable": is_writable(result)}
    return found


def _change(result: Any) -> None:
    """Change every array of a result in place, as a caller's own preprocessing may."""
    if isinstance(result, dict | list | tuple):
        for part in result.values() if isinstance(result, dict) else result:
            _change(part)
    elif is_tensor(result) or (isinstance(result, np.ndarray) and result.flags.writeable):
        if result.dtype == bool:
            result ^= True
        else:
            result -= 80


def _spoiled(subject: Subject) -> dict[str, Any]:
    """Spoil each result and ask again. Values that share memory are changed more than once."""
    opened, found = subject.opened(), {}
    for name in subject.queries:
        # A cache may hand out its own memory on a miss, or only on a hit.
        for turn in "first", "second", "third":
            _change(result := subject.answer(opened, name))
            found[f"{name}, the {turn} time"] = deepcopy(result)
            if isinstance(result, dict):
                result.clear()
    return found


def _kept(subject: Subject) -> list[dict[str, Any]]:
    """Keep every result while the others are asked for, of the recording and then of its twin."""
    both = subject.opened(), subject.opened(twin=True)
    return [{name: subject.answer(one, name) for name in subject.queries} for one in both]


def _in_turns(subject: Subject) -> dict[str, Any]:
    both = subject.opened(), subject.opened(twin=True)
    return {name: [deepcopy(subject.answer(one, name)) for one in both] for name in subject.queries}


def _replaced(subject: Subject) -> dict[str, Any]:
    """Open a folder, put another recording in its place, and open it anew."""
    folder = f"{tempfile.mkdtemp()}/recording"
    subject.copies(subject.open(written(subject.recording, folder)))
    shutil.rmtree(folder)
    return subject.copies(subject.open(written(subject.recording.twin(), folder)))


def _in_another_order(subject: Subject) -> dict[str, Any]:
    opened, names = subject.opened(), list(subject.queries)
    orders = {"backwards": names[::-1], "by leaps": names[1::2] + names[::2]}
    return {how: subject.copies(opened, order) for how, order in orders.items()}


def _with_one_array(subject: Subject) -> dict[str, Any]:
    """Ask with one array of times for each length, which is filled anew for each query."""
    if not all(isinstance(query, np.ndarray) for query in subject.queries.values()):
        raise Skip("its queries are no arrays")
    opened, found = subject.opened(), {}
    arrays = {len(times): np.empty_like(times) for times in subject.queries.values()}
    for name, times in subject.queries.items():
        arrays[len(times)][:] = times
        found[name] = deepcopy(subject.ask(opened, arrays[len(times)]))
    return found


def _in_a_fork(work: Callable[[], object]) -> Any:
    """Do the work in a child process, and return its result or raise its error."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run() -> None:
        try:
            outcome = work()
        except Exception as error:
            outcome = RuntimeError(f"in the fork, {explain(error)}")
        sender.send_bytes(pickle.dumps(outcome))  # `send` would leave tensors in this process

    with receiver:
        with sender:
            child = context.Process(target=run)
            child.start()
        try:
            outcome = pickle.loads(receiver.recv_bytes())
        finally:
            child.join()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _forked(subject: Subject) -> dict[str, Any]:
    """Fork after one query. The child lacks the parent's threads, and shares its open files."""
    opened, (first, *others) = subject.opened(), subject.queries
    subject.answer(opened, first)
    in_the_child = _in_a_fork(partial(subject.copies, opened))
    return {"in the child": in_the_child, "in the parent": subject.copies(opened, others)}


def _pickled(subject: Subject) -> dict[str, Any]:
    """Pickle it after one query, as a loader does to start a worker on macOS or Windows."""
    opened, (first, *others) = subject.opened(), subject.queries
    subject.answer(opened, first)
    try:
        pickled = pickle.dumps(opened)
    except Exception as error:
        raise Skip(f"this commit cannot pickle it: {explain(error)}") from None
    copy = pickle.loads(pickled)
    return {"the copy": subject.copies(copy), "the original": subject.copies(opened, others)}


Properties = Mapping[str, Callable[[Subject], object]]  # by the end of their checks' names

# What owns worker processes belongs to the process that started them, so only these apply to it.
IN_ONE_PROCESS: Properties = {
    "whose results the caller changes": _spoiled,
    "whose results the caller keeps": _kept,
}
EVERY: Properties = {
    "as it comes": as_it_comes,
    **IN_ONE_PROCESS,
    "in turns with another of its shape": _in_turns,
    "that replaces another in its folder": _replaced,
    "asked in another order": _in_another_order,
    "asked with one array that is refilled": _with_one_array,
    "after a fork": _forked,
    "after pickling": _pickled,
}


def _open_together(subjects: Mapping[str, Subject]) -> dict[str, Any]:
    """Open them all before any is asked. Those of one recording differ only in their options."""
    opened = {what: subject.opened() for what, subject in subjects.items()}
    return {what: subject.copies(opened[what]) for what, subject in subjects.items()}


def checks(subjects: Mapping[str, Subject], properties: Properties = EVERY) -> Checks:
    """Make a check of each property of each subject, whose name begins the check's."""
    found: Checks = {
        f"{what}, {how}": partial(run, subject)
        for how, run in properties.items()
        for what, subject in subjects.items()
    }
    if len(subjects) > 1:
        found[f"{next(iter(subjects))}, open beside others"] = partial(_open_together, subjects)
    return found
