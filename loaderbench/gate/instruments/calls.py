"""Comparing the calls that a benchmark makes into the library, site by site.

Where two sites have the same hash, that is all. Otherwise both sides run again and write
transcripts, which are compared value by value. A difference counts only if it comes in each of
three such runs, while the base's value stays the same. Where only private state differs, the
objects are asked for what they show.
"""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from loaderbench.gate.calls.ledger import END, ITERATOR, LAST, RAISES, SiteSummary
from loaderbench.gate.calls.transcript import Entry, Transcript, Unread, loaded
from loaderbench.gate.worker import pool
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.messages import Call, Failure, Pair, Task
from loaderbench.output.mismatches import Judging, Mismatch, without_positions
from loaderbench.output.outputs import PRIVATE, VARIES, Difference, Which

RUNS = 3  # that must all show a difference. A coin then passes for a change once in 128 times
ENOUGH = 4  # sites that have changed. More tell a reviewer nothing new
MOST_ASKED = 8  # snapshots of one site, each with other places in which its private state differs
TOO_LARGE = "it differs, and is too large to be compared"
_FIRST_ROUND = 1000  # so that these runs share no import with those that are timed

Sites = Mapping[str, SiteSummary]


class SiteOutcome(NamedTuple):
    """What the transcripts show of one site."""

    # It is "private" if a result differs, but not in anything that it shows. It is "void" if there
    # was nothing to compare.
    state: Literal["same", "private", "void"] = "same"
    difference: Difference | None = None


@dataclass
class CallsJudged:
    """What comparing all the calls of a case showed."""

    differences: list[Difference] = field(default_factory=list)
    covered: set[int] = field(default_factory=set)  # the probes of the calls that were compared


def summaries(case: OpenCase) -> dict[str, SiteSummary]:
    """Stop recording, and return what was recorded."""
    if not case.recorder:
        return {}
    case.recorder.stop()
    return case.recorder.ledger.close()


def oracle_of(base: Task) -> Task | None:
    """Return the task that gives the right output, if the suite knows of one."""
    oracle = base.suite.oracle
    return replace(base, side=replace(base.side, environment=oracle)) if oracle else None


def judged(sides: Pair[Sites], tasks: Pair[Task], worker: Worker) -> CallsJudged:
    """Compare the calls of both sides, and run them again where their hashes are not enough."""
    unlike = unlike_sites(sides)
    digests = {key: [side[key].digest if key in side else "" for side in sides] for key in unlike}
    return concluded(sides, worker.call(compare, tasks, unlike, digests) if unlike else {})


def unlike_sites(sides: Pair[Sites]) -> Sites:
    """Return the sites whose hashes do not show that both sides did the same."""
    base, head = sides
    alike = (key for key in head if key in base and base[key].digest == head[key].digest != "")
    settled = set(alike)
    return {key: site for key, site in {**base, **head}.items() if key not in settled}


def concluded(sides: Pair[Sites], outcomes: Mapping[str, SiteOutcome]) -> CallsJudged:
    """Sum up the calls of a case, given the outcomes of the sites that were run again."""
    found, unlike = CallsJudged(), unlike_sites(sides)
    for key in {**sides[0], **sides[1]}:
        state, difference = outcomes.get(key, SiteOutcome("void" if key in unlike else "same"))
        found.differences += [difference] if difference else []
        for site in (side[key] for side in sides if key in side):
            # A result that cannot be seen whole shows only in the calls that go on to use it.
            is_seen = site.is_used or not (site.is_pending or state == "private")
            if is_seen and state != "void":
                found.covered.update(site.probes)
    return found


_of_imports: dict[object, SiteOutcome] = {}  # which are the same in all cases of a module


