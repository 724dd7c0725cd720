"""One verdict on a training job: what holds it up, at which line, and what to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median

from loaderbench.timing import remedies
from loaderbench.timing.advice import gain, loading_by_cost
from loaderbench.timing.attribution import STARVED, Line
from loaderbench.timing.faults import Symptoms, outlook
from loaderbench.timing.render import place
from loaderbench.timing.report import Report
from loaderbench.timing.result import Result
from loaderbench.timing.watch import ranks
from loaderbench.timing.watch.account import Loop
from loaderbench.timing.watch.activities import (
    CHECKPOINTS,
    DATA,
    GPU,
    LOGGING,
    OTHER,
    RANKS,
    STEP,
    VALIDATION,
)
from loaderbench.timing.watch.findings import ProcessFindings
from loaderbench.units import duration, long_duration, plural, size

_FEWEST_SAMPLES = 20  # to say that the step fills the loop. Each then stands for 5 % of it
_FULL = 0.8  # of the loop, for the step to fill it
_NOTABLE = 0.01  # of the loop. Less is not worth words
_BEYOND_ANY_RANK = 0.05  # of the loop, by which a job must wait more than each of its ranks
_SHORTEST_LOOP = 0.1  # of the longest. A parent that only looked at a batch is not the job
_NOTABLE_START = 0.5  # seconds. A user does not notice a shorter start
_NOTABLE_START_SHARE = 0.05  # of the loop's time, which a start must take as well
_PARTS = 4  # of a run, in each of which a wait must be longer. Two or three may be so by chance
_FEWEST_INTERVALS = 5  # in a part, so that its median passes over the start of an epoch
_LEAST_RISE = 1.1  # times the wait of the part before, which is beyond the drift of a machine
_LEAST_GROWTH = 1.5  # times the first part's wait, for the last one to be worth a warning
_KIND_LENGTH = 20  # characters at the start of a warning, which tell its kind and hold no figure
_IN_WORDS = {
    STEP: "its step",
    DATA: "waiting for data",
    OTHER: "other code",
    RANKS: "waiting for other ranks",
}
_SOURCE = "If it loads data, name its function with --source."
_SLOWER_DEVICE = "Its device may be a slower one."
_REMEDIES = {
    STEP: f"{_SLOWER_DEVICE} {remedies.BALANCE_RANKS}",
    DATA: str(remedies.MOVE_TO_WORKERS),
    LOGGING: str(remedies.LOG_LESS),
    CHECKPOINTS: str(remedies.SAVE_LESS),
    VALIDATION: str(remedies.VALIDATE_LESS),
    RANKS: str(remedies.EXCHANGE_LESS),
    GPU: _SLOWER_DEVICE,
    OTHER: f"No forward, backward or optimizer call was seen in it. {_SOURCE}",
}
_BUSY = "Other work held the cores too."


@dataclass(frozen=True, repr=False)
class LoopVerdict(Result):
    """What holds a training job up, at which lines, and what to do."""

    text: str
    lines: list[Line] = field(default_factory=list)  # where that time goes, the costliest first
    remedy: str = ""
    lines_of: str = ""  # the time of which the lines have their shares

    def __repr__(self) -> str:
        line = ""
        if self.lines:
            line = f"Of {self.lines_of}, {self.lines[0].share:.0%} is at {place(self.lines[0])}."
        return " ".join(filter(None, [self.text, line, self.remedy]))


def verdict_on(runs: Sequence[ProcessFindings]) -> LoopVerdict:
    """Give one verdict on the processes of a job, from one machine or several."""
    looping = [run for run in runs if run.loop]
    if not looping:
        if any(run.loaders for run in runs):
            return LoopVerdict("There is no account of the whole loop, only of each DataLoader.")
        return LoopVerdict(
            "No DataLoader gave a batch and no step was seen, so nothing was measured."
        )
    numbers = {run.process.rank for run in looping} - {None}
    expected = max(run.process.ranks for run in looping)
    is_whole = len(numbers) >= expected or expected == 1
    found = _on_ranks(joined(runs)) or _on_the_worst(looping, is_whole)
    if is_whole:
        return found
    part = (
        f"This is {len(numbers)} of the job's {expected} ranks, and another may hold them up: give "
        "the saved files of all to `loaderbench report`."
    )
    return replace(found, text=f"{part} {found.text}")


def joined(runs: Sequence[ProcessFindings]) -> list[ProcessFindings]:
    """Return the ranks of one process group, if at least two were watched."""
    found = [run for run in runs if run.loop and run.process.is_joined and run.process.ranks > 1]
    distinct = len({run.process.rank for run in found}) == len(found)  # or several jobs ran in turn
    return found if len(found) > 1 and distinct else []


def _on_ranks(runs: Sequence[ProcessFindings]) -> LoopVerdict | None:
    """Give the verdict on ranks that hold each other up, or None if they do not."""
    loops = [run.loop for run in runs if run.loop]
    if not loops:
        return None
    found = ranks.compared(loops)
    if stragglers := found.stragglers:
        worst, cause = stragglers[0], found.cause
        names = [str(rank) for rank in sorted(runs[n].process.rank or 0 for n in stragglers)]
        who = f"Rank {names[0]} holds" if len(names) == 1 else f"Ranks {', '.join(names)} hold"
        text = (
            f"{who} up the job: the other ranks wait {found.others(RANKS):.0%} of the time. "
            f"Rank {runs[worst].process.rank} spends {found.shares[worst][cause]:.0%} of its time "
            f"on {_IN_WORDS.get(cause, cause)}, and they spend {found.others(cause):.0%}."
        )
        return _about(runs[worst], loops[worst], cause, text)
    worst = max(range(len(loops)), key=lambda number: loops[number].lost)
    if found.stall and found.stall >= max(STARVED, loops[worst].lost + _BEYOND_ANY_RANK):
        text = (
            f"The job waits for data {found.stall:.0%} of the time. No rank waits more than "
            f"{loops[worst].lost:.0%}, but each step waits for the rank whose batch comes last."
        )
        return _about(runs[worst], loops[worst], DATA, text)
    return None


def _on_the_worst(runs: Sequence[ProcessFindings], is_whole: bool) -> LoopVerdict:
    """Give the verdict on the process that loses most, where none holds up the others.

    `is_whole` says whether all of the job's ranks were watched.
    """
    loops = [(run, run.loop) for run in runs if run.loop]
    longest = max(loop.seconds for _, loop in loops)
    loops = [(run, loop) for run, loop in loops if loop.seconds >= _SHORTEST_LOOP * longest]
    troubled = [(run, loop) for run, loop in loops if not _keeps_up(run, loop)]
    run, loop = max(troubled or loops, key=lambda one: one[1].lost)
    found = _on_one(run, loop, keeps_up=is_whole and not troubled)
    if len(runs) == 1:
        return found
    return replace(found, text=f"{found.text} These are the figures of {run.process.name}.")


def _computing(loop: Loop) -> float:
    """Return the share of the loop in which the step ran, on the CPU or the GPU."""
    return loop.share(STEP, GPU, DATA) - loop.lost


def _keeps_up(run: ProcessFindings, loop: Loop) -> bool:
    """Return whether the step was seen to fill the loop.

    What is "other" may be loading, so it counts against the loader.
    """
    if not (loop.saw_step and run.is_whole and loop.samples >= _FEWEST_SAMPLES):
        return False
    named = max(loop.share(name) for name in (LOGGING, CHECKPOINTS, VALIDATION, RANKS))
    return max(named, loop.lost + loop.share(OTHER)) < STARVED and _computing(loop) >= _FULL


def _on_one(run: ProcessFindings, loop: Loop, keeps_up: bool) -> LoopVerdict:
    """Give the verdict on one process. `keeps_up` says whether the whole job's loaders do."""
    words = [f"The loop waits for data {loop.share(DATA):.0%} of the time."]
    if loop.hidden is not None and loop.share(DATA) - loop.lost >= _NOTABLE:
        words.append(
            f"The GPU works during these waits, so at most {loop.lost:.0%} of the time is lost."
        )
    outside = LOGGING, CHECKPOINTS, VALIDATION, RANKS, OTHER
    largest = max(outside, key=loop.share)
    also = f"{loop.share(largest):.0%} goes to {_IN_WORDS.get(largest, largest)}"
    if loop.lost >= STARVED:
        words.append(_gain(loop))
        if loop.share(largest) > loop.lost and loop.saw_step:
            words.append(f"Even more of the loop is outside its step: {also}.")
        return _about(run, loop, DATA, " ".join(words))
    if keeps_up:
        filled = f"The loader keeps up: the step fills {_computing(loop):.0%} of the loop."
        if loop.share(GPU) >= _NOTABLE:
            filled += f" In {loop.share(GPU):.0%} it waits for the GPU, or copies to it."
        return LoopVerdict(f"{filled} {' '.join(words)}", remedy=_BUSY if _is_busy(run) else "")
    if loop.samples < _FEWEST_SAMPLES or not run.is_whole:
        return LoopVerdict(f"{words[0]} There are too few samples to say what fills the rest.")
    if not loop.saw_step:
        words.append(f"No forward, backward or optimizer call was seen, and {also}.")
        found = _about(run, loop, largest, " ".join(words))
        guess = f"That code may be the step, or more loading. {_SOURCE}"
        return replace(found, remedy=guess) if largest == OTHER else found
    words.append(f"The step takes {_computing(loop):.0%}, and {also}.")
    if loop.share(largest) < STARVED / 2:
        return LoopVerdict(" ".join(words))
    return _about(run, loop, largest, " ".join(words))


