"""The order of work, by what each piece can still show. All of this is pure.

Exact evidence comes before the clock. Every case that runs changed code is timed until a large
slowdown is ruled out, and only then do the sharpest go on.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import NamedTuple

from loaderbench.gate.change.plan import Place
from loaderbench.gate.instruments.instrument import Stage
from loaderbench.gate.queue.standing import Outlook, Standing
from loaderbench.timing import paired

AS_SHARP = 0.75  # of the largest share of time. Samples are too few to tell closer ones apart
SHORT_CALL = 20e-6  # seconds. A shorter one varies more, and so needs more pairs of processes
SHORT_CALL_COST = 3  # times as many pairs, about, for such a call
# A case is too noisy for a large slowdown to be ruled out, if that takes more than either of these.
SCREENING_BLOCKS = 20
SCREENING_SECONDS = 60


class Work(IntEnum):
    """The kinds of work, the most urgent first."""

    CONFIRM = 0  # a slowdown, in a new Python
    COMPARE = 1  # the output of a case that runs changed code
    FIND = 2  # whether the change reaches a case
    COMPARE_IMPORTER = 3  # the output of a case that only imports changed code
    FIND_AT_FULL_SIZE = 4
    COMPARE_AT_FULL_SIZE = 5
    WEIGH = 6  # its memory and open files
    SCREEN = 7  # for a large slowdown
    COUNT = 8  # its work
    SHARPEN = 9  # down to a small slowdown
    SIZE_UP = 10  # a change that is large


TIMED = Work.SCREEN, Work.SHARPEN, Work.SIZE_UP


class Step(NamedTuple):
    """The next piece of work on one case. The least step comes first."""

    urgency: float
    order: tuple[object, ...]  # among steps of one urgency
    work: Work
    name: str


def next_step(one: Standing, outlook: Outlook) -> Step | None:
    """Return the work that a case needs next, or None if nothing more can be learned from it."""
    work = _exact_work(one, outlook)
    if work is None and not (outlook.is_decided and not (outlook.thorough or outlook.may_gain)):
        work = _further_work(one, outlook)
    if work is None:
        return None
    case, test = one.case, one.test
    # Cases of one module follow each other, since they share its import. Scenarios take longest.
    module = not case.is_scenario, case.module, case.variant
    order: tuple[object, ...] = *module, one.position
    if work is Work.FIND and outlook.is_large:
        # The modules take turns, so that the deadline cuts off only the slowest. Within a module,
        # each benchmark has one case run before any has two.
        turns = outlook.turns.get(case.module, 0)
        order = turns, *module, case.position[0] > 0, one.position
    elif work is Work.SHARPEN and test:
        order = sum(test.costs), *order
    elif work in TIMED:
        order = len(test.costs) if test else 0, *order
    # If not all cases will be found in time, those that were are worth finishing.
    is_overtaken = outlook.is_late and Work.FIND <= work <= Work.FIND_AT_FULL_SIZE
    return Step(Work.SCREEN + work / len(Work) if is_overtaken else work, order, work, case.name)


def goes_with(work: Work, other: Work) -> bool:
    """Tell whether a piece of work may begin while other work is under way.

    Timing needs a quiet machine, and what follows the first comparisons depends on all of them.
    """
    if Work.CONFIRM in (work, other) or work in TIMED:
        return False
    return work == other or max(work, other) <= Work.COMPARE_IMPORTER


def _exact_work(one: Standing, outlook: Outlook) -> Work | None:
    """Return the work that is left on a case's reach and output."""
    if one.extent is None:
        return Work.FIND
    if not one.extent:
        may_show_more = one.is_small and outlook.is_uncovered and not outlook.is_decided
        return Work.FIND_AT_FULL_SIZE if may_show_more else None
    if "output" not in one.done:
        return Work.COMPARE if one.extent == "runs" else Work.COMPARE_IMPORTER
    return None


def wants(one: Standing, stage: Stage, outlook: Outlook) -> bool:
    """Tell whether a reached case is to be examined for this stage, at its present size."""
    if stage == "output":
        return True
    if not one.case.uses_resources:
        return False
    if stage == "resources":
        return one.extent == "runs" or one.holds_more
    return not one.is_small and (outlook.thorough or _stands_out(one, outlook))


