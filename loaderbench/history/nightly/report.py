"""Taking what the nightly summary says from the history's one list of findings."""

from collections.abc import Collection
from dataclasses import replace

from loaderbench.history import findings
from loaderbench.history.entries import ReportedFinding
from loaderbench.history.findings import Finding, factor
from loaderbench.history.series import History

# For each documented kind of alarm, the kinds that its finding may have in the list.
_LISTED_AS = {
    "slower": ("slower", "slightly slower"),
    "output changed": ("wrong", "changed"),
    "more memory": ("more memory",),
    "stopped": ("failure", "stopped"),
    "wrong": ("wrong",),
}


class Reporter:
    """Gives the history's findings in the form in which a run on `machine` reports them."""

    def __init__(self, history: History, machine: str, date: int) -> None:
        self._history, self._machine, self._date = history, machine, date
        self._findings = findings.of(history)
        self.steps = [finding.step for finding in self._findings if finding.step]

    def findings_at(self, wanted: Collection[tuple[str, str]]) -> list[ReportedFinding]:
        """Return the findings at these pairs of a commit's hash and a case's name."""
        reported = map(self._reported, self._findings)
        return [finding for finding in reported if (finding.head, finding.case) in wanted]

    def as_listed(self, worse: ReportedFinding) -> ReportedFinding:
        """Return the listed finding that tells of what a review found worse, as an alarm names it.

        The list lacks a comparison with a baseline that a force-push took off the branch, and a
        size that grew in small steps. These are reported as the review found them.
        """
        if listed := self._find(worse):
            kind = "failed" if listed.kind == "failure" else worse.kind
            return replace(self._reported(listed), base=worse.base, head=worse.head, kind=kind)
        figure = f"{factor(worse.ratio)}, paired" if worse.ratio else ""
        return replace(worse, figure=figure, machine=self._machine, date=self._date)

    def _find(self, worse: ReportedFinding) -> Finding | None:
        """Return the newest listed finding of the same case and kind, in the same commits."""
        places = self._history.places
        if (head := places.get(worse.head)) is None:
            return None
        base = places.get(worse.base, head - 1)
        for finding in self._findings:
            is_alike = finding.case.name == worse.case and finding.kind in _LISTED_AS[worse.kind]
            if is_alike and base < finding.head <= head:
                return finding
        return None

    def _reported(self, finding: Finding) -> ReportedFinding:
        """Return a finding with hashes in place of its commits' positions."""
        commits = self._history.commits
        source = "paired" if finding.source == "paired" else "by stored values"
        return ReportedFinding(
            base="" if finding.base is None else commits[finding.base].hash,
            head=commits[finding.head].hash,
            case=finding.case.name,
            kind=finding.kind,
            ratio=finding.ratio,
            machine=self._machine,
            date=self._date,
            reason=finding.text,
            figure=f"{finding.figure}, {source}" if finding.figure else "",
        )
