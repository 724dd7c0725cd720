"""What a watched run found in one process."""

from dataclasses import dataclass, field

from loaderbench.timing.caches import CacheUse
from loaderbench.timing.load import Machine
from loaderbench.timing.report import Report
from loaderbench.timing.result import Result
from loaderbench.timing.watch.account import Loop
from loaderbench.timing.watch.memory import Growth


@dataclass(frozen=True)
class ProcessIdentity(Result):
    """Says which process of a job was watched."""

    rank: int | None = None
    ranks: int = 1  # that the job has, on all machines
    is_joined: bool = False  # whether they were seen to be in a process group
    host: str = ""
    pid: int = 0

    @property
    def name(self) -> str:
        return f"process {self.pid}" if self.rank is None else f"rank {self.rank}"


@dataclass(frozen=True, repr=False)
class ProcessFindings(Result):
    """The figures of one watched process, from which verdicts and texts are made."""

    loaders: list[Report]  # in the order of their first batches
    stall: float  # the share of the training loop that waits for data
    machine: Machine
    notes: list[str]
    loop: Loop | None = None
    process: ProcessIdentity = field(default_factory=ProcessIdentity)
    growth: list[Growth] = field(default_factory=list)
    is_whole: bool = True  # whether every part of the watcher worked
    caches: list[CacheUse] = field(default_factory=list)  # the whole job's, on this machine
