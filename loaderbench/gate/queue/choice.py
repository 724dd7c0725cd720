"""After a brief pass over every case, a few are chosen for a close pass at their full size.

Many cases ask the same question. For each changed function, the sharpest case is the one that
spends the largest share of its time there.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from loaderbench.cases import Case
from loaderbench.gate.change import Change, Part
from loaderbench.gate.change.source import TOP, Statement
from loaderbench.gate.instruments.instrument import Evidence
from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.instruments.reach import Trace
from loaderbench.gate.instruments.resources import LIMITS
from loaderbench.gate.instruments.sampling import SampledProfile, SamplingInstrument
from loaderbench.gate.instruments.timing import expected_seconds
from loaderbench.gate.queue.evidence import Examination
from loaderbench.gate.worker.messages import Pair

FEW = 3  # reached cases, among which there is no need to choose
AS_SHARP = 0.75  # of the largest share of time. Samples are too few to tell closer ones apart
# A case gets a close pass if head's figures in the brief one are so many times the base's.
MORE_WORK = 1.1  # calls, or bytes read. These are exact
SLOWER = 2  # seconds, which are noisy beside other work
SLOWER_IN_FEW = 5  # seconds, where there was time for only a few runs, which is noisier still
FEW_RUNS = 10  # runs, up to which that wider limit holds
FEW_CALLS = 10  # calls that are added to the base's, so that a rise from next to none is small
FEW_BYTES = 4096  # bytes that are added to those that the base read, for the same reason
MOST_HINTS = 2  # cases that are chosen for such figures, until one turns out to have moved
SHORT_CALL = 20e-6  # seconds. A shorter one varies more, and so needs more pairs of processes
SHORT_CALL_COST = 3  # times as many pairs, about, for such a call
SMALL_SHARE = 0.01  # of a case's time. Even a function twice as slow stays under the threshold
LARGE_SHARE = 0.1  # of a case's time, from which a function is one that the case is about
_OF_WORKERS = re.compile("worker|prefetch|pin_memory|collate|dataloader|thread|pool|multiprocess")


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A reached case that ran on both sides in the brief pass, with what that showed."""

    case: Case
    evidence: Pair[Evidence]
    profiles: Pair[SampledProfile]

    @cached_property
    def shares(self) -> dict[Part, float]:
        """Each function's share of the time, on the side where it is larger. A tiny one is 0."""
        base, head = (dict(profile.shares) for profile in self.profiles)
        shares = {part: max(base.get(part, 0), head.get(part, 0)) for part in base | head}
        return {part: share if share > SMALL_SHARE else 0 for part, share in shares.items()}

    @cached_property
    def before(self) -> set[Part]:
        """The functions that ran before its calls, as in its set-up."""
        return {part for profile in self.profiles for part in profile.before}

    @property
    def parallel(self) -> bool:
        return any(profile.parallel for profile in self.profiles)

    @cached_property
    def cost(self) -> tuple[int, float]:
        """A key that sorts the cases that are cheap to time first.

        Costs count as alike within a factor of about 1.4. Then the longer call comes first, as it
        shows more.
        """
        setup, call = min(side.setup for side in self.evidence), self.profiles[1].seconds
        seconds = expected_seconds(setup, call)
        if call < SHORT_CALL:
            seconds *= SHORT_CALL_COST
        return round(2 * math.log2(seconds)), -call

    def ran(self, side: int, file: str, lines: Iterable[int]) -> bool:
        """Tell whether it ran any of these lines, on the base (side 0) or on head (side 1)."""
        functions = self.evidence[side].trace.lines.get(file, {}).values()
        return any(not set(lines).isdisjoint(each) for each in functions)

    @property
    def slowdown(self) -> float:
        """How far its rough figures are past their limits. Up to 1, they are within them."""
        base, head = self.profiles
        if self.parallel:  # a call then takes what happens to be ready
            return 0 if base.forks == head.forks else math.inf
        limit = SLOWER if min(base.runs, head.runs) > FEW_RUNS else SLOWER_IN_FEW
        return max(
            head.calls / (base.calls + FEW_CALLS) / MORE_WORK,
            head.read / (base.read + FEW_BYTES) / MORE_WORK,
            head.seconds / base.seconds / limit if base.seconds else 0,
        )

    @property
    def holds_more(self) -> bool:
        """Whether head held clearly more memory or files than the base."""
        base, head = self.profiles
        more_memory = LIMITS["peak"].is_exceeded(head.peak - base.peak, base.peak)
        return more_memory or LIMITS["files"].is_exceeded(head.files - base.files, base.files)

    @property
    def spot_check_differs(self) -> bool:
        base, head = (side.of(OutputInstrument) for side in self.evidence)
        return bool(base and head and base.spot_check != head.spot_check)


