import datetime
import json
import multiprocessing
import os
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data import DataLoader

from harness import ThreadedDataLoader, split_dataloader

TWO = ["cpu", "cpu"]
both_kinds = pytest.mark.parametrize("kind", [DataLoader, ThreadedDataLoader])


def items(loader):
    return [int(item) for batch in loader for item in batch]


class Sampled(data.Sampler):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return len(self.draw())

    def __iter__(self):
        return iter(self.draw())


@both_kinds
def test_shards_are_contiguous_and_the_last_takes_the_rest(kind):
    shards = split_dataloader(kind(range(11), 5), TWO)
    assert [items(shard) for shard in shards] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9, 10]]
    assert [(shard.num_items(), len(shard)) for shard in shards] == [(5, 1), (6, 2)]


@given(st.integers(0, 40), st.integers(2, 6), st.sampled_from(["last", "spread", "pad", "drop"]))
def test_each_remainder_keeps_its_promise(count, devices, remainder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shards = split_dataloader(DataLoader(range(count), 3), ["cpu"] * devices, remainder)
    assert any("fewer items" in str(warning.message) for warning in caught) == (count < devices)
    sizes = [shard.num_items() for shard in shards]
    assert sizes == [len(items(shard)) for shard in shards]
    assert [len(shard) for shard in shards] == [len(list(shard)) for shard in shards]
    seen = [item for shard in shards for item in items(shard)]
    if remainder == "pad":
        assert set(sizes) == {-(-count // devices)}
        assert set(seen) == set(range(count))
    elif remainder == "drop":
        assert set(sizes) == {count // devices}
        assert seen == list(range(sum(sizes)))
    else:
        assert seen == list(range(count))
        assert remainder == "last" or max(sizes) - min(sizes) <= 1


def test_one_device_gives_the_loader_itself():
    loader = DataLoader(range(3))
    assert split_dataloader(loader, ["cpu"]) == [loader]


@both_kinds
def test_batches_arrive_on_the_shards_device(kind):
    loader = kind([{"x": (torch.ones(2), 1)}] * 4, 2)
    for shard, name in zip(split_dataloader(loader, ["meta", "cpu"]), ["meta", "cpu"], strict=True):
        (batch,) = shard
        assert shard.device == batch["x"][0].device == batch["x"][1].device == torch.device(name)


@both_kinds
def test_a_shard_keeps_the_loaders_settings_and_the_loader_is_unchanged(kind):
    loader = kind(range(10), 2, num_workers=1, collate_fn=tuple, drop_last=True)
    shard = split_dataloader(loader, TWO)[1]
    assert list(shard) == [(5, 6), (7, 8)]
    assert (shard.batch_size, shard.num_workers, shard.num_items()) == (2, 1, 5)
    assert items(loader) == list(range(10))


def test_a_shard_says_how_much_is_padding():
    shard = split_dataloader(ThreadedDataLoader(range(8), 3, pad_last=True), TWO)[1]
    assert [(batch.tolist(), shard.padded) for batch in shard] == [([4, 5, 6], 0), ([7, 7, 7], 2)]


@both_kinds
@pytest.mark.parametrize("own_generator", [False, True])
def test_shuffling_stays_in_the_shard_changes_each_epoch_and_follows_the_seed(kind, own_generator):
    def epochs(seed):
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        torch.manual_seed(random.getrandbits(32) if own_generator else seed)
        loader = kind(range(40), 4, True, generator=generator)
        shard = split_dataloader(loader, TWO, reshuffle=False)[1]
        return items(shard), items(shard)

    first, second = epochs(0)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(20, 40))
    assert epochs(0) == (first, second) != epochs(1)


def test_a_loader_that_shuffles_gives_each_device_every_class():
    def shards(seed):
        torch.manual_seed(seed)
        return split_dataloader(DataLoader(range(400), 25, shuffle=True), ["cpu"] * 4)

    ours = shards(0)
    first, second = ([items(shard) for shard in ours] for _ in range(2))
    for epoch in first, second:
        assert sorted(sum(epoch, [])) == list(range(400))
        assert all({item // 100 for item in part} == {0, 1, 2, 3} for part in epoch)
    assert set(first[0]) != set(second[0])
    # Ranks that seed themselves differently get the same deal, and another run other batches.
    assert set(items(shards(1)[0])) == set(first[0])
    assert items(shards(0)[0]) == first[0] != items(shards(1)[0])


def train_on_a_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/group", timeout, world_size=2, rank=rank)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    seen = []
    for shuffle in False, True:
        shard = split_dataloader(DataLoader(range(65), 8, shuffle), TWO)[rank]
        for _ in range(2):
            seen.append([])
            for batch in shard:
                model(batch[:, None].float()).sum().backward()
                seen[-1] += batch.tolist()
    explicit = [len(shard) for shard in split_dataloader(DataLoader(range(65), 8), TWO, "last")]
    (folder / f"{rank}.json").write_text(json.dumps([seen, explicit]))
    dist.barrier()


def test_the_default_split_trains_under_distributed_data_parallel(tmp_path, python):
    code = f"""
import pathlib, runpy, torch
train = runpy.run_path({__file__!r})["train_on_a_rank"]
folder = pathlib.Path({str(tmp_path)!r})
torch.multiprocessing.start_processes(train, [folder], 2, start_method="fork")
"""
    done = python("-c", code, torch=True)
    assert done.returncode == 0, done.stderr
    (first, explicit), (second, _) = (
        json.loads((tmp_path / f"{n}.json").read_text()) for n in "01"
    )
    for one, other in zip(first, second, strict=True):
        assert len(one) == len(other) == 33
        assert {*one, *other} == set(range(65))
    assert first[0] == first[1] == list(range(33))
    assert set(first[2]) != set(first[3])
    assert explicit == [4, 5]


@both_kinds
@pytest.mark.parametrize("more", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("remainder, sizes", [("last", [20, 21]), ("pad", [21, 21])])
def test_reshuffling_deals_anew_each_epoch_and_alike_on_every_rank(kind, more, remainder, sizes):
    def shard(rank, seed=0):
        torch.manual_seed(rank)  # as ranks often do
        loader = kind(range(41), 4, shuffle=True, **more)
        return split_dataloader(loader, TWO, remainder, reshuffle=True, seed=seed)[rank]

    ranks = shard(0), shard(1)
    epochs = [list(map(items, ranks)) for _ in range(3)]
    for first, second in epochs:
        assert [len(first), len(second)] == sizes == [rank.num_items() for rank in ranks]
        assert {*first, *second} == set(range(41))
    assert len({frozenset(first) for first, _ in epochs}) == 3
    ranks[0].set_epoch(1)
    assert items(ranks[0]) == epochs[1][0]
    assert items(shard(0, seed=1)) != epochs[0][0]


ODD = list(range(1, 60, 2))


@pytest.mark.parametrize(
    ("sampler", "shuffled"),
    [
        (ODD, False),
        (torch.tensor(ODD), False),
        (Sampled(lambda: ODD), False),
        (data.SubsetRandomSampler(ODD), True),
        (Sampled(lambda: random.sample(ODD, 30)), True),
    ],
)
def test_a_sampler_that_picks_a_subset_is_respected(sampler, shuffled):
    for arguments in {"sampler": sampler}, {"batch_sampler": data.BatchSampler(sampler, 4, False)}:
        first, second = map(items, split_dataloader(DataLoader(range(60), **arguments), TWO))
        assert sorted(first + second) == ODD
        assert (sorted(first) != ODD[:15]) == shuffled


def test_a_subclass_keeps_its_behaviour():
    class Scaled(DataLoader):
        def __init__(self, factor):
            super().__init__(range(4), 2)
            self.factor = factor

        def __iter__(self):
            return (batch * self.factor for batch in super().__iter__())

    assert list(map(items, split_dataloader(Scaled(10), TWO))) == [[0, 10], [20, 30]]


def test_persistent_workers_are_not_shared_and_end_with_the_shard():
    before = set(multiprocessing.active_children())
    loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    items(loader)
    shard = split_dataloader(loader, TWO)[1]
    assert (items(shard), items(shard), items(loader)) == ([2, 3], [2, 3], [0, 1, 2, 3])
    del shard, loader
    assert set(multiprocessing.active_children()) <= before


class Forwarding(DataLoader):
    def __init__(self):
        super().__init__(range(4))
        self.inner = DataLoader(range(4))

    def __iter__(self):
        return iter(self.inner)


def sampling(sampler):
    return DataLoader(range(50), sampler=sampler)


@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        (DataLoader(data.ChainDataset([])), "iterable"),
        (sampling(data.WeightedRandomSampler([1] * 50, 50)), "weighted"),
        (sampling(data.RandomSampler(range(50), replacement=True)), "replacement"),
        (sampling(data.RandomSampler(range(50), num_samples=5)), "num_samples"),
        (sampling(data.DistributedSampler(range(50), 2, 0)), "DistributedSampler"),
        (sampling(Sampled(lambda: random.sample(range(50), 20))), "other items each epoch"),
        (sampling(iter(range(50))), "no length"),
        (DataLoader(range(4), batch_sampler=[[0], [1, 2]]), "batch sampler"),
        (Forwarding(), "another loader"),
        ([1, 2], "cannot split a list"),
    ],
)
def test_what_cannot_be_split_faithfully_is_refused(loader, reason):
    with pytest.raises(ValueError, match=reason):
        split_dataloader(loader, TWO)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([[]], "at least one"),
        (["cpu"], "must be a list"),
        ([["cpu", "gpu"]], "'gpu' is not a device"),
        ([["cpu", "cuda:99"]], "no cuda:99"),
        ([TWO, "first"], "last, spread, pad, drop"),
    ],
)
def test_bad_arguments_are_refused(arguments, reason):
    with pytest.raises(ValueError, match=reason):
        split_dataloader(DataLoader(range(4)), *arguments)
