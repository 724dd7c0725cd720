"""The sums of waits and steps that `--fast` and `--tune` go by."""

import time
from contextlib import nullcontext

import pytest
from torch.utils.data import DataLoader

import harness
from loaderbench.training.script.uses import Uses

WAIT, STEP = 0.03, 0.01  # seconds


def slowly(items):
    time.sleep(WAIT)
    return items


@pytest.mark.parametrize("around", [nullcontext, harness.watch])
def test_waits_and_steps_are_added_up_but_not_the_pause_between_epochs(fake_clock, around):
    uses = Uses()
    with uses.noting(), around():
        loader = DataLoader(range(8), 2, collate_fn=slowly)
        for _ in range(2):
            for _ in loader:
                time.sleep(STEP)
            time.sleep(5)
    [use] = uses.by_site.values()
    assert use.batches == 8
    assert use.waited == pytest.approx(8 * WAIT, rel=0.02)
    assert use.between == pytest.approx(8 * STEP, rel=0.02)


def test_the_pause_after_an_abandoned_epoch_of_persistent_workers_is_no_step(fake_clock):
    asked_after = []
    uses = Uses(lambda use: asked_after.append(use.batches))
    with uses.noting():
        loader = DataLoader(range(9), num_workers=1, persistent_workers=True)
        for _ in range(2):
            for batch in loader:
                time.sleep(STEP)
                if batch == 2:
                    break
            time.sleep(5)
    [use] = uses.by_site.values()
    assert asked_after == [*range(6)]
    assert [step.seconds for step in use.steps] == pytest.approx([STEP] * 4, rel=0.02)
    assert use.between == pytest.approx(4 * STEP, rel=0.02)
