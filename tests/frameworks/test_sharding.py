"""With the real Lightning, accelerate and torchdata. Run them by `make test-frameworks`."""

import json
import os
import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from harness import split_dataloader

TWO = ["cpu", "cpu"]
SHARED = """
import json, os, pathlib, threading, time, torch, harness

class Items:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.002)
        return index, threading.current_thread().name.startswith("loader-")

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(Items().__getitem__, range(40))

def save(name, epochs):
    rows = [[[int(i) for i in torch.cat(part)] for part in zip(*epoch)] for epoch in epochs]
    pathlib.Path(f"{name}-{os.environ['RANK']}.json").write_text(json.dumps(rows))

def plain():
    return harness.ThreadedDataLoader(Items(), 4, True, persistent_workers=True, thread_safe=True)

def made():
    return harness.ThreadedDataLoader(range(40), 4, shuffle=True, dataset_factory=Items)
"""
LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), [[], []]

    def training_step(self, batch):
        self.seen[self.current_epoch].append(batch)
        return self.layer(batch[0][:, None].float()).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)

class Hooked(Model):
    def train_dataloader(self):
        return made()

quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
# The class is first imported within Lightning's hook, and is there already the second time.
for name, loader in ("hook", None), ("again", None), ("plain", plain), ("made", made):
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    trainer.fit(model := Model() if loader else Hooked(), loader and loader())
    save(name, model.seen)
"""
ACCELERATE = """
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
stream = harness.ThreadedDataLoader(Stream(), 4)
for name, loader in ("plain", plain()), ("made", made()), ("stream", stream):
    prepared = accelerator.prepare(loader)
    save(name, [list(prepared) for _ in range(2)])
devices = [accelerator.device] * accelerator.num_processes
kept = harness.split_dataloader(plain(), devices, "pad", reshuffle=True)
save("kept", [list(kept[accelerator.process_index]) for _ in range(2)])
"""


def on_two_ranks(code, folder):
    (folder / "train.py").write_text(code)
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = [sys.executable, *launch, "--nproc-per-node=2", "train.py"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=600)


@pytest.mark.parametrize(
    ("code", "threads"),
    [
        (LIGHTNING, {"plain": True, "made": True, "hook": True, "again": True}),
        (ACCELERATE, {"plain": False, "made": False, "stream": False, "kept": True}),
    ],
    ids=["lightning", "accelerate"],
)
def test_two_ranks_share_out_every_epoch(code, threads, tmp_path):
    on_two_ranks(SHARED + code, tmp_path)
    for name, on_threads in threads.items():
        ranks = [json.loads((tmp_path / f"{name}-{rank}.json").read_text()) for rank in (0, 1)]
        for (first, threaded), (second, _) in zip(*ranks, strict=True):
            assert len(first) == 20, name
            assert sorted(first + second) == list(range(40)), name
            assert all(threaded) == on_threads, name
        assert name == "stream" or ranks[0][0][0] != ranks[0][1][0]


KEEPS_ITS_MEMORY = """
import lightning, torch, harness
from accelerate import Accelerator

class Images:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.rand(96, 128)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(128, 1), []

    def training_step(self, batch):
        self.seen.append(batch)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)

def with_lightning(loader):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    trainer.fit(model := Model(), loader)
    return model.seen

def with_accelerate(loader):
    prepared = Accelerator(cpu=True, device_placement=False).prepare(loader)  # or it copies
    return [batch for _ in range(2) for batch in prepared]

def batches(kind):
    torch.manual_seed(0)
    return TRAIN(kind(Images(), 4, shuffle=True, num_workers=1))

ours, torchs = batches(harness.DataLoader), batches(torch.utils.data.DataLoader)
assert len(ours) == 10 and torch.equal(torch.cat(ours), torch.cat(torchs))
assert torchs[0].is_shared() and not any(batch.is_shared() for batch in ours)
"""


@pytest.mark.parametrize("framework", ["with_lightning", "with_accelerate"])
def test_a_framework_that_rebuilds_our_loader_keeps_its_memory_and_batches(framework, tmp_path):
    on_two_ranks(KEEPS_ITS_MEMORY.replace("TRAIN", framework), tmp_path)


def test_a_loader_that_accelerate_prepared_is_refused_with_the_remedy():
    prepared = Accelerator(cpu=True).prepare(DataLoader(range(8), 2))
    with pytest.raises(ValueError, match="leave the sharding to accelerate"):
        split_dataloader(prepared, TWO)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "shuffle, reshuffle", [(False, False), (True, False), (True, True), (True, None)]
)
def test_a_stateful_loader_is_split_and_each_shard_resumes(shuffle, reshuffle, workers):
    def shards():
        loader = StatefulDataLoader(range(40), 4, shuffle, num_workers=workers)
        return split_dataloader(loader, TWO, reshuffle=reshuffle)

    def items(batches):
        return torch.cat(list(batches)).tolist()

    first, second = shards()
    assert sorted(items(first) + items(second)) == list(range(40))
    next(running := iter(second))
    state, rest, following = second.state_dict(), items(running), items(second)
    (resumed := shards()[1]).load_state_dict(state)
    assert len(rest) == 16
    assert (items(resumed), items(resumed)) == (rest, following)
