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


TWO_CLASSES = """
class Interpolator:
    @staticmethod
    def create(root, **options):
        return globals()[root](**options)

class Sequence(Interpolator):
    def __init__(self, keep_nans=True, **ignored):
        self.keep_nans = keep_nans

class Shifted(Sequence):
    def __init__(self, **options):
        super().__init__(**options)

class Spikes(Interpolator):
    def __init__(self, smoothing_sigma=0):
        self.width = 2.0 * smoothing_sigma
"""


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
    with pytest.raises(Skip, match="cache_data"):
        era(interpolators=TWO_CLASSES).interpolator("Sequence", cache_data=True)


@pytest.mark.parametrize(
    ("kind", "option"),
    [("Sequence", "new"), ("Sequence", "smoothing_sigma"), ("Spikes", "keep_nans")],
)
@pytest.mark.parametrize("value", [2.0, False])
def test_an_option_that_the_class_ignores_or_refuses_is_skipped(era, kind, option, value):
    with pytest.raises(Skip, match=f"{kind} has no option {option}"):
        era(interpolators=TWO_CLASSES).interpolator(kind, **{option: value})


def test_an_inherited_option_is_passed_on_even_if_it_is_false(era):
    device = era(interpolators=TWO_CLASSES).interpolator("Shifted", keep_nans=False)
    assert device.keep_nans is False


def test_a_type_error_with_an_option_that_the_class_has_is_no_skip(era):
    with pytest.raises(TypeError, match="unsupported operand"):
        era(interpolators=TWO_CLASSES).interpolator("Spikes", smoothing_sigma=None)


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
