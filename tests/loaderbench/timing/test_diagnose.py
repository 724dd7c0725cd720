"""Planted costs are sleeps on the fake clock, in real workers too."""

import copy
import json
import multiprocessing
import os
import time

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from harness import ThreadedDataLoader, diagnose, split_dataloader, stage, synthetic
from harness.library import REFERENCE
from harness.workloads import configs

COST = 0.04
pytestmark = pytest.mark.filterwarnings("ignore:.*prefetch queue")


class Pause:
    def __init__(self, seconds):
        self.seconds = seconds

    def __call__(self, value):
        if self.seconds:
            time.sleep(self.seconds)
        return value


class Items:
    def __init__(self, slow=None, count=200):
        self.count = count
        names = "read", "transform", "fetch", "batchify"
        self.read, self.transform, self.other, self.collate = (
            Pause(COST if name == slow else 0) for name in names
        )

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        assert isinstance(self.transform, Pause)
        with stage("read"):
            self.read(index)
        return self.other(self.transform(index))


class SlowToSend:
    def __reduce__(self):
        time.sleep(COST)
        return SlowToSend, ()


def loader_of(items, **options):
    return DataLoader(items, collate_fn=items.collate, **options)


@pytest.fixture(autouse=True)
def no_worker_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("slow", ["read", "transform", "fetch", "batchify"])
def test_a_planted_cost_is_found(slow, workers, fake_workers):
    report = diagnose(loader_of(Items(slow), num_workers=workers), n_batches=8, n_warmup=2)
    assert report.bottleneck == slow
    assert len(report.stages[slow].samples) == 8
    assert min(report.stages[slow].samples) >= COST
    assert report.stages[slow].mean == pytest.approx(COST, rel=0.01)
    assert report.stages["prefetch"].mean >= report["stages"][slow]["mean"]
    assert ("handover" in report.stages) == bool(workers)
    assert report.stall == 1
    assert not report.notes


def test_a_slow_handover_is_found(fake_workers):
    loader = DataLoader(range(99), num_workers=1, collate_fn=lambda _: SlowToSend())
    report = diagnose(loader, n_batches=8, n_warmup=2)
    assert report.bottleneck == "handover"
    assert min(report.stages["handover"].samples) >= COST


def test_a_slow_sampler_has_its_stage(fake_clock):
    report = diagnose(DataLoader(range(99), sampler=map(Pause(COST), range(99))), None, 4, 1)
    assert report.bottleneck == "sampler"


def test_time_in_no_stage_is_shown_as_unexplained(fake_clock):
    report = diagnose(map(Pause(COST), DataLoader(range(99))), None, 4, 1)
    assert report.bottleneck == "unexplained"
    assert report.stages["unexplained"].mean >= COST


class Marked(Items):
    """Item 0 is finished only after item 1, so that batches finish out of order."""

    def __init__(self, count):
        super().__init__(count=count)
        self.second_is_done = multiprocessing.Semaphore(0)

    def __getitem__(self, index):
        with stage(f"item {index}"):
            if index == 0:
                assert self.second_is_done.acquire(timeout=60)
        if index == 1:
            self.second_is_done.release()
        return index


@pytest.mark.parametrize(
    "make",
    [
        lambda items: DataLoader(items, num_workers=2),
        lambda items: DataLoader(items, num_workers=2, persistent_workers=True),
        lambda items: ThreadedDataLoader(items, num_workers=2, thread_safe=True),
        lambda items: split_dataloader(
            DataLoader(ConcatDataset([items] * 2), num_workers=2), ["meta"] * 2
        )[0],
    ],
)
def test_spans_are_tied_to_their_batch_across_epochs(make):
    report = diagnose(make(Marked(count=5)), n_batches=9, n_warmup=0)
    order = [0, 1, 2, 3, 4, 1, 2, 3, 4]  # the second 0 is a restart
    for index in range(5):
        seen = [sample > 0 for sample in report.stages[f"item {index}"].samples]
        assert seen == [item == index for item in order]


