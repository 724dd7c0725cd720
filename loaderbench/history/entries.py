"""The lines of our own files in a results folder.

Dates are in seconds since 1970, hashes are whole, and cases have asv's names.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from loaderbench.gate.instruments.audit import CheckOutcome
from loaderbench.history.jsonl import Entry


@dataclass(frozen=True)
class Origin(Entry):
    """The library and the size of data that every number in the folder was measured on."""

    FILE: ClassVar = "origin.jsonl"
    library: str
    size: str


@dataclass(frozen=True)
class Commit(Entry):
    """One commit of the library. The file lists them in first-parent order, oldest first."""

    FILE: ClassVar = "commits.jsonl"
    hash: str
    date: int  # the author's, as in asv's results
    pull_request: int | None
    passed_over: bool  # the library's code and configs are those of its parent


@dataclass(frozen=True)
class Confirmation(Entry):
    """The verdict of a paired comparison on one case.

    The ratio is head / base, and None if there is none. Where two lines have the same commits and
    case, the later one holds.
    """

    FILE: ClassVar = "confirmations.jsonl"
    VERSION: ClassVar = 2
    base: str
    head: str
    case: str
    ratio: float | None
    low: float | None
    high: float | None
    verdict: str  # as in `loaderbench compare`
    output_changed: bool
    machine: str
    date: int
    revision: int = 1  # of the case
    worse: tuple[str, ...] | None = None  # as in `loaderbench compare`. Version 1 lacks it
    budget: float = 0  # seconds that `confirm` allowed this case
    why_unchecked: str = ""  # as in `loaderbench compare`

    @property
    def is_skipped(self) -> bool:
        """Whether the suite itself skipped the case, or keeps it from the gate."""
        return self.verdict == "skipped" and not self.why_unchecked


@dataclass(frozen=True)
class ExactEvidence(Entry):
    """What a comparison without timing found: reach, counts, output, memory and failures.

    One line serves all the cases that gave the same result. Where two lines have the same commits
    and case, the later one holds.
    """

    FILE: ClassVar = "evidence.jsonl"
    base: str
    head: str
    machine: str
    date: int
    reached: bool
    moved: dict[str, tuple[float, float]] | None = None  # counts. None if the case has none
    output_changed: bool = False
    worse: tuple[str, ...] = ()  # as in `loaderbench compare`
    findings: tuple[str, ...] = ()  # on failures, output and memory, in words
    revision: int = 1
    cases: tuple[str, ...] = ()
    of_scenarios: bool = False  # which have no stored values
    # False for a case that the suite skips, and for a scenario that fails as a whole.
    ran: bool = True
    why_unchecked: str = ""  # as in `loaderbench compare`


@dataclass(frozen=True)
class CheckResults(Entry):
    """How each check of one case ended on some commits, each of them on its own.

    Where two lines have the same case and commit, the later one holds.
    """

    FILE: ClassVar = "checks.jsonl"
    case: str
    revision: int
    date: int
    checks: tuple[str, ...]
    outcomes: tuple[CheckOutcome, ...]
    commits: dict[str, tuple[int, ...]]  # for each of the checks, an index into the outcomes

    def __post_init__(self) -> None:
        known = set(range(len(self.outcomes)))
        if any(len(row) != len(self.checks) or set(row) - known for row in self.commits.values()):
            raise ValueError("a commit lacks the outcome of a check")


@dataclass(frozen=True)
class ReportedFinding(Entry):
    """A finding as `nightly` reports it: what a case did after `base`, by `head`.

    An alarm is such a finding that is for the worse and new. It is stored, so that it is new once.
    """

    FILE: ClassVar = "alarms.jsonl"
    base: str
    head: str
    case: str
    # An alarm's is "slower", "output changed", "more memory", "failed", "stopped" or "wrong".
    kind: str
    ratio: float | None = None
    machine: str = ""  # of the run that reported it
    date: int = 0
    reason: str = ""
    figure: str = ""  # the ratio in words, with its source


@dataclass(frozen=True)
class Baseline(Entry):
    """The commit up to which a case has been checked: the base of its next comparison."""

    FILE: ClassVar = "marks.jsonl"
    VERSION: ClassVar = 2
    case: str
    commit: str
    value: float | None  # None if it gave no number there
    date: float
    revision: int = 1  # of the case


@dataclass(frozen=True)
class Note(Entry):
    """Why a case gave no number. It holds only while the stored result is none."""

    case: str  # its name, or module.Class(parameters) for all of a class's methods
    outcome: str  # "skipped" or "failed"
    reason: str


def joined(recorded: Sequence[Commit], seen: Sequence[Commit], cut_at: str) -> list[Commit]:
    """Return the commits `seen` in a clone, with the `recorded` ones that the clone lacks.

    An old clone lacks later commits, and a shallow one earlier commits. `cut_at` is the parent at
    which a shallow clone ends, and is empty for a whole clone.
    """
    place = {commit.hash: index for index, commit in enumerate(recorded)}
    later = recorded[place.get(seen[-1].hash, len(recorded)) + 1 :]
    if not cut_at:
        return [*seen, *later]
    if seen[0].hash in place:  # without its parent, the clone cannot tell what it changed
        return [*recorded[: place[seen[0].hash] + 1], *seen[1:], *later]
    if cut_at in place:
        return [*recorded[: place[cut_at] + 1], *seen, *later]
    placed = {commit.hash for commit in (*seen, *later)}
    return [*(commit for commit in recorded if commit.hash not in placed), *seen, *later]
