"""Versions and the check of revisions, after real edits to a copy of the source."""

import json
import shutil
import subprocess
import sys

import pytest

from loaderbench.folders import SUITE

VERSIONS = """
from benchmarks import decoding, interpolators
print(interpolators.Screen().version, decoding.ControlChunk().version)
"""
TWO_CASES = r"\.Screen\('none', False|ControlChunk\('npy'"
SCREEN, CHUNK = "interpolators.Screen", "decoding.ControlChunk"


class Source:
    def __init__(self, folder):
        self.folder = folder

    def edit(self, file, old, new):
        text = (self.folder / file).read_text()
        assert old in text
        (self.folder / file).write_text(text.replace(old, new))
        shutil.rmtree((self.folder / file).with_name("__pycache__"), ignore_errors=True)

    def run(self, *arguments):
        command = [sys.executable, "-B", *arguments]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def versions(self):
        return self.run("-c", VERSIONS).stdout.split()

    def check(self, *options):
        return self.run("-m", "scripts.revisions", "--bench", TWO_CASES, *options)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.delenv("LOADERBENCH_SIZE", raising=False)
    for package in ("harness", "loaderbench", "benchmarks", "reference", "scripts"):
        shutil.copytree(SUITE / package, tmp_path / package)  # with bytecode, which is quicker
    return Source(tmp_path)


def test_no_workload_changed_without_a_new_revision():
    done = Source(SUITE).run("-m", "scripts.revisions")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_recorded_results_are_of_todays_versions(source):
    stored = json.loads((SUITE / "results/benchmarks.json").read_text())
    expected = [
        stored[name]["version"] for name in (f"{SCREEN}.time_interpolate", f"{CHUNK}.time_read")
    ]
    assert source.versions() == expected


def test_cosmetic_and_unrelated_edits_keep_the_history(source):
    before = source.versions()
    source.edit("harness/workloads/data.py", "chunks at 30 Hz", "queries at 30 Hz")
    source.edit("harness/workloads/data.py", "slack", "room")
    source.edit("harness/workloads/decoding.py", "cannot read H.264", "has no H.264")
    source.edit("harness/synthetic/screens.py", "_texture", "_clouds")
    source.edit("benchmarks/interpolators.py", '"same_size", "quarter"', '"same_size"')
    assert source.versions() == before
    assert source.check().returncode == 0


OUTPUT = "harness/workloads/data.py", "default_rng(0)", "default_rng(1)"
DATA = "harness/synthetic/screens.py", "travel = 48", "travel = 32"
CONDITIONS = "loaderbench/process.py", '_THREADS": "1"', '_THREADS": "2"'
CALLS = "harness/library.py", '{"cache_data": False, ', "{"


@pytest.mark.parametrize(
    ("edits", "changed"),
    [
        ([OUTPUT, CALLS], {SCREEN: "calls, output"}),
        ([DATA, CONDITIONS], dict.fromkeys([CHUNK, SCREEN], "conditions, data, output")),
    ],
)
def test_a_change_names_the_revisions_to_raise(source, edits, changed):
    for edit in edits:
        source.edit(*edit)
    done = source.check("--record")
    assert done.returncode == 1
    assert [line for line in done.stdout.splitlines() if line.startswith("Raise")] == [
        f"Raise the revision of {name} to 2. Changed: {aspects}."
        for name, aspects in changed.items()
    ]


@pytest.mark.slow
def test_a_raised_revision_changes_that_version_alone_and_is_then_recorded(source):
    before = source.versions()
    declared = 'one video trial."""\n\n    revision = '
    source.edit("benchmarks/interpolators.py", f"{declared}1", f"{declared}2")
    source.edit("harness/workloads/data.py", "default_rng(0)", "default_rng(1)")
    assert source.versions() == ["r2-standard", before[1]]
    assert "--record" in source.check().stdout
    assert [source.check("--record").returncode, source.check().returncode] == [0, 0]


def test_each_size_has_versions_of_its_own(source, monkeypatch):
    versions = []
    for size in "smoke", "standard", "large":
        monkeypatch.setenv("LOADERBENCH_SIZE", size)
        versions += source.versions()
    assert len(set(versions)) == 6
