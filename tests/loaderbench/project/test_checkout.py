"""Commands in a second checkout of loaderbench run that checkout's suite."""

import shutil

import pytest

from loaderbench.cli.checkout import other_checkout
from loaderbench.folders import SUITE

BENCHMARK = """
from harness.workloads import interpolators

def time_it(value):
    pass

time_it.params = [interpolators.EDITED]
"""


@pytest.fixture
def second(tmp_path, monkeypatch):
    monkeypatch.delenv("LOADERBENCH_HOME", raising=False)
    folder = tmp_path / "second clone"
    for package in "harness", "loaderbench", "benchmarks", "reference":
        shutil.copytree(SUITE / package, folder / package)
    shutil.copy(SUITE / "asv.conf.json", folder)
    (folder / ".git").mkdir()
    return folder


def test_the_checkout_is_the_one_that_is_named_or_else_the_one_we_are_in(second, monkeypatch):
    monkeypatch.chdir(second.parent)
    assert other_checkout(["compare"]) is None
    assert other_checkout(["compare", "--suite", "second clone/asv.conf.json"]) == second
    assert other_checkout(["compare", f"--suite={second}"]) == second
    monkeypatch.chdir(second / "benchmarks")
    assert other_checkout(["compare"]) == second
    monkeypatch.setenv("LOADERBENCH_HOME", str(second.parent))  # which is no checkout
    assert other_checkout(["compare"]) == second
    monkeypatch.setenv("LOADERBENCH_HOME", str(SUITE))
    assert other_checkout(["compare"]) is None


def test_its_edited_benchmarks_and_workloads_are_used(second, loaderbench):
    (second / "benchmarks/mine.py").write_text(BENCHMARK)
    with (second / "harness/workloads/interpolators.py").open("a") as file:
        file.write("EDITED = 7\n")
    elsewhere = {"cwd": second.parent, "env": {"LOADERBENCH_HOME": str(second)}}
    assert f"benchmarks in {second / 'benchmarks'}" in loaderbench("use", **elsewhere).stdout
    listed = loaderbench("compare", "--list", "--bench", r"^mine\.", **elsewhere)
    assert "mine.time_it(7)" in listed.stdout, listed.stderr
