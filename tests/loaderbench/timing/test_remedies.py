"""Each remedy is followed in a small training loop, and changes what it says that it changes."""

import zlib
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

import harness
from loaderbench.timing import remedies
from loaderbench.timing.remedies import Effect, Remedy, combined

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|pin_memory)")
PIXELS = np.random.default_rng(0).integers(256, size=(16, 6), dtype=np.uint8)
PACKED = [zlib.compress(row.tobytes()) for row in PIXELS]
LENGTHS = PIXELS[:, 0].tolist()


def scaled(index):
    return PIXELS[index] / np.float32(255)


def decoded(index):
    return np.frombuffer(zlib.decompress(PACKED[index]), np.uint8).copy()


def noise(index):
    return torch.rand(np.shape(index))


class Items:
    """An item is its index, its values, and a random number that stands for augmentation."""

    def __init__(self, values=scaled, draw=noise):
        self.values, self.draw = values, draw

    def __len__(self):
        return len(PIXELS)

    def __getitem__(self, index):
        return torch.as_tensor(index), self.values(index), self.draw(index)


class Stream(IterableDataset):
    def __init__(self, sharded=True, order=lambda: range(16)):
        self.sharded, self.order = sharded, order

    def __iter__(self):
        worker = get_worker_info() if self.sharded else None
        order = list(self.order())
        return map(Items().__getitem__, order[worker.id :: worker.num_workers] if worker else order)


class OneShard(Stream):
    def __iter__(self):
        return map(Items().__getitem__, range(0 if get_worker_info().id else 16))


def tokenising(items):
    return torch.utils.data.default_collate([(i, scaled(text), r) for i, text, r in items])


def train(shuffle, data=None, make=DataLoader, step=None, after_epoch=None, **options):
    """The batches of two epochs, each with a draw of the step's, as dropout makes."""
    torch.manual_seed(0)
    data = Items() if data is None else data
    is_ordered = isinstance(data, IterableDataset) or "sampler" in options
    loader, seen = make(data, batch_size=4, shuffle=shuffle and not is_ordered, **options), []
    for epoch in range(2):
        for batch in loader:
            indices, values, drawn = step(*batch) if step else batch
            seen.append((indices.clone(), values.clone(), torch.cat([drawn, torch.rand(1)])))
        if after_epoch:
            after_epoch(loader, epoch)
    return [torch.cat(part) for part in zip(*seen, strict=True)]


def effect_of(before, after):
    """Each is a function that gives the options for `train`."""
    old, new = (train(True, **options()) for options in (before, after))
    if torch.equal(old[0], new[0]) and torch.equal(old[2], new[2]):
        if torch.equal(old[1], new[1]):
            return Effect.NONE
        return Effect.ROUNDING if torch.allclose(old[1], new[1]) else Effect.DATA
    old, new = (train(False, **options()) for options in (before, after))
    if torch.equal(old[0], new[0]) and torch.equal(old[1], new[1]):
        return Effect.RANDOM_NUMBERS
    items = [sorted(zip(one[0].tolist(), one[1].tolist(), strict=True)) for one in (old, new)]
    return Effect.ORDER if items[0] == items[1] else Effect.DATA


def options(**given):
    return lambda: given


def values(function, **given):
    return options(data=Items(function), **given)


def by_batches(data, **given):
    return DataLoader(data, sampler=DataLoader(data, **given).batch_sampler, batch_size=None)


class ByLength:
    def __init__(self, lengths):
        self.lengths = lengths

    def __iter__(self):
        return iter(np.argsort(self.lengths()).tolist())


def own_generator(seed_anew=False, workers=2):
    generator = torch.Generator().manual_seed(0)
    data = Items(draw=lambda _: torch.rand((), generator=generator))
    init = (lambda _: generator.manual_seed(get_worker_info().seed)) if seed_anew else None
    return {"data": data, "num_workers": workers, "worker_init_fn": init}


