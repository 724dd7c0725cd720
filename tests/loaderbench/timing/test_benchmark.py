import contextlib
import itertools
import json
import math
import multiprocessing
import os
import pty
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import resource_sharer

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from harness import benchmark

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Passes:
    """Yields None, and has no length."""

    def __init__(self, count, startup=0.0, error=None):
        self.count, self.startup, self.error, self.given = count, startup, error, 0

    def __iter__(self):
        time.sleep(self.startup)
        for _ in range(self.count):
            self.given += 1
            yield None
        if self.error:
            raise self.error


class Sized(Passes):
    def __init__(self, count, length, **options):
        super().__init__(count, **options)
        self.length = length

    def __len__(self):
        return self.length


class Does:
    def __init__(self, action):
        self.action = action

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.action() if index == 3 else index


@given(st.integers(2, 9), st.none() | st.integers(0, 12), st.integers(1, 30), st.integers(0, 12))
def test_the_batches_asked_for_are_timed_whatever_the_length_says(count, length, wanted, warmup):
    loader = Passes(count) if length is None else Sized(count, length)
    result = benchmark(loader, wanted, warmup)
    assert len(result["batch_times"]) == wanted
    assert len(result["restart_times"]) == (loader.given - 1) // count
    assert loader.given <= wanted + min(warmup, wanted) + len(result["restart_times"])
    assert result["avg_time"] == pytest.approx(statistics.mean(result["batch_times"]))
    assert result["std_time"] == pytest.approx(statistics.pstdev(result["batch_times"]))


@pytest.mark.parametrize("warmup", [0, 3, 10])
@pytest.mark.parametrize("loader", [Passes(7), Sized(7, 7), list(range(7))])
def test_none_is_one_epoch(loader, warmup):
    assert len(benchmark(loader, None, warmup).batch_times) == 7


def test_a_generator_is_timed_to_its_end_and_an_endless_one_stays_usable():
    assert len(benchmark((n for n in range(7)), None, 0).batch_times) == 7
    endless = (n for n in itertools.count())
    benchmark(endless, 20, 5)
    assert next(endless) == 25


def test_starting_and_restarting_are_kept_out_of_the_batch_times(fake_clock):
    result = benchmark(Passes(3, startup=0.2), 5, 1)
    assert min(result.first_batch_time, *result.restart_times) >= 0.2 > max(result.batch_times)


