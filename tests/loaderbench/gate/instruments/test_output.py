import numpy as np
import pytest

from harness.differences import difference
from loaderbench.gate.instruments import output
from loaderbench.gate.instruments.values import as_arrays

VALUES = np.array([0, 0.1, np.nan, 250, np.inf], np.float32)


def test_rounding_is_no_difference():
    assert difference({"x": VALUES}, {"x": VALUES * np.float32(1 + 2e-7) + np.float32(1e-6)}) == ""


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"x": VALUES + np.float32(0.01)}, "3 of 5 values differ"),
        ({"x": np.nan_to_num(VALUES, posinf=np.inf)}, "1 of 5 values differ"),
        ({"x": VALUES.astype(np.float64)}, "dtype float32 became float64"),
        ({"x": VALUES[None]}, "shape (5,) became (1, 5)"),
        ({"y": VALUES}, "x is gone"),
    ],
)
def test_values_shape_and_dtype_count(changed, words):
    assert words in difference({"x": VALUES}, changed)


def test_a_large_offset_does_not_hide_a_change():
    times = 1.7e9 + np.arange(60) / 30
    assert difference({"t": times}, {"t": times + 0.01})


class Shown:
    def __init__(self, shown, **more):
        self._shown = shown
        vars(self).update(more)

    def __repr__(self):
        return f"Shown({self._shown!r}) at {id(self):#x}"


def between(old, new):
    return output.between(*(output.Output(*as_arrays(one, ["/side"])) for one in (old, new)))


@pytest.mark.parametrize(
    "old, new",
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({8, 0}, {0, 8}),
        (iter("ab"), ["a", "b"]),
        (Shown(0.1 + 0.2 + 0.3), Shown(0.3 + 0.2 + 0.1 + 1e-15)),
        (Shown(1), Shown(1, _cache={}, newly_public=2)),
        ("/side/data/a.png", "/data/a.png"),
    ],
)
def test_what_a_caller_cannot_tell_apart_is_the_same(old, new):
    assert between(old, new) == ""


@pytest.mark.parametrize(
    "old, new",
    [
        ([], None),
        ([], {}),
        ({1, 2}, {1, 3}),
        (list(range(99)), [*range(98), 0]),
        ([*"a" * 99], [*"a" * 98, "b"]),
        (b"a\0", b"a"),
        ("a\0", "a"),
        (10**30, 10**30 + 1),
        ((n for n in range(5)), (n for n in range(4))),
        (Shown(1), Shown(2)),
        (Shown(1, size=2), Shown(1, size=3)),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[0, 0])),
    ],
)
def test_any_other_value_differs(old, new):
    assert between(old, new)


def test_texts_are_shown_where_they_part():
    assert "xold' and" in between("x" * 99 + "old", "x" * 99 + "new")
