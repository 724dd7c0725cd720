import itertools
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import stage
from loaderbench.stages import MAX_BATCHES, MAX_SPANS, for_batch, tracing


def test_stages_nest_as_blocks_and_as_decorators(fake_clock):
    @stage("inner")
    def double(x):
        time.sleep(0.002)
        return 2 * x

    with tracing() as tracer, stage("outer"):
        assert [double(1), double(2)] == [2, 4]
    totals = tracer.take().totals
    assert set(totals) == {("outer",), ("outer", "inner")}
    assert totals["outer",] >= totals["outer", "inner"] >= 4e6
    assert double.__name__ == "double"


def test_a_stage_that_raises_is_closed_and_the_error_comes_through():
    with tracing() as tracer:
        with pytest.raises(KeyError), stage("fails"):
            raise KeyError
        with stage("next"):
            pass
    assert set(tracer.take().totals) == {("fails",), ("next",)}


def test_a_decorated_generator_is_timed_while_it_works(fake_clock):
    @stage("read")
    def items():
        for item in range(3):
            time.sleep(0.002)
            yield item

    with tracing() as tracer:
        for _ in items():
            with stage("use"):
                pass
    totals = tracer.take().totals
    assert set(totals) == {("read",), ("use",)}
    assert totals["read",] >= 6e6


def test_a_decorated_generator_takes_send_throw_and_close():
    closed = []

    @stage("echo")
    def echo():
        said = None
        try:
            while True:
                try:
                    said = yield said
                except KeyError:
                    said = "caught"
        finally:
            closed.append(True)

    with tracing():
        talk = echo()
        assert [next(talk), talk.send(1), talk.throw(KeyError()), talk.send(2)] == [
            None,
            1,
            "caught",
            2,
        ]
        talk.close()
    assert closed == [True]


def test_threads_share_one_timer_and_keep_their_own_batches():
    shared, together = stage("work"), threading.Barrier(4)

    def work(key):
        with for_batch(key):
            for _ in range(key + 1):
                with shared:
                    pass
            together.wait()

    with tracing() as tracer:
        threads = [threading.Thread(target=work, args=(key,)) for key in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [len(tracer.take(key).spans) for key in range(4)] == [1, 2, 3, 4]
    assert not tracer.take().totals


def test_a_stage_that_is_older_than_the_recording_is_left_out():
    early = stage("early")
    early.__enter__()
    with tracing() as tracer, stage("kept"):
        early.__exit__(None, None, None)
    with stage("late"):
        pass
    assert set(tracer.take().totals) == {("kept",)}


def test_memory_does_not_grow_with_spans_names_or_batches():
    def record_some(numbers):
        for number in numbers:
            with for_batch(number), stage(f"item {number}"), stage("same"):
                pass
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        with tracing() as tracer:
            early, late = record_some(range(1000)), record_some(range(1000, 7000))
    finally:
        tracemalloc.stop()
    assert late - early < 50_000
    assert len(tracer.logs) == MAX_BATCHES
    with tracing() as tracer:
        for _ in range(2 * MAX_SPANS):
            with stage("same"):
                pass
    assert len(tracer.take().spans) == MAX_SPANS


def test_a_decorator_without_a_name_is_refused():
    with pytest.raises(TypeError, match="needs a name"):
        stage(len)


def test_no_span_is_lost_when_threads_race_with_the_reader(monkeypatch):
    clock = threading.local()  # on which every span takes 1 ns
    monkeypatch.setattr("loaderbench.clock.now_ns", lambda: next(clock.ticks))

    def work():
        clock.ticks = itertools.count()
        for _ in range(20_000):
            with stage("work"):
                pass

    interval, total = sys.getswitchinterval(), 0
    sys.setswitchinterval(1e-6)
    try:
        with tracing() as tracer, ThreadPoolExecutor(3) as pool:
            jobs = [pool.submit(work) for _ in range(3)]
            while not all(job.done() for job in jobs):
                total += sum(tracer.take().totals.values())
    finally:
        sys.setswitchinterval(interval)
    assert total + sum(tracer.take().totals.values()) == 60_000
