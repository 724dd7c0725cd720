import subprocess

import pytest

from loaderbench import git
from loaderbench.project.library import CHOICE, ChosenLibrary, chosen


def test_use_chooses_a_clone_adds_packages_and_goes_back(loaderbench, home, clone):
    assert "bundled" in loaderbench("use").stdout
    assert loaderbench("use", f"{clone}/", "--with", "Ein_Ops==0.8").returncode == 0
    assert loaderbench("use", "--with", "six").returncode == 0
    assert chosen().clone == clone
    assert chosen().pins == ChosenLibrary().pins | {"ein-ops": "0.8", "six": ""}
    assert loaderbench("use", "--bundled").returncode == 0
    assert chosen() == ChosenLibrary()


def test_a_bare_clone_with_another_default_branch_works(loaderbench, home, clone, tmp_path):
    subprocess.run(["git", "-C", clone, "branch", "-m", "trunk"], check=True)
    subprocess.run(["git", "clone", "-q", "--bare", clone, tmp_path / "bare.git"], check=True)
    assert loaderbench("use", tmp_path / "bare.git").returncode == 0
    assert git.branch(chosen().clone) == "trunk"


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["nowhere"], "there is no folder"),
        (["my clone/refanto"], "not a git repository"),
        (["empty"], "has no folder experanto"),
        (["my clone", "--bundled"], "not both"),
        (["my clone", "--with", "--index-url=x"], "NAME==VERSION"),
    ],
)
def test_a_bad_choice_is_explained_and_the_old_one_kept(loaderbench, home, clone, arguments, cause):
    subprocess.run(["git", "init", "-q", clone.parent / "empty"], check=True)
    ChosenLibrary(clone).save(home)
    done = loaderbench("use", *arguments, cwd=clone.parent)
    assert done.returncode == 2
    assert cause in done.stderr
    assert chosen().clone == clone


def test_a_damaged_choice_names_the_remedy(loaderbench, home):
    (home / CHOICE).write_text('{"version": 1, "pa')
    assert "loaderbench use PATH" in loaderbench("use").stderr
    assert loaderbench("use", "--bundled").returncode == 0


def test_only_experanto_at_the_standard_size_enters_the_record(home, clone, monkeypatch):
    experanto = ChosenLibrary(clone, "experanto")
    others = [experanto.results()]
    monkeypatch.setenv("LOADERBENCH_SIZE", "standard")
    others += [
        experanto.results("quick"),
        ChosenLibrary().results(),
        ChosenLibrary(clone).results(),
    ]
    assert experanto.results() == home / "results"
    assert len(set(others)) == 4
    assert all(home / ".asv" in path.parents for path in others)
