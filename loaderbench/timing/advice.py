"""A diagnosis in plain words, with what to try."""

import re
from dataclasses import dataclass, replace

from loaderbench.timing import remedies
from loaderbench.timing.attribution import OTHERS, STARVED, Profile, Stage, outwards
from loaderbench.timing.cacheable import Cacheable
from loaderbench.timing.remedies import Remedy
from loaderbench.timing.settings import LoaderSettings
from loaderbench.units import duration, plural, size

_BY_STAGE: dict[str, list[Remedy]] = {
    "sampler": [remedies.PREPARE_SAMPLER],
    "fetch": [remedies.SPLIT_OFF],
    "read": [remedies.READ_LESS],
    "decode": [remedies.SPLIT_OFF, remedies.DECODE_LESS],
    "transform": [remedies.SPLIT_OFF, remedies.TRANSFORM_BATCHES],
    "batchify": [remedies.SMALL_DTYPE, remedies.REUSE_MEMORY],
    "handover": [remedies.FEW_TENSORS, remedies.REUSE_MEMORY],
    "pin": [remedies.SMALL_DTYPE, remedies.DO_NOT_PIN],
    "transfer": [remedies.PIN, remedies.SMALL_DTYPE],
    "release": [remedies.SMALL_DTYPE, remedies.REUSE_MEMORY],
    "unexplained": [remedies.ADD_TIMERS],
    "wrapper": [remedies.MOVE_TO_WORKERS],
}
_NOTABLE = 0.01  # of a time. A smaller part of it is not worth words
_SLOW_EPOCH_EDGE = 0.2  # seconds of an epoch's start or end. Healthy workers take less
_STUCK_END = 4  # seconds of an epoch's end: nearly the 5 s that torch gives a stuck worker
_MOSTLY_ASLEEP = 0.5  # of a stage's samples, from which storage and not the CPU limits it
_QUICK_ROW = 2e-4  # seconds of an item that is little more than the indexing of an array
_FEWEST_ROWS = 16  # of a batch, for fetching them at once to gain much
_TOKENISER = re.compile(r"tokeni[sz]|tiktoken|sentencepiece|\btok\b", re.IGNORECASE)
_ROW_BY_ROW = (
    "The dataset is in memory and is indexed one row at a time ({} rows of {} each), which more "
    "workers do not cure."
)


@dataclass(frozen=True)
class Facts:
    """What a verdict rests on. Times are seconds a batch, unless they are of an epoch's start."""

    stages: dict[str, Stage]
    loaders: list[LoaderSettings]
    wait: float  # with the start of epochs
    loop: float
    start: float  # of one epoch, beyond making its first batch
    end: float  # of one epoch, after its last batch
    once: str  # words for a start that does not come again
    item: float | None  # the usual time of one
    cores: int
    busy: bool  # other programs hold the cores
    together: bool  # the workers deliver at the same time
    knows_the_step: bool  # or else "step" is whatever lies between two batches
    has_idle_workers: bool
    cacheable: list[Cacheable]


def loading_by_cost(stages: dict[str, Stage]) -> list[str]:
    """List the stages outside the step, the costliest first."""
    parents = {name: stage.parent for name, stage in stages.items()}
    loading = [n for n in stages if n == "wrapper" or "step" not in outwards(parents, n)]
    return sorted(loading, key=lambda name: (-stages[name].cost, -stages[name].own))