class Choice:
    """Chooses the cases that get a close pass and are timed, from the results of the brief pass."""

    def __init__(self, brief: Examination, cases: Sequence[Case], has_a_small_size: bool) -> None:
        self._change, self._cases = brief.change, cases
        self._candidates: list[_Candidate] = []
        self._chosen: list[_Candidate] = []
        self._for_their_share: set[_Candidate] = set()  # of time in the changed code, alone
        self._unsettled: set[str] = set()  # by the brief pass, whatever the change
        for case in cases:
            if case.name not in brief.evidence:
                continue
            verdict, (base, head) = brief.verdicts[case.name], brief.evidence[case.name]
            old, new = base.of(SamplingInstrument), head.of(SamplingInstrument)
            if base.failure and head.failure and has_a_small_size and not case.is_scenario:
                self._unsettled.add(case.name)
            elif verdict.checked and old and new:
                self._candidates.append(candidate := _Candidate(case, (base, head), (old, new)))
                if candidate.spot_check_differs or candidate.holds_more:
                    self._unsettled.add(case.name)
            elif verdict.checked and (case.uses_resources or case.is_measure):  # no profile has it
                self._unsettled.add(case.name)
        self._functions = _functions_behind(self._change, self._ran_by_any, brief.traces.values())
        if has_a_small_size:
            self._unsettled |= _might_reach(brief, cases)

    def first(self) -> list[Case]:
        """Return the cases for the close pass.

        They are those that the brief pass left open, the sharpest for each changed function, and a
        few that looked slower.
        """
        self._chosen = [one for one in self._candidates if one.case.name in self._unsettled]
        if len(self._candidates) <= FEW:
            self._chosen = list(self._candidates)
        elif self._functions is None:
            self._take_some_of_each()
        else:
            self._take_the_sharpest(self._functions)
        hinted = sorted(self._candidates, key=lambda one: -one.slowdown)[:MOST_HINTS]
        self._chosen += [one for one in hinted if one.slowdown > 1]
        self._for_their_share -= {one for one in hinted if one.slowdown > 1}
        names = self._unsettled | {one.case.name for one in self._chosen}
        return [case for case in self._cases if case.name in names]

    def cannot_be_slower(self, case: Case, close: Examination) -> bool:
        """Tell whether a case does the same work, with next to no time in the changed code."""
        profiles = [side.of(SamplingInstrument) for side in close.evidence[case.name]]
        verdict = close.verdicts[case.name]
        if not any(one.case == case for one in self._for_their_share):
            return False
        return bool(verdict.work and not verdict.work_moved()) and all(
            profile
            and not profile.parallel
            and sum(dict(profile.shares).get(part, 0) for part in self._functions or ())
            < SMALL_SHARE
            for profile in profiles
        )

    def beside(self, moved: Sequence[str]) -> list[Case]:
        """Return further cases to time, since the named ones moved. One may lose what they gain."""
        benchmarks = {case.benchmark for case in self._cases if case.name in moved}

        def is_beside(one: _Candidate) -> bool:
            share = max((one.shares.get(part, 0) for part in self._functions or ()), default=0)
            return one.case.benchmark in benchmarks or one.slowdown > 1 or share > LARGE_SHARE

        others = (one for one in self._candidates if moved and one not in self._chosen)
        return [one.case for one in others if is_beside(one)]

    @cached_property
    def _ran_by_any(self) -> set[Part]:
        """The functions that the tracer saw in any candidate. Compiled ones are not among them."""
        traces = (side.trace for one in self._candidates for side in one.evidence)
        files = (item for trace in traces for item in trace.lines.items())
        return {(file, name.partition(".<locals>")[0]) for file, names in files for name in names}

    def _take(
        self, among: Iterable[_Candidate], share: Callable[[_Candidate], float] = lambda _: 0
    ) -> None:
        """Choose the cheapest of the candidates with about the largest `share`.

        None is added if one of those is chosen already. Cases with workers are taken last, as they
        are noisy.
        """
        found = list(among)
        found = [one for one in found if not one.parallel] or found
        largest = max(map(share, found), default=0)
        sharp = [one for one in found if share(one) >= AS_SHARP * largest]
        if sharp and not any(one in self._chosen for one in sharp):
            self._chosen.append(min(sharp, key=lambda one: one.cost))

    def _take_the_sharpest(self, functions: Sequence[Part]) -> None:
        """Choose a case for each function, for each edited statement, and for what each sets up."""
        every, change = self._candidates, self._change
        for part in functions:
            self._take((one for one in every if part in one.shares), lambda one: one.shares[part])  # noqa: B023
        for part in functions:
            for side, statement in _edited(change, part):
                running = [one for one in every if one.ran(side, part[0], statement.lines)]
                if not any(one in self._chosen for one in running):
                    self._take(running, lambda one: one.shares.get(part, 0))  # noqa: B023
                if _OF_WORKERS.search(statement.text.lower()):
                    self._take(one for one in running if one.parallel)
        self._for_their_share = {
            one for one in self._chosen if one.case.name not in self._unsettled
        }
        for part in functions:  # what it sets up may be slower to use
            later = [one for one in every if part in one.before and part not in one.shares]
            if not any(one in self._chosen for one in later):
                self._take(later)
            if user := next((one for one in self._chosen if one in later), None):
                self._for_their_share.discard(user)

    def _take_some_of_each(self) -> None:
        """Choose the cheapest cases that between them run all the hot lines.

        This is for a change with no place among the functions, such as a new package or a binary.
        """
        seen: set[object] = set()
        for one in sorted(self._candidates, key=lambda one: one.cost):
            if not (lines := _hot_lines(one)) <= seen:
                self._chosen.append(one)
                seen |= lines


