"""What the command, the server and its forks send each other."""

import os
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from harness.errors import UserError, as_skip, explain
from harness.workloads.counts import Work
from harness.workloads.data import Data
from loaderbench.gate.sides.read_only import Mechanism

Reply = TypeVar("Reply")
Pair = tuple[Reply, Reply]  # base and head
Side = Literal["base", "head"]

REFERENCE = ""  # in place of a checkout: the reference library
HUNG = "it hung"


@dataclass(frozen=True)
class Call(Generic[Reply]):
    """Every request. The function goes by name, so mypy checks its arguments and its reply."""

    function: Callable[..., Reply]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Failure:
    """The reply to a call that raised, crashed or hung."""

    outcome: Literal["skipped", "failed"]
    reason: str
    for_user: str = ""  # the whole message of a UserError

    @property
    def hung(self) -> bool:
        return self.reason.startswith(HUNG)


@dataclass(frozen=True)
class UsersLoader:
    """FILE.py:NAME in the user's own repository. Paths are from its top folder."""

    repository: Path
    file: Path
    name: str
    cwd: Path | None  # None outside it
    packages: tuple[str, ...]  # of its own, that are also installed as copies
    writable: tuple[Path, ...]  # folders of the user's that both sides may write
    protection: tuple[Mechanism, ...]  # of all other files


@dataclass(frozen=True)
class Task:
    case: str  # as asv names it
    data: Data | UsersLoader | None  # None for the suite's own
    timeout: float  # seconds for each call of a fork


@dataclass(frozen=True)
class Block:
    """What one pair of processes measured."""

    ratio: float  # head's time over base's
    seconds: Pair[float] = (0, 0)  # a call
    faults: Pair[float] = (0, 0)  # a call
    parallel: bool = False  # workers or threads take part


@dataclass(frozen=True)
class Trace:
    """What a case ran and opened, by paths within the checkout."""

    lines: dict[str, dict[str, list[int]]] = field(default_factory=dict)  # by file and function
    files: list[str] = field(default_factory=list)  # and folders that it listed
    blind: bool = False  # some of its work could not be followed


@dataclass(frozen=True)
class Usage:
    peak: int  # bytes, with workers and shared memory
    inherited: int  # of those, what the process began with: the third-party packages
    growth: float  # bytes with each call
    files: int  # open at once, in one process
    file_growth: float  # with each call
    seconds: float  # a call, roughly. It only steers the budget


@dataclass(frozen=True)
class Evidence:
    """What one untimed run of a case showed."""

    trace: Trace
    failure: Failure | None
    digests: dict[str, str] = field(default_factory=dict)  # of each check's output
    work: Work | None = None
    usage: Usage | None = None
    setup: float = 0  # seconds, roughly


@dataclass(frozen=True)
class Difference:
    """In the output of one check."""

    check: str
    how: str
    right: Side | None = None  # by the reference library
    raises: bool = False  # on head alone
    comparable: bool = True

    @property
    def is_worse(self) -> bool:
        return self.comparable and self.right != "head"


def describe(error: BaseException) -> str:
    """The error, and the library's innermost frame. A worker's frames are only in the message."""
    package = re.escape(os.environ.get("LOADERBENCH_PACKAGE", ""))
    frame = rf'File ".*/({package}/[^"]+)", line (\d+)(, in \S+)?'
    frames = re.findall(frame, "".join(traceback.format_exception(error)))
    return explain(error) + (" (at {}:{}{})".format(*frames[-1]) if frames else "")


def failure_of(error: BaseException) -> Failure:
    if skip := as_skip(error):
        return Failure("skipped", explain(skip))
    return Failure("failed", describe(error), str(error) if isinstance(error, UserError) else "")


def serve(
    connection: Connection,
    *state: object,
    on_error: Callable[[BaseException], Failure] = failure_of,
) -> None:
    """Answer calls until the other end closes. `state` goes before each call's arguments."""
    while True:
        try:
            call: Call[Any] = connection.recv()
        except EOFError:
            return
        try:
            connection.send(call.function(*state, *call.args, **call.kwargs))
        except (Exception, SystemExit) as error:
            connection.send(on_error(error))
