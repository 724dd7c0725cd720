"""The user's step under its timers, with the forward and backward passes of torch apart."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from harness.stages import stage
from harness.timing.timer import finish_cuda


def timed_step(step: Callable[[Any], object], undo: ExitStack) -> Callable[[Any], None]:
    # The step's thread, while it is in the step and in neither pass. Modules that run inside
    # another, or as a dataset's transform, are thus left alone.
    watched: list[int] = []

    def watch(owner: Any, attribute: str, name: str) -> None:
        original = getattr(owner, attribute)
        compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)

        @wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if compiling() or not watched or watched[0] != threading.get_ident():
                return original(*args, **kwargs)
            thread = watched.pop()
            try:
                finish_cuda()
                with stage(name):
                    result = original(*args, **kwargs)
                    finish_cuda()
                return result
            finally:
                watched.append(thread)

        setattr(owner, attribute, timed)
        undo.callback(setattr, owner, attribute, original)

    if torch := sys.modules.get("torch"):
        # Global module hooks would put every inner module on torch's slow path.
        watch(torch.nn.Module, "__call__", "forward")
        watch(torch.autograd, "backward", "backward")

    def run(batch: Any) -> None:
        watched.append(threading.get_ident())
        try:
            with stage("step"):
                step(batch)
                finish_cuda()
        finally:
            watched.clear()

    return run
