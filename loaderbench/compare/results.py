"""What a comparison and a bisection found. Pairs are (base, head)."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

from loaderbench.runner.profiler import Change

VERSION = 1

Verdict = Literal["slower", "faster", "same", "inconclusive", "failed", "fixed", "skipped"]
Outcome = Literal["found", "several steps", "range", "no change", "inconclusive"]


@dataclass(frozen=True)
class CaseResult:
    name: str
    verdict: Verdict
    ratio: float | None = None  # head's time over base's; None where a side did not run
    low: float | None = None  # None too while there are too few blocks for an interval
    high: float | None = None
    output_changed: bool = False
    output_difference: str = ""
    newly_failed: bool = False  # head fails, and base does not
    reason: str = ""  # for failed, fixed and skipped; for inconclusive, with the remedy
    blocks: int = 0  # pairs of processes
    parallel: bool = False  # workers or threads take part
    seconds: tuple[float, float] | None = None  # a call
    faults: tuple[float, float] | None = None  # a call
    memory: tuple[int, int] | None = None  # bytes at the peak
    stage: Change | None = None  # of a slower case with a loader: the one whose time grew most
    functions: tuple[Change, ...] = ()  # of a slower case: those whose own time grew most
    revision: int = 1  # of the case

    @property
    def conclusive(self) -> bool:
        settled = self.verdict in ("slower", "faster", "same", "fixed")
        return settled or self.newly_failed or self.output_changed


@dataclass(frozen=True)
class Comparison:
    base: str  # a full hash
    head: str | None  # None for the working tree
    threshold: float
    confidence: float  # of each interval
    seconds: float  # spent measuring
    cases: tuple[CaseResult, ...]

    def exit_code(self, allow_output_change: bool = False) -> int:
        """1 if something got worse, 2 if no case is conclusive, and else 0."""
        for case in self.cases:
            changed = case.output_changed and not allow_output_change
            if case.verdict == "slower" or case.newly_failed or changed:
                return 1
        return 0 if any(case.conclusive for case in self.cases) else 2

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2)


@dataclass(frozen=True)
class Step:
    """A confirmed change between `before` and the last of `candidates`."""

    before: str
    candidates: tuple[str, ...]  # oldest first; one, unless the search could not narrow it
    subjects: tuple[str, ...]
    case: CaseResult


@dataclass(frozen=True)
class Bisection:
    outcome: Outcome
    commit: str | None  # that of the largest step, if it is a single commit
    case: str | None  # the case that was followed
    message: str  # the outcome in a sentence
    steps: tuple[Step, ...]  # oldest first
    broken: tuple[str, ...]  # commits that were stepped over
    ends: Comparison

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2)
