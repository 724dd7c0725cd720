"""What a run did and found, as JSON and as Markdown."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from loaderbench.history.entries import Confirmation, ReportedFinding
from loaderbench.history.nightly.review import Question
from loaderbench.history.steps import tally
from loaderbench.markup import code, table
from loaderbench.units import plural

VERSION = 1
COLUMNS = "Case", "Change", "After", "By"
MOST_ROWS = 40  # in a Markdown table, so that the summary fits in a GitHub issue
LONGEST_REASON = 250  # characters in a table's cell, for the same reason


@dataclass
class NightlySummary:
    """What one nightly run did and found. Its fields are those of nightly.json."""

    library: str
    commit_url: str
    machine: str
    head: str | None = None  # the newest commit in the range that changes the library
    measured: list[str] = field(default_factory=list)
    passed_over: int = 0
    compared: int = 0
    checked: int = 0  # cases that were followed from an earlier baseline up to head
    started: int = 0  # cases that had no baseline
    unchecked: dict[str, str] = field(default_factory=dict)  # other cases that had one, and why
    skipped: list[str] = field(default_factory=list)  # by the suite itself, or kept from the gate
    commits_left: int = 0
    comparisons_left: int = 0
    alarms: list[ReportedFinding] = field(default_factory=list)
    known: list[ReportedFinding] = field(default_factory=list)
    findings: list[ReportedFinding] = field(default_factory=list)  # all at this run's commits
    steps: list[Confirmation] = field(default_factory=list)
    statuses: list[str] = field(default_factory=list)  # of each of the steps
    history: dict[str, int] = field(default_factory=dict)  # all steps, by kind
    undecided: list[Question] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)  # cases that may have got worse at head
    remarks: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return 1 if self.alarms else 2 if self.errors else 0

    @property
    def title(self) -> str:
        """The heading, which denies a regression only for cases that had a baseline."""
        if self.exit_code:
            return "New regression or breakage" if self.alarms else "Could not finish"
        if self.unsettled:
            return f"Not settled: {plural(len(self.unsettled), 'case')} may have got worse"
        first = f"{plural(self.started, 'case')}, with no baseline to compare with"
        if self.checked or (self.unchecked and (self.measured or self.compared)):
            parts = []
            if self.checked:
                parts.append(f"No new regression in {plural(self.checked, 'case')}")
            if self.unchecked:
                parts.append(f"{plural(len(self.unchecked), 'case')} not checked")
            title = ", but ".join(parts)
            return f"{title}, and first results of {first}" if self.started else title
        if self.started and self.measured:
            return f"First results of {first}"
        if self.measured or self.compared:
            return "More of the history, with no new commit to check"
        return "Nothing new"

    def to_json(self) -> str:
        content = asdict(self) | {"undecided": [question._asdict() for question in self.undecided]}
        return json.dumps({"version": VERSION, "exit_code": self.exit_code, **content}, indent=2)

    def markdown(self) -> str:
        """Return the text of nightly.md: the heading, the counts, and a table of each kind."""
        parts = [
            f"## {self.title}",
            f"{self.library}{f' at {self._link(self.head)}' if self.head else ''}, on "
            f"{code(self.machine)}. Commits measured: {len(self.measured)}; passed over: "
            f"{self.passed_over}. Paired comparisons: {self.compared}.",
        ]
        if self.commits_left or self.comparisons_left:
            parts.append(
                f"Left for the next run: {self.commits_left} of the commits, and "
                f"{self.comparisons_left} of the comparisons."
            )
        if self.skipped:
            parts.append(
                f"The suite skips {plural(len(self.skipped), 'case')} or leaves them out of "
                "comparisons. They are named in nightly.json."
            )
        parts += [tally(self.history)] if self.history else []
        parts += [f"- {code(text)}" for text in (*self.errors, *self.remarks)]
        parts += self._table("New", self.alarms)
        parts += self._table("Known", self.known)
        told = {(one.head, one.case, one.reason) for one in (*self.alarms, *self.known)}
        others = [one for one in self.findings if (one.head, one.case, one.reason) not in told]
        parts += self._table("Other findings of this run", others)
        undecided = [ReportedFinding(*question, "inconclusive") for question in self.undecided]
        parts += self._table("Undecided", undecided)
        doubts = [(code(name), _reason(why)) for name, why in self.unchecked.items()]
        parts += _section("Not checked", ("Case", "Why"), doubts)
        return "\n\n".join(parts) + "\n"

    def _link(self, commit: str) -> str:
        """Return a commit's short hash, as a Markdown link if its address is known."""
        if self.commit_url == "#" or not commit:
            return commit[:8]
        return f"[{commit[:8]}]({self.commit_url}{commit})"

    def _table(self, heading: str, rows: Sequence[ReportedFinding]) -> list[str]:
        """Return the paragraphs of a Markdown section that lists these findings."""
        cells = [
            (code(row.case), _change(row), self._link(row.base), self._link(row.head))
            for row in rows
        ]
        return _section(heading, COLUMNS, cells)


def _section(heading: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the paragraphs of a table under a heading, or none if it has no rows."""
    if not rows:
        return []
    paragraphs = [f"### {heading}", table(columns, rows[:MOST_ROWS])]
    if len(rows) > MOST_ROWS:
        paragraphs.append(f"{len(rows) - MOST_ROWS} more are in nightly.json.")
    return paragraphs


def _reason(text: str) -> str:
    """Return a reason as a code span that is short enough for a table's cell."""
    return code(textwrap.shorten(text, LONGEST_REASON))


def _change(row: ReportedFinding) -> str:
    """Return the cell of the column "Change": the finding's figure or kind, and its reason."""
    words = row.figure or row.kind
    if row.kind == "open":
        words = f"open, {row.figure}"
    return f"{words}: {_reason(row.reason)}" if row.reason else words
