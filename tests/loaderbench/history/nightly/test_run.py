"""Nights in a row, with real asv, git and paired comparisons."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest
from filelock import FileLock

from loaderbench.git import git
from loaderbench.history import entries
from loaderbench.history.nightly import run as runs
from loaderbench.history.store import RESULT_FILES, Store
from loaderbench.project.library import choose
from scripts.nightly_kills import is_alive

INTERVALS = "interpolators.TimeInterval.time_interpolate(False)"
SPIKES = "interpolators.Spikes.time_interpolate"
ONE_CASE = "--bench", r"TimeInterval.*\(False"
# More of the same work, so that the ratio does not move with the machine's speed.
SLOW = """
import time
_quick = TimeIntervalInterpolator.interpolate
TimeIntervalInterpolator.interpolate = lambda *a, **k: [_quick(*a, **k) for _ in range(20)][0]
"""


@pytest.fixture
def results(home, clone, without_torch):
    choose(clone).save(home)
    return home / "history"


@pytest.fixture
def night(loaderbench, home, results):
    def run(*args, status=0, **options):
        done = loaderbench("nightly", *args, "--results", results, **options)
        assert done.returncode == status, done.stdout + done.stderr
        assert (home / ".asv/html/nightly.md").read_text().strip() == done.stdout.strip()
        return json.loads((home / ".asv/html/nightly.json").read_text())

    return run


@pytest.fixture
def append(clone, commit):
    def run(text, file="refanto/interpolators.py"):
        with (clone / file).open("a") as source:
            source.write(text)
        return commit(clone)

    return run


def wait_until(condition, seconds=60):
    """Wait for what another process does. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def have_ended(processes):
    return not any(map(is_alive, processes))


def measured(results):
    return {result.commit_hash for _, result in Store(results).results()}


@pytest.mark.slow
def test_a_slowdown_alarms_once_at_its_commit_even_after_a_force_push(
    night, append, clone, commit, results
):
    first = git(clone, "rev-parse", "HEAD")
    summary = night("--budget", 0.01, *ONE_CASE)
    assert summary["measured"] == [first]
    assert summary["commits_left"] > 0

    docs, slow, later = append("Words\n", "README.md"), append(SLOW), append("# a comment\n")
    summary = night(f"{first}..", *ONE_CASE, status=1)
    assert summary["measured"] == [later, slow]
    assert measured(results) == {first, slow, later}
    [alarm] = summary["alarms"]
    assert (alarm["base"], alarm["head"], alarm["case"]) == (first, slow, INTERVALS)
    assert alarm["kind"] == "slower"
    assert alarm["ratio"] > 2
    assert [c.passed_over for c in Store(results).read(entries.Commit) if c.hash == docs] == [True]
    confirmed = {(c.base, c.head) for c in Store(results).read(entries.Confirmation)}
    assert (first, slow) in confirmed
    assert summary["history"] == {"slower": 1}
    assert summary["statuses"] == ["standing"]
    assert [step["ratio"] for step in summary["steps"]] == [alarm["ratio"]]

    git(clone, "reset", "--soft", first)
    squashed = commit(clone, "The same, squashed")
    git(clone, "reflog", "expire", "--expire=now", "--all")
    git(clone, "gc", "--quiet", "--prune=now")
    summary = night(f"{first}..", *ONE_CASE)
    assert summary["measured"] == [squashed]
    assert not summary["alarms"]
    assert [known["head"] for known in summary["known"]] == [squashed]


@pytest.mark.slow
def test_a_case_that_stops_is_breakage_and_other_hardware_gets_its_own_series(
    night, clone, commit, results, monkeypatch
):
    monkeypatch.setenv("LOADERBENCH_MACHINE", "runner")
    arguments = "HEAD^!", "--bench", SPIKES
    night(*arguments)
    machine = results / "runner/machine.json"
    machine.write_text(json.dumps(json.loads(machine.read_text()) | {"cpu": "an older one"}))
    before = {file: file.read_bytes() for file in (results / "runner").iterdir()}

    source = clone / "refanto/interpolators.py"
    source.write_text(source.read_text().replace("SpikeInterpolator", "Renamed"))
    renamed = commit(clone)
    summary = night(*arguments, status=1)
    [alarm] = summary["alarms"]
    assert (alarm["head"], alarm["case"], alarm["kind"]) == (renamed, SPIKES, "stopped")
    assert "SpikeInterpolator" in alarm["reason"]
    assert summary["machine"].startswith("runner-")
    assert before == {file: file.read_bytes() for file in (results / "runner").iterdir()}

    summary = night(*arguments)
    assert not summary["measured"]
    assert len(summary["known"]) == 1