def _hot_lines(one: _Candidate) -> set[object]:
    """Return the lines that a case ran of the functions in which it spends much of its time.

    A case with none stands for its benchmark, and one with workers or threads for all such cases.
    """
    if one.parallel:
        return {"workers" if one.profiles[1].forks else "threads"}
    lines = one.evidence[1].trace.lines
    hot = (part for part, share in one.shares.items() if share > LARGE_SHARE)
    found = {(file, line) for file, name in hot for line in lines.get(file, {}).get(name, ())}
    return {*found} or {one.case.benchmark}


def _edited(change: Change, part: Part) -> Iterator[tuple[int, Statement]]:
    """Yield each statement that only one side has, after that side's number."""
    if part in change.parts:
        for side, statements in enumerate(change.edits(part)):
            yield from ((side, statement) for statement in statements)


def _might_reach(brief: Examination, cases: Sequence[Case]) -> set[str]:
    """Return the cases that ran the nearest callers of a changed function that no case ran.

    With more data they may get there.
    """
    change = brief.change
    sized = [case.name for case in cases if not case.is_scenario and case.name in brief.traces]
    ran = {name: change.ran(change.base, trace) for name, trace in brief.traces.items()}
    by_any = set[Part]().union(*ran.values())
    parts = {part for part in change.parts - by_any if part[1] and change.part(change.base, part)}
    seen, callers = set(parts), set[Part]()
    while parts:
        names = {name.rpartition(".")[2] for _, name in parts}
        users = {user for name in names for user in change.users(name) if user[1]} - seen
        seen |= users
        callers |= users & by_any
        parts = users - by_any
    return {name for name in sized if not callers.isdisjoint(ran[name])}


def _functions_behind(
    change: Change, traced: set[Part], traces: Collection[Trace]
) -> list[Part] | None:
    """Return the changed functions, and those that use a changed name.

    It is None if the change may show anywhere.
    """
    asked_for = (
        {name for trace in traces for name in change.imports(change.base, trace)}
        if change.packages
        else set()
    )
    if any(not asked_for.isdisjoint(package.modules) for package in change.packages):
        return None
    parts = set(change.parts)
    reached = set[Part]().union(*(change.reached(one) for one in traces if not one.blind))
    for file in change.files:
        if code := change.code(change.base, file) or change.code(change.head, file):
            parts |= {(file, name) for name in code if name}  # a module is new, or gone
        elif (file, TOP) in reached:
            return None
    found, names = set(), set()
    for part in filter(lambda part: change.is_the_librarys(part[0]), parts):
        if part[1] == TOP:
            if (bound := change.names_bound(part[0])) is None:
                return None
            names |= bound
        elif part in traced:
            found.add(part)
        else:  # a compiler ran it, or only more data leads there
            names.add(part[1].rpartition(".")[2])
    for name in names:
        found |= {part for part in change.users(name) if part[1] != TOP}
    return sorted(found)
