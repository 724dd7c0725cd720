"""Gathering the exact evidence on a checkout, and what two sides' evidence says with no clock."""

import contextlib
import hashlib
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from harness import synthetic
from harness.folders import cache_root, write_atomically
from loaderbench.gate.reach import Checkout
from loaderbench.gate.verdicts import CaseResult, Measure, Resources
from loaderbench.gate.worker import client, observe
from loaderbench.gate.worker.messages import Difference, Evidence, Failure, Pair, Task, Trace, Usage
from loaderbench.progress import Progress
from loaderbench.project import Project, packages

# A measure is worse if it rises by this share of the case's own on the base, and by this amount.
LIMITS = {
    "peak": (0.2, 30e6),
    "growth": (0.5, 1000),
    "files": (0.5, 32),
    "file_growth": (0.5, 0.04),
}
REPEATS, STRETCH = 2, 3  # to confirm that: more pairs of processes, each with more calls
BATCH = 16  # cases between two lines of progress
_NO_TURN = Failure("skipped", "it never got a turn, since another case hung")
_adapter = TypeAdapter(Evidence)


@dataclass(frozen=True)
class Examiner:
    project: Project
    runner: client.Runner
    task: Callable[[str], Task]
    progress: Progress

    def evidence(
        self, checkout: Checkout, names: Sequence[str], side: str, worked: Collection[str] = ()
    ) -> dict[str, Evidence]:
        """From the cache where it can be. It ends when a case that `worked` on the base hangs."""
        found = {}
        for name in names:
            with contextlib.suppress(OSError, ValueError):
                found[name] = _adapter.validate_json(self._file(checkout, name).read_bytes())
        lacking = [name for name in names if name not in found]
        while now := lacking[:BATCH]:
            self.progress(f"Checking {side}: {len(found)} of {len(names)} cases. {now[0]}")
            jobs = [(self.task(name), str(checkout.folder)) for name in now]
            gathered = self.runner.call(observe.evidence, jobs)
            for name, each in zip(now, gathered, strict=False):
                found[name] = each
                lacking.remove(name)
                # A failure or a skip may be the machine's, and a lab's sessions may change.
                if not each.failure and self.task(name).data is None:
                    write_atomically(self._file(checkout, name), _adapter.dump_json(each).decode())
            if any(e.failure and e.failure.hung and n in worked for n, e in found.items()):
                return found | dict.fromkeys(lacking, Evidence(Trace(), _NO_TURN))
        return found

    def _file(self, checkout: Checkout, name: str) -> Path:
        data = self.task(name).data is None and synthetic.chosen_size()
        key = checkout.digest, name, data, self.project.pins, sys.version, _suite_digest()
        return cache_root() / "evidence" / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.json"

    def judge(self, name: str, sides: Pair[Evidence], checkouts: Sequence[str]) -> CaseResult:
        """All that can be said of a reached case before it is timed."""
        (base, head), task = sides, self.task(name)
        if base.failure or head.failure:
            return not_measured(name, base.failure, head.failure)
        self.progress(f"Comparing the output and memory of {name}")
        case = CaseResult(name, "same", checked=True)
        if base.work and head.work:
            case = replace(case, work=_pairs(base.work, head.work))
        if base.usage and head.usage:
            resources = self._resources(task, base.usage, head.usage, checkouts)
            case = replace(case, resources=resources, memory=(base.usage.peak, head.usage.peak))
        digests = {
            check: (digest, head.digests.get(check, ""))
            for check, digest in base.digests.items()
            if digest != head.digests.get(check)
        }
        if digests:
            found = self.runner.call(observe.differences, task, checkouts, digests)
            case = _with_differences(case, found)
        return case

    def _resources(
        self, task: Task, base: Usage, head: Usage, checkouts: Sequence[str]
    ) -> Resources:
        """A measure is worse only if head's best figure is, against the base's worst."""
        runs = [(base, head)]

        def measure(key: str) -> Measure:
            old = max(getattr(pair[0], key) for pair in runs)
            new = min(getattr(pair[1], key) for pair in runs)
            (share, amount), own = LIMITS[key], old - base.inherited if key == "peak" else old
            return Measure(old, new, "worse" if new - old > max(share * own, amount) else "same")

        jobs = [(task, checkout) for checkout in checkouts]
        for _ in range(REPEATS):
            if any(measure(key).verdict == "worse" for key in LIMITS):
                again = self.runner.call(observe.evidence, jobs, STRETCH)
                used = [side.usage for side in again if side.usage]
                if len(used) == 2:  # a large leak may not survive more calls
                    runs.append((used[0], used[1]))
        return Resources(**{key: measure(key) for key in LIMITS})


def _pairs(base: object, head: object) -> dict[str, Pair[float]]:
    return {key: (value, getattr(head, key)) for key, value in vars(base).items()}


def _with_differences(case: CaseResult, found: Sequence[Difference]) -> CaseResult:
    varying = [each.check for each in found if not each.comparable]
    case = replace(case, not_comparable=tuple(varying))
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


def not_measured(name: str, base: Failure | None, head: Failure | None) -> CaseResult:
    (was, old_reason), (now, reason) = (
        (side.outcome, side.reason) if side else ("ok", "") for side in (base, head)
    )
    if now == "failed":
        new = was != "failed"
        reason = reason if new else f"base fails too. On head: {reason}"
        return CaseResult(name, "failed", newly_failed=new, reason=reason)
    if now == "skipped":
        return CaseResult(name, "skipped", reason=reason if was == now else f"on head: {reason}")
    reason = f"on base: {old_reason}"
    return CaseResult(name, "fixed" if was == "failed" else "skipped", reason=reason)


@cache
def _suite_digest() -> str:
    packages_ = sorted(packages.suite_path().iterdir())
    files = (file for package in packages_ for file in sorted(package.rglob("*.py")))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
