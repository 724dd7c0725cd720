"""The history of each check of a case's output, and the commits that it still has to be run on.

A comparison says only how two commits differ. So where one has found a fault or a fix, all checks
of that case are run on their own: at its first commit, around each change of its output, and at
the newest commit.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile

from loaderbench.cases import Case
from loaderbench.gate.instruments.audit import CheckOutcome
from loaderbench.history import faults
from loaderbench.history.entries import CheckResults, ExactEvidence
from loaderbench.history.faults import Fault
from loaderbench.history.series import History
from loaderbench.history.steps import Span

Outcomes = Mapping[int, CheckOutcome]  # of one check by place, oldest first
Runs = Mapping[int, Mapping[str, CheckOutcome]]  # of one case, by place and by each check's name
# Stored evidence has its findings only as sentences. These are their first words.
_BEGINNINGS = {
    "newly fails": "failure",
    "wrong output": "wrong",
    "output fixed": "fix",
    "no longer fails": "fix",
    "output changed": "changed",
}
FOLLOWED = "failure", "wrong", "fix"  # the kinds of finding that a check's history tells better


def kind_of(sentence: str, exact: ExactEvidence) -> str:
    """Return the kind of finding that one sentence of the stored evidence tells of."""
    for beginning, kind in _BEGINNINGS.items():
        if sentence.startswith(beginning):
            return kind
    return "changed" if exact.output_changed and "memory" not in exact.worse else "more memory"


def to_store(case: Case, runs: Mapping[str, Mapping[str, CheckOutcome]], date: int) -> CheckResults:
    """Return the line that stores a case's outcomes, which `runs` has by each commit's hash."""
    names = tuple(dict.fromkeys(name for run in runs.values() for name in run))
    rows = {
        commit: [run.get(name, CheckOutcome("skipped")) for name in names]
        for commit, run in runs.items()
    }
    outcomes = tuple(dict.fromkeys(outcome for row in rows.values() for outcome in row))
    commits = {commit: tuple(map(outcomes.index, row)) for commit, row in rows.items()}
    return CheckResults(case.name, case.revision, date, names, outcomes, commits)


def stored(history: History) -> dict[str, Runs]:
    """Return the stored outcomes of today's revisions, by each case's name."""
    revisions = {case.name: case.revision for case in (*history.merged, *history.scenarios)}
    found: dict[str, dict[int, Mapping[str, CheckOutcome]]] = defaultdict(dict)
    for line in history.checks:
        for commit, numbers in line.commits.items():
            if revisions.get(line.case) == line.revision and commit in history.places:
                outcomes = (line.outcomes[number] for number in numbers)
                place = history.code[history.places[commit]]
                found[line.case][place] = dict(zip(line.checks, outcomes, strict=True))
    return {name: dict(sorted(runs.items())) for name, runs in found.items()}


def results_of(history: History, case: Case) -> list[int]:
    """Return the places of the versions of the library on which a case ran, oldest first."""
    if case.is_scenario:
        return sorted({history.code[place] for place in history.measured_places})
    points = history.merged[case].items()
    return sorted({history.code[place] for place, point in points if point.outcome == "ok"})


def same_until(place: int, evidence: Mapping[Span, ExactEvidence]) -> int:
    """Return the last place up to which comparisons show a case's output to be that at `place`."""
    for (base, head), exact in sorted(evidence.items()):
        if base == place and not (_differs(exact) or exact.why_unchecked):
            place = head
    return place


def lacking(
    results: Sequence[int], evidence: Mapping[Span, ExactEvidence], done: Collection[int]
) -> list[int]:
    """Return the places at which a case's checks have yet to be run, oldest first.

    `results` are the places at which the case ran, and `done` those that have its checks' outcomes.
    """
    kinds = (kind_of(text, exact) for exact in evidence.values() for text in exact.findings)
    if not (results and any(kind in FOLLOWED for kind in kinds)):
        return []
    wanted = {results[0]} - set(done)
    for span, exact in evidence.items():
        # Both ends run together, since the suite may have gained a check since one of them ran.
        if _differs(exact) and not set(span) <= set(done):
            wanted.update(span)
    if not done or same_until(max([*done, *wanted]), evidence) < results[-1]:
        wanted.add(results[-1])
    return sorted(wanted)


def _differs(exact: ExactEvidence) -> bool:
    """Whether a comparison found that any check ends in another way."""
    return exact.output_changed or any(kind_of(text, exact) in FOLLOWED for text in exact.findings)


def by_check(runs: Runs) -> Mapping[str, Outcomes]:
    """Return each check's outcomes, less the commits that skip it."""
    found: dict[str, dict[int, CheckOutcome]] = defaultdict(dict)
    for place, run in runs.items():
        for name, outcome in run.items():
            if outcome.state != "skipped":
                found[name][place] = outcome
    return found


def first_success(outcomes: Outcomes) -> Span | None:
    """Return the commits between which a check that had always raised began to work, if any."""
    places, works = list(outcomes), list(_since_it_works(outcomes))
    return (places[-len(works) - 1], works[0]) if 0 < len(works) < len(places) else None


def faults_of(outcomes: Outcomes) -> Iterator[Fault]:
    """Yield a check's faults, oldest first.

    The oracle has a say only on a check that some commit answers as it does, and only from when the
    output first has its form. Until then the library may have had another interface.
    """
    outcomes = _since_it_works(outcomes)
    right = [place for place, outcome in outcomes.items() if outcome.state == "right"]
    alike = [place for place, outcome in outcomes.items() if outcome.state in ("right", "wrong")]

    def state(place: int) -> str:
        if outcomes[place].state == "raises":
            return "failed"
        is_judged = bool(right) and place >= alike[0]
        return "wrong" if is_judged and outcomes[place].state in ("wrong", "unlike") else "ok"

    for fault in faults.of({place: (state(place), "") for place in outcomes}):
        may_be_older = fault.state == "wrong" and fault.first == alike[0]
        yield replace(fault, before=None) if may_be_older else fault


def _since_it_works(outcomes: Outcomes) -> Outcomes:
    """Leave out the first commits while they raise: the library lacked the feature then."""
    return dict(dropwhile(lambda item: item[1].state == "raises", outcomes.items()))
