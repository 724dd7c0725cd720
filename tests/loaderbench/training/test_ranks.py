import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

from loaderbench.training.command import under_torchrun
from loaderbench.training.ranks import RankReports

TRAINING = """
import json, torch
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
print(json.dumps(results))
"""
SHARDED = """
import json, torch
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
print(json.dumps([on_each_rank(each, lambda shard, _: list(map(int, shard))) for each in loaders]))
"""


def on_two_ranks(code):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            env={**os.environ, **shared, "RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        said = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return [json.loads(text.splitlines()[-1]) for text in said]


def test_a_loader_that_is_sharded_in_its_own_way_is_measured_as_it_is():
    assert on_two_ranks(SHARDED)[0] == [[[0, 2, 4, 6], [1, 3, 5, 7]]] * 4


def test_a_ddp_epoch_ends_on_two_ranks_and_rank_0_hears_from_both():
    (first, second), nothing = on_two_ranks(TRAINING)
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
        return SimpleNamespace(timing=timing, seconds_per_batch=wait / stall)

    ranks = RankReports(
        [report(0.1, 1, 40), report(0.0625, 0.125, 8)]
    )  # the second has a slow step
    assert (ranks.batches_per_second, ranks.items_per_second, ranks.straggler) == (12, 48, 1)
    assert str(ranks).endswith(
        "12.0 batches/s, 48.0 items/s.\nStraggler: rank 1, at 500 ms a batch."
    )
    assert RankReports([report(1.0, 1, None)]).items_per_second is None