def distributed(tells_the_epoch):
    def tell(loader, epoch):
        loader.sampler.set_epoch(epoch + 1)

    sampler = DistributedSampler(range(16), num_replicas=1, rank=0)
    return {"sampler": sampler, "after_epoch": tell if tells_the_epoch else None}


def validation(every):
    return options(after_epoch=lambda _, epoch: (epoch + 1) % every or list(DataLoader(range(4))))


def summed_by(threads):
    def total(index):
        usual = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return (torch.linspace(0, 1, 100_001) * (index + 0.1)).sum()[None]
        finally:
            torch.set_num_threads(usual)

    return values(total)


def smaller(index):
    return scaled(index).astype(np.float16).astype(np.float32)


def shrunk(rows, mode):
    return torch.nn.functional.interpolate(torch.as_tensor(rows)[:, None], 4, mode=mode)[:, 0]


def standardized(index):
    return (scaled(index) - scaled(index).mean()) / scaled(index).std()


def halved_in_place(rows):
    return lambda index: rows(index).div_(2).clone()


def grown_each_epoch(**given):
    data = Items()
    return {"data": data, "after_epoch": lambda *_: setattr(data, "values", standardized), **given}


def staged(index):
    with harness.stage("suspect"):
        return scaled(index)


PLAIN, WORKERS = options(), options(num_workers=2)
PREPARED = values(np.stack([scaled(n) for n in range(16)]).__getitem__)
FOLLOWED = {
    "PREPARE_SAMPLER": (
        options(sampler=ByLength(lambda: [row[0] for row in PIXELS])),
        options(sampler=ByLength(lambda: LENGTHS)),
    ),
    "PREPARE_ITEMS": (PLAIN, PREPARED),
    "CACHE": (PLAIN, lambda: {"data": Items(harness.cached(scaled))}),
    "SPLIT_OFF": (values(decoded), lambda: {"data": Items(harness.cached(decoded))}),
    "TOKENISE_ONCE": (
        values(lambda index: index, collate_fn=tokenising),
        PLAIN,
    ),
    "MORE_SHARDS": (options(data=OneShard(), num_workers=2), options(data=Stream(), num_workers=2)),
    "PREPARE_EPOCHS": (
        options(data=Stream(order=lambda: np.argsort(LENGTHS))),
        options(data=Stream(order=cache(lambda: np.argsort(LENGTHS)))),
    ),
    "READ_LESS": (values(decoded), values(cache(decoded))),
    "DECODE_LESS": (PLAIN, values(smaller)),
    "TRANSFORM_BATCHES": (
        values(lambda index: shrunk(scaled([index]), "area")[0]),
        options(step=lambda indices, rows, drawn: (indices, shrunk(rows, "linear"), drawn)),
    ),
    "SMALL_DTYPE": (PLAIN, values(PIXELS.__getitem__, step=lambda i, x, r: (i, x / 255, r))),
    "REUSE_MEMORY": (WORKERS, options(num_workers=2, make=harness.DataLoader)),
    "FEW_TENSORS": (PLAIN, values(lambda index: torch.from_numpy(scaled(index)))),
    "ADD_TIMERS": (PLAIN, values(staged)),
    "MOVE_TO_WORKERS": (
        options(data=Items(draw=float), step=lambda i, x, _: (i, x, torch.rand(4))),
        WORKERS,
    ),
    "FETCH_BATCHES": (
        options(data=Items(draw=lambda index: torch.rand(2, *np.shape(index))[1])),
        options(data=Items(draw=lambda index: torch.rand(2, *np.shape(index))[1]), make=by_batches),
    ),
    "MORE_WORKERS": (PLAIN, WORKERS),
    "MORE_STREAM_WORKERS": (options(data=Stream()), options(data=Stream(), num_workers=2)),
    "FEWER_WORKERS": (options(data=Stream(), num_workers=2), options(data=Stream(), num_workers=1)),
    "USE_THREADS": (
        WORKERS,
        options(make=harness.ThreadedDataLoader, num_workers=2, thread_safe=True),
    ),
    "OTHER_PREFETCH": (WORKERS, options(num_workers=2, prefetch_factor=1)),
    "KEEP_WORKERS": (WORKERS, options(num_workers=2, persistent_workers=True)),
    "SHARD_STREAM": (
        options(data=Stream(sharded=False), num_workers=2),
        options(data=Stream(), num_workers=2),
    ),
    "SEED_WORKERS": (own_generator, partial(own_generator, seed_anew=True)),
    "SET_EPOCH": (partial(distributed, False), partial(distributed, True)),
    "HOLD_IN_ARRAYS": (values([scaled(n) for n in range(16)].__getitem__), PREPARED),
    "BALANCE_RANKS": (options(sampler=range(16)), options(sampler=ByLength(lambda: LENGTHS))),
    "VALIDATE_LESS": (validation(every=1), validation(every=2)),
}
# How these round depends on the processor.
MAY_ROUND = {"ONE_THREAD": (summed_by(2), summed_by(1)), "MORE_CORES": (summed_by(1), summed_by(2))}
# These take a GPU, another machine, several ranks, new Pythons or experanto.
NEED_MORE = {"PIN", "DO_NOT_PIN", "MORE_MEMORY", "EXCHANGE_LESS", "SPAWN", "CACHE_DATA"}
# These only leave out work that neither the loader nor a generator takes part in.
BESIDE_THE_DATA = {"END_THREADS", "LET_GO", "LOG_LESS", "SAVE_LESS"}


