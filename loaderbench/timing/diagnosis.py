"""Adding up a loader's batches, and working out the report on them."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median

from loaderbench.stages import Span, SpanLog
from loaderbench.timing import advice, remedies
from loaderbench.timing.attribution import BatchCost, Profile, Stage, StageTotals, attribute
from loaderbench.timing.benchmark import Waits
from loaderbench.timing.cacheable import Cacheable, cacheable
from loaderbench.timing.caches import cache_uses
from loaderbench.timing.evidence import Fetched
from loaderbench.timing.faults import Symptoms, recurring_stall
from loaderbench.timing.load import Machine
from loaderbench.timing.recorder import Wait
from loaderbench.timing.report import Report, Usage
from loaderbench.timing.series import Series
from loaderbench.timing.settings import LoaderSettings
from loaderbench.units import duration

MAX_TRACE = 200_000  # spans that are kept for a trace, which bounds the memory and the file
_NOTABLE_WRAPPER = 0.05  # of the step. Less in a wrapper is within the error of sampling
_NOTABLE_STAGE = 0.01  # of the loop. A start, an end or a wrapper that takes less gets no row
_MAKING = "sampler", "prefetch", "handover"  # the stages that it takes to make one batch


@dataclass(frozen=True)
class EpochStart:
    """The start and the end of an epoch, which are shared out among its batches."""

    start: float  # seconds, until the first batch of an epoch
    length: float  # batches
    once: str = ""  # words for a start that does not come again
    end: float = 0  # seconds, after its last batch, where that is timed apart


@dataclass(frozen=True)
class Watched:
    """What is known of a loader in a training run. Its step is all that lies between batches."""

    batches: int  # more than were added, if the first of each epoch were not
    step: float  # seconds
    sharing: float  # how many loaders take turns in the loop
    wrapper: float  # seconds of the step that went into passing a batch on
    wrapper_profile: Profile | None


class Diagnosis:
    """Adds up a loader's batches. Only the latest `window` of them are kept one by one."""

    def __init__(self, window: int | None = None) -> None:
        self.totals, self.waits, self.evidence = StageTotals(window), Waits(window), Symptoms()
        self.first, self.restarts = math.nan, Series(window)
        self._spans: deque[tuple[int, Span]] = deque(maxlen=window or MAX_TRACE)
        self._caches = cache_uses()  # before its first batch

    def cost_of(self, wait: Wait, log: SpanLog) -> BatchCost:
        """Work out a batch's cost, and keep its spans and facts.

        Call it for every batch, and then `add` those that count.
        """
        cost = attribute(log, wait)
        self.evidence.add(cost.facts)
        self.evidence.add_spans(log.spans)
        self._spans.extend([(wait.number, span) for span in log.spans])
        # torch's own count is better than a look at the shapes. Several batches may be zipped.
        if counts := [fact.items for fact in cost.facts if type(fact) is Fetched]:
            wait.items = None if counts[1:] else counts[0] or wait.items
        return cost

    def add(self, wait: Wait, cost: BatchCost) -> None:
        """Count a batch for the times in the report."""
        self.totals.add(cost)
        self.waits.add(wait, sum(ns for path, ns in cost.own.items() if path[0] == "step") / 1e9)

    def report(
        self,
        loaders: list[LoaderSettings],
        machine: Machine,
        epochs: EpochStart | None,
        notes: list[str],
        cautions: list[str],
        *,
        usage: Usage | None = None,
        rebuilt: bool = False,
        watched: Watched | None = None,
    ) -> Report:
        """Make the report on the batches so far, with its verdict and warnings.

        `notes` say how it was measured, and `cautions` are the timer's own warnings.
        """
        timing = self.waits.timing(self.first, list(self.restarts.recent), cautions)
        if not self.totals.count:
            words = "There is nothing to diagnose."
            return Report({}, None, math.nan, words, timing, usage, rebuilt, notes, cautions, [])
        sharing = watched.sharing if watched else 1
        stages, wait, start = self.totals.stages(sharing=sharing), timing.avg_time, 0.0
        step = watched.step if watched else stages["step"].mean if "step" in stages else 0
        apart = {}  # seconds a batch, of the stages that are not timed batch by batch
        if epochs:
            wait += (epochs.start + epochs.end - wait) / epochs.length
            making = sum(stages[name].mean for name in _MAKING if name in stages)
            start = max(0, epochs.start - making)
            apart = {"start": start / epochs.length, "end": epochs.end / epochs.length}
        loop = wait + step
        if watched and watched.wrapper > _NOTABLE_WRAPPER * step:
            apart["wrapper"] = min(step, watched.wrapper)
        apart = {
            name: seconds for name, seconds in apart.items() if seconds > _NOTABLE_STAGE * loop
        }
        stages = self.totals.stages(apart, sharing)
        wait += apart.get("wrapper", 0)

        workers, evidence = sum(one.num_workers for one in loaders), self.evidence
        busy = evidence.busy_machine(workers, machine)
        period, seconds = recurring_stall(self.waits.seconds, self.waits.numbers, loop) or (0, 0)
        fetching = stages["fetch"].mean * self.totals.count if "fetch" in stages else 0
        # Workers that deliver together, and loaders in turn, give a period of their own.
        recurs = period > max(workers, len(loaders)) and not busy
        idle = evidence.idle_workers(workers, loaders[0].stream) if len(loaders) == 1 else None
        faults = [
            idle,
            evidence.repeated_items() if len(loaders) == 1 else None,
            evidence.repeated_draws(),
            evidence.growth(self.waits.batch_bytes, max(1, workers)),
            busy,
            evidence.too_few_cores(workers, machine),
            evidence.too_many_threads(workers, machine),
            None if busy else evidence.slow_items(fetching),
            _recurring(period, seconds) if recurs else None,
        ]
        facts = advice.Facts(
            stages=stages,
            loaders=loaders,
            wait=wait,
            loop=loop,
            start=start,
            end=epochs.end if epochs else 0,
            once=epochs.once if epochs else "",
            item=median(evidence.item_ns.recent) / 1e9 if evidence.item_ns.count else None,
            cores=math.ceil(machine.usable_cores),
            busy=bool(busy),
            together=period == workers > 1,
            knows_the_step=watched is None,
            has_idle_workers=bool(idle),
            cacheable=self._cacheable(loaders, stages),
        )
        worst = max(stages, key=lambda name: stages[name].cost)
        profile = self._profile(stages, watched)
        return Report(
            stages=stages,
            bottleneck=worst,
            stall=wait / loop,
            verdict=advice.verdict(facts, worst, profile),
            timing=timing,
            usage=usage,
            rebuilt=rebuilt,
            notes=notes,
            warnings=cautions + list(filter(None, faults)),
            _spans=list(self._spans),
            batches=watched.batches if watched else self.totals.count,
            seconds_per_batch=loop,
            profile=profile,
            transforms=self.totals.members(),
            settings=loaders,
            machine=machine,
            remedy=advice.remedy(facts, profile),
            cacheable=facts.cacheable,
            caches=[] if watched else [use for use in cache_uses() if use not in self._caches],
            _evidence=evidence,
        )

    def _cacheable(
        self, loaders: list[LoaderSettings], stages: dict[str, Stage]
    ) -> list[Cacheable]:
        """List what is worth caching in the loaders' datasets, if those have a length."""
        if "fetch" not in stages or not loaders or not all(one.length for one in loaders):
            return []
        return cacheable(
            self.evidence.functions.values(),
            self.totals.functions(stages),
            stages["fetch"].mean,
            self.totals.members(),
            items=sum(one.length or 0 for one in loaders),
            batch_size=max(one.batch_size or 1 for one in loaders),
        )

    def _profile(self, stages: dict[str, Stage], watched: Watched | None) -> Profile | None:
        """Return the lines of the costliest stage of loading that has any.

        Starting and handing over have none. A stage of half their size may be the next to mend.
        """
        loading = advice.loading_by_cost(stages)
        large = (name for name in loading if stages[name].own >= stages[loading[0]].own / 2)
        sampled = {"wrapper": watched.wrapper_profile} if watched else {}
        profiles = (sampled.get(name) or self.totals.profile(name) for name in large)
        return next(filter(None, profiles), None)


def _recurring(period: int, seconds: float) -> str:
    """Word the warning about a stall that comes every `period` batches."""
    return (
        f"A stall of {duration(seconds)} recurs every {period} batches. Look for what the loader "
        f"does that often, such as opening a shard or refilling a buffer. {remedies.PREPARE_ITEMS}"
    )
