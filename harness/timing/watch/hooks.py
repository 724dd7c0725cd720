"""The hooks by which a watched run hears of batches, backward passes and optimizer steps.

Modules are left alone, since a hook on them would change what torch.compile makes of a model. The
forward pass is found by sampling.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib import import_module
from typing import Any

import torch

from harness.timing import guard, observer
from harness.timing.iterators import patched
from harness.timing.watch.run import Run


@contextmanager
def hooked() -> Iterator[None]:
    with patched(), ExitStack() as undo:
        guard.attempt(guard.STEPS, _hook_steps, undo)
        yield


def _hook_steps(undo: ExitStack) -> None:
    original = torch.autograd.backward
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", _is_compiling)

    @wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        run = guard.attempt(guard.STEPS, _before_backward, args)
        try:
            return original(*args, **kwargs)
        finally:
            if run:
                guard.attempt(guard.STEPS, run.after_backward)

    def after_update(*_: Any) -> None:
        if not is_compiling():
            guard.attempt(guard.STEPS, _after_update)

    torch.autograd.backward = backward
    undo.callback(setattr, torch.autograd, "backward", original)
    optimizers = import_module("torch.optim.optimizer")
    undo.callback(optimizers.register_optimizer_step_post_hook(after_update).remove)


def _is_compiling() -> bool:
    """Before torch 2.3."""
    return "torch._dynamo" in sys.modules and torch._dynamo.is_compiling()


def _before_backward(args: tuple[Any, ...]) -> Run | None:
    run = observer.current()
    return run if isinstance(run, Run) and run.before_backward(*args[:1]) else None


def _after_update() -> None:
    if isinstance(run := observer.current(), Run):
        run.after_update()
