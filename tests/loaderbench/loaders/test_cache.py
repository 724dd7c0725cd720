"""`harness.cached` on functions, methods and datasets."""

import copy
import inspect
import multiprocessing
import os
import pickle
import random
import resource
import signal
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Subset

import harness
from loaderbench.batches import digest
from loaderbench.loaders.cache import CacheError, store
from loaderbench.loaders.cache.copies import as_bytes, copy_from
from loaderbench.loaders.generators import global_states, seed_globally
from loaderbench.timing.caches import cache_uses

FORK = multiprocessing.get_context("fork")


def use_of(name):
    [use] = [use for use in cache_uses() if use.name == name]
    return use


class Tagged(torch.Tensor):
    pass


TABLE, CUBE = np.arange(120.0).reshape(10, 12), torch.arange(240.0).reshape(2, 4, 5, 6)
LAYOUTS = [
    *(TABLE, TABLE.T, TABLE[2:5, 3:7], TABLE[::-1, ::-2], TABLE[:, 1], TABLE[:1], TABLE[:0]),
    *(np.broadcast_to(TABLE[0], (3, 12)), np.array(3), TABLE.astype(">i2"), np.array(["a", "bc"])),
    *(np.zeros(3, "i4,f8")[::2], np.arange(4).astype("M8[s]"), np.array([None, 1])),
    *(CUBE, CUBE.permute(2, 0, 3, 1), CUBE[:, 1:3, ::2], CUBE[0, 0, 0].expand(3, 6), CUBE[:1]),
    *(CUBE.to(memory_format=torch.channels_last), CUBE.bfloat16().mT, CUBE > 9, CUBE[0, 0, 0, 1]),
    *(
        CUBE.cfloat().conj(),
        CUBE.mT.as_subclass(Tagged),
        CUBE[:0],
        CUBE.bfloat16(),
        torch.nn.Parameter(CUBE),
    ),
]


@pytest.mark.parametrize("value", LAYOUTS, ids=range(len(LAYOUTS)))
def test_a_copy_has_the_type_the_strides_and_the_values(value):
    twin = copy_from(as_bytes(value))
    assert type(twin) is type(value)
    assert digest(twin) == digest(value)
    if torch.is_tensor(value):
        assert twin.stride() == value.stride()
    elif value.size:
        assert twin.strides == value.strides
        assert twin.flags.writeable


def test_a_view_takes_only_the_room_of_its_values():
    large = np.zeros((2000, 2000), order="F")
    assert len(as_bytes(torch.from_numpy(large)[:2, :2])) < 500
    assert copy_from(as_bytes(large[:3, ::100])).strides == (8, 24)


@pytest.mark.parametrize(
    "value", [pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}).iloc[1], Image.new("RGB", (3, 2), "red")]
)
def test_other_results_come_back_as_they_were(value):
    same = harness.cached(lambda _: value)
    for _ in range(2):
        assert type(same(0)) is type(value)
        assert np.array_equal(same(0), value)


def test_changing_a_result_in_place_is_harmless():
    rows = torch.ones(2, 3)
    row = harness.cached(lambda index: {"x": rows[index]})
    for _ in range(4):
        assert row(0)["x"].mul_(2).tolist() == [2, 2, 2]


def test_arguments_are_told_apart_by_type_and_value():
    given = [1, 1.0, True, "1", b"1", Path("1"), np.int64(1), np.int32(1), (1,), [1], {1: 1}]
    given += [torch.tensor(1), torch.tensor(2), np.ones(1), slice(1), ("1,2",), ("1", "2")]
    show = harness.cached(lambda *args, **kwargs: repr((args, kwargs)))
    for _ in range(2):
        assert [show(one) for one in given] == [repr(((one,), {})) for one in given]
        assert show(a=1) != show(b=1)


@pytest.mark.parametrize(
    "draw",
    [
        *(random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn),
        *(lambda: torch.rand(1), lambda: np.random.seed(7), lambda: torch.manual_seed(7).seed()),
    ],
)
def test_one_draw_from_a_global_generator_is_an_error_that_names_the_function(draw):
    @harness.cached
    def rarely(index):
        if index == 37:
            draw()
        return index

    for _ in range(3):  # a normal draw keeps a second number for the next
        before = global_states()
        draw()
        assert global_states() != before
        seed_globally(1)
    assert [rarely(index) for index in range(37)] == [*range(37)]
    with pytest.raises(CacheError, match="rarely cannot be cached: it draws from a global"):
        rarely(37)