def compare(
    tasks: Pair[Task], sites: Sites, digests: Mapping[str, Sequence[str]]
) -> dict[str, SiteOutcome]:
    """Run both sides again as often as it takes, and return the outcome of each of these sites."""
    identity = {
        key: (tasks[1].side.folder, tasks[1].probes, tasks[1].rounding, key, *digests[key])
        for key, site in sites.items()
        if site.at_import
    }
    found = {key: _of_imports[one] for key, one in identity.items() if one in _of_imports}
    left = {key: site for key, site in sites.items() if key not in found}
    with ExitStack() as ending:
        try:
            found |= CallComparer(tasks, left, ending).outcomes() if left else {}
        except _CannotRepeat as error:
            how = f"it differs, and then: {error}"
            failed = Difference(_name_of(next(iter(left.values()))), how, comparable=False)
            return found | {next(iter(left)): SiteOutcome("void", failed)}
    _of_imports.update({identity[key]: one for key, one in found.items() if key in identity})
    return found


def transcribe(case: OpenCase, file: str, sites: Collection[str], asked: Collection[Entry]) -> bool:
    """Run the case as it was recorded, and write the snapshots of these sites into a file."""
    case.observe()
    assert case.recorder
    case.recorder.ledger.transcribe(file, sites, asked)
    case.step(case.start_seeded)
    for check in case.first_checks.values():
        case.reseed()
        case.step(check)
    summaries(case)
    case.step(case.close)
    case.end_steps()
    return True


def _load(case: OpenCase) -> None:
    case.step(case.load)


class _CannotRepeat(Exception):
    pass


def for_rerun(task: Task, run: int) -> Task:
    """Return the task of a further run. The last is in another folder, to vary the side's path."""
    task = replace(task, probes="")
    return task.elsewhere() if run == RUNS - 1 else task


class _Reruns:
    """Further runs of both sides, each made when its transcripts are first needed."""

    def __init__(
        self, tasks: Sequence[Task], sites: Sites, asked: Collection[Entry], ending: ExitStack
    ) -> None:
        self._tasks, self._sites, self._asked, self._ending = tasks, sites, asked, ending
        self._folder = ending.enter_context(tempfile.TemporaryDirectory())
        self._made: list[list[Transcript]] = []

    def __getitem__(self, run: int) -> list[Transcript]:
        while len(self._made) <= run:
            self._made.append(self._run(len(self._made)))
        return self._made[run]

    def _run(self, run: int) -> list[Transcript]:
        tasks = [replace(for_rerun(task, run), round=_FIRST_ROUND + run) for task in self._tasks]
        files = [f"{self._folder}/{run}-{side}" for side in range(len(tasks))]
        made = [Call(transcribe, (file, set(self._sites), self._asked)) for file in files]
        # The calls that an import makes can be written down only by doing it anew.
        loading = None if any(site.at_import for site in self._sites.values()) else Call(_load)
        for reply in pool.each(tasks, made, loading):
            if isinstance(reply, Failure):
                raise _CannotRepeat(reply.reason)
        return [self._ending.enter_context(closing(Transcript(file))) for file in files]


class _Found(NamedTuple):
    entry: Entry
    mismatch: Mismatch


@dataclass
class _Sweep:
    """What going through the entries of one site has found so far."""

    largest: _Found | None = None  # of the differences that recur
    left_out: str = ""  # why some value could not be compared
    is_compared: bool = False
    hidden: dict[frozenset[str], Entry] = field(default_factory=dict)  # by the places that differ


