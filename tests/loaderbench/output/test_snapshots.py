"""Values are read as their users see them, both by snapshots and as the output of a check."""

import array
import datetime
import io
import pickle
import re
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr

from loaderbench.output import outputs
from loaderbench.output.mismatches import Judging
from loaderbench.output.outputs import Output
from loaderbench.output.snapshots import Camera


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def with_units(units):
    table = UserDict(height=[1.0, 2.0])
    table.units = units
    return table


def frame(values=(1.0, 2.0), **more):
    return pd.DataFrame({"name": ["a", "b"], "total": values}, **more)


def grid(x=(0, 1), **more):
    return xr.DataArray([1.0, 2.0], coords={"x": list(x)}, dims="x", **more)


def times(zone):
    return pd.Series(pd.date_range("2020", periods=2, tz="UTC").tz_convert(zone))


def camera(**options):
    return Camera(lambda kind: kind is Thing, ["/tmp/one/side"], **options)


def mismatches(old, new):
    return [
        *Judging().mismatches(*(pickle.loads(camera().take(x).content) for x in (old, new)), "it")
    ]


DIFFERENT = [
    (Thing(buffer=bytearray(b"ab")), Thing(buffer=bytearray(b"ac"))),
    (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)),
    (f"starts at {hex(48)}", f"starts at {hex(24)}"),
    (with_units("m"), with_units("km")),
    (pd.DataFrame([[1, 2]], columns=["a", "b"]), pd.DataFrame([[1, 2]], columns=["b", "a"])),
    (frame(), frame(index=[1, 2])),
    (frame(), frame(np.float32([1, 2]))),
    (frame([1, 2**60]), frame([1, 2**60 + 1])),
    (frame(pd.array([1, None], "Int64")), frame(pd.array([1, 0], "Int64"))),
    (frame(pd.Categorical(["x", "y"])), frame(pd.Categorical(["x", "y"], ordered=True))),
    (frame(["x", "y"]), frame(["x", "z"])),
    (pd.Series([1.0], name="a"), pd.Series([1.0], name="b")),
    (pd.MultiIndex.from_tuples([(1, "a")]), pd.MultiIndex.from_tuples([(1, "b")])),
    (times("UTC"), times("Europe/Paris")),
    (grid(), grid(x=(1, 2))),
    (grid(), grid(attrs={"units": "m"})),
    (grid().to_dataset(name="a"), grid().to_dataset(name="b")),
    (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[0, 0])),
    (sp.eye(10**6, format="csr"), 2 * sp.eye(10**6, format="csr")),
    (sp.csr_array([[0, 1]]), sp.csr_array([[1, 0]])),
    (datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)),
    (Fraction(1, 3), Fraction(1, 4)),
    (namedtuple("Pair", "x y")(1, 2), namedtuple("Pair", "y x")(1, 2)),
    ({np.int64(1): 2}, {np.int64(2): 2}),
    ({1, 2}, {1, 3}),
    ([], None),
    ([], {}),
    (1, 1.0),
    (10**30, 10**30 + 1),
    (list(range(99)), list(range(98))),
    (Thing(size=1), Thing(size=2)),
]  # fmt: skip
SAME = [
    (frame([(0.1 + 0.2) + 0.3, 1.0]), frame([0.1 + (0.2 + 0.3), 1.0])),
    (frame(), frame(index=np.arange(2))),
    (grid(), grid() * (1 + 2e-16)),
    (np.ma.array([1.0, 2.0], mask=[0, 1]), np.ma.array([1.0, 9.0], mask=[0, 1])),
    (sp.coo_array(([1, 2], ([0, 1], [0, 1]))), sp.coo_array(([2, 1], ([1, 0], [1, 0])))),
    ({"a": 1, "b": 2}, defaultdict(int, b=2, a=1)),
    ([1, 2], (1, 2)),
    ([1, 2], deque([1, 2])),
    (np.arange(6).reshape(2, 3), np.asfortranarray(np.arange(6).reshape(2, 3))),
    (float("nan"), np.float64("nan")),
    ("<object object at 0x7f37dfde2af0>", "<object object at 0x7f5087bd2ba0>"),
    (Thing(size=1), Thing(size=1, colour=2, _cache=3)),
]


@pytest.mark.parametrize("old, new", DIFFERENT)
def test_what_a_user_can_tell_apart_differs(old, new):
    assert "public" in {one.kind for one in mismatches(old, new)}
    assert camera(hashes=True).take(old).content != camera(hashes=True).take(new).content
    assert outputs.between(Output.of(old), Output.of(new))


@pytest.mark.parametrize("old, new", SAME)
def test_all_else_is_the_same(old, new):
    assert mismatches(old, new) == []
    assert outputs.between(Output.of(old), Output.of(new)) == ""


def test_private_state_is_hidden():
    assert [one.kind for one in mismatches(Thing(_size=1), Thing(_size=2))] == ["hidden"]


def test_nothing_lazy_is_computed_and_no_iterator_is_consumed():
    class Unread(xr.backends.BackendArray):
        shape, dtype = (10**6, 10**6), np.dtype(float)

        def __getitem__(self, key):
            pytest.fail("it was loaded")

    lazy = xr.Variable(("x", "y"), xr.core.indexing.LazilyIndexedArray(Unread()))
    numbers = (number for number in range(3))
    assert camera().take([lazy, numbers]).is_pending
    assert [*numbers] == [0, 1, 2]
    assert Output.of(lazy).arrays["output['shape'][0]"] == 10**6


def test_objects_may_hold_each_other():
    def ring(size):
        one = Thing(size=size)
        one.next = Thing(next=one)
        return one

    assert [one.place for one in mismatches(ring(1), ring(2))] == ["it.size"]


@pytest.mark.parametrize(
    "value",
    [
        *(bytearray(), bytearray(b"a"), memoryview(b"a"), b"", 1j, range(2), slice(2), ...),
        *(NotImplemented, {1}, frozenset({1}), {1: 2}.keys(), iter([1]), type(None), bytearray),
        *(array.array("b", [1]), re.compile("a"), re.match("a", "a"), io.BytesIO(b"a"), object()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_of_python_itself_can_be_compared(value):
    [only] = mismatches([value, 1], [value, 2])
    assert only.place == "it[1]"
