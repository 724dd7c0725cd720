"""A benchmark's version, after real edits to a copy of the source."""

import shutil
import subprocess
import sys

import pytest

from harness.folders import SUITE

VERSIONS = """
from benchmarks import decoding, interpolators
print(interpolators.Screen().version, decoding.ControlChunk().version)
"""


@pytest.fixture
def changed_by(tmp_path, monkeypatch):
    """Whether an edit changes the versions of a screen benchmark and of a decoding benchmark."""
    for package in ("harness", "benchmarks"):
        shutil.copytree(SUITE / package, tmp_path / package, ignore=lambda *_: ["__pycache__"])

    def versions():
        return subprocess.check_output([sys.executable, "-Bc", VERSIONS], cwd=tmp_path).split()

    def edit(file=None, old="", new="", size="standard"):
        monkeypatch.setenv("LOADERBENCH_SIZE", "standard")
        before = versions()
        if file:
            text = (tmp_path / file).read_text()
            assert old in text
            (tmp_path / file).write_text(text.replace(old, new))
        monkeypatch.setenv("LOADERBENCH_SIZE", size)
        return [a != b for a, b in zip(before, versions(), strict=True)]

    return edit


@pytest.mark.parametrize(
    "edit",
    [
        ("harness/workloads/interpolators.py", "Chunks at 30 Hz", "Queries at 30 Hz"),
        ("harness/workloads/interpolators.py", "slack", "room"),
        ("harness/workloads/interpolators.py", "    factor = ", "    # Why.\n\n    factor = "),
        ("harness/workloads/decoding.py", "cannot read H.264", "has no H.264"),
        ("harness/synthetic/recordings.py", "videos=60", "videos=61"),
        ("benchmarks/interpolators.py", '"same_size", "quarter"', '"same_size"'),
    ],
)
def test_a_cosmetic_or_unrelated_edit_keeps_the_history(changed_by, edit):
    assert changed_by(*edit) == [False, False]


def test_an_edit_to_one_workload_changes_its_version_alone(changed_by):
    edit = "harness/workloads/interpolators.py", "default_rng(0)", "default_rng(1)"
    assert changed_by(*edit) == [True, False]


def test_other_data_changes_the_version(changed_by):
    assert changed_by("harness/synthetic/frames.py", "travel = 48", "travel = 32") == [True, True]
    assert changed_by(size="smoke") == [True, True]
