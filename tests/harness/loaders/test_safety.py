"""Datasets that threads would spoil load as with torch. Others keep their threads."""

import io
import random
import tarfile
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from numpy.random import seed as seed_numpy
from torch.utils.data import DataLoader, Dataset, Subset, get_worker_info

from harness import ThreadedDataLoader
from harness.loaders import epoch

COUNT = 48


class Made(Dataset):
    def __init__(self, item):
        self.item, self.buffer, self.lock = item, np.zeros(8), threading.Lock()
        self.own, self.legacy = np.random.default_rng(0), np.random.RandomState(0)
        self.file, self.calls = io.BytesIO(bytes(range(256))), 0
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for index in range(COUNT):
                (member := tarfile.TarInfo(str(index))).size = 1
                archive.addfile(member, io.BytesIO(bytes([index])))
        self.archive = tarfile.TarFile(fileobj=io.BytesIO(packed.getvalue()))
        self.archive.getmembers()

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.item(self, index)


def seeded(seed, draw):
    def item(_, index):
        number = np.random.randint(2**31)
        return [(seed(number), draw())[1] for _ in ("image", "mask")]

    return item


def restored(get, put, draw):
    def item(_, index):
        state, image = get(), draw()
        put(state)
        return image, draw()

    return item


def forked(_, index):
    with torch.random.fork_rng():
        image = torch.rand(1)
    return image, torch.rand(1)


def scratch(self, index):
    self.buffer[:] = index
    return self.buffer * 2


def locked(self, index):
    with self.lock:
        return scratch(self, index) + np.random.rand()


def counted(self, index):
    self.calls += 1
    return index, self.calls


SEEDING = {
    "random": seeded(random.seed, random.random),
    "numpy": seeded(lambda number: np.random.seed(number), np.random.rand),
    "torch": seeded(torch.default_generator.manual_seed, lambda: torch.rand(1)),
    "random's state": restored(random.getstate, random.setstate, random.random),
    "numpy's state": restored(
        np.random.get_state, lambda s: np.random.set_state(s), np.random.rand
    ),
    "torch's state": restored(torch.get_rng_state, torch.set_rng_state, lambda: torch.rand(1)),
    "fork_rng": forked,
    "by an imported name": lambda _, index: seed_numpy(index) or np.random.rand(),
    "its own": lambda self, index: self.legacy.seed(index) or self.legacy.rand(),
    "now and then": lambda _, index: (index % 2 and random.seed(index), random.random())[1],
}
SHARING = {
    "a buffer": scratch,
    "a buffer, with noise": lambda self, index: scratch(self, index) + self.own.random(),
    "a buffer, beside unseeded noise": lambda self, i: (scratch(self, i), random.Random().random()),
    "a file, in one line": lambda self, index: (self.file.seek(index), self.file.read(1)[0])[1],
    "an archive": lambda self, index: self.archive.extractfile(str(index)).read()[0],
}
HARMLESS = {
    "augmented": lambda _, index: torch.rand(1) + np.random.rand() + random.random(),
    "its own generator": lambda self, index: self.own.random(),
    "a generator for each item": lambda _, index: random.Random(index).random(),
    "an unseeded coin": lambda _, index: (index, random.Random().random() < 0.5),
    "its worker's number": lambda _, index: (index, get_worker_info().id),
    "a lock": locked,
    "a counter": counted,
}


def load(kind, item, batch_size=4, **more):
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    loader = kind(Subset(Made(item), range(COUNT)), batch_size, shuffle=True, **more)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        # The trainer draws too, as dropout does.
        batches = [(batch, torch.rand(1)) for _ in range(2) for batch in loader]
    return batches, [str(warning.message) for warning in said]


@pytest.mark.parametrize("more", [{}, {"timeout": 60}], ids=["inline", "on a thread"])
@pytest.mark.parametrize("name", [*SEEDING, *SHARING])
def test_an_unsafe_dataset_gives_torchs_batches_and_one_warning(name, more):
    item = (SEEDING | SHARING)[name]
    ours, [warning] = load(ThreadedDataLoader, item, num_workers=3, oversubscribe=True, **more)
    torchs, _ = load(DataLoader, item)
    if "unseeded" in name:
        ours, torchs = ([batch[0] for batch, _ in each] for each in (ours, torchs))
    torch.testing.assert_close(ours, torchs, rtol=0, atol=0)
    assert ("seeds or restores" if name in SEEDING else "dataset_factory") in warning


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_dataset_draws_no_warning(name):
    assert not load(ThreadedDataLoader, HARMLESS[name], num_workers=2, oversubscribe=True)[1]


def test_an_item_that_is_the_buffer_itself_is_not_overwritten_by_the_next():
    def item(self, index):
        self.buffer[:] = index
        return self.buffer

    with pytest.warns(UserWarning, match="one buffer"):
        seen = [int(batch[0]) for batch in ThreadedDataLoader(Made(item), None, num_workers=1)]
    assert seen == list(range(COUNT))


def test_a_collate_function_that_seeds_is_found_too():
    def collate(items):
        random.seed(items[0])
        return random.random()

    with pytest.warns(UserWarning, match="seeds"):
        ours = list(ThreadedDataLoader(range(20), 2, collate_fn=collate))
    assert ours == list(DataLoader(range(20), 2, collate_fn=collate))


def test_a_dataset_that_becomes_unsafe_is_found_in_that_epoch():
    loader = ThreadedDataLoader(dataset := Made(HARMLESS["augmented"]), 4)
    list(loader)
    dataset.item = SEEDING["random"]
    with pytest.warns(UserWarning, match="seeds"):
        assert all(torch.equal(image, mask) for image, mask in loader)


def test_the_check_loads_few_items_again_and_leaves_no_patch():
    dataset, seed = Made(lambda self, index: counted(self, index)[0]), np.random.seed
    list(ThreadedDataLoader(dataset, 4))
    assert COUNT <= dataset.calls <= COUNT + 8 and np.random.seed is seed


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


@pytest.mark.parametrize(("pause", "told"), [(0, 1), (0.01, 0)])
def test_the_gil_is_named_once_and_never_for_items_that_wait(pause, told, monkeypatch):
    def item(_, index):
        return (pause and time.sleep(pause)) or sum(range(30_000)) + index

    monkeypatch.setattr(epoch, "_GIL_WORK", 0)
    monkeypatch.setattr(epoch, "holds_gil", lambda *_: True)
    _, said = load(ThreadedDataLoader, item, num_workers=2, oversubscribe=True)
    assert sum("GIL" in text for text in said) == told
