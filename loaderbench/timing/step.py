"""The timers around the step that `diagnose` is given."""

import threading
from collections.abc import Callable
from typing import Any

from loaderbench.stages import stage
from loaderbench.timing.cuda import cuda_devices, finish_cuda


class StepTimer:
    """Runs a step as the stage "step", with torch's forward and backward passes apart."""

    def __init__(self, step: Callable[[Any], object]) -> None:
        self._step = step
        self._devices: set[Any] = set()  # on which a batch, or the input of a pass, has been
        # The step's thread, while it is in the step and in neither pass. Modules that run inside
        # another, or as a dataset's transform, are thus left alone.
        self._thread: int | None = None

    def run(self, batch: Any) -> None:
        """Run the step on a batch, and wait for its work on the GPU."""
        self._thread = threading.get_ident()
        self._devices |= cuda_devices(batch)
        try:
            with stage("step"):
                self._step(batch)
                finish_cuda(self._devices)
        finally:
            self._thread = None

    def time_pass(self, name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make a call of torch's, as the stage `name` if it is the step's own outermost one."""
        if self._thread != threading.get_ident():
            return call(*args, **kwargs)
        thread, self._thread = self._thread, None
        try:
            inputs = args[1:] if name == "forward" else args  # without the module itself
            self._devices |= cuda_devices((inputs, kwargs))
            finish_cuda(self._devices)
            with stage(name):
                result = call(*args, **kwargs)
                finish_cuda(self._devices)
            return result
        finally:
            self._thread = thread
