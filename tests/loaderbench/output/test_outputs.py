import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch

from loaderbench.output import outputs
from loaderbench.output.outputs import Output, Promises


class Shown:
    def __init__(self, shown, **more):
        self._shown = shown
        vars(self).update(more)

    def __repr__(self):
        return f"Shown({self._shown!r}) at {id(self):#x}"


class Bare:
    def __init__(self, value):
        self.value = value


def between(old, new):
    sent = (pickle.dumps(Output.of(one, ["/side"])) for one in (old, new))  # as forks send them
    return outputs.between(*map(pickle.loads, sent))


@pytest.mark.parametrize(
    "old, new",
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({8, 0}, {0, 8}),
        (iter("ab"), ["a", "b"]),
        (Shown(0.1 + 0.2 + 0.3), Shown(0.3 + 0.2 + 0.1 + 1e-15)),
        (Shown(1), Shown(1, _cache={}, newly_public=2)),
        ("/side/data/a.png", "/data/a.png"),
        (Promises(a=1), Promises(a=1, b=2)),
        (torch.ones(3, dtype=torch.bfloat16), torch.full([3], 1.008, dtype=torch.bfloat16)),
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
        (namedtuple("Pair", "x y")(1, 2), namedtuple("Pair", "y x")(1, 2)),
        (Shown(1, names={"a": 1, "b": 2}), Shown(1, names={"a": 1})),
        ([Bare(1), Bare(2)], [Bare(1)]),
        (torch.ones(3), np.ones(3, "f")),
        (torch.ones(3), torch.ones(3, dtype=torch.bfloat16)),
        (Promises(a=1, b=2), Promises(a=1)),
        (Shown(1, size=2), Shown(1, size=3)),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[0, 0])),
    ],
)
def test_any_other_value_differs(old, new):
    assert between(old, new)


def test_large_arrays_in_an_object_array_are_not_taken_at_their_shortened_text():
    old, new = np.empty((2, 1), object)
    old[0], new[0] = np.zeros(2000), np.eye(1, 2000, 1000)[0]
    assert outputs.hides_a_difference(Output.of(old), Output.of(new))


def test_texts_are_shown_where_they_part():
    assert "xold' became" in between("x" * 99 + "old", "x" * 99 + "new")


def test_an_error_may_be_reworded_or_get_a_narrower_class():
    def raising(kind, words):
        return Output(error=words, error_types=tuple(one.__name__ for one in kind.__mro__))

    base = raising(LookupError, "no such device")
    assert outputs.between(base, raising(KeyError, "unknown device")) == ""
    assert "raises" in outputs.between(base, raising(ValueError, "no such device"))
    assert "it returns" in outputs.between(base, Output.of(1))
