"""Two loaders side by side: which is faster, in which stage, and whether they give the same."""

import gc
import math
import random
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

import psutil

from harness import system
from harness.differences import difference
from harness.loaders import LoaderError
from harness.loaders.generators import Generators, seed, seed_globally
from harness.loaders.introspection import burst_of, inner_loaders, is_one_shot, setting
from harness.loaders.state import DeclaredState
from harness.timing import paired, render
from harness.timing.benchmark import one_at_a_time
from harness.timing.diagnose import diagnose
from harness.timing.outputs import Parts, first_batches
from harness.timing.result import Result
from harness.timing.timeouts import Stuck, within
from harness.timing.timer import BatchTimer, InTurn, check_arguments

Step = Callable[[Any], object] | None
LONGEST_TURN = 0.5  # seconds, unless the fewest batches of a turn take longer
FEWEST_PAIRS = 5  # before a verdict is taken, so that it comes with a useful interval


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """Lists hold a's figure, and then b's."""

    ratio: float  # how many times as long b takes as a
    low: float | None  # its 95 % interval; None with fewer than three pairs of turns
    high: float | None
    verdict: str  # of b: slower, faster, same or inconclusive
    output_changed: bool
    output_difference: str
    not_comparable: list[str]  # parts of a batch that differ between two runs of one side
    seconds: list[float]
    unit: str  # what those are for: "batch", or "item" if the batches differ in size
    memory: list[int] | None  # bytes that each adds to the process tree (PSS), on Linux
    stage: str | None  # whose cost differs most, unless the two take the same time
    stage_seconds: list[float] | None
    pairs: int
    threshold: float
    notes: list[str]
    _read: bool  # whether the batches were compared
    names: list[str] = field(default_factory=lambda: ["a", "b"])

    def __repr__(self) -> str:
        return render.comparison_text(self)


class Turn(NamedTuple):
    seconds: float  # a batch, over a whole epoch with its start
    items: float | None  # in a batch
    pss: int


def take_turn(
    loader: Any, step: Step, seconds: float, weigh: bool = False, timeout: float | None = None
) -> Turn:
    """Time a new epoch until what it prefetched is used up, and then for `seconds` more."""
    burst, inside = burst_of(loader), inner_loaders(loader)
    warmup = burst * max((setting(one, "prefetch_factor", 1) for one in inside), default=1)
    began = warm = end = time.perf_counter()
    count, rest, pss = 0, 0.0, 0
    with BatchTimer(loader, 10**12, 0, timeout, quiet=True) as timer:
        for wait in timer:
            if wait.restart:
                break
            if step:
                step(timer.batch)
            count, end = count + 1, time.perf_counter()
            if (timed := count - warmup) <= 0:
                warm = end
            elif timed >= max(4, 2 * burst) and not timed % burst and end - warm >= seconds:
                if timer.length:  # the rest of the epoch goes at this pace
                    rest, count = (timer.length - count) * (end - warm) / timed, timer.length
                else:
                    began, count = warm, timed
                break
        pss = system.tree_pss() if weigh and psutil.LINUX else 0
    if not count:
        raise LoaderError("the loader gives no batch. Give one that can be looped over again.")
    sizes = [wait.items for wait in timer.waits if wait.items]
    return Turn((end - began + rest) / count, median(sizes) if sizes else None, pss)


def compare(
    a: Any,
    b: Any,
    step: Step = None,
    *,
    budget: float = 30,
    threshold: float = 0.05,
    timeout: float | None = None,
    time_only: bool = False,
) -> Comparison:
    """Compare two loaders, or functions that make them. `step` is called with the timed batches.

    They take turns until there is a verdict, or for `budget` seconds. A change below `threshold`
    does not count. With `time_only` nothing else is compared, and a function makes a new loader
    for every turn, so that only one is in memory.
    """
    if not (0 < budget < math.inf and 0 < threshold < math.inf):
        raise LoaderError("budget and threshold must be numbers above 0.")
    if step is not None and not callable(step):
        raise LoaderError(f"step must be a function of a batch, not {step!r}.")
    with one_at_a_time, Generators().borrowed(), ExitStack() as undo:
        sides = [_Side(given, timeout, time_only, undo) for given in (a, b)]
        changed, varying = ("", []) if time_only else _outputs(sides)
        found, turns, per_item = _paired(sides, step, budget, threshold, time_only)
        verdict = found.verdict(threshold)
        stage, costs = None, None
        if verdict in ("slower", "faster") and not time_only:
            stage, costs = _stage_that_differs(sides, turns, per_item, verdict == "slower")
    notes = []
    if changed and sides[0].workers != sides[1].workers:
        notes.append("With other workers, random augmentation draws other numbers.")
    return Comparison(
        *(found.ratio, found.low, found.high, verdict, bool(changed), changed, varying),
        seconds=[median(_seconds(turn, per_item) for turn in own) for own in turns],
        unit="item" if per_item else "batch",
        memory=[side.memory for side in sides] if psutil.LINUX and not time_only else None,
        stage=stage,
        stage_seconds=costs,
        pairs=len(turns[0]),
        threshold=threshold,
        notes=notes,
        _read=not time_only,
    )


