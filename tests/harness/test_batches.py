"""Everything that walks a batch finds the same tensors in it."""

from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch

from harness import batches
from harness.loaders.buffers import Assembly, Buffers
from harness.loaders.transfer import on_device

SHAPE = 4, 4096  # large enough for the threaded loader to place it
Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True, slots=True)
class Record:
    x: object
    y: object


PICKLABLE = Record, Pair, dict, OrderedDict, UserDict


@pytest.fixture(params=[*PICKLABLE, MappingProxyType])
def make(request):
    """Makes a container of ones, with another inside it that holds twos and a word."""

    def container(**fields):
        kind = request.param
        return kind(**fields) if kind in (Record, Pair) else kind(fields)

    def make(inner=2.0):
        return container(x=torch.ones(SHAPE), y=container(x=torch.full(SHAPE, inner), y="word"))

    return make


def tensors(batch):
    return [leaf for _, leaf in batches.leaves(batch) if torch.is_tensor(leaf)]


def test_sizes_and_outputs_count_every_tensor(make):
    assert [tensor.mean() for tensor in tensors(make())] == [1, 2]
    assert batches.size_of(make(), 4) == (4, 2 * 4 * 4096 * 4)
    assert [array.shape for array in batches.arrays(make()).values()] == [SHAPE, SHAPE, ()]


def test_a_digest_depends_on_the_innermost_tensor(make):
    assert batches.digest(make()) == batches.digest(make()) != batches.digest(make(inner=3.0))


def moved(batch):
    return next(on_device([batch], torch.device("meta")))


def placed(batch):
    return Assembly(Buffers(pin=False), 1).place(0, batch)


@pytest.mark.parametrize("change", [moved, placed, batches.pinned])
def test_a_change_reaches_every_tensor_and_keeps_the_containers(make, change, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)  # pinning needs CUDA
    batch = make()
    before, changed = tensors(batch), change(batch)
    assert type(changed) is type(batch)
    assert dict(batches.leaves(changed)).keys() == dict(batches.leaves(batch)).keys()
    for old, kept, new in zip(before, tensors(batch), tensors(changed), strict=True):
        assert kept is old and new is not old and new.shape == SHAPE
