import json
import multiprocessing
import os
import random
import subprocess
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import harness
from harness import stage


class Items:
    def __init__(self, decode=0.01, scale=1.0, noise=np.random.rand):
        self.decode, self.scale, self.noise = decode, scale, noise

    def __len__(self):
        return 64

    def __getitem__(self, index):
        with stage("decode"):
            time.sleep(self.decode)
        return torch.tensor(self.scale * index + self.noise()), index


def loader(batch_size=4, **options):
    return DataLoader(Items(**options), batch_size, shuffle=True)


def test_a_doubled_stage_is_slower_and_named_and_nothing_is_left_changed(fake_clock):
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    found = harness.compare(loader(), lambda: loader(decode=0.02))
    assert (found.verdict, found.stage, found.output_changed) == ("slower", "decode", False)
    assert found.low <= found.ratio == pytest.approx(2, rel=0.01)
    assert found.ratio <= found.high
    assert "b is slower than a: it takes 2.00 times as long" in str(found)
    assert json.loads(json.dumps(found.to_dict()))["version"] == 1
    after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert after == before


def test_other_values_are_a_change_of_output_and_no_change_of_time(fake_clock):
    found = harness.compare(loader, lambda: loader(scale=1.1))
    assert (found.verdict, found.output_changed, found.stage) == ("same", True, None)
    assert "values differ" in str(found)


def test_what_varies_by_itself_is_not_comparable_and_the_rest_still_is(fake_clock):
    def unseeded():
        return loader(noise=random.SystemRandom().random)

    found = harness.compare(unseeded, unseeded)
    assert (found.output_changed, found.not_comparable) == (False, ["batch[0]"])
    assert harness.compare(unseeded, lambda: DataLoader(unseeded().dataset, 4)).output_changed


def test_a_generator_with_no_seed_is_seeded_alike(fake_clock):
    def unseeded(scale=1.0):
        return loader(scale=scale, noise=np.random.default_rng().random)

    found = harness.compare(unseeded, unseeded)
    assert (found.output_changed, found.not_comparable) == (False, [])
    assert harness.compare(unseeded, lambda: unseeded(255)).output_changed
    found = harness.compare(unseeded, lambda: unseeded(1.001))  # or it draws in another order
    assert (found.output_changed, found.not_comparable) == (False, ["batch[0]"])


def test_random_output_is_held_against_the_spread_between_two_runs(fake_clock):
    noise = random.SystemRandom().random
    found = harness.compare(loader(noise=noise), loader(scale=255, noise=noise))
    assert found.output_changed
    assert "it is random, but" in found.output_difference


class Numbers:
    """Each takes a millisecond, but for those that are `slow`. Those that are `wrong` are 0."""

    def __init__(self, length, wrong=(), slow=()):
        self.length, self.wrong, self.slow = length, wrong, slow

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(0.005 if index in self.slow else 0.001)
        return 0 if index in self.wrong else index


def numbers(*arguments, **options):
    return DataLoader(Numbers(*arguments, **options), 4)


def test_a_change_in_the_last_batch_is_found(fake_clock):
    found = harness.compare(numbers(801), numbers(801, wrong=[800]))
    assert "batch 200 of epoch 1" in found.output_difference
    assert found.share_compared == 1


def test_a_change_in_the_second_epoch_is_found(fake_clock):
    class Epochs:
        def __init__(self, later):
            self.epochs, self.later = 0, later

        def __iter__(self):
            self.epochs += 1
            time.sleep(0.01)
            return iter([1, 2, 3 if self.epochs == 1 else self.later])

    found = harness.compare(lambda: Epochs(3), lambda: Epochs(0))
    assert "batch 2 of epoch 2" in found.output_difference


def test_loaders_under_other_keys_are_a_change(fake_clock):
    a, b = numbers(8), numbers(12)
    assert harness.compare({"train": a, "test": b}, {"test": a, "train": b}).output_changed


def test_a_buffer_that_later_batches_overwrite_is_a_change(fake_clock):
    def batches(handed_over):
        buffer = np.zeros(3)
        for number in range(9):
            time.sleep(0.01)
            buffer[:] = number
            yield handed_over(buffer)

    found = harness.compare(lambda: batches(np.copy), lambda: batches(np.asarray))
    assert "the first batch is overwritten: False became True" in found.output_difference


def test_a_wrong_length_is_a_change_and_having_none_is_not(fake_clock):
    class Short(DataLoader):
        def __len__(self):
            return 2

        def __iter__(self):
            yield from super().__iter__()

    assert "len(loader)" in harness.compare(numbers(12), Short(Numbers(12), 4)).output_difference
    assert not harness.compare(numbers(12), lambda: (batch for batch in numbers(12))).output_changed


