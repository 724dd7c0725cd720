"""A suite in a repository of its own, and a version that comes from git's tags."""

import pytest

from loaderbench.errors import UserError
from loaderbench.gate.sides import build
from loaderbench.gate.sides.read_only import Protection
from loaderbench.gate.sides.users import BenchmarkedRepository
from loaderbench.gate.suites import configuration
from loaderbench.git import git


@pytest.fixture
def repository(tmp_path, commit):
    def make(name, files):
        git(tmp_path, "init", "--quiet", name)
        for file, text in files.items():
            (tmp_path / name / file).parent.mkdir(exist_ok=True)
            (tmp_path / name / file).write_text(text)
        commit(tmp_path / name)
        return tmp_path / name

    return make


@pytest.mark.parametrize("repo", ["https://example.invalid/shapes.git", "../shapes"])
def test_a_separate_suite_finds_the_project_from_either_clone(repository, monkeypatch, repo):
    suite = repository("speed", {"asv.conf.json": f'{{"version": 1, "repo": "{repo}"}}'})
    monkeypatch.chdir(suite)
    with pytest.raises(UserError, match="Run this in the project's clone"):
        _ = configuration.find(None).clone
    project = repository("shapes", {"shapes.py": ""})
    assert configuration.find(None).clone == project
    monkeypatch.chdir(project)
    assert configuration.find(suite).clone == project


def test_versioneer_is_given_the_tag_or_the_side_says_that_there_is_none(repository):
    files = {"shapes/_version.py": 'tags = "$Format:%d$"', "shapes/__init__.py": "", "setup.py": ""}
    clone = repository("shapes", files)
    with BenchmarkedRepository(clone, Protection()).side("HEAD") as side:
        assert side.remark == build.NO_TAG
    git(clone, "tag", "v1.2rc1")
    git(clone, "tag", "deployed")
    with BenchmarkedRepository(clone, Protection()).side("HEAD") as side:
        assert (side.folder / "shapes/_version.py").read_text() == 'tags = " (tag: v1.2rc1)"'
        assert not side.remark
    assert build.version_of(clone, "HEAD") == "1.2rc1"
