"""The workflows' own shell steps, run as GitHub runs them, against a local bare repository."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from loaderbench.gate.verdicts.accepting import accepts
from loaderbench.git import git
from loaderbench.project import packages
from loaderbench.project.library import CHOICE, chosen
from tests.support.history import forked, without_torch  # noqa: F401

ROOT = Path(__file__).parents[1]
WORKFLOWS = {
    file.stem: yaml.safe_load(file.read_text()) for file in ROOT.glob(".github/workflows/*.yml")
}
JOBS = {name: job for each in WORKFLOWS.values() for name, job in each["jobs"].items()}
SETUP = yaml.safe_load((ROOT / ".github/actions/setup/action.yml").read_text())["runs"]
SPIKES = "interpolators.Spikes"  # in the second of two shards
COMPARE_WITH_PROGRESS = f"""
from loaderbench.project.library import chosen
with chosen().gate(print) as gate:
    print("reached:", gate.compare("HEAD", None, gate.cases([{SPIKES!r}])).cases[0].reached)
"""
GH = """#!/bin/sh
echo "$1 $2" >>gh.log
case "$1 $2" in
    "issue list") cat open-issue 2>/dev/null || true ;;
    "issue create") [ ! -e refuse ] && echo 7 | tee open-issue ;;
    "issue comment") cat "$5" >>comments ;;
