"""Comparing the calls of many tests as `calls.py` does those of one case, in shared sessions."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from loaderbench.cases import Case
from loaderbench.gate.calls.transcript import Entry, Transcript
from loaderbench.gate.instruments import exact, sessions
from loaderbench.gate.instruments.calls import CallComparer, SiteOutcome, Sites, for_rerun
from loaderbench.gate.worker import pool
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.messages import Call, Pair, Task
from loaderbench.output.outputs import NOT_REPEATED, Difference

Wanted = Mapping[str, tuple[Collection[str], Collection[Entry]]]  # each test's sites, and questions


class _NotRepeated(Exception):
    pass


class _HasQuestions(Exception):
    """A test's objects must be asked for what they show. That waits for the other tests' too."""


def compare(
    tasks: Pair[Task], tests: Sequence[Case], unlike: Mapping[str, Sites], company: Collection[str]
) -> dict[str, dict[str, SiteOutcome]]:
    """Return the outcomes of the `unlike` sites of each test.

    The tests in `company` run again with them, since what they leave behind may be the cause.
    """
    outcomes: dict[str, dict[str, SiteOutcome]] = {}
    questions: dict[str, Collection[Entry]] = {}
    with tempfile.TemporaryDirectory() as folder:

        def reruns(name: str, asked: Mapping[str, Collection[Entry]]) -> _SharedReruns:
            wanted = {test: (set(unlike[test]), entries) for test, entries in asked.items()}
            return _SharedReruns(tasks, tests, wanted, company, Path(folder, name))

        passive, answers = reruns("passive", dict.fromkeys(unlike, ())), None
        for _ in "before the questions", "with the answers":
            for test in (one for one in tests if one.name in unlike.keys() - outcomes.keys()):
                own = replace(tasks[0], case=test), replace(tasks[1], case=test)
                with ExitStack() as ending:
                    comparer = _TestComparer(own, unlike[test.name], ending)
                    comparer.shared = passive, answers
                    try:
                        outcomes[test.name] = comparer.outcomes()
                    except _HasQuestions as asking:
                        questions[test.name] = asking.args[0]
                    except _NotRepeated:
                        key, site = next(iter(unlike[test.name].items()))
                        failed = Difference(site.text, NOT_REPEATED, comparable=False)
                        outcomes[test.name] = {key: SiteOutcome("void", failed)}
                passive.is_done_with(test.name)
            answers = reruns("answers", questions)
    return outcomes


def transcribe(case: OpenCase, tests: Sequence[Case], wanted: Wanted, folder: Path) -> bool:
    """Run the tests, and leave a transcript of each wanted one that passes, under its number."""
    exact.begin(case)

    def is_recorded(test: Case) -> bool:
        assert case.recorder
        if test.name in wanted:
            case.recorder.ledger.transcribe(str(folder / "partial"), *wanted[test.name])
        return test.name in wanted

    for number, (test, ending) in enumerate(sessions.each_of(case, tests, is_recorded)):
        if test.name in wanted:
            (folder / "partial").rename(folder / ("failed" if ending.failure else str(number)))
    case.end_steps()
    return True


class _SharedReruns:
    """Further sessions on both sides, each run when some test first needs its transcripts."""

    def __init__(
        self,
        tasks: Pair[Task],
        tests: Sequence[Case],
        wanted: Wanted,
        company: Collection[str],
        folder: Path,
    ) -> None:
        self._tasks, self._wanted, self._folder = tasks, dict(wanted), folder
        chosen = [test for test in tests if test.name in wanted or test.name in company]
        while chosen and chosen[-1].name not in wanted:
            chosen.pop()
        self._tests, self._runs = chosen, 0
        self._numbers = {test.name: number for number, test in enumerate(chosen)}

    def is_done_with(self, name: str) -> None:
        """Note that a test needs no further transcripts. It still runs, as it did before."""
        self._wanted.pop(name, None)

    def files(self, name: str, run: int) -> list[str]:
        """Return the files of both sides' transcripts of a test in one run."""
        while self._runs <= run:
            self._run(self._runs)
            self._runs += 1
        files = [self._folder / f"{run}-{side}/{self._numbers[name]}" for side in range(2)]
        if not all(file.exists() for file in files):
            raise _NotRepeated
        return [*map(str, files)]

    def _run(self, run: int) -> None:
        tasks = [sessions.task_for(for_rerun(task, run), self._tests) for task in self._tasks]
        folders = [self._folder / f"{run}-{side}" for side in range(2)]
        for folder in folders:
            folder.mkdir(parents=True)
        pool.each(tasks, [Call(transcribe, (self._tests, self._wanted, one)) for one in folders])


class _TranscriptsOfOne:
    """Gives one test's transcripts by the number of a run."""

    def __init__(self, shared: _SharedReruns, name: str, ending: ExitStack) -> None:
        self._shared, self._name, self._ending = shared, name, ending
        self._opened: dict[int, list[Transcript]] = {}

    def __getitem__(self, run: int) -> list[Transcript]:
        with suppress(KeyError):
            return self._opened[run]
        files = self._shared.files(self._name, run)
        self._opened[run] = [self._ending.enter_context(closing(Transcript(one))) for one in files]
        return self._opened[run]


class _TestComparer(CallComparer):
    """Compares one test's sites, with transcripts from the sessions that all tests share."""

    shared: tuple[_SharedReruns, _SharedReruns | None]  # without questions, and with them

    def reruns(self, asked: Collection[Entry]) -> _TranscriptsOfOne:
        if not (shared := self.shared[bool(asked)]):
            raise _HasQuestions(asked)
        return _TranscriptsOfOne(shared, self._tasks[1].case.name, self._ending)
