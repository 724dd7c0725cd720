"""`run --tune`: the script's own loader, tuned beside a stand-in for its measured step."""

import hashlib
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import TYPE_CHECKING, Any, NoReturn

from loaderbench import clock
from loaderbench.errors import UserError
from loaderbench.importing import once_imported
from loaderbench.training.script.execution import Script
from loaderbench.units import duration, plural

if TYPE_CHECKING:
    from loaderbench.training.script.uses import Use, Uses

BATCHES = 30  # that one loader gives before it is tuned, by default: enough for a mean step
_WARMUP = 5  # steps that are left out of that mean, since they may compile
_PAUSE_FACTOR = 20  # times the median step. A longer one holds a checkpoint or a validation
_PAUSE_SECONDS = 1  # are added to that limit, as a very short step may still wait for its GPU
_WORK = bytes(20_000)  # so many bytes that hashing them lets go of the GIL


@dataclass(frozen=True)
class StandIn:
    """A step that takes as long as the script's, and as much of a core, without the model."""

    seconds: float
    computing: float  # of those seconds, how many keep a core busy

    def __call__(self, batch: Any) -> None:
        end, computed = clock.now() + self.seconds, clock.thread_time() + self.computing
        while clock.thread_time() < computed:
            hashlib.sha256(_WORK)
        clock.sleep(max(0, end - clock.now()))


def usual_steps(steps: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Leave out the first steps and the long pauses. A step is its seconds and its CPU seconds."""
    warm = steps[min(_WARMUP, len(steps) // 2) :]
    longest = _PAUSE_FACTOR * median(seconds for seconds, _ in warm) + _PAUSE_SECONDS
    return [(seconds, computing) for seconds, computing in warm if seconds < longest]


def tune_script(
    argv: list[str], is_module: bool, batches: int | None, budget: float, thread_safe: bool
) -> NoReturn:
    """Run a script until a loader has given `batches`, tune that loader, and exit."""
    script = Script.prepare(argv, is_module)
    tuner = _ScriptTuner(batches or BATCHES, budget, thread_safe)
    with tuner.hooks, once_imported("torch", tuner.hook):
        status = script.status(lambda: tuner.has_begun)
    if not (status or tuner.has_begun):  # the script had fewer batches
        tuner.tune()
    if tuner.error:
        raise tuner.error
    sys.exit(status)


class _ScriptTuner:
    """Notes a running script's loaders and steps, and tunes the loader that it uses most."""

    def __init__(self, batches: int, budget: float, thread_safe: bool) -> None:
        self._batches, self._budget, self._thread_safe = batches, budget, thread_safe
        self.hooks, self.has_begun = ExitStack(), False
        self.error: UserError | None = None
        self._uses: Uses | None = None

    def hook(self) -> None:
        """Start to note the script's loaders. Call this once torch is imported."""
        from loaderbench.training.script.uses import Uses

        self._uses = Uses(self._on_request)
        self.hooks.enter_context(self._uses.noting())

    def _on_request(self, use: "Use") -> None:
        """Tune and end the script, if the loader that is asked for a batch has given enough.

        The tuning happens within the script, while all that its dataset needs is still open.
        """
        if self.has_begun or sys.modules["torch.utils.data"].get_worker_info():
            return
        if use.batches >= self._batches:
            self.tune()
            sys.exit()

    def tune(self) -> None:
        """Tune and print the report. An error is kept for later, so the script cannot catch it."""
        self.has_begun = True
        self.hooks.close()
        try:
            print(f"\n{self._report()}", file=sys.__stderr__, flush=True)
        except UserError as error:
            self.error = error

    def _report(self) -> str:
        """Tune the loader that gave most batches, and return the text for the user."""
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
        steps = usual_steps(list(use.steps))
        # The mean, since a step that waits for the GPU now and then takes that time too.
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
