import inspect
import multiprocessing
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    ChainDataset,
    DataLoader,
    Subset,
    WeightedRandomSampler,
)

import harness
from loaderbench import clock
from loaderbench.stages import tracing
from loaderbench.system import usable_cores

ThreadedDataLoader = partial(harness.ThreadedDataLoader, thread_safe=True)
LARGE = (128, 256)
Pair = namedtuple("Pair", "clip label")


class Items:
    def __init__(self, count, make=lambda index: index):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


class WorkClock(threading.local):
    """A clock on which a thread's time passes only by the work that it declares."""

    seconds = 0.0

    def now(self):
        return self.seconds


WORK = WorkClock()


@pytest.fixture(autouse=True)
def only_declared_work_takes_time(monkeypatch):
    """The loader picks its way of loading by an item's time, which must not depend on the load."""
    monkeypatch.setattr(clock, "now", WORK.now)


def slow(index):
    WORK.seconds += 0.001
    return index


def clip(index):
    slow(index)  # never tiny, so always built in place
    return torch.full(LARGE, float(index))


def lists(loader):
    return [batch.tolist() for batch in loader]


def threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("loader-")]


def threads_end():
    for thread in threads():
        thread.join(30)
    return not threads()


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert threads_end()


@given(st.integers(1, 60), st.integers(1, 9), st.booleans(), st.booleans(), st.booleans())
def test_order_is_torchs_over_several_epochs(count, batch_size, shuffle, drop_last, own_generator):
    def epochs(kind):
        torch.manual_seed(1)
        generator = torch.Generator().manual_seed(2) if own_generator else None
        loader = kind(Items(count), batch_size, shuffle, drop_last=drop_last, generator=generator)
        return len(loader), [lists(loader) for _ in range(3)]

    assert epochs(ThreadedDataLoader) == epochs(DataLoader)


@pytest.mark.parametrize(
    "arguments",
    [
        {"sampler": [7, 3, 3, 1], "batch_size": 3},
        {"sampler": WeightedRandomSampler(range(1, 11), 20), "batch_size": 4},
        {"batch_sampler": [[1], [5, 2, 9], [], [0, 4]]},
        {"batch_size": None, "shuffle": True},
    ],
)
def test_samplers_and_collate_functions_act_as_in_torch(arguments):
    def epoch(kind):
        torch.manual_seed(0)
        return list(kind(Items(10, slow), collate_fn=repr, **arguments))

    assert epoch(ThreadedDataLoader) == epoch(DataLoader)


@pytest.mark.parametrize(
    "make",
    [
        lambda i: {"x": clip(i), "more": {"y": np.full(LARGE, i, np.uint8), "t": i / 2}},
        lambda i: Pair(clip(i).T, [clip(i).bfloat16(), clip(i) > 2, i]),
        lambda i: (clip(i).double() if i % 2 else clip(i),),
        lambda i: dict([("a", clip(i)), ("b", clip(-i))][:: 1 if i % 2 else -1]),
        lambda i: clip(i).requires_grad_(),
    ],
    ids=["nested", "strided", "mixed dtypes", "mixed key order", "gradients"],
)
def test_large_items_collate_as_in_torch(make):
    ours, torchs = (list(kind(Items(7, make), 3)) for kind in (ThreadedDataLoader, DataLoader))
    assert list(map(type, ours)) == list(map(type, torchs))
    torch.testing.assert_close(ours, torchs, rtol=0, atol=0)


def test_unequal_shapes_are_an_error_and_never_broadcast():
    dataset = Items(2, lambda index: np.zeros((1 + index, 20_000)))
    with pytest.raises(RuntimeError, match="equal size"):
        list(ThreadedDataLoader(dataset, 2))


def test_the_datasets_own_items_are_left_as_they_were():
    items = [{"x": clip(index)} for index in range(4)]
    originals = [item["x"] for item in items]
    list(ThreadedDataLoader(items, 2))
    assert all(item["x"] is original for item, original in zip(items, originals, strict=True))


