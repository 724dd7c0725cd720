"""What the command, the worker and its forks send each other."""

import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any, Generic, Literal, TypeVar

from loaderbench.cases import Case
from loaderbench.errors import Skip, UserError, explain
from loaderbench.gate.sides import Side
from loaderbench.gate.suites import Suite
from loaderbench.output.differences import Rounding
from loaderbench.timing.outputs import PATIENCE, Extent

Reply = TypeVar("Reply")
Pair = tuple[Reply, Reply]  # base and head

caller: Connection  # whose calls this process answers


@dataclass(frozen=True)
class Call(Generic[Reply]):
    """A request to run a function. It goes by name, so mypy checks its arguments and its reply."""

    function: Callable[..., Reply]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    """The reply to a call that raised, crashed or hung."""

    outcome: Literal["skipped", "failed"]
    reason: str
    for_user: str = ""  # the whole message of a UserError
    # It "hung", or came by "chance": it did not recur, or the process was killed from outside, as
    # when memory runs out. A skip is the "suite"'s if that asked for it, and it did not befall it.
    cause: Literal["", "hung", "chance", "suite"] = ""

    @property
    def is_the_revisions(self) -> bool:
        """Whether the code is to blame. A time-out may be the doing of a busy machine."""
        return self.outcome == "failed" and not self.cause


Failures = Pair[Failure | None]  # None stands for a side that ran to its end


class ProgressLine(str):
    """A line of progress, which the worker sends ahead of its reply."""


@dataclass(frozen=True)
class Task:
    """One case on one side, as a fork is to run it."""

    suite: Suite
    side: Side
    case: Case = Case("")  # none, for a fork that lists the cases
    entropy: int = 0  # the seed for generators that the case makes with none
    is_kept: bool = False  # its evidence, for later runs
    seconds: float = 0  # for which a user's loader is read
    extent: Extent | None = None  # of its epochs, once the base has been read
    is_small: bool = False  # it runs at the suite's smallest size
    probes: str | None = None  # the file of its side's probes. With None it is not observed at all
    records: bool = False  # its calls into the library are recorded
    round: int = 0  # only tasks with one number may be forks of the same import of their module
    python: int = 0  # tasks with one number share a new Python. 0 is the worker's own
    imports: frozenset[str] | None = None  # the only packages that a new Python needs, if known

    @property
    def preloaded(self) -> tuple[str, ...]:
        """The modules that its Python should import before it forks."""
        if not self.case.benchmark:  # the slow imports wait until there is a case to run
            return self.suite.runner
        names, needed = (*self.suite.runner, *self.suite.preloaded), self.imports
        return tuple(name for name in names if not needed or name.partition(".")[0] in needed)

    @property
    def rounding(self) -> Rounding:
        return Rounding(self.suite.computed_in, self.case.tolerance)

    @property
    def timeout(self) -> float:
        """The seconds that each call of the fork may take."""
        return self.suite.timeout(self.case) + PATIENCE * self.seconds

    def elsewhere(self) -> "Task":
        """Return the same task, on a copy of its side in another folder."""
        return replace(self, side=self.side.elsewhere())


def failure_of(error: BaseException, describe: Callable[[BaseException], str] = explain) -> Failure:
    """Turn an error into the reply that reports it."""
    if isinstance(error, Skip):
        return Failure("skipped", explain(error), cause="suite")
    return Failure("failed", describe(error), str(error) if isinstance(error, UserError) else "")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Find a class, even one of a side's NumPy 2 where this process has NumPy 1."""
        if module.startswith("numpy._core") and module not in sys.modules:
            module = module.replace("._core", ".core")
        return super().find_class(module, name)


def received(connection: Connection) -> Any:
    return _Unpickler(io.BytesIO(connection.recv_bytes())).load()


def serve(
    connection: Connection,
    *state: object,
    on_error: Callable[[BaseException], Failure] = failure_of,
) -> None:
    """Answer calls until the other end closes. `state` goes before each call's arguments."""
    global caller
    caller = connection
    while True:
        try:
            call: Call[Any] = connection.recv()
        except EOFError:
            return
        try:
            connection.send(call.function(*state, *call.args, **call.kwargs))
        except (Exception, SystemExit) as error:
            connection.send(on_error(error))
