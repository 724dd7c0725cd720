"""What all pages share: the findings, each case's level, addresses, and the evidence in words."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from statistics import median
from typing import Any

from loaderbench import markup
from loaderbench.cases import Case
from loaderbench.folders import digest
from loaderbench.history import coverage, findings, sizes, steps
from loaderbench.history.findings import Finding, amount
from loaderbench.history.rows import Setup
from loaderbench.history.series import History
from loaderbench.site.operations import timed_case_of

View = dict[str, Any]  # values for a template
LONGEST_SLUG = 200  # characters. A file's name may have 255


@dataclass
class Site:
    """A history, and the folder that it is published to, with all that its pages share.

    A `place` is a commit's index in `history.commits`.
    """

    folder: Path
    history: History
    about: View  # of the library
    suite: Sequence[Case]  # as asv last listed it

    @cached_property
    def benchmarks(self) -> dict[str, list[Case]]:
        """The cases on each benchmark's page, by the benchmark's name."""
        found = defaultdict(list)
        for case in dict.fromkeys([*self.suite, *self.history.merged, *self.history.scenarios]):
            found[case.benchmark].append(case)
        return dict(found)

    @cached_property
    def pages(self) -> dict[str, str]:
        """The address of each benchmark's page."""
        names = _slugs({name: name for name in self.benchmarks})
        return {name: f"benchmarks/{slug}.html" for name, slug in names.items()}

    @cached_property
    def _anchors(self) -> dict[str, str]:
        """The id of each case's section on its benchmark's page, by the case's name."""
        labels = (
            {c.name: f"{c.label} {c.variant}".strip() or "case" for c in own}
            for own in self.benchmarks.values()
        )
        return {name: slug for own in labels for name, slug in _slugs(own).items()}

    def address(self, case: Case) -> str:
        """Return the link to a case, from the top of the site."""
        return f"{self.pages[case.benchmark]}#{self._anchors[case.name]}"

    @cached_property
    def changes(self) -> dict[Case, list[steps.StoredChange]]:
        return steps.changes(self.history)

    @cached_property
    def findings(self) -> list[Finding]:
        return findings.of(self.history, self.changes)

    @cached_property
    def unchecked(self) -> dict[int, list[coverage.UncheckedChange]]:
        """The changes that no comparison has checked, by the place of their commit."""
        found = defaultdict(list)
        for change in coverage.unchecked(self.history):
            found[change.head].append(change)
        return dict(found)

    @cached_property
    def steps(self) -> list[Finding]:
        """The findings that are steps in time, confirmed or open."""
        return [finding for finding in self.findings if finding.step]

    @cached_property
    def numbers(self) -> dict[int, int]:
        """Each finding's number in findings.csv, by its `id`."""
        return {id(finding): number for number, finding in enumerate(self.findings, 1)}

    def number_of(self, finding: Finding) -> int:
        return self.numbers[id(finding)]

    @cached_property
    def paged(self) -> list[int]:
        """The places of the commits that have a page: all that were measured or may be named."""
        places = {*self.measured, *(self.history.code[place] for place in self.measured)}
        for finding in self.findings:
            named = finding.base, finding.head, finding.undone_at
            places |= {place for place in named if place is not None}
        return sorted(places | {self.history.code[place] for place in places})

    def page_of_commit(self, place: int) -> str:
        return f"commits/{self.short(place)}.html"

    @cached_property
    def graphs(self) -> dict[Case, str]:
        """The address of each case's graph. A case that never gave a number has none."""
        merged = sorted(self.history.merged.items())
        drawn = (case for case, series in merged if any(p.outcome == "ok" for p in series.values()))
        return {case: f"benchmarks/graph-{number}.svg" for number, case in enumerate(drawn)}

    def position(self, place: int) -> float:
        """Return where a commit lies on the horizontal axis of every graph, from 0 to 1."""
        return (bisect_left(self.measured, place) + 0.5) / len(self.measured)

    @cached_property
    def cases(self) -> dict[str, Case]:
        return {case.name: case for case in self.history.merged}

    @cached_property
    def measured(self) -> list[int]:
        """The places of the commits that have any result, oldest first."""
        return self.history.measured_places

    @cached_property
    def levels(self) -> dict[Case, dict[Setup, dict[int, float]]]:
        """Each case's level by machine and commit. The latest machine comes last."""
        found = defaultdict[Case, dict[Setup, dict[int, float]]](dict)
        for (setup, case), series in self.history.series.items():
            values = {at: point.value for at, point in series.items() if point.outcome == "ok"}
            found[case][setup] = self.level(case, values)
        return dict(found)

    def level(self, case: Case, values: Mapping[int, float]) -> dict[int, float]:
        """Return a case's values by commit with their noise taken out. Exact ones have none."""
        positive = {place: value for place, value in values.items() if value > 0}
        if positive and self.is_timed(case):
            return {**values, **steps.level(self.changes.get(case, ()), positive)}
        if positive and case.unit == "bytes" and not case.is_count:
            return {**values, **sizes.level(positive)}
        # A stage's time or a ratio to the reference library is level where its timed case is.
        timed = self.cases.get(timed_case_of(case))
        changes = self.changes.get(timed, ()) if timed else ()
        spans = (range(one.base + 1, one.head + 1) for one in changes if one.status == "level")
        is_level, code = set(chain.from_iterable(spans)), self.history.code
        stretches: list[list[int]] = []
        for place in values:
            since = range(stretches[-1][-1] + 1, place + 1) if stretches else ()
            if timed and since and all(at in is_level or code[at] != at for at in since):
                stretches[-1].append(place)
            else:
                stretches.append([place])
        medians = ((own, median(values[place] for place in own)) for own in stretches)
        return {place: value for own, value in medians for place in own}

    def is_timed(self, case: Case) -> bool:
        """Whether a case's value is a time that the gate can take."""
        return case.timed or case in self.changes

    def now(self, name: str) -> float | None:
        """Return the one figure that all pages show for a case, if it worked when last tried.

        It is its level on the machine that has its newest commit.
        """
        if not (case := self.cases.get(name)):
            return None
        setup = self.history.newest_machine(case)
        series = self.history.machines[case][setup]
        if series[last := max(series)].outcome != "ok":
            return None
        return self.levels[case][setup][last]

    def command(self, finding: Finding) -> str:
        """Return the shell command that shows a finding."""
        case, new = finding.case, self.short(finding.head)
        point = self.history.merged.get(case, {}).get(finding.head)
        if finding.base is None or (point and point.outcome == "failed"):
            return f"asv run '{new}^!' --show-stderr {bench(replace(case, variant=''))}"
        is_of_time = self.is_timed(case) and not finding.is_fault
        option = "--threshold 10%" if is_of_time else "--no-timing"
        return f"loaderbench compare {self.short(finding.base)} {new} {bench(case)} {option}"

    def short(self, place: int, length: int | None = 8) -> str:
        """Return the start of a commit's hash, which is safe in a file's name and in a command."""
        return re.sub(r"\W", "", self.history.commits[place].hash[:length])

    def write(self, name: str, template: str, /, **values: object) -> None:
        """Fill a template with these values and the shared ones, and save it as the page `name`."""
        helpers = self.address, amount, basis, grouped, label, when
        shared: View = {helper.__name__: helper for helper in helpers}
        shared |= {
            "headings": findings.KINDS,
            "site": self,
            "history": self.history,
            "root": "../" * name.count("/"),
        }
        text = markup.page(Path(__file__).with_name(template), **self.about, **shared, **values)
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text, encoding="utf-8", errors="replace")


