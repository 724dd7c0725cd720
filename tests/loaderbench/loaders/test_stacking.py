"""A worker stacks an item as soon as it is loaded, but only if the dataset cannot change it."""

import functools
import weakref

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import data

import harness

SHAPE = 96, 128


class Keeping:
    """Keeps a way to each item's tensor, and changes that tensor when the next is loaded."""

    def __init__(self, give_and_keep, reach):
        self.give_and_keep, self.reach, self.kept = give_and_keep, reach, None

    def __len__(self):
        return 3

    def __getitem__(self, index):
        if index:
            self.reach(self.kept)[0] += 10
        item, self.kept = self.give_and_keep(torch.full(SHAPE, float(index)))
        return item


def both(value):
    return value, value


def itself(kept):
    return kept


WAYS = {
    "the tensor": (both, itself),
    "its base": (lambda x: (x[:], x), itself),
    "a view": (lambda x: (x, x[:]), itself),
    "a detached tensor": (lambda x: (x, x.detach()), itself),
    "its storage": (lambda x: (x, x.untyped_storage()), lambda kept: torch.empty(0).set_(kept)),
    "a view in NumPy": (lambda x: (x, x.numpy()), itself),
    "a DLPack tensor": (lambda x: (x, torch.from_dlpack(x)), itself),
    "a weak reference": (lambda x: (x, weakref.ref(x)), lambda kept: kept()),
    "the array": (lambda x: both(np.array(x.numpy())), itself),
    "an array's view": (lambda x: (a := np.array(x.numpy()), a[:]), itself),
    "an array's base": (lambda x: ((a := np.array(x.numpy()))[:], a), itself),
    "the array under it": (lambda x: (torch.from_numpy(a := np.array(x.numpy())), a), itself),
    "the dict": (lambda x: both({"x": x}), lambda kept: kept["x"]),
    "an inner tuple": (lambda x: ([inner := (x, 1)], inner), lambda kept: kept[0]),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_item_that_changes_before_its_batch_is_full_is_stacked_as_torch_does(way):
    ours, torchs = (
        list(kind(Keeping(*WAYS[way]), 3, num_workers=1))
        for kind in (harness.DataLoader, data.DataLoader)
    )
    torch.testing.assert_close(ours, torchs, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["the array", "an array's view", "an array's base"])
def test_an_array_that_changes_before_its_batch_is_full_is_stacked_as_numpy_does(way):
    ours, torchs = (
        list(kind(Keeping(*WAYS[way]), 3, num_workers=1, collate_fn=np.stack))
        for kind in (harness.DataLoader, data.DataLoader)
    )
    np.testing.assert_array_equal(ours, torchs)


class Arrays:
    """Gives a new array for each recipe, which is the arguments of `np.full` but for the value."""

    def __init__(self, recipes):
        self.recipes = recipes

    def __len__(self):
        return len(self.recipes)

    def __getitem__(self, index):
        shape, *more = self.recipes[index]
        return np.full(shape, index, *more)


def test_np_stack_gives_torchs_arrays_and_errors_whatever_the_items():
    plain = SHAPE, "f4"
    odd = [(SHAPE, kind) for kind in ("f4", "f8", "q", "l", "g", ">f4", "U1", "O", "m8[s]")]
    odd += [(SHAPE, "f4", "F"), ((1, 12288), "f4", "F"), ((1, 128), "f4"), ((128, 128), "f4")]
    pairs = [pair for one in odd for pair in [(one, one), (plain, one), (one, plain)]]
    dataset = Arrays([*(recipe for pair in pairs for recipe in pair), plain])

    def outcomes(kind):
        batches = iter(kind(dataset, 2, num_workers=1, collate_fn=np.stack))
        found = []
        for _ in range(len(batches)):
            try:
                x = next(batches)
                found.append((type(x), x.dtype, x.shape, x.strides, x.flags.writeable, x.tolist()))
            except (TypeError, ValueError) as error:
                found.append(str(error).splitlines()[-1])
        batches._shutdown_workers()
        return found

    assert outcomes(harness.DataLoader) == outcomes(data.DataLoader)


def test_np_stack_is_not_called_for_plain_arrays_unless_it_is_patched(monkeypatch):
    def first(collate):
        loader = harness.DataLoader(Arrays([(SHAPE,)] * 2), 2, num_workers=1, collate_fn=collate)
        return next(iter(loader))[:, 0, 0].tolist()

    stack = np.stack
    with monkeypatch.context() as patch:
        patch.setitem(stack.__wrapped__.__globals__, "asanyarray", None)  # which it would need
        assert first(stack) == [0, 1]
    monkeypatch.setattr(np, "stack", functools.wraps(stack)(lambda items: stack(items) + 5))
    assert first(np.stack) == [5, 6]


class Counting:
    """Says how many of its earlier items are still in memory."""

    def __init__(self):
        self.earlier = []

    def __len__(self):
        return 4

    def __getitem__(self, index):
        alive = sum(not storage.expired() for storage in self.earlier)
        clip = torch.full(SHAPE, float(index))
        self.earlier.append(StorageWeakRef(clip.untyped_storage()))
        return {"clip": clip.T}, alive


@pytest.mark.parametrize("dataset", [Counting(), data.Subset(Counting(), range(4))])
def test_a_worker_holds_one_item_at_a_time(dataset):
    [(batch, alive)] = harness.DataLoader(dataset, 4, num_workers=1)
    assert batch["clip"].mean((1, 2)).tolist() == [0, 1, 2, 3]
    assert alive.tolist() == [0, 0, 0, 0]


def test_a_dataset_that_reads_in_bulk_still_does():
    class Bulk(Counting):
        def __getitems__(self, indices):
            return [-index for index in indices]

    [batch] = harness.DataLoader(data.Subset(Bulk(), [1, 3]), 2, num_workers=1)
    assert batch.tolist() == [-1, -3]