class CallComparer:
    """Compares the transcripts of some sites of one case."""

    def __init__(self, tasks: Pair[Task], sites: Sites, ending: ExitStack) -> None:
        self._tasks, self._sites, self._ending = tasks, sites, ending
        self._judging = Judging(tasks[0].rounding)
        self._entry: Entry | None = None
        self._known: dict[tuple[Transcript, Transcript], set[str]] = {}

    def reruns(self, asked: Collection[Entry]) -> Any:
        """Return what gives both sides' transcripts by the number of a run, as `_Reruns` does."""
        return _Reruns(self._tasks, self._sites, asked, self._ending)

    def outcomes(self) -> dict[str, SiteOutcome]:
        reruns, sweeps = self.reruns(()), dict[str, _Sweep]()
        for key in self._sites:
            sweeps[key] = self._sweep(key, reruns)
            if sum(bool(one.largest) for one in sweeps.values()) == ENOUGH:
                break
        sources = dict.fromkeys(sweeps, frozenset[Entry]())
        if not any(one.largest for one in sweeps.values()):
            asked = frozenset(entry for one in sweeps.values() for entry in one.hidden.values())
            answers = self.reruns(asked)
            for key in (key for key, one in sweeps.items() if one.hidden):
                shown, sources[key] = self._sweep(key, answers), asked
                sweeps[key].largest = shown.largest
                if shown.left_out or not shown.is_compared:
                    sweeps[key].left_out = sweeps[key].left_out or PRIVATE
        return {key: self._outcome(key, one, sources[key]) for key, one in sweeps.items()}

    def _sweep(self, key: str, reruns: _Reruns) -> _Sweep:
        """Compare each entry of a site, and confirm its differences in further runs."""
        sweep, (base, head) = _Sweep(), reruns[0]
        for entry in _unlike_entries(key, base, head, sweep):
            hidden = set()
            for mismatch in self._between(entry, base, head):
                if mismatch.how == TOO_LARGE:
                    sweep.left_out = TOO_LARGE
                elif mismatch.kind != "public":
                    hidden.add(without_positions(mismatch.place))
                elif not sweep.largest or mismatch.size > sweep.largest.mismatch.size:
                    if self._recurs(entry, mismatch.place, reruns):
                        sweep.largest = _Found(entry, mismatch)
                    else:
                        sweep.left_out = sweep.left_out or VARIES
            if hidden and len(sweep.hidden) < MOST_ASKED:
                sweep.hidden.setdefault(frozenset(hidden), entry)
        return sweep

    def _recurs(self, entry: Entry, place: str, reruns: _Reruns) -> bool:
        """Tell whether a place differs in every run, while the base's value there is steady."""
        for run in range(1, RUNS):
            base, head = reruns[run]
            on_the_base = self._places(entry, reruns[0][0], base)
            if place not in self._places(entry, base, head) or any(
                map(place.startswith, on_the_base)
            ):
                return False
        return True

    def _places(self, entry: Entry, one: Transcript, other: Transcript) -> set[str]:
        """Return the places at which an entry differs. Those of the latest entry are kept."""
        if self._entry != entry:
            self._entry, self._known = entry, {}
        if (one, other) not in self._known:
            self._known[one, other] = {found.place for found in self._between(entry, one, other)}
        return self._known[one, other]

    def _between(self, entry: Entry, one: Transcript, other: Transcript) -> Iterator[Mismatch]:
        """Yield the mismatches of one entry in two transcripts."""
        old, new = (_value_of(entry, side) for side in (one, other))
        name = _PARTS[entry.part].format(entry.item)
        if old is Unread or new is Unread:
            yield Mismatch(name, TOO_LARGE, "hidden")
        elif entry.part == "state":
            for part in old.keys() & new.keys():
                yield from self._judging.mismatches(old[part], new[part], f"{part} afterwards")
        elif entry.part == "item":
            yield from self._of_results(old[0], new[0], name)
            for part, before, after in zip(("printed", "files"), old[1:], new[1:], strict=True):
                yield from self._judging.mismatches(before, after, f"{_PARTS[part]} for {name}")
        else:
            if _is(old, ITERATOR) != _is(new, ITERATOR):
                old, new = _as_lists(old, new, one.items(entry), other.items(entry))
            yield from self._of_results(old, new, name)

    def _of_results(self, old: Any, new: Any, name: str) -> Iterator[Mismatch]:
        """Compare two results, each of which may be an error. An error may get a narrower class."""
        was, now = (one[1:] if _is_an_error(one) else None for one in (old, new))
        if was and now and was[0] not in now:
            yield Mismatch(name, f"it raises {now[0]}, and the base {was[0]}", "public")
        elif bool(was) != bool(now):
            how = (
                f"it raises {now[0]}" if now else f"the base raises {(was or '?')[0]} in its place"
            )
            yield Mismatch(name, how, "public")
        elif _is(old, END) != _is(new, END):
            yield Mismatch(name, "it is new" if _is(old, END) else "it is gone", "public")
        elif not was:
            yield from self._judging.mismatches(old, new, name)

    def _outcome(self, key: str, sweep: _Sweep, asked: Collection[Entry]) -> SiteOutcome:
        name = _name_of(self._sites[key])
        if sweep.largest:
            entry, mismatch = sweep.largest
            when = f"in call {entry.call + 1:,}, " if entry.call not in (0, LAST) else ""
            how = f"{when}{mismatch.place}: {mismatch.how}"
            return SiteOutcome("same", Difference(name, how, self._right(entry, asked)))
        if sweep.left_out:
            return SiteOutcome("void", Difference(name, sweep.left_out, comparable=False))
        if not sweep.is_compared:
            return SiteOutcome("void")
        is_private = any(entry.part in ("result", "item") for entry in sweep.hidden.values())
        return SiteOutcome("private" if is_private else "same")

    def _right(self, entry: Entry, asked: Collection[Entry]) -> Which | None:
        """Return the side that agrees with the oracle in an entry, if only one does."""
        if not (oracle := oracle_of(self._tasks[0])):
            return None
        sites = {entry.site: self._sites[entry.site]}
        try:
            *sides, right = _Reruns([*self._tasks, oracle], sites, asked, self._ending)[0]
        except _CannotRepeat:
            return None
        base, head = (
            all(one.kind != "public" for one in self._between(entry, right, side)) for side in sides
        )
        return None if base == head else "base" if base else "head"


