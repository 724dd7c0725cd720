"""Iterable datasets yield what they do under torch's workers."""

import threading
import time
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from harness import ThreadedDataLoader


class Stream(IterableDataset):
    def __init__(self, loop):
        self.loop, self.start, self.order = loop, 0, np.arange(23)
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return self.loop(self, *part())


def part():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def unsharded(self, number, count):
    return iter(range(self.start, 11))


def uneven(self, number, count):
    for item in range(3 + 7 * number):
        time.sleep(0.001)
        yield 100 * part()[0] + item


def shuffled_in_place(self, number, count):
    self.generator.shuffle(self.order)
    yield from self.order[number::count]


def dealt_by_chance(self, number, count):
    np.random.seed(0)
    yield from (item for item in range(40) if np.random.randint(count) == number)


def from_its_start(number):
    get_worker_info().dataset.start = 3 * number


@pytest.mark.parametrize("loop", [unsharded, uneven, shuffled_in_place, dealt_by_chance])
@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": 4},
        {"batch_size": None, "num_workers": 2, "timeout": 60},
        {"batch_size": 3, "num_workers": 3, "drop_last": True, "worker_init_fn": from_its_start},
    ],
)
def test_the_batches_are_torchs(loop, arguments):
    def epochs(kind):
        loader = kind(Stream(loop), **arguments)
        return [[torch.as_tensor(batch).tolist() for batch in loader] for _ in range(2)]

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ours = epochs(ThreadedDataLoader)
    assert len(said) == (loop is dealt_by_chance)
    with warnings.catch_warnings(action="ignore"):  # of more workers than cores
        assert ours == epochs(DataLoader)


def test_a_stream_is_read_ahead_and_loses_nothing_to_an_error_in_collating():
    def loop(self, number, count):
        for item in range(10):
            time.sleep(0.002)
            yield item, threading.current_thread().name

    def collate(items):
        return 1 / (items[0][0] - 4) and items

    batches = iter(ThreadedDataLoader(Stream(loop), 2, collate_fn=collate))
    assert next(batches)[0][0] == 0 and next(batches)[0] == (2, "loader-0")
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [batch[0][0] for batch in batches] == [6, 8]


def test_a_stream_that_cannot_be_copied_is_refused_for_several_workers():
    class Closing(Stream):
        def __del__(self):
            pass

    with pytest.raises(ValueError, match="num_workers=1"):
        iter(ThreadedDataLoader(Closing(unsharded), num_workers=2))
