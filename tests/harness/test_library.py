"""Eras are told from the code. Each test writes a small package with one era's calls."""

import sys

import pytest

from harness.library import Library, values
from loaderbench.errors import Skip, explain


@pytest.fixture
def era(tmp_path, monkeypatch):
    def write(**modules):
        (tmp_path / "era").mkdir()
        for name, source in {"__init__": "", **modules}.items():
            (tmp_path / f"era/{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return Library("era")

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] == "era"]:
        del sys.modules[name]


def creating(signature, result):
    return f"class Interpolator:\n    create = staticmethod(lambda {signature}: {result})"


def test_a_commit_without_options_runs_the_defaults_and_skips_the_rest(era):
    library = era(interpolators=creating("root", "root"))
    assert library.interpolator("x", interpolation_mode="nearest_neighbor", rescale=False) == "x"
    with pytest.raises(Skip, match="no option interpolation_mode"):
        library.interpolator("x", interpolation_mode="linear")
    with pytest.raises(Skip, match="no interpolators.SpikeInterpolator"):
        library.require("spikes")
    with pytest.raises(Skip, match="no era.datasets"):
        library.dataset("x", {"dataset": {}})


def test_a_commit_that_would_ignore_cache_data_is_skipped(era):
    library = era(interpolators=creating("root, **options", "options"))
    assert library.interpolator("x", rescale=True) == {"rescale": True}
    with pytest.raises(Skip, match="cache_data"):
        library.interpolator("x", cache_data=True)


def test_a_missing_package_is_a_failure_that_names_it(era):
    with pytest.raises(ModuleNotFoundError, match="--with absent_package"):
        era(interpolators="import absent_package.part").interpolator("x")


def test_a_broken_import_of_its_own_is_a_failure_and_no_skip(era):
    with pytest.raises(ModuleNotFoundError, match="era.renamed"):
        era(interpolators="from .renamed import x").interpolator("x")


def test_values_come_alone_or_with_their_positions():
    assert values(([1], [0])) == values([1]) == [1]


def test_a_reason_names_no_folder_of_this_machine():
    error = FileNotFoundError(2, "No such file", "/home/some one/data/00001.npy")
    assert explain(error) == "FileNotFoundError: [Errno 2] No such file: '00001.npy'"