def test_a_draw_of_another_thread_is_not_held_against_the_function():
    others = [threading.Thread(target=random.random)]

    @harness.cached
    def innocent(index):
        while others:
            (other := others.pop()).start()
            other.join()
        return index

    assert innocent(1) == 1


def test_a_generator_of_its_own_shows_in_the_first_hit():
    generator = np.random.default_rng(0)

    @harness.cached
    def noisy(index):
        return generator.random(3)

    noisy(5)
    with pytest.raises(CacheError, match=r"noisy .* another result .* with \(5\)"):
        noisy(5)


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: harness.cached(repr)(object()), "type object cannot be a key"),
        (lambda: harness.cached(repr)([Image.new("L", (1, 1))]), "type Image cannot be a key"),
        (lambda: harness.cached(lambda _: threading.Lock())(0), "cannot be pickled"),
        (lambda: harness.cached(lambda row: row.mul_(2))(torch.ones(2)), "changes its arguments"),
        (lambda: harness.cached(3), "a int cannot be cached"),
        (lambda: harness.cached(ChainDataset([])), "not read one item at a time"),
        (lambda: harness.cached(repr, limit="8GB"), "number of bytes"),
    ],
)
def test_what_cannot_be_cached_is_refused(attempt, message):
    with pytest.raises(CacheError, match=message):
        attempt()


@dataclass
class Scaled:
    factor: int

    def __len__(self):
        return 8

    @harness.cached
    def __getitem__(self, index):
        return index * self.factor


def in_workers(dataset):
    return list(DataLoader(dataset, None, num_workers=1))


def test_two_datasets_never_share_entries():
    first = Scaled(1)
    assert in_workers(first) == [*range(8)]
    twins = copy.copy(first), copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    for factor, twin in enumerate(twins, 2):
        twin.factor = factor
        assert in_workers(twin) == [*range(0, 8 * factor, factor)]
    for factor in range(5, 25):  # each takes the address of the one before
        assert Scaled(factor)[1] == factor
    assert [*inspect.signature(Scaled).parameters] == ["factor"]
    assert vars(first) == {"factor": 1}


def test_a_dataset_that_is_changed_between_epochs_is_an_error_at_the_next_hit():
    dataset = Scaled(1)
    for _ in range(40):
        dataset[1]
    dataset.factor = 2
    with pytest.raises(CacheError, match="Scaled.__getitem__ .* another result"):
        dataset[1]


class Late:
    def __init__(self, factor):
        self.factor = factor

    def times(self, number):
        return number * self.factor


def test_a_method_may_be_cached_after_its_objects_were_made(monkeypatch):
    two, three = Late(2), Late(3)
    monkeypatch.setattr(Late, "times", harness.cached(Late.times))
    assert [two.times(5), three.times(5), Late(4).times(5), two.times(5)] == [10, 15, 20, 10]
    assert use_of("Late.times").hits == 1


def test_all_workers_and_epochs_share_one_store():
    class Squares(list):
        def __getitem__(self, index):
            return index**2

    loader = DataLoader(harness.cached(Squares(range(20))), None, True, num_workers=2)
    for _ in range(3):
        assert sorted(loader) == [index**2 for index in range(20)]
    use = use_of("Squares")
    assert (use.misses, use.hits, use.entries) == (20, 40, 20)


