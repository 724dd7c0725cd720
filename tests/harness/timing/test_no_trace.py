"""After a measurement, training goes as it would have gone without."""

import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from harness import ThreadedDataLoader, benchmark, diagnose

pytestmark = pytest.mark.filterwarnings("ignore:.*prefetch queue")


class Stateful:
    def __init__(self):
        self.order, self.seen, self.calls = np.arange(40), [], 0
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.calls += 1
        self.seen.append(index)
        noise = random.random() + np.random.rand() + float(torch.rand(())) + self.rng.random()
        return int(self.order[index]), self.calls, len(self.seen), noise


class Redraws(DataLoader):
    def __iter__(self):
        np.random.shuffle(self.dataset.order)
        return super().__iter__()


class Resumes:
    """Goes on where it was left, as experanto's concat loader does."""

    def __init__(self):
        self.loader, self.positions = DataLoader(range(21)), {"only": 0}

    def __iter__(self):
        for batch in itertools.islice(self.loader, self.positions["only"], None):
            self.positions["only"] += 1
            yield batch
        self.positions = {"only": 0}


LOADERS = {
    "stateful": lambda: DataLoader(Stateful(), 4, shuffle=True),
    "redraws": lambda: Redraws(Stateful(), 4, num_workers=1),
    "persistent": lambda: DataLoader(Stateful(), 4, True, num_workers=1, persistent_workers=True),
    "threaded": lambda: ThreadedDataLoader(range(40), 4, shuffle=True),
    "resumes": Resumes,
}


@pytest.mark.parametrize("measure", [benchmark, diagnose])
@pytest.mark.parametrize("name", LOADERS)
def test_the_next_epoch_is_the_same(name, measure):
    def epoch(before):
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(0)
        before(loader := LOADERS[name]())
        return repr([*loader, random.random(), np.random.rand(), torch.rand(1)])

    assert epoch(lambda loader: measure(loader, n_batches=11, n_warmup=1)) == epoch(id)


def test_what_cannot_be_put_back_is_warned_of():
    class Endless(IterableDataset):
        def __init__(self):
            self.source = itertools.count()

        def __iter__(self):
            return self.source

    assert "Endless.source is an iterator" in diagnose(DataLoader(Endless())).warnings[0]
    with pytest.warns(RuntimeWarning, match="cannot be put back"):
        benchmark(DataLoader(Endless()))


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