esac
"""


pytestmark = pytest.mark.usefixtures("without_torch")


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
        given = {"ASV_CONFIG": "", "OWN": "", "TESTS": ""} | given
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
    assert "secrets" not in text
    assert "experanto" not in text


def test_the_key_of_the_packages_follows_the_pins_and_what_is_added_to_them():
    steps = {each.get("name"): each for each in SETUP["steps"]}
    key = steps["Restore the packages"]["with"]["key"]
    assert Path(packages.__file__).relative_to(ROOT).as_posix() in key
    assert CHOICE in key
    assert [*steps].index("Add packages") < [*steps].index("Restore the packages")


def test_jobs_that_run_foreign_code_can_write_nothing():
    for workflow, job in (("nightly", "measure"), ("pull-request", "compare"), ("tests", "tests")):
        granted = JOBS[job].get("permissions", WORKFLOWS[workflow]["permissions"])
        assert granted == {"contents": "read"}
        checkouts = [
            s for s in JOBS[job]["steps"] if s.get("uses", "").startswith("actions/checko")
        ]
        assert {each["with"]["persist-credentials"] for each in checkouts} == {False}


@pytest.mark.slow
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
        assert (folder / f"shards/{shard[0]}/status").read_text() == "0\n"
        step(JOBS["measure"], "Fail if it could not measure", folder)
        return folder

    shards = [measure(f"measure-{index}", f"{index}/2") for index in (1, 2)]
    summaries = [(folder / "job-summary.md").read_text() for folder in shards]
    assert "Commits measured: 0" in summaries[0]
    assert "Commits measured: 1" in summaries[1]
    folder = runner("publish")
    for each in shards:
        shutil.copytree(each / "shards", folder / "shards", dirs_exist_ok=True)
    again = runner("re-run")
    shutil.copytree(folder / "shards", again / "shards")
    for each in folder, again:
        git(each, "fetch", "--quiet")
        step(JOBS["publish"], "Check out the results", each)
        step(JOBS["publish"], "Keep the results", each)
    step(JOBS["publish"], "Build the dashboard", folder)
    assert SPIKES in (folder / "site/results.csv").read_text()
    kept = git(origin, "ls-tree", "-r", "--name-only", "benchmark-results").split()
    assert all(name.startswith("owner/library/") and ".lock" not in name for name in kept)
    assert "Nothing new" in (measure("next-night", "2/2") / "job-summary.md").read_text()


def test_each_alarm_reaches_one_issue_once_even_after_a_failure(step, tmp_path):
    def night(status, run, fails=0):
        (tmp_path / "shards/1").mkdir(parents=True, exist_ok=True)
        (tmp_path / "shards/1/status").write_text(f"{status}\n")
        (tmp_path / "shards/1/summary.md").write_text("$(touch ran) slower")
        (tmp_path / "gh.log").write_text("")
        given = {"GH_TOKEN": "", "GH_REPO": "owner/suite", "RUN": run}
        step(JOBS["publish"], "Open or update the issue", tmp_path, fails, **given)
        step(JOBS["measure"], "Fail if it could not measure", tmp_path, status=int(status == 2))
        return (tmp_path / "gh.log").read_text().splitlines()

    assert night(0, "a") == night(2, "b") == []
    (tmp_path / "refuse").touch()
    opening = night(1, "c", fails=1)
    (tmp_path / "refuse").unlink()
    assert night(0, "d") == opening == ["issue list", "label create", "issue create"]
    assert night(1, "e") == ["issue list", "issue comment"]
    assert night(1, "e") == []
    assert (tmp_path / "comments").read_text() == "$(touch ran) slower\nFound by e\n"
    assert not (tmp_path / "ran").exists()
    [issue] = [each for each in JOBS["publish"]["steps"] if each.get("id") == "issue"]
    assert issue["continue-on-error"]


def test_a_pull_request_that_breaks_a_case_fails_until_it_has_a_label(
    step, tmp_path, clone, commit
):
    job = JOBS["compare"]
    step(job, "Refuse other events", tmp_path, GITHUB_EVENT_NAME="pull_request")
    step(job, "Refuse other events", tmp_path, status=1, GITHUB_EVENT_NAME="pull_request_target")
    (clone / "refanto/resize.py").write_text("raise ValueError('broken by the change')")
    commit(clone)
    git(tmp_path, "clone", "--quiet", "--depth=2", clone.as_uri(), "library")
    step(SETUP, "Choose the library", tmp_path)
    given = {"BENCH": SPIKES, "BUDGET": "", "THRESHOLD": "5%", "ALLOW": "yes", "STRICT": ""}
    others = '["do not accept-failure", "accept-failure:Screen", "accept-me"]'
    step(job, "Compare", tmp_path, status=1, LABELS=others, **given)
    first = (tmp_path / "job-summary.md").read_text().splitlines()[0]
    assert first.startswith("**Do not merge")
    assert "broken by the change" in first
    step(job, "Compare", tmp_path, LABELS='[\n  "bug",\n  "accept-failure:Spikes"\n]', **given)


def test_a_harmless_pull_request_is_green_and_gets_the_packages_it_declares(
    step, tmp_path, clone, commit, home
):
    (clone / "pyproject.toml").write_text('[project]\ndependencies = ["a @ file:///a"]\n')
    commit(clone)
    git(tmp_path, "clone", "--quiet", "--depth=2", clone.as_uri(), "library")
    step(SETUP, "Choose the library", tmp_path)
    given = {"BENCH": SPIKES, "BUDGET": "", "THRESHOLD": "2%", "ALLOW": "", "LABELS": "[]"}
    step(JOBS["compare"], "Compare", tmp_path, STRICT="", **given)
    step(JOBS["compare"], "Compare", tmp_path, status=2, STRICT="yes", **given)
    assert (tmp_path / "job-summary.md").read_text().startswith("**Not verified")
    (tmp_path / "library/pyproject.toml").write_text(
        '[project]\ndependencies = ["Pandas>=2", "numpy==1.0", "opencv-python", "a @ file:///a"]\n'
        '[project.optional-dependencies]\ndocs = ["sphinx"]\n'
    )
    step(SETUP, "Add packages", tmp_path, DECLARED="yes", PACKAGES="einops==0.8.1  jaxtyping")
    assert chosen().added == ("einops==0.8.1", "jaxtyping", "pandas")


def test_a_push_leaves_the_evidence_that_a_pull_request_needs_of_its_base(
    step, tmp_path, clone, commit
):
    with (clone / "refanto/resize.py").open("a") as file:
        file.write(f"NEVER_EXAMINED = {str(tmp_path)!r}\n")
    commit(clone)
    git(tmp_path, "clone", "--quiet", clone.as_uri(), "library")
    step(SETUP, "Choose the library", tmp_path)
    step(JOBS["compare"], "Examine the new base", tmp_path, BENCH=SPIKES)
    (tmp_path / "library/refanto/unused.py").write_text("VALUE = 1\n")
    # As on a runner, the second process shares nothing with the first but the cache.
    done = forked("-c", COMPARE_WITH_PROGRESS)
    assert done.stdout.endswith("reached: False\n"), done.stdout + done.stderr
    assert "Checking" not in done.stdout
    steps = {each.get("name"): each.get("with") for each in JOBS["compare"]["steps"]}
    saved, restored = steps["Save its evidence"], steps["Restore the base's evidence"]
    assert saved["path"] == restored["path"] == "~/.cache/loaderbench/evidence"
    assert saved["key"].startswith(restored["restore-keys"])


def test_a_project_is_judged_by_its_own_suite(step, tmp_path, commit):
    files = {
        "bench/asv.conf.json": '{"version": 1, "repo": ".."}',
        "bench/benchmarks/__init__.py": "import shapes\ndef track_sides(): return shapes.SIDES",
    }
    git(tmp_path, "init", "--quiet", "library")
    (tmp_path / "library/bench/benchmarks").mkdir(parents=True)
    for sides in 4, 5:
        for name, text in (files | {"shapes.py": f"SIDES = {sides}"}).items():
            (tmp_path / "library" / name).write_text(text)
        commit(tmp_path / "library")
    given = {
        "BENCH": "",
        "BUDGET": "",
        "THRESHOLD": "2%",
        "ALLOW": "",
        "STRICT": "",
        "LABELS": "[]",
    }
    step(
        JOBS["compare"],
        "Compare",
        tmp_path,
        1,
        ASV_CONFIG="bench/asv.conf.json",
        OWN="yes",
        **given,
    )
    assert "track_sides` changes its output" in (tmp_path / "job-summary.md").read_text()


def test_a_project_is_judged_by_its_tests_and_the_label_that_it_is_given_fits(
    step, tmp_path, commit
):
    name = "test_that_a_shape_has_any_sides_at_all_whatever_it_is"
    test = f"import shapes\ndef {name}(): shapes.sides()"
    git(tmp_path, "init", "--quiet", "library")
    (tmp_path / "pyproject.toml").write_text('[tool.pytest.ini_options]\naddopts = "--unknown"')
    (tmp_path / "library/test_shapes.py").write_text(test)
    for sides in 4, 5:
        (tmp_path / "library/shapes.py").write_text(f"def sides(): return {sides}")
        commit(tmp_path / "library")
    given = {"BENCH": "", "BUDGET": "", "THRESHOLD": "2%", "ALLOW": "", "STRICT": "", "OWN": "yes"}
    step(JOBS["compare"], "Compare", tmp_path, 1, LABELS="[]", **given)
    [label] = re.findall("`(accept-.*?)`", (tmp_path / "job-summary.md").read_text())
    assert len(label) <= 50
    assert accepts(label.removeprefix("accept-"), "output", f"test_shapes.py::{name}")
    assert not accepts(label.removeprefix("accept-"), "output", "test_shapes.py::test_other")


@pytest.mark.parametrize(
    "file, text, is_found",
    [
        ("data/.gitattributes", "*.npy filter=lfs", True),
        (".gitmodules", '[submodule "data"]', True),
        (".gitattributes", "*.py text", False),
    ],
)
def test_the_base_is_checked_out_too_if_it_has_submodules_or_files_in_lfs(
    step, tmp_path, commit, file, text, is_found
):
    library, output = tmp_path / "library", tmp_path / "output"
    git(tmp_path, "init", "--quiet", "library")
    (library / "data").mkdir()
    (library / file).write_text(text)
    base = commit(library)
    (library / file).unlink()
    commit(library)
    output.touch()
    name = "Look for submodules and files in LFS"
    step(JOBS["compare"], name, tmp_path, GITHUB_OUTPUT=str(output))
    assert output.read_text() == (f"base={base}\n" if is_found else "")