class _Side:
    def __init__(self, given: Any, timeout: float | None, anew: bool, undo: ExitStack) -> None:
        self._makes = callable(given) and not hasattr(type(given), "__iter__")
        self._given, self._timeout, self._anew, self._undo = given, timeout, anew, undo
        self.loader: Any = None
        self.memory = self._held = 0
        self.workers: list[int] = []

    def _made(self) -> Any:
        seed_globally(0)
        loader = InTurn.if_several(self._given() if self._makes else self._given)
        check_arguments(loader, 1, 0, self._timeout)
        if not self._makes and is_one_shot(loader):
            raise LoaderError("an iterator can be read only once. Give a function that makes it.")
        self.workers = [setting(one, "num_workers") for one in inner_loaders(loader)]
        return loader

    def output(self) -> Parts:
        loader = self._made()
        with DeclaredState(loader) as state:
            if not self._makes:  # it was built under no seed of ours
                for generator in state.generators:
                    seed(generator, 0)
            return first_batches(loader, self._timeout)

    def current(self) -> Any:
        if self.loader is not None and not is_one_shot(self.loader):
            return self.loader
        before, loader = _pss(), self._made()
        if not (self._anew and self._makes):
            self.loader, self._held = loader, max(self._held, _pss() - before)
            if not self._makes:
                self._undo.enter_context(DeclaredState(loader))
        return loader

    def turn(self, step: Step, seconds: float, weigh: bool) -> Turn:
        loader = self.current()
        before = _pss() if weigh else 0
        turn = take_turn(loader, step, seconds, weigh, self._timeout)
        self.memory = max(self.memory, self._held + turn.pss - before)
        if self._anew:
            del loader
            gc.collect()  # ends its workers
        return turn


def _pss() -> int:
    return system.tree_pss() if psutil.LINUX else 0


def _outputs(sides: list[_Side]) -> tuple[str, list[str]]:
    """The first difference, and the parts that vary by themselves."""
    a, b = (side.output() for side in sides)
    unlike = {part: difference(a.get(part, {}), b.get(part, {})) for part in a | b}
    varying = set()
    for side, first in zip(sides, (a, b), strict=True) if any(unlike.values()) else ():
        again = side.output()
        varying |= {part for part in first if difference(first[part], again.get(part, {}))}
    changes = (how for part, how in unlike.items() if how and part not in varying)
    return next(changes, ""), sorted(varying)


def _paired(
    sides: list[_Side], step: Step, budget: float, threshold: float, strict: bool
) -> tuple[paired.Estimate, list[list[Turn]], bool]:
    """Unless the budget is `strict`, there are at least enough pairs for an interval."""
    deadline, length = time.monotonic() + budget, min(LONGEST_TURN, budget / 100)
    turns: list[list[Turn]] = [[], []]
    logs, per_item, found = list[float](), False, paired.Estimate(1)

    def pair(seconds: float, weigh: bool) -> list[Turn]:
        order = random.SystemRandom().sample(range(2), 2)
        taken = {index: sides[index].turn(step, seconds, weigh) for index in order}
        return [taken[0], taken[1]]

    if not strict:
        pair(0, True)  # first calls do more, and persistent workers start
    while len(logs) < FEWEST_PAIRS or found.verdict(threshold) == "inconclusive":
        left = deadline - time.monotonic()
        if left <= 0 and len(logs) >= (1 if strict else paired.LEAST_BLOCKS):
            break
        try:
            a, b = within(max(left, 0.001) if strict else None, lambda: pair(length, False))
        except Stuck:
            if strict and logs:
                break
            raise
        per_item = per_item if logs else bool(a.items and b.items and a.items != b.items)
        logs.append(math.log(_seconds(b, per_item) / _seconds(a, per_item)))
        for own, turn in zip(turns, (a, b), strict=True):
            own.append(turn)
        found = paired.estimate(logs, paired.RUN_ERROR)
    return found, turns, per_item


def _seconds(turn: Turn, per_item: bool) -> float:
    return turn.seconds / (turn.items or 1) if per_item else turn.seconds


def _stage_that_differs(
    sides: list[_Side], turns: list[list[Turn]], per_item: bool, slower: bool
) -> tuple[str | None, list[float] | None]:
    costs = []
    for side, (turn, *_) in zip(sides, turns, strict=True):
        loader = side.current()
        batches = max(4 * burst_of(loader), min(50, int(1 / turn.seconds)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a short run
            stages = diagnose(loader, None, batches).stages
        scale = _seconds(turn, per_item) / turn.seconds
        costs.append({name: stage.cost * scale for name, stage in stages.items()})
    a, b = costs
    with suppress(ValueError):
        name = (max if slower else min)(a | b, key=lambda name: b.get(name, 0) - a.get(name, 0))
        return name, [a.get(name, 0), b.get(name, 0)]
    return None, None