def test_spawned_workers_report_too(tmp_path, monkeypatch):
    (tmp_path / "spawned_items.py").write_text(
        "import harness\n"
        "class Items:\n"
        "    transform = abs\n"
        "    def __len__(self): return 99\n"
        "    @harness.stage('mine')\n"
        "    def __getitem__(self, index): return self.transform(index)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    items = __import__("spawned_items").Items()
    stages = diagnose(DataLoader(items, num_workers=1, multiprocessing_context="spawn")).stages
    assert (stages["mine"].parent, stages["transform"].parent) == ("fetch", "mine")


def test_an_iterable_dataset_and_its_worker_init_work_as_ever(fake_workers):
    class Stream(IterableDataset):
        def __iter__(self):
            return map(self.transform, range(self.start, 6, 2))

    def init(number):
        dataset = torch.utils.data.get_worker_info().dataset
        assert type(dataset) is Stream
        dataset.start, dataset.transform = number, Pause(0.002)

    seen = []
    loader = DataLoader(Stream(), None, num_workers=2, worker_init_fn=init)
    report = diagnose(loader, seen.append, 6, 0)
    assert seen == list(range(6))
    assert report.stages["transform"].mean >= 0.002


@pytest.mark.parametrize("fails", [False, True])
def test_the_loader_the_dataset_and_torch_are_left_as_they_were(fails):
    def state():
        patched = torch.nn.Module.__call__, torch.autograd.backward
        return dict(vars(items)), dict(vars(loader)), loader.generator.get_state().tolist(), patched

    items = Items()
    wrapped = Subset(ConcatDataset([items]), range(50))
    loader = DataLoader(wrapped, shuffle=True, generator=torch.Generator())
    before = state()
    if fails:
        with pytest.raises(ZeroDivisionError):
            diagnose(loader, lambda batch: 1 / 0)
    else:
        assert "transform" in diagnose(loader, len).stages
    assert state() == before


def test_running_workers_are_left_alone_and_a_copy_is_measured():
    loader = DataLoader(Items(count=30), num_workers=1, persistent_workers=True)
    running = iter(loader)
    assert next(running) == 0
    report = diagnose(loader, n_batches=9)
    assert report.rebuilt
    assert "rebuilt copy" in str(report)
    assert "transform" in report.stages
    assert [int(next(running)) for _ in range(29)] == list(range(1, 30))


def test_what_cannot_be_rebuilt_gives_the_consumers_side(fake_workers):
    report = diagnose(iter(loader_of(Items(), num_workers=1)), Pause(0.002), 9)
    assert set(report.stages) == {"release", "wait", "unexplained", "step"}
    assert "consumer's side" in report.notes[0]


def test_a_subclass_sees_its_own_batches():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    seen = []
    assert "fetch" in diagnose(Doubling(range(9), num_workers=1), seen.append, 3, 0).stages
    assert torch.cat(seen).tolist() == [0, 2, 4]


@pytest.mark.parametrize("kind", ["multisession", "concat"])
def test_multi_session_loaders_are_split_into_reading_and_transforming(kind):
    config = configs.training(workers=1, batch_size=2)
    loader = REFERENCE.loader(kind, synthetic.sessions(2, "smoke"), config)
    report = diagnose(loader, n_batches=8)
    assert all(min(report.stages[name].samples) > 0 for name in ("read", "transform", "handover"))
    assert report.rebuilt == (kind == "multisession")
    assert report.timing.items_per_second == pytest.approx(2 / report.timing.avg_time)
    assert len(next(iter(loader))[1]["screen"]) == 2


def test_encoded_trials_count_as_decoding():
    folder = synthetic.cached(synthetic.Session(synthetic.SIZES["smoke"], 0, encoded=True))
    dataset = REFERENCE.dataset(folder, configs.training())
    assert {"read", "decode"} <= set(diagnose(DataLoader(dataset), None, 2, 0).stages)
    assert "interpolate" not in vars(dataset._experiment.devices["screen"])


@pytest.mark.parametrize("slow", ["forward", "backward", "step"])
def test_the_step_trains_and_its_passes_are_timed_apart(slow, fake_clock):
    pause = {name: Pause(COST if name == slow else 0) for name in ("forward", "backward", "step")}

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return pause["forward"](super().forward(x))

    model = torch.nn.Sequential(Layer(1, 1))
    model[0].weight.register_hook(pause["backward"])
    before, optimizer = copy.deepcopy(model[0].bias), torch.optim.SGD(model.parameters(), 0.1)

    def step(batch):
        model(pause["step"](batch).float()).sum().backward()
        optimizer.step()

    class Transformed(Items):
        def __getitem__(self, index):
            return self.transform(index)

    items = Transformed()
    items.transform = torch.nn.Identity()
    report = diagnose(DataLoader(items), step, 5, 1)
    stages = report.stages
    assert report.bottleneck == slow
    assert stages[slow].own >= COST
    assert stages["forward"].parent == stages["backward"].parent == "step"
    assert stages["transform"].own == pytest.approx(stages["transform"].mean)  # not a forward pass
    wait = stages["wait"].mean
    assert report.stall == pytest.approx(wait / (wait + stages["step"].mean))
    assert model[0].bias != before


def test_work_that_the_workers_hide_is_not_blamed(fake_workers):
    report = diagnose(loader_of(Items("read"), num_workers=2), Pause(0.9 * COST), 8, 3)
    assert report.bottleneck == "step"
    assert report.stall < 0.3
    assert report.stages["read"].mean >= COST > 4 * report.stages["read"].cost


def test_the_consumer_is_not_blamed_while_the_workers_set_the_pace(fake_workers):
    items = Items("read")
    items.transform = items.other = items.collate = Pause(0.6 * COST)
    report = diagnose(loader_of(items, num_workers=1), Pause(1.2 * COST), 4, 1)
    assert report.bottleneck == "read"
    assert "--cache Items" in report.verdict
    assert f"{report.stall:.0%} of the time" in report.verdict


def test_the_report_saves_as_json_and_as_a_trace_with_a_row_for_each_worker(tmp_path):
    report = diagnose(DataLoader(Items(), 2, num_workers=2), len, 10, 2)
    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved["version"] == 1
    assert saved["stages"]["read"]["samples"] == report.stages["read"].samples
    assert saved["usage"]["pss"] > 1e7
    assert saved["usage"]["page_faults"] > 0

    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    fetches = {e["args"]["batch"]: e for e in events if e["name"] == "fetch"}
    steps = {e["args"]["batch"]: e for e in events if e["name"] == "step"}
    assert [names[fetches[n]["pid"]] for n in range(12)] == ["worker 0", "worker 1"] * 6
    assert all(fetches[n]["ts"] + fetches[n]["dur"] < steps[n]["ts"] for n in range(12))


def test_a_stages_name_stays_text(fake_clock):
    name = "<b>[red]\x1b[2J"
    report = diagnose(map(stage(name)(Pause(0.005)), range(99)), None, 3, 0)
    assert report.bottleneck == name
    assert "<b>[red]" in str(report)
    assert "█" in str(report)
    assert "\x1b" not in str(report)
    assert "&lt;b&gt;" in report._repr_html_()
    assert "<b>" not in report._repr_html_()


def test_it_says_when_the_page_cache_serves_the_run_and_not_when_storage_does(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(np.random.default_rng(0).bytes(4_000_000))

    def reads(cold):
        while True:
            with path.open("rb") as file:
                if cold:
                    os.fsync(file)
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                yield file.read()

    cached = diagnose(reads(cold=False), None, 20, 0)
    assert cached.usage.from_cache
    assert "page cache" in " ".join(str(cached).split())
    cold = diagnose(reads(cold=True), None, 3, 0)
    if cold.usage.storage_bytes < 4_000_000:
        pytest.skip("the temporary folder is not on a disk")
    assert not cold.usage.from_cache


def test_an_empty_loader_gives_an_empty_report():
    with pytest.warns(RuntimeWarning, match="empty"):
        report = diagnose(DataLoader([]))
    assert report.stages == {}
    assert report.bottleneck is None
    assert "nothing to diagnose" in str(report)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("workers", [0, 1])
def test_pinning_is_timed(workers):
    pinned = []
    loader = DataLoader(Items(), num_workers=workers, pin_memory=True)
    report = diagnose(loader, lambda batch: pinned.append(batch.is_pinned()))
    assert all(pinned)
    assert min(report.stages["pin"].samples) > 0
