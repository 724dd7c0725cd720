import multiprocessing
import pstats
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest

from loaderbench.gate.instruments.profiler import Profiler, changes

FORK = multiprocessing.get_context("fork")


def read(_=None):
    time.sleep(0.01)


def set_up():
    pass


def count(profile, name):
    return sum(row[1] for function, row in profile.stats.items() if function[2] == name)


@pytest.mark.parametrize("make", [lambda: FORK.Pool(2), lambda: ThreadPoolExecutor(2)])
def test_running_workers_and_threads_count_only_during_the_run(make):
    with Profiler() as profiler, make() as pool:
        list(pool.map(read, range(4)))
        profile = profiler.run(lambda: list(pool.map(read, range(4))), 0, set_up, burst=3)
    assert (profile.calls, count(profile, "read"), count(profile, "set_up")) == (3, 12, 0)
    times = profile.own_times()
    assert times["<built-in method time.sleep>"] >= 0.04
    assert not any("'acquire'" in name for name in times)


def test_a_worker_that_starts_and_ends_within_a_call_counts_once(tmp_path):
    def call():
        set_up()
        worker = FORK.Process(target=read)
        worker.start()
        worker.join()

    with Profiler() as profiler:
        profile = profiler.run(call, 0, burst=2)
    assert (count(profile, "read"), count(profile, "set_up")) == (2, 2)
    profile.save(tmp_path / "saved.pstats")
    assert "read" in pstats.Stats(str(tmp_path / "saved.pstats")).get_stats_profile().func_profiles


def test_an_error_comes_through_and_ends_the_profiling():
    with pytest.raises(ZeroDivisionError), Profiler() as profiler:
        profiler.run(lambda: 1 / 0)
    assert sys.getprofile() is None


def test_functions_match_between_checkouts_and_classes_stay_apart(tmp_path, monkeypatch):
    times = []
    for checkout, loops in ("old", 1), ("new", 3_000_000):
        (tmp_path / checkout).mkdir()
        (tmp_path / checkout / "planted.py").write_text(
            "\n" * (loops % 7)
            + "class A:\n def get():\n  pass\n"
            + f"class B:\n def get():\n  A.get()\n  for _ in range({loops}): pass\n"
        )
        monkeypatch.syspath_prepend(tmp_path / checkout)
        with Profiler() as profiler:
            times.append(profiler.run(import_module("planted").B.get, 0.05).own_times())
        del sys.modules["planted"]
    assert times[0].keys() == times[1].keys() == {"planted.py:A.get", "planted.py:B.get"}
    [change] = changes(*times, limit=1)
    assert change.function == "planted.py:B.get"
    assert 0 < change.before < change.after