def test_a_new_remedy_has_to_be_followed_here():
    names = {name for name, value in vars(remedies).items() if isinstance(value, Remedy)}
    assert names == {*FOLLOWED, *MAY_ROUND, *NEED_MORE, *BESIDE_THE_DATA}


@pytest.mark.parametrize("name", FOLLOWED)
def test_following_a_remedy_has_the_effect_that_it_states(name):
    assert effect_of(*FOLLOWED[name]) == getattr(remedies, name).effect


@pytest.mark.parametrize("name", MAY_ROUND)
def test_other_threads_change_no_more_than_the_rounding(name):
    assert effect_of(*MAY_ROUND[name]) in (Effect.NONE, getattr(remedies, name).effect)


@pytest.mark.parametrize(
    "name, warning, before, after",
    [
        ("FETCH_BATCHES", "a mean", values(standardized), values(standardized, make=by_batches)),
        (
            "READ_LESS",
            "in place",
            lambda: {"data": Items(halved_in_place(lambda n: torch.tensor(scaled(n))))},
            lambda: {"data": Items(halved_in_place(cache(lambda n: torch.tensor(scaled(n)))))},
        ),
        (
            "KEEP_WORKERS",
            "changes the dataset",
            partial(grown_each_epoch, num_workers=1),
            partial(grown_each_epoch, num_workers=1, persistent_workers=True),
        ),
        (
            "MORE_STREAM_WORKERS",
            "drop_last",
            options(data=Stream(order=lambda: range(12)), drop_last=True),
            options(data=Stream(order=lambda: range(12)), drop_last=True, num_workers=2),
        ),
    ],
)
def test_a_remedy_names_the_case_in_which_it_would_change_the_data(name, warning, before, after):
    assert effect_of(before, after) == Effect.DATA
    assert warning in getattr(remedies, name).only_if


def test_a_diagnosis_gives_the_condition_and_the_effect(fake_clock):
    data = torch.utils.data.TensorDataset(torch.ones(4096, 3))
    report = harness.diagnose(DataLoader(data, 256), n_batches=8, n_warmup=1)
    assert "__getitem__" in report.remedy
    assert Effect.RANDOM_NUMBERS.value in report.to_dict()["remedy"]


def test_a_combination_has_every_condition_and_the_strongest_effect():
    both = combined("Do both", remedies.MORE_WORKERS, remedies.OTHER_PREFETCH)
    assert remedies.MORE_WORKERS.only_if in str(both)
    assert remedies.OTHER_PREFETCH.only_if in str(both)
    assert both.effect == Effect.RANDOM_NUMBERS
