"""The real parts of the seam for time, which other tests replace."""

import sys
import threading

import pytest

from loaderbench import clock
from tests.support.clock import until_waiting

FOREVER = 1e6  # seconds


def test_a_ticker_goes_on_in_a_thread_of_its_own_until_a_tick_gives_no_pause():
    pauses, names = iter([0, 0.001, None]), []

    def tick():
        names.append(threading.current_thread().name)
        return next(pauses)

    ticker = clock.Ticker(tick)
    ticker.start()
    ticker._thread.join()
    assert names == [clock.OUR_THREADS] * 3


def test_waking_and_stopping_cut_a_pause_short():
    ticks, threads = threading.Semaphore(0), threading.active_count()
    ticker = clock.Ticker(lambda: ticks.release() or FOREVER)
    ticker.start()
    assert ticks.acquire(timeout=60)
    ticker.wake()
    assert ticks.acquire(timeout=60)
    ticker.stop()
    assert not ticks.acquire(blocking=False)
    assert threading.active_count() == threads


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_a_running_thread_is_told_from_a_sleeping_one():
    over = threading.Event()
    sleeper = threading.Thread(target=over.wait)
    sleeper.start()
    own, other = map(clock.ThreadState, (threading.get_native_id(), sleeper.native_id))
    try:
        until_waiting(sleeper)
        deadline = clock.monotonic() + 60
        while not other.read()[0]:  # it is on its way into the kernel
            assert clock.monotonic() < deadline
        asleep, queued = own.read()
    finally:
        over.set()
        sleeper.join()
        own.close()
        other.close()
    assert asleep is False
    assert 0 <= queued <= 1


def test_nothing_is_claimed_of_a_thread_that_does_not_exist():
    assert clock.ThreadState(0).read() == (None, 0)


FORKED = """
import os, threading
if os.fork():
    os.wait()
else:
    from loaderbench import clock
    print(clock.ThreadState(clock.native_id(threading.current_thread())).read()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_the_main_threads_state_is_read_after_a_plain_fork(python):
    assert python("-c", FORKED).stdout == "False\n"
