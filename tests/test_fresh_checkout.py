"""Plain asv on the whole suite, in a fresh copy of the repository."""

import math
import shutil
import subprocess

import pytest

from loaderbench.folders import SUITE
from loaderbench.git import git
from loaderbench.history.store import Store
from loaderbench.project.library import ChosenLibrary
from tests.support.history import asv, stored


@pytest.fixture
def checkout(tmp_path, commit, monkeypatch):
    """A fresh copy of the repository, as the current folder."""
    folder = tmp_path / "fresh checkout"
    for name in ("harness", "loaderbench", "benchmarks", "reference"):
        shutil.copytree(SUITE / name, folder / name)
    for name in ("asv.conf.json", ".gitignore", "pyproject.toml"):
        shutil.copy(SUITE / name, folder)
    subprocess.run(["git", "init", "-q", folder], check=True)
    commit(folder)
    monkeypatch.delenv("LOADERBENCH_HOME", raising=False)
    monkeypatch.setenv("LOADERBENCH_SIZE", "smoke")
    monkeypatch.chdir(folder)
    return folder


def test_every_case_gives_a_number_or_the_reason_why_not(checkout):
    assert "No problems found" in asv("check", anew=True)
    output = asv("run", "--quick", anew=True)
    head = git(ChosenLibrary().clone, "rev-parse", "HEAD")
    values = stored(checkout, head)
    reasons = Store(checkout / ".asv/results").notes(head)
    assert len(values) > 100
    assert None not in values.values()
    assert {case for case, value in values.items() if math.isnan(value)} == set(reasons)
    assert all("torchcodec" in case or "cold" in case for case in reasons)
    assert "bundled library" in output
    assert "torchcodec does not load here" in output
    assert "quick" in (checkout / ".asv/results").resolve().name
    assert git(checkout, "status", "--porcelain") == ""
