"""Splitting multi-session loaders."""

import multiprocessing

import pytest
from torch.utils.data import ConcatDataset, DataLoader

from harness import split_dataloader
from reference.refanto.utils import FastSessionDataLoader, LongCycler, MultiEpochsDataLoader

TWO = ["cpu", "cpu"]
SESSIONS = {"a": range(8), "b": range(100, 105)}
HALVES = [{"a": [0, 1, 2, 3], "b": [100, 101]}, {"a": [4, 5, 6, 7], "b": [102, 103, 104]}]


class RaisesAtTheEnd(LongCycler):
    def __iter__(self):
        yield from super().__iter__()
        raise ValueError("asked for a batch after the last")


class Joined(ConcatDataset):
    def __init__(self, datasets, session_names):
        super().__init__(datasets)
        self.session_names = session_names


class OverJoined(FastSessionDataLoader):
    """Built from one dataset that names its sessions, as experanto's concat loader is."""

    num_workers, pin_memory, drop_last, session_indices = 0, False, False, None

    def __init__(self, dataset, batch_size, seed=0, **settings):
        sessions = dict(zip(dataset.session_names, dataset.datasets, strict=True))
        super().__init__(sessions, seed, batch_size=batch_size, **settings)
        self.dataset, self.batch_size, self.seed, self.kwargs = dataset, batch_size, seed, {}


def cycler(kind=LongCycler, **settings):
    return kind(
        {k: MultiEpochsDataLoader(d, batch_size=2, **settings) for k, d in SESSIONS.items()}
    )


def seen(shard):
    batches = list(shard)
    assert len(batches) == len(shard)
    keys = {key for key, _ in batches}
    return {k: sorted({int(i) for key, b in batches if key == k for i in b}) for k in keys}


@pytest.mark.parametrize(
    "build",
    [
        lambda: cycler(shuffle=True),
        lambda: cycler(RaisesAtTheEnd),
        lambda: FastSessionDataLoader(SESSIONS, 0, batch_size=2, shuffle=True),
        lambda: OverJoined(Joined(list(SESSIONS.values()), list(SESSIONS)), 2, shuffle=True),
    ],
)
def test_each_session_is_split_across_the_devices(build):
    loader = build()
    shards = split_dataloader(loader, TWO, reshuffle=False)
    assert [shard.num_items() for shard in shards] == [6, 7]
    for _ in range(2):
        assert list(map(seen, shards)) == HALVES
    assert len({len(shard) for shard in split_dataloader(loader, TWO, "pad")}) == 1
    key, batch = next(iter(split_dataloader(loader, ["meta", "meta"])[0]))
    assert key in SESSIONS
    assert batch.is_meta


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize(
    "build",
    [
        lambda **more: LongCycler({k: DataLoader(d, 2, True, **more) for k, d in SESSIONS.items()}),
        lambda **more: FastSessionDataLoader(SESSIONS, 0, batch_size=2, shuffle=True, **more),
        lambda **more: OverJoined(Joined([*SESSIONS.values()], [*SESSIONS]), 2, shuffle=True),
    ],
)
def test_sessions_that_shuffle_are_dealt_anew_each_epoch(build, workers):
    shards = split_dataloader(build(**workers), TWO)
    epochs = [list(map(seen, shards)) for _ in range(4)]
    for first, second in epochs:
        assert sorted(first["a"] + second["a"]) == list(SESSIONS["a"])
    assert len({tuple(first["a"]) for first, _ in epochs}) > 1
    shards[0].set_epoch(1)
    assert seen(shards[0])["a"] == epochs[1][0]["a"]


def test_a_shards_workers_start_when_it_is_used_and_end_with_it():
    loader = MultiEpochsDataLoader(range(4), batch_size=2, num_workers=1)
    before = set(multiprocessing.active_children())
    shard = split_dataloader(loader, TWO)[1]
    assert set(multiprocessing.active_children()) <= before
    assert [[batch.tolist() for batch in shard] for _ in range(2)] == [[[2, 3]]] * 2
    assert len(set(multiprocessing.active_children()) - before) == 1
    del shard
    assert set(multiprocessing.active_children()) <= before
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_a_session_too_short_for_a_batch_is_left_out_with_a_warning():
    loader = LongCycler({k: DataLoader(d, 3, drop_last=True) for k, d in SESSIONS.items()})
    with pytest.warns(UserWarning, match="session 'b' is left out"):
        shards = split_dataloader(loader, TWO)
    assert list(map(seen, shards)) == [{"a": [0, 1, 2]}, {"a": [4, 5, 6], "b": [102, 103, 104]}]
