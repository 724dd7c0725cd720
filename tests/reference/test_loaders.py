import gc
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import default_collate

from harness import synthetic
from reference.refanto.configs import DEFAULT_CONFIG
from reference.refanto.dataloaders import (
    get_multisession_concat_dataloader,
    get_multisession_dataloader,
)
from reference.refanto.datasets import ChunkDataset
from reference.refanto.utils import MultiEpochsDataLoader


@pytest.fixture(scope="module")
def paths():
    return [str(path) for path in synthetic.sessions(2, "smoke")]


def config(stride, **loader):
    devices = DEFAULT_CONFIG["dataset"]["modality_config"]
    devices = {**devices, "screen": {**devices["screen"], "sample_stride": stride}}
    return {"dataset": {"modality_config": devices}, "dataloader": {"batch_size": 2, **loader}}


def starts(batches):
    return [(key, batch["timestamps"]["screen"][:, 0].tolist()) for key, batch in batches]


def test_a_dataset_survives_pickling_and_threads(paths):
    dataset = ChunkDataset(paths[0], **config(20)["dataset"])
    with ThreadPoolExecutor(4) as pool:
        items = list(pool.map(pickle.loads(pickle.dumps(dataset)).__getitem__, range(len(dataset))))
    assert_close(items, list(dataset), rtol=0, atol=0, equal_nan=True)


def test_normalizing_never_changes_cached_data(paths):
    dataset = ChunkDataset(paths[0], cache_data=True)
    dataset[0]
    assert_close(dataset[0], ChunkDataset(paths[0])[0], rtol=0, atol=0)


def test_an_item_calls_every_stage_that_a_timer_may_wrap(paths):
    dataset, spies = ChunkDataset(paths[0]), []
    for name, device in dataset._experiment.devices.items():
        device.interpolate = Mock(wraps=device.interpolate)
        dataset.transforms[name] = Mock(wraps=dataset.transforms[name])
        spies += [device.interpolate, dataset.transforms[name]]
    dataset[0]
    assert [spy.call_count for spy in spies] == [1] * 8


@pytest.mark.parametrize("workers", [0, 1])
def test_every_epoch_gives_torchs_own_batches(paths, workers):
    dataset = ChunkDataset(paths[0], **config(100)["dataset"])
    items = list(dataset)
    expected = [default_collate(items[first : first + 2]) for first in range(0, len(items), 2)]
    loader = MultiEpochsDataLoader(dataset, batch_size=2, num_workers=workers, prefetch_factor=2)
    for _ in range(2):
        assert_close(list(loader), expected, rtol=0, atol=0, equal_nan=True)


def test_memory_is_reused_only_when_no_view_of_a_batch_is_left(paths):
    batches = iter(MultiEpochsDataLoader(ChunkDataset(paths[0]), batch_size=2))
    view = next(batches)["screen"].numpy()[1]
    saved = view.copy()
    addresses = {next(batches)["screen"].data_ptr() for _ in range(4)}
    assert len(addresses) == 1
    assert (view == saved).all()


def test_workers_start_at_construction_are_kept_and_end_with_the_loader():
    loader = MultiEpochsDataLoader(range(4), num_workers=1)
    (worker,) = loader.iterator._workers
    assert len(list(loader) + list(loader)) == 8
    assert worker.is_alive()
    del loader
    gc.collect()
    assert not worker.is_alive()


def test_shuffle_each_epoch_gives_new_orders():
    torch.manual_seed(0)
    loader = MultiEpochsDataLoader(range(50), shuffle_each_epoch=True, batch_size=None)
    first, second = list(loader), list(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(50))


def test_the_cycler_rotates_repeats_short_sessions_and_ends_cleanly(paths):
    loader = get_multisession_dataloader(paths, [config(60), config(120)])
    assert [len(session) for session in loader.loaders.values()] == [4, 2]
    seen = starts(loader)
    assert [key for key, _ in seen] == ["0", "1"] * 4
    assert len(loader) == 8
    assert seen[1:4:2] == seen[5::2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_session_shorter_than_a_batch_is_refused(paths, workers):
    settings = config(200, batch_size=16, drop_last=True, num_workers=workers)
    with pytest.raises(ValueError, match="Lower batch_size"):
        get_multisession_dataloader(paths[:1], settings)


def test_the_concat_loader_gives_every_batch_once_even_after_an_abandoned_epoch(paths):
    loader = get_multisession_concat_dataloader(paths, [config(60), config(120)])
    list(islice(loader, 3))
    seen = starts(loader)
    assert [key for key, _ in seen] == ["0", "1", "0", "1", "0", "0"]
    assert len(loader) == 6
    assert len({(key, time) for key, times in seen for time in times}) == len(loader.dataset)


def test_the_concat_loaders_order_follows_its_seed(paths):
    first, again, other = (
        starts(get_multisession_concat_dataloader(paths, config(60, shuffle=True), seed))
        for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize("get", [get_multisession_dataloader, get_multisession_concat_dataloader])
def test_sessions_with_one_key_are_refused(get, paths, tmp_path):
    twin = shutil.copytree(paths[0], tmp_path / "dynamic0-Video")
    with pytest.raises(ValueError, match="a key of its own"):
        get([paths[0], str(twin)], config(60))
