"""The hooks by which a watched run hears of batches, steps, CUDA streams and CUDA graphs.

Modules are left alone, since a hook on them would change what torch.compile makes of a model. The
forward pass is found by sampling.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib import import_module
from typing import Any

import torch

from loaderbench.timing import guard, observer
from loaderbench.timing.iterators import patched
from loaderbench.timing.watch.run import Run


@contextmanager
def hooked() -> Iterator[None]:
    with patched(), ExitStack() as undo:
        guard.attempt(guard.STEPS, _hook_steps, undo)
        guard.attempt(guard.GPU, _hook_cuda, undo)
        yield


def _hook_steps(undo: ExitStack) -> None:
    original = torch.autograd.backward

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


def _hook_cuda(undo: ExitStack) -> None:
    steps_before = weakref.WeakKeyDictionary[Any, int]()  # by graph, when its capture began
    with_a_step = weakref.WeakSet[Any]()

    def began(run: Run, graph: Any) -> None:
        steps_before[graph] = run.steps
        with_a_step.discard(graph)

    def ended(run: Run, graph: Any) -> None:
        if run.steps > steps_before.get(graph, 0):
            with_a_step.add(graph)

    def replayed(run: Run, graph: Any) -> None:
        run.after_replay(graph in with_a_step)

    _tell_after(torch.cuda, "set_stream", Run.on_stream, undo)
    for name, tell in ("capture_begin", began), ("capture_end", ended), ("replay", replayed):
        _tell_after(torch.cuda.CUDAGraph, name, tell, undo)


def _tell_after(owner: Any, name: str, tell: Callable[[Run, Any], None], undo: ExitStack) -> None:
    """After each call of this function, `tell` gets the run and the first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def telling(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not is_compiling() and (run := guard.attempt(guard.GPU, _begun_run)):
            guard.attempt(guard.GPU, tell, run, (*args, *kwargs.values())[0])
        return result

    setattr(owner, name, telling)
    undo.callback(setattr, owner, name, original)


def _begun_run() -> Run | None:
    """A process is not watched for its use of a stream alone."""
    run = observer.begun()
    return run if isinstance(run, Run) else None


def _is_dynamo_compiling() -> bool:
    """Before torch 2.3."""
    return "torch._dynamo" in sys.modules and torch._dynamo.is_compiling()


is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", _is_dynamo_compiling)


def _before_backward(args: tuple[Any, ...]) -> Run | None:
    run = observer.current()
    return run if isinstance(run, Run) and run.before_backward(*args[:1]) else None


def _after_update() -> None:
    if isinstance(run := observer.current(), Run):
        run.after_update()