def _slugs(texts: Mapping[str, str]) -> dict[str, str]:
    """Shorten each text to ASCII words, and add its key's digest where two would be alike."""
    slugs = {
        key: re.sub(r"[^\w.]+", "-", text, flags=re.ASCII)[:LONGEST_SLUG]
        for key, text in texts.items()
    }
    uses = Counter(map(str.lower, slugs.values()))  # some file systems ignore case
    return {
        key: slug if uses[slug.lower()] == 1 else f"{slug}-{digest(key)}"
        for key, slug in slugs.items()
    }


def label(case: Case) -> str:
    """Return what tells a case from the others of its benchmark: its parameters and variables."""
    return ", ".join(filter(None, [case.named_label, case.variant]))


def bench(case: Case) -> str:
    """Return the --bench option that selects a case, with nothing that a shell would expand."""
    plain = re.sub(r"[^\w .,'()-]", ".", case.name).replace("(", r"\(").replace(")", r"\)")
    return f'--bench "{plain}"'


def when(seconds: float, form: str = "%F") -> str:
    """Format seconds since 1970 as a date in UTC."""
    return datetime.fromtimestamp(seconds, timezone.utc).strftime(form)


def grouped(found: Iterable[Finding]) -> list[list[Finding]]:
    """Gather findings that say the same of several cases into rows. A step has its own row."""
    rows: dict[object, list[Finding]] = {}
    for one in found:
        extent = one.base, one.head, one.undone_at, one.stands, one.fault
        key = one.kind, extent, one.text, one.step and one.case
        rows.setdefault(key, []).append(one)
    return list(rows.values())


def basis(change: steps.StoredChange) -> str:
    """Say on what evidence a case counts as unchanged between two commits."""
    if change.is_unreached:
        return "The change does not reach this case, so any jump in the stored times is noise"
    if change.is_timed:
        return "A paired comparison found no step"
    if not change.evidence:
        return "Not checked yet, but the stored times do not stay shifted"
    same = "The output and the counts are" if change.counts else "It has no counts. The output is"
    return f"{same} the same, and the stored times do not stay shifted"


def runs(places: Iterable[int], state: Callable[[int], object]) -> list[View]:
    """Split `places` into stretches of neighbours that have the same state."""
    return [{"state": key, "places": list(run)} for key, run in groupby(places, state)]