def test_a_dataset_that_reads_in_bulk_gets_whole_batches():
    class Bulk(Items):
        def __getitems__(self, indices):
            return [len(indices)] * len(indices)

    assert lists(ThreadedDataLoader(Subset(Bulk(9), range(5)), 3)) == [[3, 3, 3], [2, 2]]


@pytest.mark.parametrize(
    "keep",
    [lambda b: b, lambda b: b[1, 3:5], lambda b: b.numpy()[1:], torch.from_dlpack],
    ids=["batch", "view", "numpy", "dlpack"],
)
def test_what_the_consumer_holds_is_never_overwritten(keep):
    held = {}
    for number, batch in enumerate(ThreadedDataLoader(Items(80, clip), 2)):
        if number % 5 == 0:
            held[number] = keep(batch)
    for number, kept in held.items():
        expected = keep(torch.stack([clip(2 * number), clip(2 * number + 1)]))
        assert np.array_equal(kept, expected)


def test_the_items_of_one_batch_are_fetched_together():
    meeting = threading.Barrier(4, timeout=30)
    dataset = Subset(Items(12, lambda index: slow(0) if index < 8 else meeting.wait()), range(12))
    *_, batch = lists(ThreadedDataLoader(dataset, 4, num_workers=4, oversubscribe=True))
    assert sorted(batch) == [0, 1, 2, 3]


@pytest.mark.parametrize("ahead", [1, 3])
def test_a_bounded_number_of_batches_is_kept_ready(ahead):
    seen = []
    dataset = Items(400, lambda index: seen.append(slow(index)) or index)
    batches = iter(ThreadedDataLoader(dataset, 4, num_workers=2, prefetch_factor=ahead))
    next(batches)
    # Tasks run in order, so once every thread is in one of these, it has done all before.
    idle = threading.Barrier(len(threads()) + 1, timeout=30)
    for _ in threads():
        batches._pool.submit(idle.wait)
    idle.wait()
    assert sorted(seen) == list(range(4 * (1 + ahead)))


def test_tiny_items_leave_the_threads_and_slow_ones_return_to_them():
    def on_consumer(index):
        if index >= 8000:
            slow(index)
        return threading.current_thread() is threading.main_thread()

    inline = [
        all(batch) for batch in ThreadedDataLoader(Items(8080, on_consumer), 8, collate_fn=list)
    ]
    assert any(inline)
    assert not inline[0]
    assert not inline[-1]


def test_workers_are_clamped_unless_more_are_asked_for():
    def workers(count, **more):
        return ThreadedDataLoader(Items(1), num_workers=count, **more).num_workers

    assert (workers(0), workers(9999)) == (0, usable_cores())
    assert workers(9999, oversubscribe=True) == 9999


def test_torch_keeps_its_threads_in_the_trainer_and_has_one_in_a_worker():
    before = torch.get_num_threads()
    assert lists(ThreadedDataLoader(Items(1, lambda _: torch.get_num_threads()))) == [[1]]
    assert torch.get_num_threads() == before


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"num_workers": 0},
        {"thread_safe": False},
        {"thread_safe": False, "persistent_workers": True},
    ],
)
def test_the_last_batch_is_padded_with_its_first_item(arguments):
    loader = ThreadedDataLoader(Items(6), 4, pad_last=True, **arguments)
    for _ in range(2):
        batches = iter(loader)
        seen = [(batch.tolist(), batches.padded, loader.padded) for batch in batches]
        assert seen == [([0, 1, 2, 3], 0, 0), ([4, 5, 4, 4], 2, 2)]


@pytest.mark.parametrize("make", [int, clip])
def test_each_batch_reports_its_stages(make):
    with tracing() as tracer:
        logs = [tracer.take() for _ in ThreadedDataLoader(Items(40, make), 4)]
    assert [set(log.totals) for log in logs] == [{("fetch",), ("batchify",)}] * 10


def test_iterators_are_independent_and_outlive_their_loader():
    loader = ThreadedDataLoader(Items(4, slow), 2)
    first = iter(loader)
    next(first)
    second = iter(loader)
    del loader
    assert (lists(second), lists(first)) == ([[0, 1], [2, 3]], [[2, 3]])