def _gain(loop: Loop) -> str:
    """Say how much faster the loop would be with free loading.

    Work of a GPU that was not seen counts as lost, so with a GPU the gain is only a bound.
    """
    if loop.lost > 1 - _NOTABLE:
        return ""
    figure = gain(1, loop.lost)
    if loop.saw_step and not loop.uses_gpu:
        return f"With free loading, it would be about {figure}."
    return (
        f"With free loading, it would be at most {figure}: an upper "
        "bound, since a GPU may have done work meanwhile that was not seen."
    )


def _about(run: ProcessFindings, loop: Loop, activity: str, text: str) -> LoopVerdict:
    """Make a verdict of `text`, with the lines and the remedy for the activity that it blames."""
    text = " ".join(text.split())
    in_loaders = loop.in_loaders / loop.seconds >= loop.share(DATA) / 2
    if activity == DATA and in_loaders and (report := slowest_loader(run)):
        loading = loading_by_cost(report.stages)[0]
        profile = report.profile
        lines = profile.lines if profile and profile.stage == loading else []
        which = (
            f"Loader {run.loaders.index(report) + 1} is the slowest. " if run.loaders[1:] else ""
        )
        return LoopVerdict(text, lines, which + report.remedy, f"the time in {loading}")
    lines = loop.parts[activity].lines if activity in loop.parts else []
    remedy = [_REMEDIES[activity], *([_BUSY] if _is_busy(run) else [])]
    return LoopVerdict(
        text, lines, " ".join(remedy), f"the time for {_IN_WORDS.get(activity, activity)}"
    )


