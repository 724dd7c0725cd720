"""What a comparison and a bisection found. Pairs are (base, head)."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from loaderbench.gate.verdicts.accepting import KINDS, objections
from loaderbench.gate.worker.messages import Pair
from loaderbench.output.outputs import Which
from loaderbench.timing.epochs import Seen

VERSION = 1
# Why a case that the change reaches was not timed, or not to the end.
NOT_TIMED = "it was not timed"
ONLY_IMPORTS = "it only imports the changed code, and was not timed"
SUSPECTED = "it looked slower, and there was no time to confirm that"
UNFINISHED = "the comparison ended before it was checked"

LARGEST_DOUBT = 0.25  # a share. A timed case is checked only once such a slowdown is ruled out
COUNTS_VARY = 0.01  # the share by which counts may differ between two runs of the same code
BYTES_VARY = 4096  # and the bytes, for those that count bytes

State = Literal["checked", "not reached", "skipped", "accepted", "unchecked"]
Status = Literal["slower", "faster", "same", "inconclusive", "failed", "fixed", "skipped"]
Outcome = Literal["found", "several steps", "range", "no change", "inconclusive"]
Decision = Literal["do not merge", "not verified", "safe"]


@dataclass(frozen=True)
class TimeChange:
    """How the time in one function, or in one stage of a loader, differs between the sides."""

    function: str
    before: float  # seconds a call; 0 where the function was not called
    after: float


@dataclass(frozen=True)
class Worsening:
    """One way in which a case got worse, in the words of the instrument that found it."""

    kind: str  # one of `accepting.KINDS`, by which a user can accept it
    label: str  # a word or two for the table
    sentence: str


@dataclass(frozen=True)
class Measure:
    """One figure on both sides, and whether head's is worse."""

    base: float
    head: float
    verdict: Literal["worse", "same"]


@dataclass(frozen=True)
class Resources:
    """A case's memory and open files on both sides."""

    peak: Measure  # bytes
    growth: Measure  # bytes with each call
    files: Measure  # open at once
    file_growth: Measure  # with each call
    size: Measure  # bytes of the object that a `mem_` benchmark makes


@dataclass(frozen=True)
class Verdict:
    """What one case did between two sides."""

    name: str
    verdict: Status
    ratio: float | None = None  # head's time over base's; None where it was not timed
    low: float | None = None  # None too while there are too few blocks for an interval
    high: float | None = None
    output_changed: bool = False
    output_difference: str = ""
    newly_failed: bool = False  # head fails, and base does not
    reason: str = ""  # for a failure or a skip; for inconclusive, with the remedy
    blocks: int = 0  # pairs of processes
    parallel: bool = False  # workers or threads take part
    seconds: Pair[float] | None = None  # a call, or an epoch of a user's loader
    faults: Pair[float] | None = None  # a call
    memory: Pair[int] | None = None  # bytes at the peak
    stage: TimeChange | None = None  # of a slower case with a loader: the one whose time grew most
    functions: tuple[TimeChange, ...] = ()  # of a slower case: those whose own time grew most
    revision: int = 1  # of the case
    reached: bool = True  # by the change
    checked: bool = False  # it ran on both sides, and their output and work were compared
    right: Which | None = None  # where the output changed: the side that the oracle agrees with
    not_comparable: tuple[str, ...] = ()  # checks whose output cannot be compared
    why_not_comparable: str = ""  # of the first
    output_compared: bool = False  # it has output, and all of that was compared
    work: dict[str, Pair[float]] | None = None  # allocated, read and calls, for one call
    resources: Resources | None = None
    first_changed: str = ""  # the check, or the batch, whose output differs first
    output_seen: Seen | None = None  # of each of a loader's two epochs
    time_seen: Seen | None = None  # of a loader's epoch, in each turn
    is_brief: bool = False  # its untimed runs were only at the suite's small size
    is_headline: bool = False  # it stands for real use, as the suite says
    is_meant: bool = False  # a test that is new, or is edited and has other output
    covered: tuple[int, ...] = ()  # the probes that fired in calls whose output was compared
    ruled_out: float | None = None  # the slowdown, as a share, whose absence ended its timing
    skipped_by_suite: bool = False  # on both sides. Or a test fails there, before any changed code
    owed: Literal["", "time", "memory"] = ""  # what pairs of processes must bound, for it to count
    size: Measure | None = None  # the bytes that a `track_` benchmark reports
    state: State = "unchecked"  # in which it ended. `states.conclude` gives it
    why_unchecked: str = ""
    worsenings: tuple[Worsening, ...] = ()  # beside a new failure, changed output and a slowdown
    worse: tuple[str, ...] = field(init=False)  # the kinds in which it got worse

    def __post_init__(self) -> None:
        kinds = {one.kind for one in self.worsenings}
        if self.newly_failed:
            kinds.add("failure")
        if self.output_changed and self.right != "head" and not self.is_meant:
            kinds.add("output")
        if self.verdict == "slower":
            kinds.add("time")
        object.__setattr__(self, "worse", tuple(kind for kind in KINDS if kind in kinds))

    @property
    def is_fix(self) -> bool:
        return self.verdict == "fixed" or self.right == "head"

    @property
    def settled(self) -> bool:
        """Whether the case gave any evidence. Its time may still be open."""
        return self.checked or bool(self.worse) or self.verdict in ("same", "faster", "fixed")

    @property
    def bound(self) -> float | None:
        """The smallest rise of its time or size that is ruled out, as a share."""
        shares = [self.ruled_out, None if self.high is None else self.high - 1]
        return min((share for share in shares if share is not None), default=None)

    def is_bounded(self, threshold: float) -> bool:
        """Whether a large rise is ruled out. One below the user's threshold is not large."""
        if self.bound is None:
            return False
        is_settled = bool(self.ruled_out) or self.verdict == "same"  # by a threshold of its own
        return is_settled or self.bound <= max(LARGEST_DOUBT, threshold)

    def work_moved(self) -> dict[str, Pair[float]]:
        """Return the counts that differ by more than they do from run to run."""
        return {
            key: (old, new)
            for key, (old, new) in (self.work or {}).items()
            if abs(new - old) > max(COUNTS_VARY * old, 0 if key == "calls" else BYTES_VARY)
        }


