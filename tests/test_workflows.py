"""The workflows' own shell steps, run as GitHub runs them, against a local bare repository."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from loaderbench.project.git import git

ROOT = Path(__file__).parents[1]
WORKFLOWS = {
    file.stem: yaml.safe_load(file.read_text()) for file in ROOT.glob(".github/workflows/*.yml")
}
JOBS = {name: job for each in WORKFLOWS.values() for name, job in each["jobs"].items()}
SETUP = yaml.safe_load((ROOT / ".github/actions/setup/action.yml").read_text())["runs"]
SPIKES = "interpolators.Spikes"  # in the second of two shards
GH = """#!/bin/sh
echo "$1 $2" >>gh.log
case "$1 $2" in
    "issue list") cat open-issue 2>/dev/null || true ;;
    "issue create") echo 7 >open-issue ;;
esac
"""


@pytest.fixture
def step(tmp_path, home):
    """Runs a named step in a folder. The test gives what GitHub's expressions would."""
    programs = tmp_path / "bin"
    programs.mkdir()
    launcher = f'#!/bin/sh\nexec "{sys.executable}" -m loaderbench "$@"\n'
    for name, text in (("gh", GH), ("loaderbench", launcher)):
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)

    def run(job, name, folder, status=0, **given):
        [found] = [each for each in job["steps"] if each.get("name") == name]
        declared = found.get("env", {})
        assert {name for name, value in declared.items() if "${{" in value} <= given.keys()
        environment = os.environ | WORKFLOWS["nightly"]["env"] | declared | given
        environment |= {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "RESULTS": "stored/owner/library",
            "GITHUB_STEP_SUMMARY": str(folder / "job-summary.md"),
        }
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", found["run"]]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr

    return run


def test_actionlint_finds_nothing(program):
    files = list(ROOT.glob(".github/workflows/*.yml"))
    done = subprocess.run([program("actionlint"), *files], cwd=ROOT, capture_output=True, text=True)
    assert (len(files), done.returncode) == (3, 0), done.stdout + done.stderr


def test_no_expression_reaches_a_shell_line_and_no_secret_or_library_is_named():
    for job in [*JOBS.values(), SETUP]:
        assert not any("${{" in each.get("run", "") for each in job["steps"])
    text = yaml.dump([WORKFLOWS, SETUP])
    assert "secrets" not in text and "experanto" not in text


def test_jobs_that_run_foreign_code_can_write_nothing():
    for workflow, job in (("nightly", "measure"), ("pull-request", "compare"), ("tests", "tests")):
        granted = JOBS[job].get("permissions", WORKFLOWS[workflow]["permissions"])
        assert granted == {"contents": "read"}
        checkouts = [
            s for s in JOBS[job]["steps"] if s.get("uses", "").startswith("actions/checko")
        ]
        assert {each["with"]["persist-credentials"] for each in checkouts} == {False}


def test_shards_are_merged_kept_in_git_published_and_found_the_next_night(
    step, tmp_path, clone, commit
):
    suite, origin = tmp_path / "suite", tmp_path / "origin.git"
    shutil.copytree(ROOT / ".github", suite / ".github")
    git(suite, "init", "--quiet")
    commit(suite)
    git(tmp_path, "clone", "--quiet", "--bare", "suite", origin.name)

    def runner(name):
        git(tmp_path, "clone", "--quiet", origin.name, name)
        git(tmp_path / name, "clone", "--quiet", "--depth=1", clone.as_uri(), "library")
        step(SETUP, "Choose the library", tmp_path / name)
        return tmp_path / name

    def measure(name, shard):
        folder = runner(name)
        step(JOBS["measure"], "Check out the results", folder)
        step(JOBS["measure"], "Measure", folder, SHARD=shard, BENCH=SPIKES, BUDGET="600")
        assert (folder / "shard/status").read_text() == "0\n"
        return folder

    shards = [measure(f"measure-{index}", f"{index}/2") for index in (1, 2)]
    summaries = [(folder / "job-summary.md").read_text() for folder in shards]
    assert "Commits measured: 0" in summaries[0] and "Commits measured: 1" in summaries[1]
    folder = runner("publish")
    for each in shards:
        shutil.copytree(each / "shard", folder / "shards" / each.name)
    step(JOBS["publish"], "Keep the results", folder)
    step(JOBS["publish"], "Build the dashboard", folder)
    assert SPIKES in (folder / "site/results.csv").read_text()
    kept = git(origin, "ls-tree", "-r", "--name-only", "benchmark-results").split()
    assert all(name.startswith("owner/library/") and ".lock" not in name for name in kept)
    assert "Nothing new" in (measure("next-night", "2/2") / "job-summary.md").read_text()


def test_one_issue_is_opened_then_updated_and_only_for_an_alarm(step, tmp_path):
    def night(status):
        (tmp_path / "shards/1").mkdir(parents=True, exist_ok=True)
        (tmp_path / "shards/1/status").write_text(f"{status}\n")
        (tmp_path / "shards/1/summary.md").write_text("$(touch ran) slower")
        (tmp_path / "gh.log").write_text("")
        given = {"GH_TOKEN": "", "GH_REPO": "owner/suite", "RUN": "this run"}
        step(JOBS["publish"], "Open or update the issue", tmp_path, **given)
        last = "Fail if a shard could not measure"
        step(JOBS["publish"], last, tmp_path, status=int(status == 2), MEASURED="success")
        return (tmp_path / "gh.log").read_text().splitlines()

    assert night(0) == night(2) == []
    assert night(1) == ["issue list", "label create", "issue create"]
    assert night(1) == ["issue list", "issue comment"]
    assert (tmp_path / "issue.md").read_text() == "$(touch ran) slower\nFound by this run\n"
    assert not (tmp_path / "ran").exists()


def test_a_pull_request_that_breaks_a_case_fails_with_the_comparison_in_its_summary(
    step, tmp_path, clone, commit
):
    job = JOBS["compare"]
    step(job, "Refuse other events", tmp_path, GITHUB_EVENT_NAME="pull_request")
    step(job, "Refuse other events", tmp_path, status=1, GITHUB_EVENT_NAME="pull_request_target")
    (clone / "refanto/resize.py").write_text("raise ValueError('broken by the change')")
    commit(clone)
    git(tmp_path, "clone", "--quiet", "--depth=2", clone.as_uri(), "library")
    step(SETUP, "Choose the library", tmp_path)
    step(job, "Compare", tmp_path, status=1, BENCH=SPIKES, BUDGET="30", ALLOW="yes")
    assert "broken by the change" in (tmp_path / "job-summary.md").read_text()
