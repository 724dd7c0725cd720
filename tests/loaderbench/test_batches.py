"""Everything that walks a batch finds the same tensors in it."""

import copy
import itertools
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch

import harness
from loaderbench import batches
from loaderbench.loaders.buffers import Assembly, Buffers
from loaderbench.loaders.transfer import on_device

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


def test_a_column_of_one_row_has_a_digest():
    assert batches.digest(torch.ones(1, 9)[:, 5]) == batches.digest(torch.ones(1))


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
        assert kept is old
        assert new is not old
        assert new.shape == SHAPE


class Node:
    def __init__(self, number):
        self.x, self.neighbours = torch.full((3,), float(number)), []


def complete_graph(count):
    nodes = [Node(number) for number in range(count)]
    for node in nodes:
        node.neighbours = [other for other in nodes if other is not node]
    return nodes


def ring(count):
    nodes = [Node(number) for number in range(count)]
    for node, following in zip(nodes, nodes[1:] + nodes[:1], strict=True):
        node.neighbours = (following,)
    return nodes[:1]


def doubling(depth):
    """It has 2 ** depth paths."""
    nodes = [Node(number) for number in range(depth)]
    for node, following in itertools.pairwise(nodes):
        node.neighbours = [following, following]
    return nodes[:1]


@pytest.mark.parametrize("make, count", [(complete_graph, 60), (ring, 20), (doubling, 20)])
def test_a_graph_is_walked_in_linear_time_and_keeps_its_shape(make, count):
    batch = make(count)
    assert batches.size_of(batch, None)[1] == count * 3 * 4
    assert len(list(batches.leaves(batch))) < count**2 + 3000
    changed = make(count)
    changed[0].neighbours[0].neighbours[0].x += 1
    assert batches.digest(batch) == batches.digest(make(count)) != batches.digest(changed)
    copied = moved(batch)
    assert [keys for keys, _ in batches.leaves(copied)] == [k for k, _ in batches.leaves(batch)]
    assert all(tensor.is_meta for tensor in tensors(copied))
    assert not any(tensor.is_meta for tensor in tensors(batch))


def test_a_long_chain_is_moved_whole():
    [node] = moved(ring(5000))
    for _ in range(5000):
        assert node.x.is_meta
        [node] = node.neighbours


def test_a_part_that_is_held_twice_equals_two_copies():
    part = {"x": [torch.ones(2)]}
    twice, copies = [part, part], [part, copy.deepcopy(part)]
    assert batches.digest(twice) == batches.digest(copies)
    assert batches.arrays(twice).keys() == batches.arrays(copies).keys()


def test_loaders_of_graphs_are_compared(fake_clock):
    def loader(count):
        return torch.utils.data.DataLoader(range(3), collate_fn=lambda _: complete_graph(count))

    assert not harness.compare(loader(9), loader(9), budget=0.1).output_changed
    assert harness.compare(loader(9), loader(8), budget=0.1).output_changed
