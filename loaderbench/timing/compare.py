"""Two loaders side by side: which is faster, in which stage, and whether they give the same."""

import ctypes
import gc
import math
import platform
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from statistics import median
from typing import Any

import psutil

from loaderbench import clock
from loaderbench.loaders import LoaderError
from loaderbench.loaders.generators import Generators, seed, seed_globally
from loaderbench.loaders.introspection import burst_of, inner_loaders, is_one_shot, setting
from loaderbench.loaders.state import DeclaredState
from loaderbench.memory import tree_pss_without_files
from loaderbench.output.entropy import Entropy
from loaderbench.output.outputs import Difference
from loaderbench.timing import outputs, paired
from loaderbench.timing.benchmark import one_at_a_time
from loaderbench.timing.comparison import LoaderComparison
from loaderbench.timing.consumer import InTurn
from loaderbench.timing.diagnose import diagnose
from loaderbench.timing.epochs import Epochs, EpochTurn, Seen, Step, share_that_fits
from loaderbench.timing.outputs import EpochOutputs, Extent, Piece, Stream
from loaderbench.timing.timeouts import Stuck, within
from loaderbench.timing.timer import check_arguments

FEWEST_PAIRS = (
    5  # pairs of turns before a verdict is taken, so that it comes with a useful interval
)
READING = 0.5  # of the budget, for which each side's batches are read
_STRICT_PAIRS = 3 * FEWEST_PAIRS  # that must fit into a strict budget, which cannot be overrun
_SHORTEST_LIMIT = 0.001  # seconds, since a timer of 0 would never ring
_DIAGNOSED_SECONDS = 1  # of batches from which the stage that differs is found
_MOST_DIAGNOSED = 50  # batches, as many as `diagnose` takes by default
_FEWEST_BURSTS = 4  # batches from each worker, so that more are diagnosed than were prefetched


def compare(
    a: Any,
    b: Any,
    step: Step = None,
    *,
    budget: float = 30,
    threshold: float = 0.05,
    timeout: float | None = None,
    time_only: bool = False,
) -> LoaderComparison:
    """Compare two loaders, or functions that make them. `step` is called with the timed batches.

    Their batches are compared over two epochs. Then they take turns of an epoch until there is a
    verdict, or for `budget` seconds. An epoch that is too long for that is sampled. A change below
    `threshold` does not count. With `time_only` nothing else is compared, and a function makes a
    new loader for every turn, so that only one is in memory.
    """
    if not (0 < budget < math.inf and 0 < threshold < math.inf):
        raise LoaderError("budget and threshold must be numbers above 0.")
    if step is not None and not callable(step):
        raise LoaderError(f"step must be a function of a batch, not {step!r}.")
    with one_at_a_time, Generators().borrowed(), ExitStack() as undo:
        sides = [_ComparedLoader(given, timeout, time_only, undo) for given in (a, b)]
        differences, compared = ([], None) if time_only else _outputs(sides, READING * budget)
        found, turns, per_item = _paired(sides, step, budget, threshold, time_only)
        verdict = found.verdict(threshold)
        stage, costs = None, None
        if verdict in ("slower", "faster") and not time_only:
            stage, costs = _stage_that_differs(sides, turns, per_item, verdict == "slower")
    changed = next((f"{one.check}, {one.how}" for one in differences if one.comparable), "")
    timed = min((own[-1].seen for own in turns), key=lambda seen: seen.share or 0)
    notes = []
    if changed and sides[0].workers != sides[1].workers:
        notes.append("With other workers, random augmentation draws other numbers.")
    return LoaderComparison(
        ratio=found.ratio,
        low=found.low,
        high=found.high,
        verdict=verdict,
        output_changed=bool(changed),
        output_difference=changed,
        not_comparable=[one.check for one in differences if not one.comparable],
        seconds=[median(_seconds(turn, per_item) for turn in own) for own in turns],
        unit="item" if per_item else "batch",
        memory=[side.memory for side in sides] if psutil.LINUX and not time_only else None,
        stage=stage,
        stage_seconds=costs,
        pairs=len(turns[0]),
        threshold=threshold,
        notes=notes,
        share_compared=compared.share if compared else None,
        share_timed=timed.share,
        _compared=compared,
        _timed=timed,
    )