def is_unweighed(one: Standing) -> bool:
    """Tell whether a case's memory has yet to be measured, or to be looked at again."""
    is_left = "resources" not in one.done or (one.is_small and one.holds_more)
    return one.verdict.checked and is_left and wants(one, "resources", Outlook())


def _stands_out(one: Standing, outlook: Outlook) -> bool:
    """Tell whether a case is among the sharpest, or its time has moved."""
    has_moved = one.deciding or (one.test and one.test.is_a_large_gain)
    return bool(has_moved) or one.case.name in outlook.sharpest


def _further_work(one: Standing, outlook: Outlook) -> Work | None:
    """Return the work that is left on a case's memory and time."""
    timed = _timing_work(one, outlook)
    if not one.verdict.checked:
        return timed
    is_untimed = not one.case.timed and one.extent == "runs" and one.case.uses_resources
    may_show_more = is_untimed or one.holds_more or (outlook.is_uncovered and one.extent == "runs")
    if one.is_small and (may_show_more or _stands_out(one, outlook)):
        return Work.COMPARE_AT_FULL_SIZE
    if is_unweighed(one):
        return Work.WEIGH
    if "work" not in one.done and wants(one, "work", outlook):
        return Work.COUNT if timed is None else min(timed, Work.COUNT)
    return timed


def _timing_work(one: Standing, outlook: Outlook) -> Work | None:
    """Return the work that is left on a case's time, or on the size that it reports."""
    if not (test := one.test) or one.deciding or test.failures:
        return None
    if test.cost < outlook.budget_left:
        has_had_enough = len(test.blocks) >= SCREENING_BLOCKS or (
            len(test.blocks) > paired.LEAST_BLOCKS and sum(test.costs) > SCREENING_SECONDS
        )
        if test.open and not (test.is_screened or has_had_enough):
            return Work.SCREEN
        if test.cost < outlook.sharpening_left:
            if test.open and not test.is_only_screened:
                return Work.SHARPEN
            if test.rough:
                return Work.SIZE_UP
    return Work.CONFIRM if test.is_suspect else None


def sharpest(standings: Collection[Standing], known: Collection[str] = ()) -> frozenset[str]:
    """Return the cases in which a small slowdown would show best.

    For each changed function, that is the cheapest of those which spend about the largest share of
    their time in it, and also the cheapest with workers. Where no function is known, as for a new
    package, all cases count as running the same one. A function for which one of the `known` cases
    stands gets no other.
    """
    groups: dict[tuple[Place | None, bool], list[Standing]] = defaultdict(list)
    for one in standings:
        if one.extent == "runs" and one.profile and one.verdict.checked and one.case.timed:
            for function in one.functions or [None]:
                groups[function, one.profile.parallel].append(one)
    chosen = [one for one in standings if one.case.name in known]
    for (function, has_workers), group in sorted(groups.items(), key=lambda item: len(item[1])):
        candidates = group if has_workers or not function else _about_as_sharp(group, function)
        candidates = [*candidates, *(one for one in group if one.case.name in known)]
        if not any(one is other for one in candidates for other in chosen):
            chosen.append(min(candidates, key=_cost_of_sharpening))
    return frozenset(one.case.name for one in chosen)


def _about_as_sharp(group: Sequence[Standing], function: Place) -> list[Standing]:
    """Return the cases that spend about the largest share of their time in a function."""
    file, _, first, last = function
    shares = [one.profile.share_of(file, first, last) if one.profile else 0 for one in group]
    return [
        one for one, share in zip(group, shares, strict=True) if share >= AS_SHARP * max(shares)
    ]


def _cost_of_sharpening(one: Standing) -> tuple[int, float]:
    """Return a key that sorts the cases that are cheap to time first.

    Costs count as alike within a factor of about 1.4. Then the longer call comes first, as it shows
    more.
    """
    call = one.profile.seconds if one.profile else 0
    seconds = one.cost * (SHORT_CALL_COST if call < SHORT_CALL else 1)
    return round(2 * math.log2(seconds)), -call
