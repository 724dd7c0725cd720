import json
import os
import socket
import subprocess
import sys

from loaderbench.loader.command import under_torchrun
from loaderbench.loader.ranks import RankResult, Ranks

TRAINING = """
import json, torch
from loaderbench.loader.ranks import RankResult, joined
from loaderbench.loader.command import under_torchrun

assert under_torchrun()
with joined() as rank:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    shard = rank.shard(torch.utils.data.DataLoader(torch.arange(11.0)[:, None], 5))
    rank.wait_for_all()
    seen = []
    for batch in shard:  # 5 and 6 items would be 1 and 2 batches, and hang here
        model(batch).sum().backward()
        seen += batch.flatten().tolist()
    detail = seen, model.module.weight.grad.item()
    ranks = rank.gather(RankResult(rank.index, len(shard), len(seen), 1.0 + rank.index, detail))
    del model
assert not torch.distributed.is_initialized()
print(json.dumps(ranks and [ranks.straggler.rank, [r.detail for r in ranks.results]]))
"""


def test_a_ddp_epoch_ends_on_two_ranks_and_rank_0_hears_from_both():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", TRAINING],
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
    (straggler, (first, second)), nothing = (json.loads(text.splitlines()[-1]) for text in said)
    assert (straggler, nothing) == (1, None)
    assert (first[0], second[0]) == ([0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 0])
    assert first[1] == second[1]


def test_a_plain_shell_is_not_torchrun(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    monkeypatch.setenv("RANK", "0")
    assert not under_torchrun()


def test_totals_add_the_rates_and_the_straggler_has_the_slowest_batches():
    ranks = Ranks((RankResult(0, 30, 120, 3.0), RankResult(1, 4, 16, 2.0), RankResult(2, 0, 0, 0)))
    assert (ranks.batches_per_second, ranks.items_per_second, ranks.straggler.rank) == (12, 48, 1)
    assert Ranks((RankResult(0, 1, None, 1.0),)).items_per_second is None
