"""The one rule for the same output."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaderbench.output.differences import difference

VALUES = np.array([0, 0.1, np.nan, 250, np.inf], np.float32)
seeds, floats = st.integers(0, 2**32), st.sampled_from([np.float32, np.float64])


def differ(old, new):
    return difference({"x": np.asarray(old)}, {"x": np.asarray(new)})


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"x": VALUES + np.float32(0.01)}, "3 of 5 values differ, most at ["),
        ({"x": VALUES * np.float32([1, 1.5, 1, 1, 1])}, "1 of 5 values differ, most at [1]"),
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
    assert differ(times, times + 0.01)


def test_integers_are_exact():
    assert differ([2**60, 1], [2**60 + 1, 1])


def test_a_wider_type_is_held_to_its_own_precision():
    values = np.linspace(1, 2, 50)
    assert differ(values, values * (1 + 1e-9))
    assert not differ(values.astype("f"), (values * (1 + 2e-7)).astype("f"))


@given(seeds, floats, st.sampled_from([((64, 2), 1), ((2, 64), 0), ((8, 3, 9), 1), ((1, 2), 1)]))
def test_a_small_channel_is_not_judged_by_the_large_one_beside_it(seed, dtype, layout):
    shape, axis = layout
    values = np.random.default_rng(seed).uniform(1e5, 1e6, shape).astype(dtype)
    channel = np.moveaxis(values, axis, 0)[0]
    channel *= 1e-8
    before = values.copy()
    channel[...] = 0
    assert differ(before, values)


@given(seeds, floats)
def test_one_outlier_hides_no_change_in_the_others(seed, dtype):
    values = np.random.default_rng(seed).normal(size=200).astype(dtype)
    values[7] = 1e12
    changed = values.copy()
    changed[8] += 0.01
    assert "1 of 200 values differ, most at [8]" in differ(values, changed)


@given(seeds, floats)
def test_reordered_arithmetic_is_no_difference(seed, dtype):
    rng = np.random.default_rng(seed)
    scales = np.array([1e-3, 1, 1e4], dtype)
    a, b = rng.normal(size=(2, 200, 3)).astype(dtype) * scales
    weight = rng.random((200, 1)).astype(dtype)
    assert not differ(a * (1 - weight) + b * weight, a + (b - a) * weight)
    mean, std = a.mean(axis=0), a.std(axis=0)
    assert not differ((a - mean) / std, a / std - mean / std)
    terms = rng.normal(size=(16, 200, 3)).astype(dtype) * scales
    assert not differ(terms.sum(axis=0), terms[::-1].sum(axis=0))
