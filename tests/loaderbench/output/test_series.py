"""Whether a series repeats a known one, as `--tune` asks."""

import numpy as np
import pytest
import torch

from loaderbench.output.outputs import Output
from loaderbench.output.series import ExpectedSeries, fingerprint


def read(values):
    return [fingerprint(Output.of(value)) for value in values]


def expecting(first, second=None, ordered=True):
    return ExpectedSeries(read(first), read(second or first), ordered)


def ragged(middle):
    rows = np.empty(2, object)
    rows[:] = np.zeros(2000), np.zeros(3000)
    rows[0][1000] = middle
    return rows


class Hidden:
    def __init__(self, value):
        self._value = value


@pytest.mark.parametrize(
    "old, new",
    [
        (np.float32(1), np.nextafter(np.float32(1), np.float32(2))),
        (torch.ones(4), torch.ones(2, 2)),
        (torch.ones(4), torch.ones(4).double()),
        ({"a": 1}, {"a": 1, "b": 2}),
        (Hidden(1), Hidden(2)),
        (ragged(0), ragged(1)),
    ],
)
@pytest.mark.parametrize("ordered", [True, False])
def test_the_least_change_counts(old, new, ordered):
    expected = expecting([old], ordered=ordered)
    assert expected.matches(read([old]))
    assert not expected.matches(read([new]))


def test_order_counts_unless_the_series_has_none():
    assert not expecting([1, 2, 2]).matches(read([2, 1, 2]))
    assert expecting([1, 2, 2], ordered=False).matches(read([2, 1, 2]))


@pytest.mark.parametrize("other", [[1, 1, 2], [1, 2], [1, 2, 2, 2]])
def test_in_any_order_each_output_must_come_as_often(other):
    assert not expecting([1, 2, 2], ordered=False).matches(read(other))


def test_in_any_order_the_parts_of_an_output_stay_together():
    expected = expecting([(1, "a"), (2, "b")], ordered=False)
    assert not expected.matches(read([(1, "b"), (2, "a")]))


def test_a_random_part_must_keep_its_shape_and_its_type():
    expected = expecting([(7, np.zeros(3))], [(7, np.ones(3))])
    assert expected.is_partly_random
    assert expected.matches(read([(7, np.full(3, 2.0))]))
    assert not expected.matches(read([(7, np.ones(4))]))
    assert not expected.matches(read([(7, np.ones(3, "f"))]))
    assert not expected.matches(read([(8, np.ones(3))]))


def test_outputs_that_differ_only_at_random_are_duplicates():
    assert expecting([0.1, 0.2], [0.3, 0.4], ordered=False).has_duplicates
    assert not expecting([0.1, 0.2], ordered=False).has_duplicates
