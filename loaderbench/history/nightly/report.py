"""Taking what the nightly summary says from the history's one list of findings."""

from collections.abc import Collection
from dataclasses import replace

from loaderbench.history import findings
from loaderbench.history.findings import Finding, factor
from loaderbench.history.nightly.review import Regression
from loaderbench.history.nightly.summary import SummaryRow
from loaderbench.history.series import History

# For each kind of regression, the kinds of finding that tell of it.
_LISTED_AS = {
    "slower": ("slower", "slightly slower"),
    "output changed": ("wrong", "changed"),
    "more memory": ("more memory",),
    "stopped": ("failure", "stopped"),
    "wrong": ("wrong",),
}


class Reporter:
    def __init__(self, history: History) -> None:
        self._history, self._findings = history, findings.of(history)
        self.steps = [finding.step for finding in self._findings if finding.step]

    def described(self, regression: Regression) -> Regression:
        """With the figure and the words that the dashboard has for it."""
        base, head = (self._history.places.get(at) for at in (regression.base, regression.head))
        if head is not None:
            for finding in self._findings:
                is_alike = finding.kind in _LISTED_AS[regression.kind]
                is_within = (head - 1 if base is None else base) < finding.head <= head
                if finding.case.name == regression.case and is_alike and is_within:
                    row = self._row(finding)
                    kind = "failed" if finding.kind == "failure" else regression.kind
                    return replace(
                        regression, kind=kind, ratio=row.ratio, reason=row.reason, figure=row.figure
                    )
        # The list lacks a comparison with a baseline that a force-push took off the branch.
        figure = f"{factor(regression.ratio)}, paired" if regression.ratio else ""
        return replace(regression, figure=figure)

    def rows(self, wanted: Collection[tuple[str, str]]) -> list[SummaryRow]:
        """The findings of these pairs of a commit and a case."""
        rows = map(self._row, self._findings)
        return [row for row in rows if (row.head, row.case) in wanted]

    def _row(self, finding: Finding) -> SummaryRow:
        commits = self._history.commits
        source = "paired" if finding.source == "paired" else "by stored values"
        return SummaryRow(
            base="" if finding.base is None else commits[finding.base].hash,
            head=commits[finding.head].hash,
            case=finding.case.name,
            kind=finding.kind,
            ratio=finding.ratio,
            reason=finding.text,
            figure=f"{finding.figure}, {source}" if finding.figure else "",
        )
