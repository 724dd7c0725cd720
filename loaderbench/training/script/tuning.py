"""`run --tune`: the script's own loader, tuned beside a stand-in for its measured step."""

import hashlib
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import TYPE_CHECKING, Any, NoReturn

from loaderbench.errors import UserError
from loaderbench.importing import once_imported
from loaderbench.training.script.execution import Script
from loaderbench.units import duration, plural

if TYPE_CHECKING:
    from loaderbench.training.script.uses import Use, Uses

BATCHES = 30  # of one loader, by default, before it is tuned
_WARMUP = 5  # steps, which may compile
_WORK = bytes(20_000)  # so much that hashing lets go of the GIL


@dataclass(frozen=True)
class StandIn:
    """Takes as long as the step, and as much of a core. The model is not run."""

    seconds: float
    computing: float  # seconds of those

    def __call__(self, batch: Any) -> None:
        end, computed = time.perf_counter() + self.seconds, time.thread_time() + self.computing
        while time.thread_time() < computed:
            hashlib.sha256(_WORK)
        time.sleep(max(0, end - time.perf_counter()))


def tune_script(
    argv: list[str], is_module: bool, batches: int | None, budget: float, thread_safe: bool
) -> NoReturn:
    script, tuner = (
        Script.prepare(argv, is_module),
        _ScriptTuner(batches or BATCHES, budget, thread_safe),
    )
    with tuner.hooks, once_imported("torch", tuner.hook):
        status = script.status(lambda: tuner.has_begun)
    if not (status or tuner.has_begun):  # the script had fewer batches
        tuner.tune()
    if tuner.error:
        raise tuner.error
    sys.exit(status)


class _ScriptTuner:
    def __init__(self, batches: int, budget: float, thread_safe: bool) -> None:
        self._batches, self._budget, self._thread_safe = batches, budget, thread_safe
        self.hooks, self.has_begun = ExitStack(), False
        self.error: UserError | None = None
        self._uses: Uses | None = None

    def hook(self) -> None:
        from loaderbench.training.script.uses import Uses

        self._uses = Uses(self._on_request)
        self.hooks.enter_context(self._uses.noting())

    def _on_request(self, use: "Use") -> None:
        """The tuning happens within the script, while all that its dataset needs is still open."""
        if self.has_begun or sys.modules["torch.utils.data"].get_worker_info():
            return
        if use.batches >= self._batches:
            self.tune()
            sys.exit()

    def tune(self) -> None:
        self.has_begun = True
        self.hooks.close()
        try:
            print(f"\n{self._report()}", file=sys.__stderr__, flush=True)
        except UserError as error:
            self.error = error

    def _report(self) -> str:
        uses = self._uses.by_site.values() if self._uses else []
        found = [use for use in uses if use.steps]
        if not found:
            raise UserError(
                "no torch DataLoader gave two batches in the script's own process, so there is "
                "nothing to tune. Run it with one rank, and without a launcher."
            )
        group = sys.modules["torch.distributed"]
        if group.is_available() and group.is_initialized() and group.get_world_size() > 1:
            raise UserError("--tune works in one process. Run the script with one rank.")

        from loaderbench.timing.render import printable, wrapped
        from loaderbench.training.tunable import PlainLoader
        from loaderbench.training.tune import tune

        use = max(found, key=lambda use: use.batches)
        steps = list(use.steps)[min(_WARMUP, len(use.steps) // 2) :]
        # The mean, since a step that waits for the GPU now and then takes that time too.
        usual = median(seconds for seconds, _ in steps)
        steps = [step for step in steps if step[0] < 20 * usual + 1]
        step = StandIn(fmean(one[0] for one in steps), fmean(one[1] for one in steps))
        subject = PlainLoader(use.loader, self._thread_safe)
        tuning = tune(subject, self._budget, None, step)
        head = (
            f"The loader of {use.place} was tuned beside a stand-in for the script's step, which "
            f"took {duration(step.seconds)} over {plural(len(steps), 'batch')} and computed for "
            f"{duration(step.computing)} of that."
        )
        if tuning.lines:
            change = f"Change {use.place}, which is\n    {printable(use.code)}\nto\n{tuning.lines}"
            tuning = replace(tuning, lines=change)
        return f"{wrapped([head])}\n\n{tuning}"
