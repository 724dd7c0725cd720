"""All of a loop's time has a name and a line, and "keeps up" needs a step that fills the loop."""

import io
import itertools
import logging
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.process import BaseProcess

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import harness
from loaderbench.timing.watch.verdict import verdict_on, warnings_on
from tests.support.clock import until_waiting

pytestmark = pytest.mark.usefixtures("fake_workers")


class Model(torch.nn.Linear):
    def __init__(self, seconds=0.01):
        super().__init__(4, 1)
        self.seconds = seconds

    def forward(self, batch):
        time.sleep(self.seconds)
        return super().forward(batch)


def loader(batches=20):
    return DataLoader(torch.zeros(2 * batches, 4), 2)


def watched(train, **options):
    with harness.watch(**options) as run:
        train()
    result = run.result()
    return result.loop, verdict_on([result])


def augment(batch):
    time.sleep(0.03)  # planted
    return batch


def puzzle():
    time.sleep(0.03)  # planted
    return torch.ones(2, 4)


def cycle(batches):
    while True:
        for batch in batches:
            time.sleep(0.03)  # planted
            yield batch


def through_a_generator(model):
    for batch in itertools.islice(cycle(loader(5)), 15):
        model(batch).sum().backward()


def through_a_generator_with_no_step_in_sight(_):
    for _ in itertools.islice(cycle(loader(5)), 15):
        time.sleep(0.01)


def through_a_function(model):
    batches = iter(loader())

    def another():
        batch = next(batches)
        time.sleep(0.03)  # planted
        return batch

    for _ in range(15):
        model(another()).sum().backward()


def from_get_batch(model):
    def get_batch():
        time.sleep(0.03)  # planted
        return torch.ones(2, 4)

    for _ in range(15):
        model(get_batch()).sum().backward()


def from_a_pool(model):
    def tokenize(_):
        until_waiting(threading.main_thread())
        time.sleep(0.03)  # planted
        return torch.ones(4)

    class Stream(IterableDataset):
        def __iter__(self):
            with ThreadPoolExecutor(1) as pool:
                for index in range(15):
                    yield pool.submit(tokenize, index).result()

    for batch in DataLoader(Stream()):
        model(batch).sum().backward()


def from_a_thread_beside_an_idle_one(model):
    ready, over = queue.Queue(2), threading.Lock()
    over.acquire()

    def heartbeat():
        while not over.acquire(timeout=0.01):
            pass

    def produce():
        for batch in loader(15):
            until_waiting(threading.main_thread())
            ready.put(augment(batch))

    threads = [threading.Thread(target=work) for work in (heartbeat, produce)]
    for thread in threads:
        thread.start()
    for _ in range(15):
        model(ready.get()).sum().backward()
    over.release()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize(
    "train",
    [
        through_a_generator,
        through_a_generator_with_no_step_in_sight,
        through_a_function,
        from_get_batch,
        from_a_pool,
        from_a_thread_beside_an_idle_one,
    ],
)
def test_a_wait_for_data_is_found_with_its_line(train):
    loop, verdict = watched(lambda: train(Model(0.005)))
    assert loop.share("data") > 0.5
    assert verdict.text.startswith("The loop waits for data")
    assert "planted" in verdict.lines[0].code
    assert sum(part.seconds for part in loop.parts.values()) == pytest.approx(loop.seconds)


def test_an_unknown_function_is_not_the_step_and_can_be_declared_a_source():
    def train():
        model = Model(0.005)
        for _ in range(20):
            model(puzzle()).sum().backward()

    loop, verdict = watched(train)
    assert loop.share("other") > 0.5
    assert "keeps up" not in verdict.text
    assert verdict.lines[0].function == "puzzle"
    assert "--source" in verdict.remedy
    assert watched(train, sources=["puzzle"])[0].share("data") > 0.5


def test_a_source_is_timed_where_there_is_no_torch_step_and_a_wrong_name_is_noted():
    with harness.watch(sources=["puzzle", "puzle"]) as run:
        for _ in range(15):
            puzzle()
            time.sleep(0.01)
    assert run.result().stall > 0.5
    assert "at most" in run.result().verdict
    assert ["puzle" in note for note in run.result().notes] == [True]


class Slowly(io.BytesIO):
    def write(self, data):
        time.sleep(0.003)
        return len(data)


def logs(model):
    handler = logging.StreamHandler(Slowly())
    for _ in range(10):
        handler.emit(logging.makeLogRecord({}))


def keeps(model):
    torch.save(model.state_dict(), Slowly())


def looks(model, batches=loader(4)):  # noqa: B008
    with torch.no_grad():
        for batch in batches:
            model(batch)


