"""One verdict on several ranks."""

from dataclasses import replace
from types import SimpleNamespace

from loaderbench.timing.load import Load
from loaderbench.timing.watch.account import Loop, Part
from loaderbench.timing.watch.findings import ProcessIdentity
from loaderbench.timing.watch.ranks import compared, in_lockstep
from loaderbench.timing.watch.result import Diagnoses
from loaderbench.timing.watch.verdict import verdict_on


def rank(number, ranks=2, waits=(), gpu=False, **seconds):
    """100 steps of a second."""
    parts = {name.replace("_", " "): Part(time, []) for name, time in seconds.items()}
    loop = Loop(
        seconds=100,
        turns=100,
        samples=500,
        saw_step=True,
        parts=parts,
        in_loaders=seconds.get("data", 0),
        blocking=seconds["step"] - 5,
        uses_gpu=gpu,
        hidden=None,
        start=Part(0, []),
        start_waited=0,
        over_time=[],
        flames=[],
        updates=len(waits),
        update_waits=list(waits),
    )
    machine = replace(Load().machine(), other_work=0)
    return Diagnoses(
        [], loop.share("data"), machine, [], loop, ProcessIdentity(number, ranks, True)
    )


def test_on_a_gpu_a_longer_backward_pass_is_waiting_for_the_straggler():
    verdict = verdict_on([rank(0, gpu=True, step=100), rank(1, gpu=True, step=30, logging=70)])
    assert verdict.text.startswith("Rank 1 holds up the job: the other ranks wait 70% of the time")
    assert "logging" in verdict.text


def test_a_rank_that_computes_longer_is_told_from_one_that_waits():
    verdict = verdict_on([rank(0, step=100), rank(1, step=40, other_ranks=60)])
    assert verdict.text.startswith("Rank 0 holds up the job")
    assert "its step" in verdict.text


def test_ranks_that_were_timed_apart_get_the_report_of_the_same_ranks_in_one_job():
    fast = SimpleNamespace(seconds_per_batch=0.25, stall=0)
    slow = SimpleNamespace(seconds_per_batch=1, stall=0.75)
    apart = in_lockstep([fast, slow])
    together = [rank(0, step=25, other_ranks=75), rank(1, step=25, data=75)]
    assert apart == compared([one.loop for one in together])
    assert (apart.straggler, apart.stragglers, apart.cause) == (1, [1], "data")


def test_ranks_that_take_turns_to_wait_do_not_keep_up():
    def waits(number):
        return [0.48 * (step % 8 == number) for step in range(101)]

    ranks = [rank(number, 8, waits(number), gpu=True, step=94, data=6) for number in range(8)]
    assert verdict_on(ranks).text.startswith("The job waits for data 48% of the time")


def test_a_job_keeps_up_only_if_all_its_ranks_were_seen():
    ranks = [rank(number, 3, step=98, data=2) for number in range(3)]
    assert verdict_on(ranks).text.startswith("The loader keeps up")
    part = verdict_on(ranks[:2]).text
    assert part.startswith("This is 2 of the job's 3 ranks")
    assert "keeps up" not in part
