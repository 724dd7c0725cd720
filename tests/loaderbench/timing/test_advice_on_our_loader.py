"""harness.DataLoader is recommended only to people who do not use it yet."""

import pytest
from torch.utils import data

import harness
from loaderbench import clock
from loaderbench.timing import remedies
from loaderbench.timing.settings import settings_of


def slow_collate(items):
    clock.sleep(0.04)
    return items


@pytest.mark.filterwarnings("ignore:.*prefetch queue")
@pytest.mark.parametrize("kind", [data.DataLoader, harness.DataLoader, harness.ThreadedDataLoader])
def test_only_torchs_loader_is_told_to_reuse_memory(kind, fake_clock):
    loader = kind(range(99), collate_fn=slow_collate, num_workers=0)
    report = harness.diagnose(loader, n_batches=8, n_warmup=2)
    assert str(remedies.SMALL_DTYPE) in report.verdict
    assert (str(remedies.REUSE_MEMORY) in report.verdict) == (kind is data.DataLoader)


@pytest.mark.parametrize("kind", [data.DataLoader, harness.DataLoader])
def test_a_rebuilt_loader_and_its_iterator_are_known_by_their_workers(kind):
    context = kind(range(2), num_workers=1).multiprocessing_context
    rebuilt = data.DataLoader(range(2), num_workers=1, multiprocessing_context=context)
    assert settings_of(rebuilt).reuses_memory == (kind is harness.DataLoader)
    assert settings_of(iter(rebuilt)).reuses_memory == (kind is harness.DataLoader)