class _ComparedLoader:
    """One side of a comparison: a loader, or a function that makes one.

    With `anew`, each turn gets a new loader. Otherwise one is kept until `undo` is closed.
    """

    def __init__(self, given: Any, timeout: float | None, anew: bool, undo: ExitStack) -> None:
        self._makes = callable(given) and not hasattr(type(given), "__iter__")
        self._given, self._timeout, self._anew, self._undo = given, timeout, anew, undo
        self._epochs: Epochs | None = None
        self.memory = self._held = 0
        self.workers: list[int] = []

    def _made(self) -> Any:
        """Return the loader, or a new one from the function, built under a fixed seed."""
        seed_globally(0)
        loader = InTurn.if_several(self._given() if self._makes else self._given)
        check_arguments(loader, 1, 0, self._timeout)
        if not self._makes and is_one_shot(loader):
            raise LoaderError("an iterator can be read only once. Give a function that makes it.")
        self.workers = [setting(one, "num_workers") for one in inner_loaders(loader)]
        return loader

    @contextmanager
    def _stream(self, seconds: float, extent: Extent | None) -> Iterator[tuple[Stream, Generators]]:
        """Give the loader's seeded batches and its generators, and restore it after."""
        loader = self._made()
        with DeclaredState(loader) as state, Epochs(loader, self._made, self._timeout) as epochs:
            seed_globally(0)
            if not self._makes:  # it was built under no seed of ours
                for generator in state.generators:
                    seed(generator, 0)
            yield Stream(epochs, seconds, extent), Generators(*state.generators)

    def read(self, entropy: int, seconds: float, extent: Extent | None) -> EpochOutputs:
        """Summarize the batches of two epochs. Unseeded generators get `entropy`."""
        with Entropy(entropy), self._stream(seconds, extent) as (stream, _):
            return stream.read()

    def pieces(self, seed: int, extent: Extent | None, undo: ExitStack) -> Iterator[Piece | None]:
        """Yield the batches of two epochs, and then None for ever.

        Each has the random numbers that it would get if the other side did not run in between.
        """
        with Entropy(seed) as entropy:
            stream, generators = undo.enter_context(self._stream(math.inf, extent))
        pieces = stream.pieces()
        undo.callback(pieces.close)
        while True:
            with entropy:
                piece = next(pieces, None)
            states = generators.get()
            yield piece
            generators.set(states)

    @contextmanager
    def epochs(self) -> Iterator[Epochs]:
        """Give the epochs of the loader that is timed, and make it if that is due."""
        if self._anew and self._makes:
            with Epochs(self._made(), self._made, self._timeout) as epochs:
                yield epochs
            del epochs.loader
            gc.collect()  # ends its workers
            return
        if self._epochs is None:
            before = _pss_in_use()
            loader = self._made()
            self._held = max(0, _pss_in_use() - before)
            if not self._makes:
                self._undo.enter_context(DeclaredState(loader))
            self._epochs = self._undo.enter_context(Epochs(loader, self._made, self._timeout))
        yield self._epochs

    def probe(self, step: Step) -> EpochTurn:
        """Time a few batches, to learn the loader's pace and its memory."""

        def weigh() -> None:
            self.memory = self._held + max(0, tree_pss_without_files() - before)

        with self.epochs() as epochs:
            before = _pss_in_use()
            return epochs.time(step, 0, weigh=None if self._anew else weigh)

    def turn(self, step: Step, seconds: float, share: float, seed: int) -> EpochTurn:
        """Time one epoch, or a part of it, as `Epochs.time` does."""
        with self.epochs() as epochs:
            return epochs.time(step, seconds, share, seed)