class Odd(Exception):
    def __init__(self, code, path):
        super().__init__(code, path)


@pytest.mark.parametrize("error", [ValueError("bad"), KeyError("k"), Odd(1, 2), OSError(2, "no")])
def test_an_items_error_keeps_its_type_names_the_index_and_ends_the_threads(error):
    def make(index):
        if index == 5:
            raise error
        return slow(index)

    batches = iter(ThreadedDataLoader(Items(12, make), 4))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(type(error), match="index 5"):
        next(batches)
    assert threads_end()
    assert lists(batches) == [[8, 9, 10, 11]]


def test_an_items_stop_iteration_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(ThreadedDataLoader(Items(4, lambda _: next(iter(()))), 2))


def test_a_stuck_read_times_out():
    release = threading.Event()
    loader = ThreadedDataLoader(Items(2, lambda _: release.wait(30)), 2, timeout=0.05)
    with pytest.raises(TimeoutError, match=r"indices \[0, 1\]"):
        list(loader)
    release.set()


def test_a_break_ends_the_threads():
    loader = ThreadedDataLoader(Items(10**6, slow), 4)
    for _ in loader:
        assert threads()
        break
    assert threads_end()


INTERRUPTED = """
import functools, signal, threading, weakref
weakref.finalize(threading, lambda: print("at exit", threading.active_count()))  # it runs last

def interrupt_once(*_):
    signal.signal(signal.SIGINT, lambda *_: None)
    raise KeyboardInterrupt

signal.signal(signal.SIGINT, interrupt_once)
import harness
from loaderbench.loaders import pool
from loaderbench.loaders.epoch import Epoch
from tests.support.clock import until_waiting
ThreadedDataLoader = functools.partial(harness.ThreadedDataLoader, thread_safe=True)
main, stopping, stop = threading.main_thread(), threading.Event(), pool.ThreadPool.stop
waiting = threading.Event()
wait_for = Epoch._wait_for

def stop_and_release(self, grace=None):
    self.stopped = True
    stopping.set()
    stop(self, 60)

pool.ThreadPool.stop = stop_and_release

class Busy:
    "Items from `first` on last until the threads are told to stop."
    def __init__(self, first): self.first = first
    def __len__(self): return 10**6
    def __getitem__(self, index):
        if index == self.first == 0:
            waiting.wait(60)
            until_waiting(main)
            while not stopping.wait(0.01):  # Python misses a signal just before it takes a lock
                signal.pthread_kill(main.ident, signal.SIGINT)
        return index < self.first or stopping.wait(60)

Epoch._wait_for = lambda *args: waiting.set() or wait_for(*args)
interrupted = iter(ThreadedDataLoader(Busy(0), 100))
try:
    next(interrupted)
except KeyboardInterrupt:
    print("interrupted", threading.active_count())
stopping.clear()
next(running := iter(ThreadedDataLoader(Busy(4), 4, timeout=60)))
print("running", threading.active_count() > 1)
"""


def test_ctrl_c_and_exit_end_the_threads(python):
    done = python("-c", INTERRUPTED, cwd=Path(__file__).parents[3], torch=True)
    assert done.stdout == "interrupted 1\nrunning True\nat exit 1\n", done.stderr
    assert done.returncode == 0


def test_each_thread_can_have_its_own_dataset():
    made = []

    def build():
        made.append(owner := threading.get_ident())
        return Items(400, lambda _: threading.get_ident() == owner)

    loader = ThreadedDataLoader(
        build(), 4, num_workers=3, oversubscribe=True, dataset_factory=build
    )
    assert all(batch.all() for batch in loader)
    assert 1 < len(made) == len(set(made)) <= 4


