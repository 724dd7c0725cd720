import numpy as np
import pytest

from loaderbench.gate.instruments.outputs import difference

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