def _pss_in_use() -> int:
    """Return our PSS without freed memory, which a new loader would fill at no visible cost."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    return tree_pss_without_files()


def _outputs(sides: list[_ComparedLoader], seconds: float) -> tuple[list[Difference], Seen]:
    """Compare the two sides' batches. Return the differences, and how much was read."""
    a, b = sides
    entropy = random.SystemRandom().getrandbits(64)  # a dataset may keep a generator that it makes
    first = a.read(entropy, seconds, None)
    extent = first.extent
    assert extent
    second = b.read(entropy, seconds, extent)

    def side_by_side() -> outputs.Pairs:
        deadline = clock.now() + 2 * (first.seconds + second.seconds)
        with ExitStack() as undo:
            old, new = (side.pieces(entropy, extent, undo) for side in (a, b))
            for pair in zip(old, new, strict=True):
                yield pair
                if second.is_cut and clock.now() > deadline:
                    return

    def rerun(number: int) -> EpochOutputs:
        return a.read(entropy + number, seconds, extent)

    return outputs.differences(first, second, rerun, side_by_side), extent.seen


def _paired(
    sides: list[_ComparedLoader], step: Step, budget: float, threshold: float, strict: bool
) -> tuple[paired.Estimate, list[list[EpochTurn]], bool]:
    """Time the sides in pairs of turns, until there is a verdict or the budget is spent.

    Return the estimate, each side's turns, and whether the times are for an item and not a batch.
    Unless the budget is `strict`, there are at least enough pairs for an interval.
    """
    deadline, chance = clock.monotonic() + budget, random.SystemRandom()
    room = budget / (_STRICT_PAIRS if strict else FEWEST_PAIRS)  # for a pair of turns

    def limit() -> float | None:
        return max(deadline - clock.monotonic(), _SHORTEST_LIMIT) if strict else None

    def pair(before: Sequence[EpochTurn]) -> list[EpochTurn]:
        share = share_that_fits(sum(turn.epoch or 0 for turn in before), room)
        seed = chance.getrandbits(32)
        order = chance.sample(range(2), 2)
        taken = {index: sides[index].turn(step, room / 2, share, seed) for index in order}
        return [taken[0], taken[1]]

    # First calls do more, and persistent workers start.
    latest = within(limit(), lambda: [side.probe(step) for side in sides])
    per_item = all(turn.items for turn in latest) and latest[0].items != latest[1].items
    pairs: list[list[EpochTurn]] = []
    logs: list[float] = []
    found = paired.Estimate(1)
    while len(logs) < FEWEST_PAIRS or found.verdict(threshold) == "inconclusive":
        if clock.monotonic() > deadline and len(logs) >= (1 if strict else paired.LEAST_BLOCKS):
            break
        try:
            latest = within(limit(), partial(pair, latest))
        except Stuck:
            if strict and logs:
                break
            raise
        pairs.append(latest)
        a, b = (_seconds(turn, per_item) for turn in latest)
        logs.append(math.log(b / a))
        found = paired.estimate(logs, paired.RUN_ERROR)
    return found, [list(own) for own in zip(*pairs, strict=True)], per_item


def _seconds(turn: EpochTurn, per_item: bool) -> float:
    """Return a turn's seconds for an item, or for a batch."""
    return turn.batch / (turn.items or 1) if per_item else turn.batch


def _stage_that_differs(
    sides: list[_ComparedLoader], turns: list[list[EpochTurn]], per_item: bool, slower: bool
) -> tuple[str | None, list[float] | None]:
    """Diagnose both sides. Return the stage that explains most, and its two costs."""
    costs = []
    for side, (turn, *_) in zip(sides, turns, strict=True):
        with side.epochs() as epochs, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a short run
            loader = epochs.next_loader()
            batches = min(_MOST_DIAGNOSED, int(_DIAGNOSED_SECONDS / turn.batch))
            batches = max(batches, _FEWEST_BURSTS * burst_of(loader))
            stages = diagnose(loader, None, batches).stages
        scale = _seconds(turn, per_item) / turn.batch
        costs.append({name: stage.cost * scale for name, stage in stages.items()})
    a, b = costs
    with suppress(ValueError):
        name = (max if slower else min)(a | b, key=lambda name: b.get(name, 0) - a.get(name, 0))
        return name, [a.get(name, 0), b.get(name, 0)]
    return None, None
