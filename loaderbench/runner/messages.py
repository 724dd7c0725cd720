"""What the command, the server and its forks send each other."""

from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Generic, Literal, TypeVar

from harness.errors import Skip, UserError, explain
from harness.workloads.data import Data

Reply = TypeVar("Reply")
Pair = tuple[Reply, Reply]  # base and head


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


@dataclass(frozen=True)
class Task:
    case: str  # as asv names it
    data: Data | None  # None for the suite's own
    timeout: float  # seconds for each call of a fork


@dataclass(frozen=True)
class Block:
    """What one pair of processes measured."""

    ratio: float  # head's time over base's
    seconds: Pair[float] = (0, 0)  # a call
    faults: Pair[float] = (0, 0)  # a call
    memory: Pair[int] = (0, 0)  # bytes at the peak, if the outputs were asked for
    parallel: bool = False  # workers or threads take part


def serve(connection: Connection, *state: object) -> None:
    """Answer calls until the other end closes. `state` goes before each call's arguments."""
    while True:
        try:
            call: Call[Any] = connection.recv()
        except EOFError:
            return
        try:
            connection.send(call.function(*state, *call.args, **call.kwargs))
        except Skip as skip:
            connection.send(Failure("skipped", explain(skip)))
        except (Exception, SystemExit) as error:
            for_user = str(error) if isinstance(error, UserError) else ""
            connection.send(Failure("failed", explain(error), for_user))
