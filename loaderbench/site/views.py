"""What all pages share: the findings, each case's level, addresses, and the evidence in words."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from loaderbench import markup
from loaderbench.cases import Case
from loaderbench.folders import digest
from loaderbench.history import coverage, findings, steps
from loaderbench.history.findings import Finding, amount
from loaderbench.history.rows import Setup
from loaderbench.history.series import History, numbers

View = dict[str, Any]
LONGEST_SLUG = 200  # characters. A file's name may have 255


@dataclass
class Site:
    folder: Path
    history: History
    about: View  # of the library
    suite: Sequence[Case]  # as asv last listed it

    @cached_property
    def benchmarks(self) -> dict[str, list[Case]]:
        """The cases that have a card, by their benchmark's name."""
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
        labels = (
            {c.name: f"{c.label} {c.variant}".strip() or "case" for c in own}
            for own in self.benchmarks.values()
        )
        return {name: slug for own in labels for name, slug in _slugs(own).items()}

    def address(self, case: Case) -> str:
        return f"{self.pages[case.benchmark]}#{self._anchors[case.name]}"

    @cached_property
    def changes(self) -> dict[Case, list[steps.StoredChange]]:
        return steps.changes(self.history)

    @cached_property
    def findings(self) -> list[Finding]:
        return findings.of(self.history, self.changes)

    @cached_property
    def unchecked(self) -> dict[int, list[coverage.UncheckedChange]]:
        """By the place of their commit."""
        found = defaultdict(list)
        for change in coverage.unchecked(self.history):
            found[change.head].append(change)
        return dict(found)

    @cached_property
    def steps(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.step]

    @cached_property
    def numbers(self) -> dict[int, int]:
        """Each finding's number in findings.csv, by its `id`."""
        return {id(finding): number for number, finding in enumerate(self.findings, 1)}

    def number_of(self, finding: Finding) -> int:
        return self.numbers[id(finding)]

    @cached_property
    def paged(self) -> list[int]:
        """The commits that have a page: all that were measured, or that a page may name."""
        places = {*self.measured, *(self.history.code[place] for place in self.measured)}
        for finding in self.findings:
            places |= {
                at for at in (finding.base, finding.head, finding.undone_at) if at is not None
            }
        return sorted(places | {self.history.code[place] for place in places})

    def page_of_commit(self, place: int) -> str:
        return f"commits/{self.short(place)}.html"

    @cached_property
    def graphs(self) -> dict[Case, str]:
        """The files of the cases that have one."""
        merged = sorted(self.history.merged.items())
        drawn = (case for case, series in merged if any(p.outcome == "ok" for p in series.values()))
        return {case: f"benchmarks/graph-{number}.svg" for number, case in enumerate(drawn)}

    def position(self, place: int) -> float:
        """Of a commit on the axis of every graph, from 0 to 1."""
        return (bisect_left(self.measured, place) + 0.5) / len(self.measured)

    @cached_property
    def cases(self) -> dict[str, Case]:
        return {case.name: case for case in self.history.merged}

    @cached_property
    def measured(self) -> list[int]:
        return self.history.measured_places

    @cached_property
    def levels(self) -> dict[Case, dict[Setup, dict[int, float]]]:
        """Of each timed case. The machine that measured it last comes last."""
        return {
            case: {
                setup: steps.level(self.changes.get(case, ()), numbers(series))
                for setup, series in machines.items()
                if numbers(series)
            }
            for case, machines in self.history.machines.items()
            if case.timed or case in self.changes
        }

    def now(self, name: str, setup: Setup | None = None) -> float | None:
        """A case's level or else its value, if it worked when it was last tried."""
        if not (case := self.cases.get(name)):
            return None
        setup = setup or self.newest(case)
        series = self.history.machines[case].get(setup)
        if not series or series[last := max(series)].outcome != "ok":
            return None
        return self.levels.get(case, {}).get(setup, {}).get(last, series[last].value)

    def newest(self, case: Case) -> Setup:
        """The machine that has the case's newest commit."""
        machines = self.history.machines[case]
        return max(reversed(machines), key=lambda setup: max(machines[setup]))

    def command(self, case: Case, base: int | None, head: int) -> str:
        """The one that shows what happened at `head`."""
        new = self.short(head)
        if base is None:
            return f"asv run '{new}^!' --show-stderr {bench(replace(case, variant=''))}"
        option = "--threshold 10%" if case in self.levels else "--no-timing"
        return f"loaderbench compare {self.short(base)} {new} {bench(case)} {option}"

    def short(self, place: int) -> str:
        return re.sub(r"\W", "", self.history.commits[place].hash[:8])

    def write(self, name: str, template: str, /, **values: object) -> None:
        shared = {
            **{each.__name__: each for each in (self.address, amount, basis, grouped, label, when)},
            "headings": findings.KINDS,
            **{"site": self, "history": self.history, "root": "../" * name.count("/")},
        }
        text = markup.page(Path(__file__).with_name(template), **self.about, **shared, **values)
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text, encoding="utf-8", errors="replace")


def _slugs(texts: Mapping[str, str]) -> dict[str, str]:
    """Shorten each text to ASCII words. Those that would then be alike get their key's digest."""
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
    """What tells a case from the others of its benchmark: its parameters and its variables."""
    return ", ".join(filter(None, [case.named_label, case.variant]))


def bench(case: Case) -> str:
    """The option that selects a case. In the quotes there is nothing that a shell would expand."""
    plain = re.sub(r"[^\w .,'()-]", ".", case.name).replace("(", r"\(").replace(")", r"\)")
    return f'--bench "{plain}"'


def when(seconds: float, form: str = "%F") -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime(form)


def grouped(found: Iterable[Finding]) -> list[list[Finding]]:
    """Rows of findings that say the same of several cases. A step has a row of its own."""
    rows: dict[object, list[Finding]] = {}
    for one in found:
        key = one.kind, one.base, one.head, one.text, one.undone_at, one.step and one.case
        rows.setdefault(key, []).append(one)
    return list(rows.values())


def basis(change: steps.StoredChange) -> str:
    """The evidence on which a case is level."""
    if change.is_unreached:
        return "The change does not reach this case, so any jump in the stored times is noise"
    if change.is_timed:
        return "A paired comparison found no step"
    if not change.evidence:
        return "Not checked yet, but the stored times do not stay shifted"
    same = "The output and the counts are" if change.counts else "It has no counts. The output is"
    return f"{same} the same, and the stored times do not stay shifted"


def runs(places: Iterable[int], state: Callable[[int], object]) -> list[View]:
    """The stretches of neighbouring places that have one state."""
    return [{"state": key, "places": list(run)} for key, run in groupby(places, state)]