def seconds_waited(report: Report) -> float:
    return report.stall * report.seconds_per_batch * report.batches


def slowest_loader(run: ProcessFindings) -> Report | None:
    return max(run.loaders, key=seconds_waited, default=None)


def _is_busy(run: ProcessFindings) -> bool:
    return bool(Symptoms().busy_machine(0, run.machine))


def warnings_on(runs: Sequence[ProcessFindings]) -> list[str]:
    """List each kind of fault once, with the first process and loader that had it."""
    found: dict[object, str] = {}
    trainers = {(run.process.host, run.process.pid) for run in runs}
    for run in runs:
        process = [run.process.name] if runs[1:] else []
        for number, report in enumerate(run.loaders, 1):
            where = ", ".join(process + ([f"loader {number}"] if run.loaders[1:] else []))
            for text in report.warnings:
                is_machines = text.startswith("The machine")
                key = text[:_KIND_LENGTH] if is_machines else (number, text[:_KIND_LENGTH])
                found.setdefault(key, f"{text} ({where})" if where and not is_machines else text)
        if busy := Symptoms().busy_machine(0, run.machine):
            found.setdefault(busy[:_KIND_LENGTH], busy)
        if run.loop and (growing := _growing_wait(run.loop)):
            found.setdefault(
                growing[:_KIND_LENGTH], f"{growing} ({process[0]})" if process else growing
            )
        for one in run.growth:
            if not one.is_trainer and (run.process.host, one.pid) in trainers:
                continue
            owner = process[0] if process else "the training process"
            whose = owner if one.is_trainer else f"process {one.pid}, which {owner} started,"
            found[run.process.host, one.pid] = (
                f"The memory of {whose} grows: it gained {size(one.gained)} in "
                f"{long_duration(one.seconds)}. {outlook(one.gained / one.seconds, one.free)} "
                f"{remedies.LET_GO}"
            )
    return list(found.values())


def _growing_wait(loop: Loop) -> str | None:
    """Warn if a step waits longer for its data in each part of the run than in the one before."""
    intervals = [one for one in loop.over_time if one.turns]
    if len(intervals) < _PARTS * _FEWEST_INTERVALS:
        return None
    waits = [one.seconds * one.shares.get(DATA, 0) / one.turns for one in intervals]
    edges = pairwise(len(waits) * part // _PARTS for part in range(_PARTS + 1))
    first, *_, last = usual = [median(waits[start:end]) for start, end in edges]
    keeps_growing = all(later > _LEAST_RISE * earlier for earlier, later in pairwise(usual))
    matters = last > _LEAST_GROWTH * first and last - first > STARVED * loop.seconds / loop.turns
    if not (keeps_growing and matters):
        return None
    return (
        f"The wait for data grows over the run, from {duration(first)} a step in its first quarter "
        f"to {duration(last)} in its last. Look for what loading piles up, such as a list that it "
        "searches, or for items that get costlier in their order."
    )


def caches_of(runs: Sequence[ProcessFindings]) -> list[str]:
    """Say what each machine's cache did. Its processes share it, so the latest totals count."""
    uses = [(run.process.host, use) for run in runs for use in run.caches]
    uses.sort(key=lambda one: one[1].hits + one[1].misses)
    return list(map(str, {(host, use.name): use for host, use in uses}.values()))


def start_of(loop: Loop) -> str:
    """Say how long the loop's start took and where, or return "" if it was short."""
    start = loop.start
    if start.seconds < max(_NOTABLE_START, _NOTABLE_START_SHARE * loop.seconds):
        return ""
    words = f"That leaves out the start, which took {long_duration(start.seconds)}"
    if loop.start_waited > start.seconds / 2:
        return f"{words}, most of it waiting for a DataLoader."
    if start.lines and start.lines[0].share > 0.5:
        return f"{words}, most of it at {place(start.lines[0])}."
    return f"{words}."


def extent_of(loop: Loop) -> str:
    """Say how many steps, seconds and samples an account rests on."""
    samples = plural(loop.samples, "sample")
    return f"{plural(loop.turns, 'step')} in {long_duration(loop.seconds)}, by timers and {samples}"
