"""The server's calls that gather exact evidence. Nothing here is timed."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait

from harness import system
from harness.folders import cache_root
from loaderbench.gate.instruments import outputs
from loaderbench.gate.worker.case import RunningCase
from loaderbench.gate.worker.forks import Fork, Stopped, answers, forked, reap, together
from loaderbench.gate.worker.messages import (
    REFERENCE,
    Call,
    Difference,
    Evidence,
    Pair,
    Task,
    UsersLoader,
)

AT_ONCE = 2  # cases, as in a block, so that there is room for them
STEPS = 10  # times a step's time-out, for all steps of a case
REPEATS = 8  # of a check that differs, in a case that is known to vary on the base
ENOUGH = 4  # differences that are no fix. More of them tell a reviewer nothing new


def evidence(jobs: Sequence[tuple[Task, str]], stretch: int = 1) -> list[Evidence]:
    """Run each case on its checkout. None starts after one has hung, so the list may end early."""
    call, found = Call(RunningCase.observe, (stretch,), {}), dict[int, Evidence]()
    waiting, running = deque(range(len(jobs))), dict[Fork, tuple[int, int, ExitStack]]()
    with ExitStack() as all_forks:
        while waiting or running:
            reap()
            while waiting and len(running) < min(AT_ONCE, system.usable_cores()):
                index, own = waiting.popleft(), all_forks.enter_context(ExitStack())
                [fork] = own.enter_context(forked([jobs[index]]))
                running[fork] = index, recordings(), own
                fork.send(call, STEPS)
            first = min(running, key=lambda fork: fork.deadline)
            ready = wait([fork.connection for fork in running], first.deadline - time.monotonic())
            fork = next((fork for fork in running if fork.connection in ready), first)
            index, before, own = running.pop(fork)
            if recordings() != before and index not in found:  # generating one takes memory too
                waiting.append(index)
            with own:
                try:
                    found[index] = fork.receive(call)
                except Stopped:
                    found[index] = Evidence(fork.trace(), fork.failure)
            if fork.failure and fork.failure.hung:
                waiting = deque(index for index in waiting if index in found)
    return [found[index] for index in sorted(found)]


def recordings() -> int:
    """It changes when a recording is generated."""
    folder = cache_root() / "data"
    return folder.stat().st_mtime_ns if folder.exists() else 0


def differences(
    task: Task, checkouts: Sequence[str], digests: Mapping[str, Pair[str]]
) -> list[Difference]:
    """How the checks with unlike digests differ beyond rounding, and which side is right."""
    reap()
    found: list[Difference] = []
    users = isinstance(task.data, UsersLoader)  # it has no reference, and may be random by design
    sides = checkouts if users else [*checkouts, REFERENCE]
    with forked([(task, checkout) for checkout in sides]) as forks:
        answers(forks, RunningCase.start, 0)
        for check, recorded in digests.items():
            try:
                base, head = together(forks[:2], RunningCase.output, check)
                steady = base.digest == recorded[0]
                steady &= not users or recorded[1] in (head.digest, "")
                if steady and not all(each.comparable for each in found):  # perhaps by luck
                    again = (together(forks[:2], RunningCase.output, check) for _ in range(REPEATS))
                    steady = all(tuple(side.digest for side in pair) == recorded for pair in again)
            except Stopped:
                reason = "; ".join(fork.failure.reason for fork in forks[:2] if fork.failure)
                return [*found, Difference(check, f"it differs, and then: {reason}")]
            if not steady:
                found.append(Difference(check, "it varies from run to run", comparable=False))
            elif how := outputs.difference_between(base, head):
                right = (
                    None if users else answers(forks[2:], RunningCase.output, check).get(forks[2])
                )
                raises = bool(head.error)
                found.append(Difference(check, how, outputs.right_side(base, head, right), raises))
            elif head.digest != recorded[1]:
                found.append(Difference(check, "it depends on earlier calls, or on chance"))
            if sum(each.is_worse for each in found) == ENOUGH:
                break
    return found
