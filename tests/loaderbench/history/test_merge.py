"""Merging and holding folders, on results that asv's own classes write."""

import math
from datetime import UTC, datetime

import pytest
from asv import util
from asv.results import Results
from asv.runner import BenchmarkResult

from loaderbench.errors import UserError
from loaderbench.history import entries
from loaderbench.history import merge as merging
from loaderbench.history.rows import Row
from loaderbench.history.store import RESULT_FILES, Store

COMMIT, NAN = "ab" * 20, math.nan
ORIGIN = entries.Origin("refanto", "smoke")


def merge(shards, results):
    return merging.merge([Store(shard) for shard in shards], Store(results))


def benchmark(name, version="1"):
    return {"name": name, "params": [["1", "2"]], "version": version, "type": "time", "unit": "s"}


@pytest.fixture
def shard(home):
    def write(name, times, cpu="one", origin=ORIGIN, version="1", year=2001):
        results, machine = home / name, {"machine": "m", "cpu": cpu}
        result = Results(machine, {}, COMMIT, 0, "3.11", "refanto-py3.11", {})
        for case, values in times.items():
            samples = [[value] * 3 if value and value > 0 else None for value in values]
            measured = BenchmarkResult(values, samples, [1, 1], 0, "", None)
            result.add_result(benchmark(case, version), measured, datetime(year, 1, 1, tzinfo=UTC))
        result.save(str(results))
        util.write_json(str(results / "m/machine.json"), machine, 1)
        util.write_json(str(results / "benchmarks.json"), {c: benchmark(c) for c in "xy"}, 2)
        Store(results).write(entries.Origin, [origin] if origin else [])
        Store(results).write(entries.Commit, [entries.Commit(COMMIT, 0, None, False)])
        return results

    return write


def loaded(results):
    [file] = results.glob(RESULT_FILES)
    return Results.load(str(file))


def contents(results):
    return {file: file.read_bytes() for file in results.rglob("*.json*")}


def test_shards_join_case_by_case_and_merging_again_changes_nothing(shard, home):
    one, two = shard("1", {"x": [1.0, NAN], "y": [None, None]}), shard("2", {"x": [NAN, 2.0]})
    Store(one).add_notes(COMMIT, [entries.Note("y", "failed", "why")])
    Store(one).write(entries.Baseline, [entries.Baseline("x(1)", "new", 1.0, 2)])
    Store(two).write(entries.Baseline, [entries.Baseline("x(1)", "stale", 1.0, 1)])
    merge([one, two], out := home / "out")
    result, params = loaded(out), [["1", "2"]]
    assert result.get_result_value("x", params) == [1.0, 2.0]
    assert [stats["q_25"] for stats in result.get_result_stats("x", params)] == [1.0, 2.0]
    assert result.get_result_value("y", params) == [None, None]
    assert Store(out).notes(COMMIT)["y"].reason == "why"
    assert [mark.commit for mark in Store(out).read(entries.Baseline)] == ["new"]
    before = contents(out)
    merge([two, one], out)
    assert contents(out) == before


@pytest.mark.parametrize("older", ["in the target", "in the shard"])
def test_a_benchmark_that_changed_replaces_its_older_numbers_and_keeps_them_aside(shard, older):
    old = shard("old", {"x": [1.0, 1.0]}, version="0", year=2000)
    new = shard("new", {"x": [2.0, 2.0]})
    added, out = (new, old) if older == "in the target" else (old, new)
    merge([added], out)
    assert loaded(out).get_result_value("x", [["1", "2"]]) == [2.0, 2.0]
    assert [row.columns["result"] for row in Store(out).read(Row)] == [[1.0, 1.0]]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"times": {"x": [1.5, NAN]}}, r"differ in x\(1\)"),
        ({"times": {"x": [None, NAN]}}, r"differ in x\(1\)"),
        ({"times": {}, "cpu": "another"}, "differ in the hardware"),
        ({"times": {}, "origin": entries.Origin("refanto", "large")}, "library or size"),
        ({"times": {}, "origin": None}, "not a --results folder"),
    ],
)
def test_a_conflict_is_refused_and_nothing_is_written(shard, other, message):
    out = shard("out", {"y": [1.0, 1.0]})
    before = contents(out)
    with pytest.raises(UserError, match=message):
        merge([shard("1", {"x": [1.0, 2.0]}), shard("2", **other)], out)
    assert contents(out) == before


def test_smoke_numbers_cannot_be_merged_into_the_history(shard, home, loaderbench):
    done = loaderbench("merge", shard("1", {"x": [1.0, 2.0]}), "--results", home / "results")
    assert done.returncode == 2
    assert "standard size" in done.stderr
    assert not (home / "results").exists()


def test_a_folder_that_asv_filled_at_another_size_is_refused(shard):
    out = shard("out", {"x": [1.0, 1.0]}, origin=None, version="standard")
    with pytest.raises(UserError, match="another library, size or suite"):
        merge([shard("1", {"y": [1.0, 2.0]})], out)


def test_damaged_files_are_set_aside_and_what_is_sound_stays_in_use(shard):
    results = shard("1", {"x": [1.0, 2.0]})
    commits = results / "commits.jsonl"
    for damage in ("first", "second"):
        commits.write_text(commits.read_text() + damage)
        (results / "m/machine.json").write_text(damage)
        with Store(results).opened_for(ORIGIN) as said:
            assert len(said) == 2
        assert not Store(results).damaged()
        assert len(Store(results).read(entries.Commit)) == 1
        assert Store(results).load("m/machine.json")["cpu"] == "one"
    assert sorted(file.read_text() for file in results.glob("m/*.damaged*")) == ["first", "second"]
