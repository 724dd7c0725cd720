"""`diagnose` and `loaderbench run` on other projects' loaders and training loops."""

import json
import time

import pytest
import torch
import webdataset
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from torchvision import transforms

from harness import diagnose
from loaderbench.folders import SUITE
from tests.support.clock import fake_workers  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")


def slow(value):
    time.sleep(0.005)  # planted
    return value


class Items:
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return slow(index)


def web():
    pipeline = webdataset.DataPipeline(lambda: iter(range(400)), webdataset.split_by_worker)
    return webdataset.WebLoader(pipeline.compose(webdataset.map(slow)), batch_size=4, num_workers=2)


def mapped(method):
    source = nodes.SamplerWrapper(range(400))
    mapper = nodes.ParallelMapper(source, Items().__getitem__, num_workers=2, method=method)
    return nodes.Loader(nodes.Batcher(mapper, 4))


WRAPPED = {
    "WebLoader": web,
    "CombinedLoader": lambda: CombinedLoader([DataLoader(Items(), 4, num_workers=1) for _ in "ab"]),
    "nodes": lambda: mapped("thread"),
    "StatefulDataLoader": lambda: StatefulDataLoader(Items(), 4, num_workers=2),
}


@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.usefixtures("fake_workers")
def test_the_slow_line_is_seen_through_a_wrapper(name):
    report = diagnose(WRAPPED[name](), n_batches=30)
    assert report.bottleneck == "fetch"
    assert "planted" in report.profile.lines[0].code
    assert report.notes == []


def test_where_it_cannot_see_it_says_so():
    assert "cannot be seen into" in diagnose(mapped("process"), n_batches=9).notes[0]


@pytest.mark.usefixtures("fake_workers")
def test_saving_the_state_is_not_blamed_on_another_stage():
    class Heavy(list):
        def state_dict(self):
            return slow(slow({}))

        def load_state_dict(self, state):
            pass

    loader = StatefulDataLoader(Heavy(range(9999)), 4, num_workers=1)
    assert diagnose(loader, n_batches=20).bottleneck == "unexplained"


def test_a_stateful_loader_keeps_its_place():
    loader = StatefulDataLoader(range(40), 4, num_workers=1)
    batches = iter(loader)
    next(batches)
    before = repr(loader.state_dict())
    diagnose(loader, n_batches=12)
    assert repr(loader.state_dict()) == before
    assert next(batches).tolist() == [4, 5, 6, 7]


def resuming_sampler():
    sampler = StatefulDistributedSampler(range(40), num_replicas=2, rank=0)
    return StatefulDataLoader(range(40), 4, sampler=sampler)


def shuffling_nodes():
    sampler = torch.utils.data.DistributedSampler(range(40), num_replicas=1, rank=0)
    return nodes.Loader(nodes.Batcher(nodes.SamplerWrapper(sampler), 4))


@pytest.mark.parametrize("before", ["nothing", "an epoch", "a checkpoint"])
@pytest.mark.parametrize("make", [resuming_sampler, shuffling_nodes])
def test_torchdatas_loaders_go_on_as_they_would_have(make, before):
    def epochs(measure):
        loader = make()
        if before == "an epoch":
            list(loader)
        elif before == "a checkpoint":
            next(iter(other := make()))
            loader.load_state_dict(other.state_dict())
        measure(loader)
        return repr([list(loader) for _ in range(2)])

    assert epochs(lambda loader: diagnose(loader, n_batches=12)) == epochs(id)


def test_torchvisions_compose_is_taken_apart(fake_clock):
    class Pictures(Items):
        def __init__(self):
            self.transform = transforms.Compose([transforms.Resize(8), transforms.Lambda(slow)])

        def __getitem__(self, index):
            return self.transform(torch.ones(3, 16, 16))

    members = diagnose(DataLoader(Pictures(), 4), n_batches=9).transforms
    assert max(members, key=members.get) == "2 Lambda"
    assert "1 Resize" in members


DATA = """
import os, time, torch
torch.manual_seed(0)
class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 96
    def __getitem__(self, index):
        time.sleep(0.01)  # planted
        return torch.randn(3)
loader = torch.utils.data.DataLoader(Items(), 4, shuffle=True, num_workers=1)
model = torch.nn.Linear(3, 1)
"""
LIGHTNING = """
import lightning
class Module(lightning.LightningModule):
    def training_step(self, batch):
        return self.model(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
(module := Module()).model = model
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
lightning.Trainer(max_epochs=2, accelerator="cpu", devices=DEVICES, **quiet).fit(module, loader)
"""
ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
trained, optimizer, batches = accelerator.prepare(model, optimizer, loader)
for _ in range(2):
    for batch in batches:
        accelerator.backward(trained(batch).square().mean())
        optimizer.step()