@pytest.mark.parametrize(
    ("dataset", "arguments", "reason"),
    [
        (iter([]), {}, "cannot be indexed"),
        (ChainDataset([]), {"pad_last": True}, "map-style"),
        (Items(1), {"timeout": float("nan")}, "Give seconds"),
        (Items(1), {"pad_last": True, "drop_last": True}, "pad_last"),
        (Items(1), {"prefetch_factor": 0}, "at least 1"),
        (Items(1), {"thread_safe": "false"}, "True or False"),
        (Items(1), {"batch_size": 0}, "batch_size"),
        (Items(1), {"dataset_factory": Items(1)}, "function"),
    ],
)
def test_bad_arguments_are_refused(dataset, arguments, reason):
    with pytest.raises(ValueError, match=reason):
        ThreadedDataLoader(dataset, **arguments)


def test_it_takes_every_argument_of_torchs_loader_in_its_place():
    kinds = harness.ThreadedDataLoader, DataLoader
    ours, torchs = (inspect.signature(kind).parameters for kind in kinds)
    assert list(ours)[: len(torchs)] == list(torchs)
    assert isinstance(ThreadedDataLoader([1]), DataLoader)


class Lazy:
    """A sampler that draws each index from the global generator, as it is asked."""

    def __len__(self):
        return 30

    def __iter__(self):
        return (int(torch.randint(99, ())) for _ in range(30))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": Lazy()}])
@pytest.mark.parametrize("dataset", [Items(99, slow), torch.arange(99)])
def test_the_generator_is_drawn_from_as_in_torch_beside_the_steps(dataset, order, persistent):
    def epochs(kind):
        torch.manual_seed(0)
        loader = kind(dataset, 4, num_workers=1, persistent_workers=persistent, **order)
        return [(batch.tolist(), torch.rand(1).item()) for _ in range(3) for batch in loader]

    assert epochs(ThreadedDataLoader) == epochs(DataLoader)


def test_a_part_that_an_item_holds_twice_gives_two_tensors():
    [(first, second)] = ThreadedDataLoader(Items(2, lambda index: [[clip(index)]] * 2), 2)
    first[0].zero_()
    assert second[0].any()


def test_out_of_order_a_slow_batch_lets_others_pass():
    passed = threading.Event()
    dataset = Items(12, lambda index: index if index != 8 or passed.wait(30) else None)
    seen = []
    for batch in ThreadedDataLoader(dataset, num_workers=2, oversubscribe=True, in_order=False):
        seen.append(int(batch))
        if seen[-1] == 9:
            passed.set()
    assert sorted(seen) == list(range(12))
    assert seen.index(9) < seen.index(8)


def test_rebuilt_as_a_plain_loader_it_still_loads_from_the_factory():
    ours = ThreadedDataLoader(range(4), 2, dataset_factory=lambda: Items(4, lambda index: -index))
    assert lists(DataLoader(ours.dataset, 2, num_workers=1)) == lists(ours) == [[0, -1], [-2, -3]]


def test_threads_that_share_an_iterator_get_every_batch_once():
    batches = iter(ThreadedDataLoader(Items(200, slow), 2, timeout=float("inf")))
    with ThreadPoolExecutor(4) as consumers:
        parts = list(consumers.map(lists, [batches] * 4))
    assert sorted(sum(parts, [])) == [[n, n + 1] for n in range(0, 200, 2)]


def test_after_a_fork_the_iterator_says_so_and_the_loader_works():
    loader = ThreadedDataLoader(Items(40, slow), 2)
    next(batches := iter(loader))

    def child():
        with pytest.raises(ValueError, match="forked"):
            next(batches)
        assert len(lists(loader)) == 20

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(60)
    assert process.exitcode == 0
    assert len(lists(batches)) == 19


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_batches_are_pinned():
    loader = ThreadedDataLoader(Items(8, lambda i: (clip(i), i)), 2, pin_memory=True)
    assert [x.is_pinned() and y.is_pinned() for x, y in loader] == [True] * 4


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
def test_mkl_has_one_thread_in_a_worker_and_keeps_its_own_in_the_trainer():
    def threads(_=None):
        return int(torch.__config__.parallel_info().split("mkl_get_max_threads() : ")[1].split()[0])

    before = threads()
    assert lists(ThreadedDataLoader(Items(1, threads))) == [[1]]
    assert threads() == before