def test_what_does_not_fit_is_computed_each_time_and_nothing_is_evicted():
    @harness.cached(limit=10_500)
    def limited(index):
        return bytes([index]) * 2000

    for _ in range(3):
        assert [limited(index)[0] for index in range(10)] == [*range(10)]
    use = use_of("limited")
    assert (use.entries, use.hits, use.left_out) == (5, 10, 15)
    assert 10_000 < use.size <= 10_500
    assert "no room" in str(use)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_write_that_is_cut_short_leaves_no_wrong_item(is_killed):
    block = harness.cached(lambda index: bytes([index]) * 50_000)

    def write():
        room = store.of_the_job()._words[store._END] + 75_000  # for one and a half
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        if is_killed:  # as it writes, and so holds the lock
            signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            block(0)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
        assert all(block(index) == bytes([index]) * 50_000 for index in [0, 1, 2] * 2)

    (writer := FORK.Process(target=write)).start()
    writer.join()
    assert writer.exitcode == (-signal.SIGKILL if is_killed else 0)
    assert all(block(index) == bytes([index]) * 50_000 for index in [0, 1, 2] * 2)


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, value):
        for transform in self.transforms:
            value = transform(value)
        return value


def doubled(row):
    return row * 2


def jittered(row):
    return row.add_(torch.rand(1) + random.random())


def rarely_jittered(row):
    return jittered(row) if row[0] == 6 else row


class OwnNoise:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, row):
        return row + torch.rand(1, generator=self.generator)


class Rows:
    def __init__(self, *members, item=lambda transform, row: (transform(row), 7)):
        self.transform, self.item, self.loads = Compose(*members), item, []

    def __len__(self):
        return 50

    def __getitem__(self, index):
        self.loads.append(index)
        return self.item(self.transform, torch.full((3,), float(index)))


def two_epochs(dataset, **options):
    seed_globally(0)
    loader = DataLoader(dataset, 4, shuffle=True, **options)
    return digest([*loader, *loader, torch.rand(1), random.random()])


COMPOSED = {
    "fixed, random, fixed": lambda: Rows(doubled, jittered, doubled),
    "random first": lambda: Rows(jittered, doubled),
    "random for one item": lambda: Rows(doubled, rarely_jittered, jittered),
    "a generator of its own": lambda: Rows(doubled, OwnNoise()),
    "two views": lambda: Rows(doubled, jittered, item=lambda t, x: {"b": [t(x)], "a": t(x + 1)}),
    "fixed, and used": lambda: Rows(doubled, item=lambda t, x: t(x) + 1),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_a_dataset_with_a_compose_gives_the_same_batches_and_random_numbers(name):
    dataset = COMPOSED[name]()
    cached = harness.cached(dataset)
    assert two_epochs(cached) == two_epochs(COMPOSED[name]())
    dataset.loads.clear()
    list(DataLoader(cached, 4))
    assert len(dataset.loads) < 5  # only the sample that is checked


def test_it_is_so_in_workers_and_within_torchs_wrappers():
    def make():
        return Subset(ConcatDataset([Rows(doubled, jittered), Rows(jittered)]), range(30, 70))

    assert two_epochs(harness.cached(make()), num_workers=2) == two_epochs(make(), num_workers=2)


def test_threads_that_share_a_compose_get_their_own_items():
    cached = harness.cached(Rows(doubled, jittered))
    loader = harness.ThreadedDataLoader(cached, 5, num_workers=2, thread_safe=True)
    for _ in range(2):
        noise = torch.cat([rows[:, 0] for rows, _ in loader]) - 2 * torch.arange(50)
        assert 0 < noise.min() < noise.max() < 2


def test_the_wrapper_has_the_datasets_attributes_and_leaves_its_compose_usable():
    dataset = Rows(doubled)
    cached = harness.cached(dataset)
    cached.transform = Compose(doubled, doubled, OwnNoise())
    assert 4 < cached[1][0][0] < 5
    assert 4 < dataset[1][0][0] < 5
    assert type(pickle.loads(pickle.dumps(cached.transform)).transforms) is list


@pytest.mark.parametrize(
    "item, message",
    [
        (lambda t, x: t(x) + 1, "does more with the result"),
        (lambda t, x: (x, t(x))[0], "does more with the result"),
        (lambda t, x: (y := t(x), torch.is_tensor(y)), "does more with the result"),
        (lambda t, x: t(x + random.random()), "draws from a global"),
    ],
)
def test_an_item_that_cannot_be_split_at_its_compose_is_refused(item, message):
    with pytest.raises(CacheError, match=f"Rows cannot be cached: it {message}"):
        harness.cached(Rows(doubled, jittered, item=item))[0]