_PARTS = {
    "result": "its result",
    "state": "",
    "printed": "the printed lines",
    "files": "the written files",
    "item": "item {}",
}


def _name_of(site: SiteSummary) -> str:
    return f"{site.text} at {site.where}" if site.where else site.text


def _unlike_entries(key: str, base: Transcript, head: Transcript, sweep: _Sweep) -> Iterator[Entry]:
    """Yield a site's entries whose bytes differ. A call that only one side makes is left out."""
    for entry, content in head.entries(key):
        before = base.content(entry)
        is_made = (
            before is not None or base.content(entry._replace(part="result", item=0)) is not None
        )
        sweep.is_compared |= before is not None and bool(content)
        if not is_made:
            sweep.left_out = sweep.left_out or VARIES
        elif (before != content or not content) and (before is not None or entry.part in _EFFECTS):
            yield entry
    for entry, _ in base.entries(key):
        is_gone = entry.part in _EFFECTS and head.content(entry) is None
        if is_gone and head.content(entry._replace(part="result")) is not None:
            yield entry


_EFFECTS = "printed", "files"  # which have no entry where there were none


def _value_of(entry: Entry, transcript: Transcript) -> Any:
    content = transcript.content(entry)
    if content is None:
        return {"printed": [], "files": {}}.get(entry.part, Unread)
    return loaded(content)


def _is(value: Any, marker: str) -> bool:
    return type(value) is str and value == marker


def _is_an_error(value: Any) -> bool:
    return type(value) is tuple and len(value) > 1 and _is(value[0], RAISES)


def _as_lists(old: Any, new: Any, before: list[Any], after: list[Any]) -> tuple[Any, Any]:
    """Return two results, one of them an iterator, as lists of the items that were taken."""
    is_old = _is(old, ITERATOR)
    whole, items = (new, before) if is_old else (old, after)
    taken = [item if item is Unread else item[0] for item in items]
    if taken and _is(taken[-1], END):
        taken.pop()
    elif isinstance(whole, list | tuple):
        whole = whole[: len(taken)]
    return (taken, whole) if is_old else (whole, taken)
