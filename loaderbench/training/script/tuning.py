"""`run --tune`: the script's own loader, tuned beside a stand-in for its measured step.

The tuning happens in a fork that was made before the loader gave its first batch. So the script
has not used the dataset yet, and all that it needs is open.
"""

import os
import sys
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from loaderbench.errors import UserError
from loaderbench.importing import once_imported
from loaderbench.training.forks import WaitingFork
from loaderbench.training.script.execution import Script

if TYPE_CHECKING:
    from loaderbench.training.script.uses import Use, Uses
    from loaderbench.training.stand_in import StandIn

_MOST_WAITING = 8  # forks. A script with more loaders than that has a fork made when it is needed


def tune_script(
    argv: list[str], is_module: bool, batches: int | None, budget: float, thread_safe: bool
) -> NoReturn:
    """Run a script until a loader has given `batches`, tune that loader, and exit."""
    script = Script.prepare(argv, is_module)
    tuner = _ScriptTuner(batches, budget, thread_safe)
    with tuner.forks:
        with tuner.hooks, once_imported("torch", tuner.hook):
            status = script.status(lambda: tuner.has_begun)
        if not tuner.is_in_the_scripts_process:  # but in a child that the script has forked
            tuner.forks.pop_all()
        elif not (status or tuner.has_begun):  # the script had fewer batches
            tuner.tune()
    if tuner.error:
        raise tuner.error
    sys.exit(status)


class _ScriptTuner:
    """Notes a running script's loaders and steps, and tunes the loader that it uses most."""

    def __init__(self, batches: int | None, budget: float, thread_safe: bool) -> None:
        self._batches, self._budget, self._thread_safe = batches, budget, thread_safe
        self.hooks, self.forks, self.has_begun = ExitStack(), ExitStack(), False
        self.error: UserError | None = None
        self._uses: Uses | None = None
        self._waiting: dict[Use, WaitingFork] = {}
        self._pid = os.getpid()

    @property
    def is_in_the_scripts_process(self) -> bool:
        return self._pid == os.getpid()

    def hook(self) -> None:
        """Start to note the script's loaders. Call this once torch is imported."""
        from loaderbench.training.script.uses import Uses

        self._uses = Uses(self._on_request)
        self.hooks.enter_context(self._uses.noting())

    def _on_request(self, use: "Use") -> None:
        """Fork before a loader's first batch. Once it has given enough, tune it and exit."""
        from loaderbench.training.stand_in import BATCHES

        if self.has_begun or not self.is_in_the_scripts_process:
            return
        if use not in self._waiting and len(self._waiting) < _MOST_WAITING:
            self._waiting[use] = self._fork_for(use)
        if use.batches >= (self._batches or BATCHES):
            self.tune()
            sys.exit()

    def _fork_for(self, use: "Use") -> WaitingFork:
        return self.forks.enter_context(WaitingFork(partial(self._tuned, use)))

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

        from loaderbench.target import users_code
        from loaderbench.training.stand_in import StandIn

        use = max(found, key=lambda use: use.batches)
        with users_code(f"the loader of {use.place}"):
            fork = self._waiting.get(use) or self._fork_for(use)
            return str(fork.result(StandIn.of(list(use.steps))))

    def _tuned(self, use: "Use", step: "StandIn") -> str:
        """Tune a loader, in its fork, and return the text for the user."""
        from loaderbench.timing.render import printable, wrapped
        from loaderbench.training.tunable import PlainLoader
        from loaderbench.training.tune import tune

        self.hooks.close()
        site = f"Change {use.place}, which is\n    {printable(use.code)}\nto\n"
        subject = PlainLoader(use.loader, self._thread_safe, site)
        tuning = tune(subject, self._budget, None, step, job=self._pid)
        head = f"The loader of {use.place} was tuned beside {step}."
        return f"{wrapped([head])}\n\n{tuning}"