def verdict(facts: Facts, worst: str, profile: Profile | None) -> str:
    """Say how much the loop waits, what the `worst` stage costs, and what to do about it."""
    stages, wait, loop = facts.stages, facts.wait, facts.loop
    others = stages[OTHERS].mean if OTHERS in stages else 0
    if not facts.knows_the_step:
        more = f", and {others / loop:.0%} for other loaders" if others > _NOTABLE * loop else ""
        words = [f"While it is read, the loop waits for it {wait / loop:.0%} of the time{more}."]
        return " ".join([*words, remedy(facts, profile)] if wait >= STARVED * loop else words)

    words = [f"The largest cost is {_cost(stages, worst)}."]
    if "step" in stages:
        words.insert(0, f"The step waits for data {wait / loop:.0%} of the time.")
        words.append(f"With free loading, the loop would at best be {gain(loop, wait)}.")
    else:
        words.insert(0, "With no step, all of the time is spent waiting for data.")
        words.append(f"Without it, loading would at best be {gain(loop, stages[worst].cost)}.")
    if wait < STARVED * loop:
        return " ".join([*words, "The loader keeps up: look at the step."])
    if (loading := loading_by_cost(stages)[0]) != worst:
        words.append(
            f"Look at the step first. The largest cost of loading is {_cost(stages, loading)}."
        )
    return " ".join([*words, *_remedies(facts, profile)])


def remedy(facts: Facts, profile: Profile | None) -> str:
    """Name the costliest stage of loading, and say what to do about it."""
    cost = _cost(facts.stages, loading_by_cost(facts.stages)[0])
    return " ".join([f"The largest cost of loading is {cost}.", *_remedies(facts, profile)])


def _remedies(facts: Facts, profile: Profile | None) -> list[str]:
    """List the advice on a slow start or end of epochs, and on the costliest stage of loading."""
    stages, loading = facts.stages, loading_by_cost(facts.stages)[0]
    words = []
    for name, seconds, advise in ("end", facts.end, _end), ("start", facts.start, _start):
        is_slow = (
            name in stages
            and seconds > _SLOW_EPOCH_EDGE
            and stages[name].mean > STARVED * facts.loop
        )
        if loading == name or is_slow:
            words.append(advise(facts))
    if loading not in ("start", "end"):
        words += _stage_remedies(facts, loading, profile)
    if facts.busy:
        words.append("Other work held the cores too, so part of the wait may be due to that.")
    return words


def _cost(stages: dict[str, Stage], name: str) -> str:
    """Name a stage in plain words, with its own time for a batch."""
    what = {
        "unexplained": "time that no stage explains",
        "sampler": "the sampler",
        "wrapper": "the code around the DataLoader",
        "release": "freeing large batches",
        "start": "the start of an epoch",
        "end": "the end of an epoch",
    }
    holds_others = stages[name].own < (1 - _NOTABLE) * stages[name].mean
    outside = " (outside the stages in it)" if holds_others else ""
    return f"{what.get(name, name)}{outside}, at {duration(stages[name].own)} a batch"


def _restarts_workers(facts: Facts) -> bool:
    return any(one.num_workers and not one.persistent_workers for one in facts.loaders)


def _end(facts: Facts) -> str:
    """Say how long an epoch takes to end, and what to do about it."""
    words = f"Every epoch takes {duration(facts.end)} to end"
    if not _restarts_workers(facts):
        return f"{words}. {remedies.PREPARE_EPOCHS}"
    if facts.end < _STUCK_END:
        return f"{words}, while torch stops the workers. {remedies.KEEP_WORKERS}"
    return (
        f"{words}, while torch stops the workers. It waits 5 s for each that cannot exit, as with "
        f"a thread that is no daemon. {remedies.END_THREADS} {remedies.KEEP_WORKERS}"
    )


def _start(facts: Facts) -> str:
    """Say how long an epoch takes to start, and what to do about it."""
    if facts.once:
        return f"Starting took {duration(facts.start)}. {facts.once}"
    remedy = remedies.KEEP_WORKERS if _restarts_workers(facts) else remedies.PREPARE_EPOCHS
    return f"Every epoch takes {duration(facts.start)} to start. {remedy}"


