"""Files as commit 8255cd9 wrote them, in version-1. They are never edited, and must open whole."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import harness
from loaderbench.gate import profiling
from loaderbench.gate.suites.configuration import Configuration
from loaderbench.gate.verdicts import Bisection, Comparison, Step, Verdict
from loaderbench.history.entries import Baseline, Commit, Confirmation, Origin, ReportedFinding
from loaderbench.history.nightly.summary import NightlySummary
from loaderbench.history.store import Store
from loaderbench.project.library import chosen
from loaderbench.training.tunable import Settings
from loaderbench.training.tune import SettingsTrial, Tuning

OLD = Path(__file__).with_name("version-1")


def old(name):
    return json.loads((OLD / name).read_text())


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.json*")}


def within(before, now):
    """Whether every old field is there today, with its value."""
    if isinstance(before, dict):
        return all(key in now and within(value, now[key]) for key, value in before.items())
    if isinstance(before, list):
        return len(before) == len(now) and all(map(within, before, now))
    return before == now


def fields(content):
    if isinstance(content, dict):
        return {(key, *rest) for key, value in content.items() for rest in fields(value) or [()]}
    return set().union(*map(fields, content)) if isinstance(content, list) else set()


@pytest.mark.parametrize("kind", [Origin, Commit, Confirmation, ReportedFinding, Baseline])
def test_every_line_is_read_with_all_of_its_fields(kind):
    lines = [json.loads(line) for line in (OLD / "results" / kind.FILE).read_text().splitlines()]
    entries = Store(OLD / "results").read(kind)
    assert lines
    assert within(lines, [vars(entry) | {"version": 1} for entry in entries])
    assert {getattr(entry, "revision", 1) for entry in entries} == {1}


def test_the_results_publish_as_they_did_and_stay_as_they_are(loaderbench, home):
    results = shutil.copytree(OLD / "results", home / "old")
    done = loaderbench("publish", "--recorded", "--results", results, "--html", home / "site")
    assert done.returncode == 0
    assert "Not drawn" not in done.stderr
    assert "damaged" not in done.stderr

    def rows(folder):
        return sorted(csv.reader((folder / "results.csv").read_text().splitlines()))

    assert [row[: len(rows(OLD)[0])] for row in rows(home / "site")] == rows(OLD)
    assert (home / "site/steps.csv").read_text().count(",standing,") == 2
    assert contents(results) == contents(OLD / "results")


def test_merging_the_results_keeps_every_entry(loaderbench, home):
    assert loaderbench("merge", OLD / "results", "--results", home / "new").returncode == 0
    before, now = Store(OLD / "results"), Store(home / "new")
    for kind in Origin, Commit, Confirmation, ReportedFinding, Baseline:
        assert set(now.read(kind)) == set(before.read(kind))
    for name, result in before.results():
        assert (now.folder / name).read_bytes() == (before.folder / name).read_bytes()
        assert now.notes(result.commit_hash) == before.notes(result.commit_hash) != {}


def test_a_new_line_leaves_the_old_ones_as_they_are(tmp_path):
    store = Store(shutil.copytree(OLD / "results", tmp_path / "results"))
    store.add(Confirmation, [Confirmation("a", "b", "case", 1, 1, 1, "same", False, "m", 0, 2)])
    *kept, added = (store.folder / Confirmation.FILE).read_text().splitlines()
    assert kept == (OLD / "results" / Confirmation.FILE).read_text().splitlines()
    assert json.loads(added).items() >= {"version": 2, "revision": 2}.items()


def test_the_calibration_gives_the_same_table(loaderbench):
    shown = loaderbench("calibrate", "--show", OLD / "calibration.jsonl").stdout
    assert shown == (OLD / "calibration.md").read_text()


def test_the_choice_the_configuration_and_the_profiles_open(tmp_path):
    assert (chosen(OLD).path, chosen(OLD).added) == (None, ("einops==0.8.1",))
    upgraded = (OLD / "asv.conf.json").read_text().replace(".harness.history.", ".loaderbench.")
    (tmp_path / "asv.conf.json").write_text(upgraded)  # by the step in the changelog
    assert Configuration.read(tmp_path / "asv.conf.json").is_ours
    assert (
        profiling.copy(OLD, tmp_path / "site", "refanto")
        == old("profiles.json")["call_graphs"]
        != {}
    )


def test_verdicts_and_summaries_keep_their_fields():
    def comparison(content):
        rest = {key: value for key, value in content.items() if key != "version"}
        return Comparison(**rest | {"cases": [Verdict(**case) for case in content["cases"]]})

    assert within(old("compare.json"), json.loads(comparison(old("compare.json")).to_json()))
    found = old("bisect.json")
    steps = [Step(**step | {"case": Verdict(**step["case"])}) for step in found["steps"]]
    named = [found[key] for key in ("outcome", "commit", "case", "message")]
    bisection = Bisection(*named, steps, found["broken"], comparison(found["ends"]))
    assert steps
    assert within(found, json.loads(bisection.to_json()))
    night = {k: v for k, v in old("nightly.json").items() if k not in ("version", "exit_code")}
    summary = NightlySummary(
        **night | {"alarms": [ReportedFinding(**alarm) for alarm in night["alarms"]]}
    )
    assert summary.alarms
    assert within(old("nightly.json"), json.loads(summary.to_json()))


def test_timings_diagnoses_traces_and_tunings_keep_their_fields(tmp_path):
    report = harness.diagnose(torch.utils.data.DataLoader(torch.arange(64.0), 4), torch.sum, 2, 0)
    report.save_trace(tmp_path / "trace.json")
    tuning = Tuning([SettingsTrial(Settings(0))], Settings(1), None, "", "", [])
    for name, now in (
        ("timing.json", harness.benchmark(range(9), 3, 0).to_dict()),
        ("diagnosis.json", report.to_dict()),
        ("trace.json", json.loads((tmp_path / "trace.json").read_text())),
        ("tuning.json", tuning.to_dict() | {"recommended": None}),
    ):
        assert fields(old(name)) <= fields(now)
        assert now.get("otherData", now)["version"] == 1
