"""A results folder as one series of points for each case and machine."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate

from loaderbench.cases import Case, Extras, variant_of
from loaderbench.history.entries import CheckResults, Commit, Confirmation, ExactEvidence
from loaderbench.history.rows import Point, Row, Setup
from loaderbench.history.store import LISTING, Store
from loaderbench.history.variants import variant_in
from loaderbench.units import plural

Series = dict[int, Point]  # by place in the list of commits, oldest first
MOST_NAMED = 3  # names in a sentence on results that are left out, so that it stays short


@dataclass
class History:
    """The commits of one branch, with the stored results and verdicts on them.

    A `place` is a commit's index in `commits`.
    """

    commits: Sequence[Commit]
    confirmations: list[Confirmation]  # of today's revisions
    evidence: list[ExactEvidence]
    checks: list[CheckResults]
    series: dict[tuple[Setup, Case], Series]  # the machine that measured last comes last
    measured: dict[Setup, float]  # when each machine last measured, the latest first
    left_out: list[str]  # a sentence on each kind of stored result that is in no series
    extras: Extras

    @cached_property
    def places(self) -> dict[str, int]:
        return {commit.hash: place for place, commit in enumerate(self.commits)}

    @cached_property
    def code(self) -> list[int]:
        """Map each place to the last commit up to it that changed the library, as a place."""
        changes = (0 if commit.passed_over else place for place, commit in enumerate(self.commits))
        return list(accumulate(changes, max))

    @cached_property
    def measured_places(self) -> list[int]:
        return sorted({place for series in self.series.values() for place in series})

    @cached_property
    def scenarios(self) -> list[Case]:
        """The scenarios of which any evidence is stored."""
        names = {name for each in self.evidence if each.of_scenarios for name in each.cases}
        return [Case(name, type="scenario") for name in sorted(names)]

    @cached_property
    def machines(self) -> dict[Case, dict[Setup, Series]]:
        """Each case's series, by the machine that measured it."""
        found: dict[Case, dict[Setup, Series]] = defaultdict(dict)
        for (setup, case), series in self.series.items():
            found[case][setup] = series
        return dict(found)

    def newest_machine(self, case: Case) -> Setup:
        """Return the machine that has a case's newest commit. Of several, the last to measure."""
        machines = self.machines[case]
        return max(reversed(machines), key=lambda setup: max(machines[setup]))

    @cached_property
    def merged(self) -> dict[Case, Series]:
        """Each case's series over all machines, for what does not depend on their speed.

        Where two machines have measured a commit, the one that measured last wins.
        """
        merged: dict[Case, Series] = defaultdict(dict)
        for (_, case), series in self.series.items():
            merged[case] |= series
        return {case: dict(sorted(points.items())) for case, points in merged.items()}


def every_point(store: Store) -> Iterator[tuple[Row, Case, Point, bool]]:
    """Yield each stored result, and whether it is of its benchmark's present version."""
    listing, notes = store.load(LISTING), lru_cache(1)(store.notes)
    rows = (row for _, result in store.results() for row in result.rows.values())
    for in_use, source in (True, rows), (False, store.read(Row)):
        for row in source:
            entry = listing.get(row.benchmark)
            variant = variant_in(entry or {}, row.variables)
            present = in_use and entry and row.columns["version"] in (None, entry["version"])
            if variant is None:  # the matrix no longer has these variables
                present, variant = False, variant_of(row.variables, [row.variables, {}])
            for params, point in row.points(notes(row.commit), variant):
                case = (
                    Case.listed(entry, params, store.extras)
                    if entry
                    else Case(row.benchmark, params)
                )
                yield row, replace(case, variant=variant) if variant else case, point, bool(present)


def load(store: Store, commits: Sequence[Commit], wanted: Collection[str]) -> History:
    """Read the results of today's benchmarks on those of `commits` whose hash is `wanted`."""
    places = {commit.hash: place for place, commit in enumerate(commits) if commit.hash in wanted}
    series: dict[tuple[Setup, Case], Series] = defaultdict(dict)
    measured: dict[Setup, float] = defaultdict(float)
    earlier, elsewhere = Counter[str](), Counter[str]()
    for row, case, point, present in every_point(store):
        if not present:
            earlier[case.group] += 1
        elif row.commit not in places:
            elsewhere[row.commit[:8]] += 1
        else:
            series[row.setup, case][places[row.commit]] = point
            measured[row.setup] = max(measured[row.setup], (row.columns["started_at"] or 0) / 1000)

    outdated = Counter(each.case for each in _confirmations(store, current=False))
    kinds = (
        (earlier, "stored result", "of an earlier revision or a removed benchmark", "results.csv"),
        (elsewhere, "stored result", "of commits that this branch or list lacks", "results.csv"),
        (outdated, "paired verdict", "of an earlier revision", Confirmation.FILE),
    )
    in_order = sorted(series, key=lambda key: (measured[key[0]], key))
    return History(
        commits,
        _confirmations(store, current=True),
        store.read(ExactEvidence),
        store.read(CheckResults),
        {key: dict(sorted(series[key].items())) for key in in_order},
        dict(sorted(measured.items(), key=lambda item: -item[1])),
        [_left_out(*kind) for kind in kinds if kind[0]],
        store.extras,
    )


def with_verdicts(history: History, store: Store) -> History:
    """Return the same history with the verdicts that are stored by now."""
    confirmations, evidence = _confirmations(store, current=True), store.read(ExactEvidence)
    checks = store.read(CheckResults)
    return replace(history, confirmations=confirmations, evidence=evidence, checks=checks)


def _confirmations(store: Store, current: bool) -> list[Confirmation]:
    """Return the verdicts on today's revisions of the benchmarks, or else all the others."""
    revisions = {case.name: case.revision for case in store.suite()}
    stored = store.read(Confirmation)
    return [c for c in stored if (c.revision == revisions.get(c.case, c.revision)) == current]


def _left_out(counts: Counter[str], what: str, why: str, file: str) -> str:
    """Say how many results are not drawn and why, naming the first few, and where they are."""
    names = ", ".join(sorted(counts)[:MOST_NAMED])
    if len(counts) > MOST_NAMED:
        names += f" and {len(counts) - MOST_NAMED} more"
    return f"Not drawn: {plural(counts.total(), what)} {why} ({names}). Find them in {file}."


def numbers(series: Series) -> dict[int, float]:
    """Return the values of a series that are above 0, so that a ratio can be taken of them."""
    return {place: point.value for place, point in series.items() if point.value > 0}