def _stage_remedies(facts: Facts, name: str, profile: Profile | None) -> list[str]:
    """List the advice on one stage, and on whether more workers would help."""
    around = outwards({name: stage.parent for name, stage in facts.stages.items()}, name)
    sleeps = profile is not None and (profile.waiting_on_storage or 0) > _MOSTLY_ASLEEP
    known = next((name for name in around if name in _BY_STAGE), "fetch")
    if "fetch" in around and facts.cacheable:
        words = _caching(facts, facts.cacheable[0])
    elif name == "batchify" and _tokenises(profile):
        words = ["Its collate_fn tokenises the texts again in every epoch."]
        words.append(str(remedies.TOKENISE_ONCE))
    elif name in ("fetch", "batchify") and (rows := _rows_from_memory(facts)):
        evidence = _ROW_BY_ROW.format(f"{rows:,}", duration(facts.item or 0))
        return [evidence, str(remedies.FETCH_BATCHES)]
    elif known == "unexplained" and profile:
        words = ["That time is spent outside the dataset's items. The lines show where."]
    else:
        offered = _BY_STAGE["read" if known == "fetch" and sleeps else known]
        if facts.loaders and all(one.reuses_memory for one in facts.loaders):
            offered = [one for one in offered if one is not remedies.REUSE_MEMORY]
        words = list(map(str, offered))
    if not facts.loaders or "prefetch" not in around or facts.has_idle_workers:
        return words
    workers = sum(one.num_workers for one in facts.loaders)
    if facts.together:
        words.append(f"The workers finish together, so one wait in every {workers} is long.")
    have = f"It has {plural(workers, 'worker')} on {plural(facts.cores, 'core')}"
    if workers >= facts.cores and not sleeps:
        return [*words, f"{have}, so more help only where they wait on storage."]
    streams = any(one.stream for one in facts.loaders)
    more = remedies.MORE_STREAM_WORKERS if streams else remedies.MORE_WORKERS
    return [*words, f"{have}{', and loading mostly waits' if sleeps else ''}.", str(more)]


def _caching(facts: Facts, found: Cacheable) -> list[str]:
    """Name the function to cache, with the gain to expect and the room that it takes."""
    saved, stages, loop = found.saved, facts.stages, facts.loop
    if any(one.num_workers for one in facts.loaders):
        # The workers set the pace, and with less work they do so until the step does.
        edges = sum(stages[name].mean for name in ("start", "end", "wrapper") if name in stages)
        saved = min(facts.wait - edges, (loop - edges) * saved / stages["prefetch"].mean)
    if facts.once and "start" in stages:  # which the later epochs do not have
        loop -= stages["start"].mean
    function = found.function.rpartition("<locals>.")[2]
    fixed = f"{function} drew no random numbers"
    if found.before:
        fixed += f" before {found.before}"
    room = size(found.size)
    if found.share_kept < 1:
        room = (
            f"{size(found.size * found.share_kept)} for the {found.share_kept:.0%} of it that fits"
        )
    line = f"`@harness.cached` on {'the class' if found.is_dataset else 'its definition'}"
    return [
        f"{fixed}. With a cache of roughly {room}, the epochs after the first would be up to "
        f"{gain(loop, saved)}.",
        str(
            replace(remedies.CACHE, action=f"Use `loaderbench run --cache {found.name}`, or {line}")
        ),
    ]


def _tokenises(profile: Profile | None) -> bool:
    """Say whether most of a stage's time goes at lines that name a tokeniser."""
    lines = profile.lines if profile else []
    named = (one for one in lines if _TOKENISER.search(f"{one.function} {one.code}"))
    return sum(line.share for line in named) > 0.5


def _rows_from_memory(facts: Facts) -> int:
    """Return the batch size if items cost little more than indexing a table, else 0."""
    if len(facts.loaders) != 1 or facts.item is None:
        return 0
    [loader] = facts.loaders
    rows = loader.batch_size or 0
    return rows if loader.in_memory and rows >= _FEWEST_ROWS and facts.item < _QUICK_ROW else 0


def gain(loop: float, saved: float) -> str:
    """Say how much faster a loop would be without `saved` of its seconds."""
    if saved > 0.99 * loop:
        return "100 times as fast or more"
    gain = loop / (loop - saved)
    decimals = 2 if gain < 2 else 1 if gain < 20 else 0
    return f"{gain:.{decimals}f} times as fast"