@pytest.mark.parametrize(
    "between, activity", [(logs, "logging"), (keeps, "checkpoints"), (looks, "validation")]
)
def test_what_lies_between_the_steps_is_named(between, activity):
    def train():
        model = Model(0.008)
        for batch in loader():
            model(batch).sum().backward()
            between(model)

    loop, verdict = watched(train)
    assert max(loop.parts, key=loop.share) == activity
    assert activity in verdict.text
    assert "keeps up" not in verdict.text


def test_the_loader_keeps_up_only_with_a_step_that_was_seen():
    def train(step):
        for batch in loader():
            step(batch)

    model = Model(0.04)
    assert "keeps up" in watched(lambda: train(lambda x: model(x).sum().backward()))[1].text
    unseen = watched(lambda: train(lambda _: time.sleep(0.02)))[1]
    assert "keeps up" not in unseen.text
    assert "No forward, backward or optimizer call" in unseen.text


def test_a_training_loop_that_is_a_generator_is_not_taken_for_data():
    def epoch(model):
        for batch in loader():
            model(batch).sum().backward()
            yield

    assert watched(lambda: list(epoch(Model(0.02))))[0].share("data") < 0.3


class Items:
    def __init__(self, seconds, count=40):
        self.seconds, self.count = seconds, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.ones(4)


@pytest.mark.parametrize("slow", [0, 2])
def test_a_slow_first_step_is_apart_from_the_steady_state(slow):
    with harness.watch() as run:
        for number, _ in enumerate(DataLoader(Items(0.02))):
            time.sleep(15 if number == slow else 0.01)
    result = run.result()
    assert result.stall == pytest.approx(2 / 3, abs=0.02)
    assert result.loaders[0].stall == pytest.approx(2 / 3, abs=0.02)
    assert result.loop.start.seconds == pytest.approx(15, abs=0.2)
    assert "That leaves out the start, which took 15" in " ".join(str(run).split())


def test_a_loop_that_is_stuck_in_a_wait_does_not_keep_up():
    class Stuck(Items):
        def __getitem__(self, index):
            if index == 30:
                time.sleep(60)
                seen.append(run.result())
            return torch.ones(4)

    seen, model = [], Model()
    with harness.watch() as run:
        for batch in DataLoader(Stuck(0)):
            model(batch).sum().backward()
    assert seen[0].stall > 0.9


def test_a_slow_sampler_is_named_by_its_own_line():
    data = Items(0.005)

    class ByShape:
        def __iter__(self):
            for start in range(0, 120, 6):
                yield [index for index in range(start, start + 6) if len(data[0])]  # planted

    _, verdict = watched(lambda: list(DataLoader(range(120), batch_sampler=ByShape())))
    assert "the sampler" in verdict.remedy
    assert "planted" in verdict.lines[0].code


def test_a_slow_end_of_an_epoch_is_not_blamed_on_its_start(monkeypatch):
    def linger(_):
        threading.Thread(target=threading.Event().wait).start()

    def join(worker, timeout=None):
        """Let torch's wait for a worker that cannot exit pass on the fake clock."""
        real_join(worker, timeout and 0.01)
        time.sleep(timeout or 0)

    real_join = BaseProcess.join
    monkeypatch.setattr(BaseProcess, "join", join)
    batches = DataLoader(range(20), 2, num_workers=1, worker_init_fn=linger)
    _, verdict = watched(lambda: [list(batches) for _ in range(2)])
    assert "the end of an epoch" in verdict.remedy
    assert "stops the workers" in verdict.remedy
    assert "no daemon" in verdict.remedy


@pytest.mark.parametrize(
    "shuffles, is_told, trains, warns",
    [(True, False, True, True), (True, True, True, False), (False, False, True, False)]
    + [(True, False, False, False)],
)
def test_epochs_in_one_order_name_set_epoch(shuffles, is_told, trains, warns):
    data, model = TensorDataset(torch.zeros(64, 4)), Model(0)
    sampler = DistributedSampler(data, 2, 0, shuffle=shuffles)
    with harness.watch() as run:
        for epoch in range(3):
            model(torch.ones(4)).backward()
            sampler.set_epoch(epoch if is_told else 0)
            for (batch,) in DataLoader(data, 8, sampler=sampler):
                if trains:
                    model(batch).sum().backward()
    assert any("set_epoch" in text for text in warnings_on([run.result()])) == warns


def test_a_compiled_model_is_compiled_as_without_watching():
    def train():
        torch._dynamo.reset()
        graphs = []
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
        def step(batch):
            model(batch + 1).sum().backward()
            optimizer.step()

        for batch in loader(4):
            step(batch)
        return len(graphs), model.weight.tolist()

    with harness.watch() as run:
        found = train()
    assert found == train()
    assert run.result().notes == []
