"""ThreadedDataLoader uses threads only where they are known to be safe, and says what it uses."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset

from harness import ThreadedDataLoader, diagnose
from loaderbench.batches import digest
from loaderbench.loaders import epoch

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:.*prefetch queue")
TENSORS = TensorDataset(torch.arange(40.0))


class LastShard:
    shard = rows = None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        shard, row = divmod(index, 5)
        if shard != self.shard:
            self.shard = shard
            os.sched_yield()  # where a second thread would find the old rows
            self.rows = range(5 * shard, 5 * shard + 5)
        return self.rows[row]


class InPlace(TensorDataset):
    def __init__(self):
        super().__init__(torch.ones(40, 3))

    def __getitem__(self, index):
        return self.tensors[0][index].div_(255)


class RareReseed(LastShard):
    def __getitem__(self, index):
        if index % 33 == 32:
            torch.manual_seed(random.randrange(2**31))
        return torch.rand(2), np.random.rand()


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(info.id, 23, info.num_workers) if info else range(23))


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("make", [LastShard, InPlace, RareReseed, Stream])
def test_an_unknown_dataset_gives_torchs_batches(make, workers):
    def epochs(kind):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        loader = kind(make(), 4, num_workers=workers)
        return [(digest(batch), torch.rand(1).item()) for _ in range(2) for batch in loader]

    assert epochs(ThreadedDataLoader) == epochs(DataLoader)


@pytest.mark.parametrize(
    "dataset, arguments, said",
    [
        (TENSORS, {}, "1 thread"),
        (Subset(data.ConcatDataset([TENSORS, TENSORS]), [1, 50]), {}, "1 thread"),
        (np.arange(9), {}, "1 thread"),
        (LastShard(), {"thread_safe": True}, "1 thread"),
        (LastShard(), {"dataset_factory": LastShard}, "1 thread"),
        (LastShard(), {}, "1 worker process, as LastShard is not known"),
        (InPlace(), {}, "1 worker process, as InPlace is not known"),
        (Subset(InPlace(), [1, 2, 3]), {}, "1 worker process"),
        (TENSORS, {"collate_fn": list}, "1 worker process, as only default_collate"),
        (TENSORS, {"batch_size": None}, "1 worker process"),
        (TENSORS, {"worker_init_fn": int, "thread_safe": True}, "process, as worker_init_fn"),
        (Stream(), {"thread_safe": True}, "1 worker process, as only processes"),
    ],
)
def test_it_says_what_it_uses(dataset, arguments, said):
    loader = ThreadedDataLoader(dataset, num_workers=1, **arguments)
    assert said in repr(loader)
    report = diagnose(loader, n_batches=2, n_warmup=0)
    assert said in " ".join(report.notes)
    assert report.settings[0].threads == (said == "1 thread")
    assert hasattr(iter(loader), "_workers") == ("process" in said)


def test_by_default_a_stream_is_read_once_and_a_dataset_has_workers():
    for arguments in {}, {"timeout": 60}:
        assert torch.cat(list(ThreadedDataLoader(Stream(), 4, **arguments))).tolist() == [
            *range(23)
        ]
    assert ThreadedDataLoader(LastShard()).num_workers > 0


def test_a_collate_function_that_is_set_later_ends_the_threads():
    loader = ThreadedDataLoader(TENSORS, 4)
    loader.collate_fn = list
    assert not loader.uses_threads


@pytest.mark.parametrize(
    ("seconds", "holds"),
    [
        ((2, 1, 1, 1, 0), True),
        ((2, 1, 1, 1.9, 0), False),  # both threads run
        ((2, 1, 1, 1, 0.9), False),  # another program has a core
        ((2, 0.1, 1, 1, 0), False),  # the consumer hardly waits
        ((2, 1, 1, 0.2, 0), False),  # the storage has become slow
    ],
)
def test_the_gil_is_told_from_other_reasons_to_wait(seconds, holds):
    assert epoch.holds_gil(*seconds) == holds


def test_the_gil_is_named_once(monkeypatch):
    monkeypatch.setattr(epoch, "_GIL_WORK", 0)
    monkeypatch.setattr(epoch, "_TINY_ITEM", 0)
    monkeypatch.setattr(epoch, "holds_gil", lambda *_: True)
    loader = ThreadedDataLoader(
        RareReseed(), 4, num_workers=2, oversubscribe=True, thread_safe=True
    )
    with pytest.warns(UserWarning, match="holds the GIL") as said:
        list(loader), list(loader)
    assert len(said) == 1