def test_a_slow_last_quarter_counts(fake_clock):
    found = harness.compare(numbers(800), numbers(800, slow=range(600, 800)))
    assert found.ratio == pytest.approx(2, rel=0.01)
    assert found.share_timed == 1


def test_an_epoch_that_is_too_long_is_sampled_across_and_the_share_is_said(fake_clock):
    late = range(18_750, 25_000)
    found = harness.compare(numbers(25_000), numbers(25_000, wrong=late, slow=late), budget=3)
    assert found.output_changed
    assert found.ratio == pytest.approx(2, rel=0.1)
    assert 0 < found.share_compared < 0.1
    assert 0 < found.share_timed < 0.1
    assert "sampled from start to end" in " ".join(str(found).split())


def test_of_a_stream_with_no_end_only_the_first_batches_are_spoken_of(fake_clock):
    def endless():
        while True:
            time.sleep(0.01)
            yield 1

    found = harness.compare(endless, endless, budget=2)
    assert found.share_compared is None
    assert "the first" in str(found)


def test_other_batch_sizes_are_compared_by_the_item_and_the_step_counts(fake_clock):
    found = harness.compare(loader(4), loader(8), lambda _: time.sleep(0.04))
    assert found.unit == "item"
    assert found.ratio == pytest.approx(0.75, rel=0.01)


def test_the_start_of_an_epoch_counts(fake_clock):
    class Slow(DataLoader):
        def __iter__(self):
            time.sleep(0.64)
            return super().__iter__()

    found = harness.compare(DataLoader(Items(), 4), Slow(Items(), 4))
    assert found.ratio == pytest.approx(2, rel=0.01)
    assert found.stage == "start"


def test_workers_are_compared_and_ended(fake_workers):
    items = Items(0.005, noise=float)
    workers = DataLoader(items, 8, num_workers=2, persistent_workers=True)
    before = multiprocessing.active_children()
    found = harness.compare(DataLoader(items, 8), workers, budget=1)
    assert not found.output_changed
    assert found.memory[1] > 0
    assert found.pairs >= 3
    assert found.ratio == pytest.approx(0.5, rel=0.02)
    assert multiprocessing.active_children() == before


@pytest.mark.parametrize(
    "b, options", [(iter([1]), {}), ([], {}), (3, {}), ([1], {"budget": 0}), ([1], {"step": 1})]
)
def test_bad_arguments_are_refused(b, options):
    with pytest.raises(ValueError, match="only once|no batch|cannot loop|must be"):
        harness.compare([1, 2], b, **options)


def test_the_command_gives_each_file_its_own_neighbours(loaderbench, tmp_path):
    for name in "old", "new":
        (tmp_path / name).mkdir()
        (tmp_path / name / "data.py").write_text(f"BATCH = {name!r}")
        (tmp_path / name / "train.py").write_text("from data import BATCH\nloader = [BATCH] * 99")
    arguments = "old/train.py:loader", "--against", "new/train.py:loader", "--budget", 0.2, "--json"
    found = json.loads(loaderbench("loader", *arguments, cwd=tmp_path).stdout)
    assert found["output_changed"]
    assert found["names"][1] == f"new{os.sep}train.py:loader"


def test_the_memory_of_a_dataset_of_small_files_is_counted(fake_clock):
    def make():
        return DataLoader(Files(), 500)

    class Files:
        def __init__(self):
            self.files = [bytes([number % 256]) * 20_000 for number in range(2000)]
            kept.append(bytes(20_000))  # above them, so that the heap does not shrink by itself

        def __len__(self):
            return len(self.files)

        def __getitem__(self, index):
            return self.files[index][0]

    kept = []
    assert harness.compare(make, make, budget=1).memory == pytest.approx([40e6, 40e6], rel=0.3)


def test_mapped_files_are_not_counted_as_a_loaders_memory(fake_clock, tmp_path):
    """Nor then are torch's libraries, of which our share grows when another program ends."""

    def make():
        kept.append(np.load(tmp_path / "rows.npy", mmap_mode="r"))
        return DataLoader([int(kept[-1].sum())] * 8)

    kept = []
    np.save(tmp_path / "rows.npy", np.ones(40_000_000, "u1"))
    if " tmpfs " in subprocess.check_output(["df", "-T", tmp_path], text=True):
        pytest.skip("the temporary folder is in memory")
    assert max(harness.compare(make, make, budget=1).memory) < 10e6
