"""Gathering the exact evidence on a checkout, and what two sides' evidence says with no clock."""

import contextlib
import hashlib
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from harness.folders import cache_root, write_atomically
from loaderbench.cases import Case
from loaderbench.gate.change import Checkout
from loaderbench.gate.instruments import exact, output
from loaderbench.gate.instruments.exact import Evidence
from loaderbench.gate.instruments.memory import Usage
from loaderbench.gate.instruments.output import Difference
from loaderbench.gate.instruments.reach import Trace
from loaderbench.gate.suites import Suite
from loaderbench.gate.verdicts import Measure, Resources, Verdict
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.messages import Failure, Pair, Task
from loaderbench.progress import Progress

# A measure is worse if it rises by this share of the case's own on the base, and by this amount.
LIMITS = {
    "peak": (0.2, 30e6),
    "growth": (0.5, 1000),
    "files": (0.5, 32),
    "file_growth": (0.5, 0.04),
    "size": (0.1, 64),
}
REPEATS, LENGTH = 2, 3  # to confirm that: more pairs of processes, each with more calls
BATCH = 16  # cases between two lines of progress
_NO_TURN = Failure("skipped", "it never got a turn, since another case hung")
_adapter = TypeAdapter(Evidence)


@dataclass(frozen=True)
class Examiner:
    suite: Suite
    worker: Worker
    progress: Progress
    cache_key: object

    def evidence(
        self, checkout: Checkout, cases: Sequence[Case], side: str, worked: Collection[str] = ()
    ) -> dict[str, Evidence]:
        """From the cache where it can be. It ends when a case that `worked` on the base hangs."""
        found = {}
        for case in cases if self.cache_key else ():
            with contextlib.suppress(OSError, ValueError):
                found[case.name] = _adapter.validate_json(self._file(checkout, case).read_bytes())
        lacking = [case for case in cases if case.name not in found]
        while now := lacking[:BATCH]:
            self.progress(f"Checking {side}: {len(found)} of {len(cases)} cases. {now[0].name}")
            tasks = [Task(self.suite, checkout.side, case) for case in now]
            for case, each in zip(now, self.worker.call(exact.gather, tasks), strict=False):
                found[case.name] = each
                lacking.remove(case)
                if self.cache_key and not each.failure:  # a failure may be the machine's
                    write_atomically(self._file(checkout, case), _adapter.dump_json(each).decode())
            if any(e.failure and e.failure.hung and n in worked for n, e in found.items()):
                return found | {case.name: Evidence(Trace(), _NO_TURN) for case in lacking}
        return found

    def _file(self, checkout: Checkout, case: Case) -> Path:
        key = checkout.digest, case.name, self.cache_key, sys.version
        return cache_root() / "evidence" / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.json"

    def judge(self, tasks: Pair[Task], evidence: Pair[Evidence]) -> Verdict:
        """All that can be said of a reached case before it is timed."""
        (base, head), name = evidence, tasks[0].case.name
        if base.failure or head.failure:
            return not_measured(name, base.failure, head.failure)
        self.progress(f"Comparing the output and memory of {name}")
        case = Verdict(name, "same", checked=True)
        if base.work and head.work:
            case = replace(case, work=_pairs(base.work, head.work))
        if base.usage and head.usage:
            resources = self._resources(tasks, base.usage, head.usage)
            case = replace(case, resources=resources, memory=(base.usage.peak, head.usage.peak))
        unlike = {
            check: (digest, head.digests.get(check, ""))
            for check, digest in base.digests.items()
            if digest != head.digests.get(check)
        }
        found = self.worker.call(output.differences, tasks, unlike) if unlike else []
        judged = {one.check for one in found}
        found += [
            Difference(check, output.PRIVATE, comparable=False)
            for check, digest in base.digests.items()
            if output.is_partial(digest) and check not in judged
        ]
        has_output = bool(found) or set(base.digests.values()) - {output.NOTHING}
        compared = bool(has_output) and all(one.comparable for one in found)
        return _with_differences(replace(case, output_compared=compared), found)

    def _resources(self, tasks: Pair[Task], base: Usage, head: Usage) -> Resources:
        """A measure is worse only if head's best figure is, against the base's worst."""
        runs = [(base, head)]

        def measure(key: str) -> Measure:
            old = max(getattr(pair[0], key) for pair in runs)
            new = min(getattr(pair[1], key) for pair in runs)
            (share, amount), own = LIMITS[key], old - base.inherited if key == "peak" else old
            return Measure(old, new, "worse" if new - old > max(share * own, amount) else "same")

        for _ in range(REPEATS):
            if any(measure(key).verdict == "worse" for key in LIMITS):
                again = self.worker.call(exact.gather, tasks, LENGTH)
                used = [side.usage for side in again if side.usage]
                if len(used) == 2:  # a large leak may not survive more calls
                    runs.append((used[0], used[1]))
        return Resources(**{key: measure(key) for key in LIMITS})


def _pairs(base: object, head: object) -> dict[str, Pair[float]]:
    return {key: (value, getattr(head, key)) for key, value in vars(base).items()}


def _with_differences(case: Verdict, found: Sequence[Difference]) -> Verdict:
    if others := [each for each in found if not each.comparable]:
        checks = tuple(each.check for each in others)
        case = replace(case, not_comparable=checks, why_not_comparable=others[0].how)
    if raised := next((each for each in found if each.raises), None):
        case = replace(case, newly_failed=True, reason=f"for {raised.check}: {raised.how}")
    changed = [each for each in found if each.comparable and not each.raises]
    if not changed:
        return case
    # A fix excuses no other difference.
    first = min(changed, key=lambda each: ["base", None, "head"].index(each.right))
    more = [each.check for each in changed if each.right == first.right and each is not first]
    text = f"for {first.check}, {first.how}"
    if more:
        text += f"; also for {', '.join(more[:3])}{' and more' if more[3:] else ''}"
    return replace(case, output_changed=True, output_difference=text, right=first.right)


def not_measured(name: str, base: Failure | None, head: Failure | None) -> Verdict:
    (was, old_reason), (now, reason) = (
        (side.outcome, side.reason) if side else ("ok", "") for side in (base, head)
    )
    if now == "failed":
        new = was != "failed"
        reason = reason if new else f"base fails too. On head: {reason}"
        return Verdict(name, "failed", newly_failed=new, reason=reason)
    if now == "skipped":
        return Verdict(name, "skipped", reason=reason if was == now else f"on head: {reason}")
    reason = f"on base: {old_reason}"
    return Verdict(name, "fixed" if was == "failed" else "skipped", reason=reason)
