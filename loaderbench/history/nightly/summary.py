"""What a run did and found, as JSON and as Markdown."""

import json
from dataclasses import asdict, dataclass, field

from harness.units import plural
from loaderbench.history.entries import Confirmation
from loaderbench.history.findings import factor
from loaderbench.history.nightly.review import Finding, Question
from loaderbench.history.steps import tally
from loaderbench.markup import code, table

VERSION = 1
COLUMNS = "Case", "Change", "After", "By"
ROWS = 40  # of a Markdown table, so that it fits in an issue


@dataclass
class Summary:
    library: str
    commit_url: str
    machine: str
    head: str | None = None  # the newest commit in the range that changes the library
    measured: list[str] = field(default_factory=list)
    passed_over: int = 0
    compared: int = 0
    commits_left: int = 0
    comparisons_left: int = 0
    alarms: list[Finding] = field(default_factory=list)
    known: list[Finding] = field(default_factory=list)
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

    def to_json(self) -> str:
        content = asdict(self) | {"undecided": [question._asdict() for question in self.undecided]}
        return json.dumps({"version": VERSION, "exit_code": self.exit_code, **content}, indent=2)

    def markdown(self) -> str:
        worked = self.measured or self.compared
        calm = "No new regression" if worked else "Nothing new"
        if self.unsettled:
            calm = f"Not settled: {plural(len(self.unsettled), 'case')} may have got worse"
        title = (calm, "New regression or breakage", "Could not finish")[self.exit_code]
        parts = [
            f"## {title}",
            f"{self.library}{f' at {self._link(self.head)}' if self.head else ''}, on "
            f"{code(self.machine)}. Commits measured: {len(self.measured)}; passed over: "
            f"{self.passed_over}. Paired comparisons: {self.compared}.",
        ]
        if self.commits_left or self.comparisons_left:
            parts.append(
                f"Left for the next run: {self.commits_left} of the commits, and "
                f"{self.comparisons_left} of the comparisons."
            )
        parts += [tally(self.history)] if self.history else []
        parts += [f"- {code(text)}" for text in (*self.errors, *self.remarks)]
        for heading, findings in (("New", self.alarms), ("Known", self.known)):
            parts += self._table(heading, [(f, _what(f.kind, f.ratio, f.reason)) for f in findings])
        steps = [
            (step, _what("confirmed" if status == "standing" else status, step.ratio))
            for step, status in zip(self.steps, self.statuses, strict=False)
        ]
        parts += self._table("Steps that this run timed", steps)
        parts += self._table("Undecided", [(each, "inconclusive") for each in self.undecided])
        return "\n\n".join(parts) + "\n"

    def _link(self, commit: str) -> str:
        return (
            commit[:8] if self.commit_url == "#" else f"[{commit[:8]}]({self.commit_url}{commit})"
        )

    def _table(self, heading: str, rows: list) -> list[str]:
        cells = (
            (code(each.case), what, self._link(each.base), self._link(each.head))
            for each, what in rows[:ROWS]
        )
        more = [f"{len(rows) - ROWS} more are in nightly.json."] if len(rows) > ROWS else []
        return [f"### {heading}", table(COLUMNS, cells), *more] if rows else []


def _what(kind: str, ratio: float | None, reason: str = "") -> str:
    if ratio:  # which is always that of a paired comparison
        figure = f"{factor(ratio)}, paired"
        kind = figure if kind == "slower" else f"{kind}: {figure}"
    return kind + (f": {code(reason)}" if reason else "")