@pytest.mark.parametrize(
    "loader, wanted, why",
    [([], 5, "empty"), ([], None, "empty"), ([1, 2], 0, "is 0"), ([1], 5, "one batch an epoch")],
)
def test_nothing_to_time_is_a_warning_and_nan(loader, wanted, why):
    with pytest.warns(RuntimeWarning, match=why):
        result = benchmark(loader, wanted)
    assert math.isnan(result["avg_time"])
    assert math.isnan(result["std_time"])
    assert result["batch_times"] == []
    assert "No batch was timed" in str(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["avg_time"] is None


@pytest.mark.parametrize("warmup, timed", [(2, 6), (10, 4)])
def test_a_spent_generator_gives_the_times_so_far(warmup, timed):
    with pytest.warns(RuntimeWarning, match="ran out after 8"):
        assert len(benchmark(iter(range(8)), 100, warmup).batch_times) == timed


def test_an_error_comes_through_unless_it_follows_the_last_batch():
    with pytest.raises(KeyError):
        benchmark(Sized(3, 4, error=KeyError()))
    with pytest.warns(RuntimeWarning, match="KeyError after its last batch") as caught:
        assert len(benchmark(Sized(4, 4, error=KeyError()), 20).batch_times) == 20
    assert len(caught) == 1


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loader_with_workers_is_usable_afterwards(persistent):
    others = set(multiprocessing.active_children())
    loader = DataLoader(range(24), 4, num_workers=2, persistent_workers=persistent)
    assert len(benchmark(loader, 8, 1).restart_times) == 1
    assert len(set(multiprocessing.active_children()) - others) == 0
    assert torch.cat(list(loader)).tolist() == list(range(24))


def test_a_run_that_only_drains_the_prefetch_queue_is_warned_of():
    with pytest.warns(RuntimeWarning, match="drained the prefetch queue"):
        benchmark(DataLoader(range(99), num_workers=1, prefetch_factor=8), 10)


@pytest.mark.parametrize(
    "number, cause", [(signal.SIGKILL, "out of memory"), (signal.SIGBUS, "--shm-size")]
)
def test_a_killed_worker_is_reported_with_its_likely_cause(number, cause):
    loader = DataLoader(Does(lambda: os.kill(os.getpid(), number)), num_workers=1)
    with pytest.raises(RuntimeError, match=f"worker died.*{cause}"):
        benchmark(loader)


@pytest.mark.parametrize("torch_hears_of_it", [True, False])
def test_a_worker_killed_during_a_handover_is_reported_as_killed(torch_hears_of_it, monkeypatch):
    if not torch_hears_of_it:
        handling = torch.utils.data._utils.signal_handling
        monkeypatch.setattr(handling, "_error_if_any_worker_fails", lambda: None)

    may_die = multiprocessing.Semaphore(0)

    def wait_for_the_death(_):
        if dead:
            return
        [worker] = set(multiprocessing.active_children()) - others
        dead.append(worker)
        may_die.release()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        signal.raise_signal(signal.SIGCHLD)  # which the system may deliver only later

    others, dead = set(multiprocessing.active_children()), []
    # It dies once we wait for it, or else at the worst moment, as the timer is being left.
    monkeypatch.setattr("loaderbench.clock.sleep", wait_for_the_death)
    monkeypatch.setattr("loaderbench.timing.timer._Progress.clear", wait_for_the_death)

    def hang_up_then_die(_):
        def send(connection, pid):
            connection.close()
            may_die.acquire()
            os.kill(os.getpid(), signal.SIGKILL)

        sharer = resource_sharer._resource_sharer  # the worker's own, which hands tensors over
        register = sharer.register
        sharer.register = lambda _, close: register(send, close)

    with pytest.raises(RuntimeError, match="worker died.*out of memory"):
        benchmark(DataLoader(range(99), num_workers=1, worker_init_fn=hang_up_then_die))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stuck_loader_times_out_even_if_it_retries(workers):
    def retry():
        while True:
            with contextlib.suppress(Exception):
                time.sleep(60)

    others, handler = multiprocessing.active_children(), signal.getsignal(signal.SIGALRM)
    with pytest.raises(TimeoutError, match="no batch for 0.2 s"):
        benchmark(DataLoader(Does(retry), num_workers=workers), timeout=0.2)
    assert set(multiprocessing.active_children()) <= set(others)
    assert signal.getsignal(signal.SIGALRM) == handler


def test_timeout_works_off_the_main_thread():
    release = threading.Event()
    with ThreadPoolExecutor() as pool:
        assert len(pool.submit(benchmark, range(50), 9, timeout=60).result().batch_times) == 9
        error = pool.submit(benchmark, Does(release.wait), timeout=0.01).exception()
    release.set()
    assert isinstance(error, TimeoutError)


@pytest.mark.parametrize(
    "loader, items, size",
    [
        ([("key", {"x": torch.zeros(4, 3), "y": [np.zeros(4)]})] * 9, 4, 80),
        ([(np.zeros(4), np.zeros(5))] * 9, None, 72),
        (DataLoader([np.zeros(2)] * 99, 4, collate_fn=list), 4, 64),
        (["text"] * 9, None, None),
    ],
)
def test_rates_are_given_where_they_can_be_known(loader, items, size):
    result = benchmark(loader, 5, 1)
    expected = [amount and pytest.approx(amount / result.avg_time) for amount in (items, size)]
    assert [result.items_per_second, result.bytes_per_second] == expected


@pytest.mark.parametrize(
    "arguments",
    [{"loader": len}, {"n_batches": -1}, {"n_batches": 1.5}, {"n_warmup": None}, {"timeout": 0}],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="must be|cannot loop"):
        benchmark(**{"loader": [1, 2], **arguments})


def test_verbose_prints_each_batch(capsys):
    benchmark(range(3), 3, 1, verbose=True)
    labels = [line.split(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert labels == ["warm-up", "batch 1", "batch 2", "restart", "batch 3"]


def test_a_long_run_shows_progress_on_a_terminal(fake_clock, monkeypatch):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        benchmark(map(time.sleep, [0.3] * 5), 5, 0)
        print("the end", file=stderr, flush=True)
        shown = b""
        while b"the end" not in shown:
            shown += terminal.read(999)
    assert b"of 5 batches" in shown


def test_it_imports_no_torch(python):
    code = "import harness, sys; harness.benchmark(range(9)); print('torch' in sys.modules)"
    assert python("-c", code, anew=True).stdout == "False\n"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_pending_cuda_work_is_not_billed_to_loading():
    loader = (torch.ones(1, device="cuda") for _ in itertools.count())
    next(loader)
    torch.cuda._sleep(2_000_000_000)
    assert benchmark(loader, 3, 0).first_batch_time < 0.3
