from dataclasses import replace

import pytest

from loaderbench.gate.instruments import exact
from loaderbench.gate.instruments.timing import TimedPair
from loaderbench.gate.queue import jobs, sequential, timer
from loaderbench.project.library import ChosenLibrary, choose
from tests.support.inline import SharedWorkers
from tests.support.own import OwnProject


@pytest.fixture(scope="session")
def workers():
    with SharedWorkers() as shared:
        yield shared


@pytest.fixture(scope="session")
def inline(workers):
    """Runs the command in this process, on a shared worker."""
    return workers.run


@pytest.fixture
def project(tmp_path, commit, inline, monkeypatch):
    """Like `own`, but its commands run in this process, on a shared worker."""
    monkeypatch.setenv("LOADERBENCH_CACHE", str(tmp_path.parent / "cache of all projects"))
    return OwnProject(tmp_path / "my projects/shapes", commit, inline)


@pytest.fixture(scope="session")
def opened(workers):
    with pytest.MonkeyPatch.context() as patch, workers.in_use():
        patch.setenv("LOADERBENCH_SIZE", "smoke")
        return workers.enter_context(ChosenLibrary().gate())


@pytest.fixture
def only(monkeypatch):
    """Has comparisons in this process use these instruments alone, to save time."""
    return lambda *instruments: monkeypatch.setattr(exact, "INSTRUMENTS", [*instruments])


@pytest.fixture
def runs_of_cases(monkeypatch):
    """A list that gets an entry for each untimed run of a case that the cache did not spare."""
    runs, finish = [], jobs.Jobs.finish_one
    monkeypatch.setattr(jobs.Jobs, "finish_one", lambda self: runs.append(finish(self)))
    return runs


@pytest.fixture
def made_up_times(monkeypatch):
    """Takes a function from a task to its seconds, which then stands for timing and profiling."""

    def use(seconds_of):
        def block(_, tasks, *more):
            base, head = map(seconds_of, tasks)
            return TimedPair(head / base, (base, head))

        monkeypatch.setattr(timer.PairTimer, "block", block)
        monkeypatch.setattr(timer.PairTimer, "start_pythons", lambda *_: None)
        monkeypatch.setattr(timer.PairTimer, "explain", lambda *_: None)

    return use


@pytest.fixture
def first_proof(monkeypatch):
    """Timing ends once a slowdown is proven: its size stays rough, and it is not confirmed."""
    monkeypatch.setattr(sequential, "MOST_FOR_A_SIZE", 0)
    monkeypatch.setattr(
        timer.PairTimer, "confirm", lambda _, one: vars(one).update(deciding=one.test)
    )


@pytest.fixture
def gate(opened, clone):
    return replace(opened, repository=choose(clone))


@pytest.fixture
def chosen_clone(home, clone):
    choose(clone).save(home)
    return clone


@pytest.fixture
def edit(clone):
    """Replaces text that occurs once in a module of the library, or with no `old` appends it."""

    def run(module, old, new):
        file = clone / f"refanto/{module}.py"
        text = file.read_text()
        assert not old or text.count(old) == 1
        file.write_text(text.replace(old, new) if old else f"{text}\n{new}\n")

    return run
