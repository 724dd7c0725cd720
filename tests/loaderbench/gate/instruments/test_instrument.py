"""An instrument is one class, and one entry in the list of instruments."""

from dataclasses import replace
from importlib import import_module

import pytest

from loaderbench.gate import answer, engine
from loaderbench.gate.instruments import exact
from loaderbench.gate.instruments.memory import MemoryUsage
from loaderbench.gate.instruments.resources import ResourcesInstrument
from loaderbench.gate.instruments.sampling import SamplingInstrument
from loaderbench.gate.queue import evidence
from loaderbench.gate.suites import configuration
from loaderbench.gate.verdicts import Verdict

BENCHMARKS = "asv_bench/benchmarks/bench.py"
NEW_INSTRUMENT = """
import threading
from dataclasses import dataclass, replace

from loaderbench.gate.instruments.instrument import Instrument
from loaderbench.gate.verdicts import Worsening

@dataclass(frozen=True)
class Threads:
    left: int

class ThreadsInstrument(Instrument):
    reading_type = Threads

    def measure(self, case):
        before = threading.active_count()
        case.operation.run(1)
        return Threads(threading.active_count() - before)

    def judge(self, verdict, readings, tasks, worker):
        base, head = readings
        if head.left <= base.left:
            return verdict
        found = Worsening("memory", "leaks threads", f"a call leaves {head.left} thread behind")
        return replace(verdict, worsenings=(*verdict.worsenings, found))
"""


def test_a_new_instrument_measures_is_kept_and_blocks_a_merge(
    project, tmp_path, monkeypatch, runs_of_cases
):
    (tmp_path / "threads_instrument.py").write_text(NEW_INSTRUMENT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    added = import_module("threads_instrument").ThreadsInstrument
    monkeypatch.setattr(exact, "INSTRUMENTS", [*exact.INSTRUMENTS, added])
    suite = "import shapes\ndef track_it(): return shapes.area()"
    project.write({"shapes.py": "import threading\ndef area(): return 4", BENCHMARKS: suite})
    project.commit()
    project.edit("shapes.py", "return 4", "threading.Timer(600, print).start(); return 4")
    monkeypatch.chdir(project.top)
    found, runs = configuration.find(None), runs_of_cases
    with engine.opened(found.repository(), found.suite(), cache_key="a key") as gate:
        measured, from_the_cache = (gate.compare("HEAD", None, gate.cases([])) for _ in range(2))
    assert len(runs) == 3
    assert from_the_cache.cases == measured.cases
    assert measured.exit_code() == 1
    assert answer.findings(measured.cases[0]) == ["leaks threads"]
    assert "in bench.track_it, a call leaves 1 thread behind" in answer.of(measured)


@pytest.mark.parametrize(
    "later_peaks, worse", [([90e6, 90e6], ("memory",)), ([90e6, 50e6], ()), ([50e6], ())]
)
def test_more_memory_counts_only_if_two_further_runs_show_it(later_peaks, worse):
    usual, peaks = MemoryUsage(50e6, 10e6, 0, 3, 0, 0.1), iter(later_peaks)

    class Answering:
        progress = print

        def call(self, *_):
            return usual, replace(usual, peak=next(peaks))

    first = usual, replace(usual, peak=90e6)
    verdict = ResourcesInstrument().judge(Verdict("case", "same"), first, (), Answering())
    assert verdict.worse == worse
    assert [*peaks] == []


@pytest.mark.slow
def test_the_samples_give_most_of_the_time_to_the_function_that_takes_it(project, monkeypatch):
    library = "import time\ndef wait(): time.sleep(0.3)\ndef area(): return 4"
    suite = "import shapes\ndef time_it(): shapes.wait(), shapes.area()"
    project.write({"shapes.py": library, BENCHMARKS: suite})
    project.commit()
    project.edit("shapes.py", "return 4", "return 2 * 2")
    profiles, judged = [], evidence.judged

    def noting(verdict, found, *more):
        profiles.append(found[1].of(SamplingInstrument))
        return judged(verdict, found, *more)

    monkeypatch.setattr(evidence, "judged", noting)
    monkeypatch.setattr(exact, "INSTRUMENTS", [SamplingInstrument])
    project.compare("--no-timing")
    assert profiles[-1].share_of("shapes.py", 2, 2) > 0.5
    assert profiles[-1].share_of("shapes.py", 3, 3) < 0.1