def nothing_was_checked(cases: Sequence[Verdict]) -> bool:
    """Tell whether no reached case gave any evidence, or no case at all if none is reached."""
    reached = [case for case in cases if case.reached]
    return not any(case.settled for case in reached or cases)


@dataclass(frozen=True)
class Comparison:
    """The result of comparing two sides. Its fields are those of `compare --json`."""

    base: str  # a full hash
    head: str | None  # None for the working tree
    threshold: float
    confidence: float  # of each interval
    seconds: float  # spent timing
    cases: tuple[Verdict, ...]
    not_covered: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()  # on the two revisions
    accepted: Collection[str] = ()  # what is meant: KIND or KIND:PATTERN
    answer: str = ""
    remedies: tuple[str, ...] = ()  # for what is not covered
    of_a_loader: bool = False  # whose one case is all the evidence
    packages: dict[str, Pair[str | None]] = field(default_factory=dict)  # versions that differ
    cause: str = ""  # which of several differences between the sides gives the first objection
    spent: dict[str, float] = field(default_factory=dict)  # the run's seconds, by what they went to
    decision: Decision = "not verified"  # as `states.conclude` derives it from the cases
    left_out: int = 0  # cases that were not selected
    files_left_out: int = 0  # benchmark files that were not imported, as no case in them could be
    stopped: str = ""  # why it ended before all was done, such as "the deadline came"
    only_prose: bool = False  # the change is to documentation and workflows, so no case was listed

    def objections(self, case: Verdict) -> list[str]:
        """Return the kinds in which a case got worse, less those that are accepted for it."""
        return objections(self.accepted, case.worse, case.name)

    @property
    def is_unchecked(self) -> bool:
        """Whether next to nothing was checked, so that the command must not exit with 0."""
        if self.only_prose:
            return False
        reached = [case for case in self.cases if case.reached]
        if self.of_a_loader and any(not (c.output_compared or c.newly_failed) for c in reached):
            return True
        return nothing_was_checked(self.cases)

    def exit_code(self, strict: bool = False) -> int:
        """Return 1 for "do not merge", 2 if too little was checked, and otherwise 0.

        With `strict`, anything that is not verified is too little.
        """
        if self.decision == "do not merge":
            return 1
        return 2 if self.decision == "not verified" and (strict or self.is_unchecked) else 0

    def to_json(self) -> str:
        return _as_json(self)


def _as_json(result: Any) -> str:
    """Write a result with its version. The numbers of probes mean nothing outside the run."""
    fields = asdict(
        result, dict_factory=lambda items: dict(one for one in items if one[0] != "covered")
    )
    return json.dumps({"version": VERSION, **fields}, indent=2)


def short(name: str) -> str:
    """Shorten a commit's hash. The label of a release, such as "numpy 2.3.0", stays whole."""
    return name if " " in name else name[:8]


@dataclass(frozen=True)
class Step:
    """A confirmed change between `before` and the last of `candidates`."""

    before: str
    candidates: tuple[str, ...]  # oldest first; one, unless the search could not narrow it
    subjects: tuple[str, ...]
    case: Verdict


@dataclass(frozen=True)
class Bisection:
    """The result of a bisection. Its fields are those of `bisect --json`."""

    outcome: Outcome
    commit: str | None  # that of the largest step, if it is a single commit
    case: str | None  # the case that was followed
    message: str  # the outcome in a sentence
    steps: tuple[Step, ...]  # oldest first
    broken: tuple[str, ...]  # commits that were stepped over
    ends: Comparison

    def to_json(self) -> str:
        return _as_json(self)
