"""After a measurement, declared state is as it was, and all other state is consistent."""

import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from harness import ThreadedDataLoader, benchmark, compare, diagnose, split_dataloader

pytestmark = pytest.mark.filterwarnings("ignore:.*prefetch queue")


class Noisy:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index, random.random() + np.random.rand() + float(torch.rand(()))


class Counts(Noisy):
    """Declares its state."""

    def __init__(self):
        self.seen = []

    def __getitem__(self, index):
        self.seen.append(index)
        return len(self.seen)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Checkpoints(IterableDataset):
    """Starts anew at each pass, unless a state was loaded. That is where the next pass resumes."""

    def __init__(self):
        self.position, self.resume_at = 0, None

    def __iter__(self):
        start, self.resume_at = self.resume_at or 0, None
        for self.position in range(start + 1, 41):
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.resume_at = state["position"]


class Epochs:
    """A sampler that counts its passes, and has a generator."""

    def __init__(self):
        self.epoch, self.rng = 0, np.random.default_rng(0)

    def __len__(self):
        return 20

    def __iter__(self):
        self.epoch += 1
        yield from (self.epoch + self.rng.permutation(20)).tolist()


class Resumes:
    """Goes on where it was left, and declares that as experanto's concat loader does."""

    def __init__(self):
        self.loader, self.positions = DataLoader(range(21)), {"only": 0}

    def __iter__(self):
        for batch in itertools.islice(self.loader, self.positions["only"], None):
            self.positions["only"] += 1
            yield batch
        self.positions = {"only": 0}

    def get_state(self):
        return self.positions

    def set_state(self, state):
        self.positions = state


LOADERS = {
    "global generators": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 4, True, generator=torch.Generator()),
    "state_dict": lambda: DataLoader(Subset(Counts(), range(40)), 4),
    "checkpoints": lambda: DataLoader(Checkpoints(), 4),
    "sampler": lambda: DataLoader(range(40), 4, sampler=Epochs()),
    "persistent": lambda: DataLoader(Noisy(), 4, True, num_workers=1, persistent_workers=True),
    "threaded": lambda: ThreadedDataLoader(range(40), 4, shuffle=True, persistent_workers=True),
    "shard": lambda: split_dataloader(DataLoader(range(40), 4, shuffle=True), ["cpu"] * 2)[0],
    "resumes": Resumes,
}


@pytest.mark.parametrize("measure, earlier_epochs", [(benchmark, 0), (benchmark, 1), (diagnose, 0)])
@pytest.mark.parametrize("name", LOADERS)
def test_the_next_epoch_is_the_same(name, measure, earlier_epochs):
    def epoch(before):
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(0)
        loader = LOADERS[name]()
        for _ in range(earlier_epochs):
            list(loader)
        before(loader)
        return repr([*loader, random.random(), np.random.rand(), torch.rand(1)])

    assert epoch(lambda loader: measure(loader, n_batches=11, n_warmup=1)) == epoch(id)


@pytest.mark.parametrize(
    "measure",
    [benchmark, diagnose, lambda loader, n_batches: compare(loader, loader, budget=0.1)],
    ids=["benchmark", "diagnose", "compare"],
)
def test_a_dataset_that_keeps_its_shard_in_one_buffer_stays_consistent(measure, fake_clock):
    class Shards:
        def __init__(self):
            self.rows = np.empty(16, "f4")
            self.load(0)

        def load(self, shard):
            self.rows[:], self.shard = np.arange(16 * shard, 16 * shard + 16), shard

        def __len__(self):
            return 160

        def __getitem__(self, index):
            if index // 16 != self.shard:
                self.load(index // 16)
            return self.rows[index % 16]

    measure(loader := DataLoader(Shards(), 4), n_batches=20)
    assert torch.cat(list(loader)).tolist() == list(range(160))


def test_a_state_that_cannot_be_loaded_is_warned_of():
    class Forgets(Counts):
        def load_state_dict(self, state):
            raise NotImplementedError

    with pytest.warns(RuntimeWarning, match="Forgets.load_state_dict raised"):
        benchmark(DataLoader(Forgets()))


def test_two_diagnoses_at_once_are_both_right_and_leave_no_patch():
    def state():
        base = torch.utils.data.dataloader._BaseDataLoaderIter
        patched = torch.nn.Module.__call__, base.__init__, base.__next__
        return patched, sys.getswitchinterval(), threading.active_count()

    def measure(count):
        return diagnose(DataLoader(torch.ones(999, 1)), torch.nn.Linear(1, 1), count)

    before = state()
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(measure, [100, 300]))
    assert state() == before
    for report, count in zip(reports, [100, 300], strict=True):
        for name in "fetch", "forward":
            assert sum(sample > 0 for sample in report.stages[name].samples) == count