@pytest.mark.slow
def test_commits_before_the_oldest_supported_one_are_measured_only_on_request(
    clone, results, monkeypatch
):
    head, parent = git(clone, "rev-list", "-2", "HEAD").split()
    monkeypatch.setattr(runs, "OLDEST_SUPPORTED", head)
    request = partial(runs.NightlyRequest, choose(clone), results, patterns=[SPIKES])
    assert runs.nightly(request(), print, print, publish=print) == 0
    assert measured(results) == {head}

    runs.nightly(
        request(revisions="HEAD~2..", every_commit=True, budget=0.01), print, print, publish=print
    )
    assert measured(results) == {head, parent}


@pytest.mark.slow
def test_a_new_shallow_clone_each_night_is_compared_with_the_last(
    night, append, clone, home, results
):
    def clone_anew():
        shutil.rmtree(shallow, ignore_errors=True)
        git(home, "clone", "--quiet", "--depth=1", clone.as_uri(), str(shallow))
        choose(shallow).save(home)

    shallow, first = home / "shallow", git(clone, "rev-parse", "HEAD")
    clone_anew()
    night(*ONE_CASE)
    slow = append(SLOW)
    clone_anew()
    [alarm] = night(*ONE_CASE, status=1)["alarms"]
    assert (alarm["base"], alarm["head"]) == (first, slow)
    assert [commit.hash for commit in Store(results).read(entries.Commit)] == [first, slow]


@pytest.mark.slow
def test_the_next_run_carries_on_after_a_kill_a_full_disk_and_damage(night, clone, results):
    arguments = "HEAD~2..", *ONE_CASE
    command = [sys.executable, "-m", "loaderbench", "nightly", *arguments, "--results", results]
    head, parent = git(clone, "rev-list", "-2", "HEAD").split()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        assert any(line.startswith(f"Measuring {parent[:8]}") for line in run.stderr)
        children = wait_until(psutil.Process(run.pid).children)
        os.kill(run.pid, signal.SIGKILL)
    wait_until(partial(have_ended, children))
    assert measured(results) == {head}

    def limit():  # writes past it fail, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    full = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert full.returncode == 2
    assert "Traceback" not in full.stderr
    assert measured(results) == {head}
    assert not Store(results).damaged()

    [file] = results.glob(RESULT_FILES)
    file.write_text(cut := file.read_text()[:100])
    summary = night(*arguments)
    assert measured(results) == {head, parent}
    assert file.with_suffix(".json.damaged").read_text() == cut
    assert file.name in summary["remarks"][0]


def test_a_background_run_ends_when_it_is_terminated(append, results, tmp_path):
    began = tmp_path / "began"
    append(SLOW.replace("_quick(*a, **k)", f"open({str(began)!r}, 'w') and time.sleep(600)"))
    arguments = "HEAD^!", *ONE_CASE, "--results", results
    command = [sys.executable, "-m", "loaderbench", "nightly", *arguments]
    as_a_job = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    with subprocess.Popen(command, preexec_fn=as_a_job) as run:
        wait_until(lambda: began.exists() or run.poll() is not None, 300)
        children = psutil.Process(run.pid).children(recursive=True)
        run.terminate()
        assert run.wait(45) == 128 + signal.SIGTERM  # asv's own time-out is 90 s
    wait_until(partial(have_ended, children), 30)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shard", "0/2"], "Write I/N"),
        (["--budget", "nan"], "above 0"),
        (["--bench", "("], "not a regular expression"),
        (["nothing..HEAD"], "no range of commits"),
        (["--results", "results"], "is for experanto at the standard size"),
        (["--results", "busy"], "another run is writing"),
        (["--results", "site/history", "--html", "site"], "lies in the other"),
    ],
)
def test_bad_input_is_refused_before_anything_is_measured(loaderbench, home, arguments, message):
    (home / "busy").mkdir()
    with FileLock(home / "busy/.lock"):
        done = loaderbench("nightly", *arguments, cwd=home)
    assert done.returncode == 2
    assert message in done.stderr
    assert [entry.name for entry in home.iterdir()] == ["busy"]


@pytest.mark.slow
def test_an_older_clone_and_a_new_revision_lose_nothing(night, append, clone, home, results):
    first, store = git(clone, "rev-parse", "HEAD"), Store(results)
    git(home, "clone", "--quiet", str(clone), "older")
    later = append("# a comment\n")
    assert night("HEAD^!", *ONE_CASE)["checked"] == 0
    commits = store.read(entries.Commit)
    choose(home / "older").save(home)
    night("HEAD^!", *ONE_CASE)
    assert store.read(entries.Commit) == commits
    assert measured(results) == {first, later}
    [baseline] = store.read(entries.Baseline)
    assert (baseline.commit, baseline.revision) == (later, 1)

    # A baseline of another revision is no base for a comparison.
    store.write(entries.Baseline, [replace(baseline, commit=first, revision=2)])
    choose(clone).save(home)
    assert night("HEAD^!", *ONE_CASE)["compared"] == 1  # the history's pair, which has no clock
    assert not store.read(entries.Confirmation)
    assert [(each.commit, each.revision) for each in store.read(entries.Baseline)] == [(later, 1)]
