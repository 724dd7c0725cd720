import json
from types import SimpleNamespace

import pytest

from loaderbench.training.command import under_torchrun
from loaderbench.training.ranks import job_as_dict, job_as_text
from tests.support.launching import on_two_ranks, rendezvous

TRAINING = """
import torch
from loaderbench.training.ranks import on_each_rank
from loaderbench.training.command import under_torchrun

def train(shard, rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    seen = []
    for batch in shard:  # 5 and 6 items would be 1 and 2 batches, and hang here
        model(batch).sum().backward()
        seen += batch.flatten().tolist()
    return seen, model.module.weight.grad.item(), rank

assert under_torchrun()
results = on_each_rank(torch.utils.data.DataLoader(torch.arange(11.0)[:, None], 5), train)
assert not torch.distributed.is_initialized()
"""
SHARDED = """
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset
from loaderbench.training.ranks import on_each_rank

torch.distributed.init_process_group("gloo")
own = list(range(torch.distributed.get_rank(), 8, 2))

class Stream(IterableDataset):
    def __iter__(self):
        return iter(own)

loaders = (
    DataLoader(Stream()),
    DataLoader(range(8), sampler=own),
    DataLoader(Subset(range(8), own)),
    DataLoader(range(8), batch_sampler=[[index] for index in own]),
)
results = [on_each_rank(each, lambda shard, _: list(map(int, shard))) for each in loaders]
"""


SAVE = """
import json, os, pathlib
pathlib.Path(os.environ["RANK"]).write_text(json.dumps(results))
"""


@pytest.fixture
def results_of(python, tmp_path):
    """Runs code on two ranks, and returns the `results` that it has made on each."""

    def run(code):
        done = python(*on_two_ranks(code + SAVE), cwd=tmp_path, env=rendezvous(), torch=True)
        assert done.returncode == 0, done.stderr
        return [json.loads((tmp_path / rank).read_text()) for rank in "01"]

    return run


def test_a_loader_that_is_sharded_in_its_own_way_is_measured_as_it_is(results_of):
    assert results_of(SHARDED)[0] == [[[0, 2, 4, 6], [1, 3, 5, 7]]] * 4


def test_a_ddp_epoch_ends_on_two_ranks_and_rank_0_hears_from_both(results_of):
    (first, second), nothing = results_of(TRAINING)
    assert (first[2], second[2], nothing) == (0, 1, [])
    assert (first[0], second[0]) == ([0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 0])
    assert first[1] == second[1]


def test_a_plain_shell_is_not_torchrun(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    monkeypatch.setenv("RANK", "0")
    assert not under_torchrun()


def test_totals_add_the_rates_and_the_straggler_has_the_slowest_batches():
    def report(wait, stall, items_per_second):
        timing = SimpleNamespace(items_per_second=items_per_second)
        return SimpleNamespace(
            timing=timing, stall=stall, seconds_per_batch=wait / stall, to_dict=dict
        )

    reports = [report(0.1, 1, 40), report(0.0625, 0.125, 8)]  # the second has a slow step
    assert job_as_dict(reports) == {
        "version": 1,
        "ranks": [{}, {}],
        "batches_per_second": 12,
        "items_per_second": 48,
        "straggler": 1,
    }
    assert job_as_text(reports).endswith(
        "12.0 batches/s, 48.0 items/s.\nStraggler: rank 1, at 500 ms a batch."
    )
    assert job_as_dict([report(1.0, 1, None)])["items_per_second"] is None