"""
WEIGHTS = "if os.environ.get('LOCAL_RANK', '0') == '0': print('weights', model.weight.tolist())\n"
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr",
    "127.0.0.1",
    "--nproc-per-node",
    "2",
]


@pytest.fixture
def weights(python, tmp_path):
    """Runs Python with these arguments in `tmp_path`, and returns the weights that it printed."""

    def run(*arguments):
        done = python(*arguments, cwd=tmp_path, torch=True)
        assert done.returncode == 0, done.stderr
        return [line for line in done.stdout.splitlines() if line.startswith("weights")]

    return run


@pytest.mark.parametrize(
    "code, launcher",
    [(LIGHTNING.replace("DEVICES", "1"), []), (ACCELERATE, []), (ACCELERATE, TORCHRUN)],
    ids=["lightning", "accelerate", "torchrun"],
)
def test_a_run_gives_the_same_weights_and_names_the_line(code, launcher, weights, tmp_path):
    (tmp_path / "train.py").write_text(DATA + code + WEIGHTS)
    run = *launcher, "-m", "loaderbench", "run", "--save", "run.json", "train.py"
    assert weights(*run) == weights(*launcher, "train.py") != []
    saved = list(tmp_path.glob("run*.json"))
    assert len(saved) == (2 if launcher else 1)
    for file in saved:
        [report] = json.loads(file.read_text())["loaders"]
        assert "planted" in report["profile"]["lines"][0]["code"]
        assert report["stall"] > 0.5


def test_batches_ends_all_of_lightnings_ranks(weights, tmp_path):
    (tmp_path / "train.py").write_text(DATA + LIGHTNING.replace("DEVICES", "2") + WEIGHTS)
    run = "-m", "loaderbench", "run", "--batches", "5", "--save", "run.json", "train.py"
    assert weights(*run) == []
    assert json.loads((tmp_path / "run.json").read_text())["loaders"][0]["batches"] == 5


def test_ranks_that_lightning_spawns_are_watched_and_ended(weights, tmp_path):
    code = LIGHTNING.replace("DEVICES", "2, strategy='ddp_spawn'")
    code = code.replace("lightning.Trainer", "if __name__ == '__main__': lightning.Trainer")
    (tmp_path / "train.py").write_text(DATA + code + WEIGHTS)
    run = "-m", "loaderbench", "run", "--save", "run.json"
    assert weights(*run, "train.py")[-1] == weights("train.py")[-1]
    weights(*run, "--batches", "3", "train.py")
    for name in "run.json", "run-1.json":
        assert json.loads((tmp_path / name).read_text())["loaders"][0]["batches"] == 3


SLOW_RANK = DATA.replace("time.sleep(0.01)", "time.sleep(0.03 * torch.distributed.get_rank())")


@pytest.mark.parametrize(
    "code, launcher",
    [(LIGHTNING.replace("DEVICES", "2"), []), (ACCELERATE, TORCHRUN)],
    ids=["lightning", "torchrun"],
)
def test_the_rank_that_holds_up_the_job_is_named(loaderbench, code, launcher, tmp_path):
    (tmp_path / "train.py").write_text(SLOW_RANK + code)
    done = loaderbench("run", *launcher, "train.py", cwd=tmp_path, env={"MASTER_ADDR": "127.0.0.1"})
    assert done.stderr.count("Rank 1 holds up the job") == 1
    assert "planted" in done.stderr


@pytest.mark.parametrize("code", [LIGHTNING.replace("DEVICES", "1"), ACCELERATE])
def test_fast_gives_the_same_weights(code, weights, tmp_path):
    (tmp_path / "train.py").write_text(DATA + code + WEIGHTS)
    fast = weights("-m", "loaderbench", "run", "--fast", "train.py")
    assert fast == weights("train.py") != []


def test_the_manuals_example_is_slow_where_the_manual_says(loaderbench):
    done = loaderbench("run", "--batches", 20, "train.py", cwd=SUITE / "examples")
    assert done.returncode == 0, done.stderr
    assert done.stderr.lstrip().startswith("The loop waits for data")
    heading, slowest, *_ = done.stderr.split("\n\n")[1].splitlines()
    assert heading == "Of the time in transform:"
    assert "in denoise" in slowest
