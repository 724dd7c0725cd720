"""What the training loop is doing at a stack: its step, data, logging, and so on.

The step is known by torch's own frames. The others are known by their package, or else by the
name of a function. What is not known is "other", and never counts as the step.
"""

import dis
import inspect
import linecache
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from loaderbench.loaders.introspection import is_users
from loaderbench.timing.stacks import Frame, Stack, frame_at
from loaderbench.timing.watch.timeline import SampledStack

STEP, DATA, LOGGING, CHECKPOINTS = "step", "data", "logging", "checkpoints"
VALIDATION, RANKS, GPU, OTHER = "validation", "other ranks", "waiting for the GPU", "other"
START = "start"  # compiling and importing, whenever they happen
ACTIVITIES = STEP, DATA, LOGGING, CHECKPOINTS, VALIDATION, RANKS, GPU, OTHER

Function = tuple[str, str]  # its file and name


def _modules(names: str) -> tuple[str, ...]:
    """Turn names of modules, separated by spaces, into the prefixes that `is_in` takes."""
    return tuple(f"{name}." for name in names.split())


_LOADERS = _modules("torch.utils.data torchdata loaderbench.loaders")
_PACKAGES = {
    DATA: _LOADERS
    + _modules(
        "torchvision.transforms torchvision.io torchvision.datasets torchaudio.transforms "
        "kornia.augmentation albumentations timm.data webdataset datasets streaming litdata ffcv "
        "nvidia.dali tokenizers accelerate.data_loader"
    ),
    LOGGING: _modules(
        "logging loguru tqdm rich wandb mlflow comet_ml neptune clearml aim tensorboard "
        "tensorboardX torch.utils.tensorboard matplotlib torchmetrics lightning.fabric.loggers "
        "lightning.pytorch.loggers lightning.pytorch.callbacks.progress pytorch_lightning.loggers "
        "pytorch_lightning.callbacks.progress"
    ),
    CHECKPOINTS: _modules("torch.serialization torch.distributed.checkpoint safetensors"),
    VALIDATION: _modules(
        "lightning.pytorch.loops.evaluation_loop pytorch_lightning.loops.evaluation_loop"
    ),
    STEP: _modules(
        "torch.nn torch.autograd torch.optim torch.amp torch.cuda.amp torch.func torch._functorch "
        "torch._dynamo.eval_frame torch._inductor torch.distributions"
    ),
}
_COMPILING = _modules(
    "torch._dynamo.convert_frame torch._inductor.compile_fx importlib._bootstrap _frozen_importlib"
)
_THINGS = "batch|minibatch|data|sample|item|example|image|clip|input"
_NAMES = {
    DATA: rf"(get|next|load|read|fetch|make|draw|sample|prepare)_(\w+_)?({_THINGS})(e?s)?"
    r"|(\w+_)?(augment|collate|preprocess|tokenize|prefetch)\w*",
    VALIDATION: r"(validate|validation|evaluate|evaluation|eval|val|test)(_\w+)?|estimate_loss",
    CHECKPOINTS: r"save(_\w+)?|(write|dump)_(checkpoint|ckpt)",
    LOGGING: r"(log|plot|visuali[sz]e)(_(?!prob|softmax|lik|sig|mel|det|sum|norm|dens)\w+)?",
    STEP: r"forward|criterion|(\w+_)?loss(_fn|_func|_function)?",
}
_DATA_CLASSES = re.compile(r"(Loader|Dataset|Prefetcher|Sampler)\.\w+$")
# Whatever else these hold is the step by a framework's definition.
_STEP_NAMES = "training_step", "compute_loss"
_SYNCHRONIZING = {"item", "cpu", "cuda", "to", "tolist", "synchronize", "float"}
_HARMLESS = {"append", "update", "detach", "numpy", "size", "sum", "mean", "print", "len", "items"}


class Caller(NamedTuple):
    """A function on the way from the training loop to a DataLoader."""

    function: Function
    is_iterator: bool  # a generator or a `__next__`, as all are between it and the loader


def callers_of_loader(frame: FrameType | None) -> Iterator[Caller]:
    """Yield the callers from a DataLoader outwards, up to the `for` over its batches."""
    is_iterator = True
    while frame is not None:
        code, at = frame.f_code, frame_at(frame.f_code, frame.f_lineno, frame.f_globals)
        if not at.is_ours:
            iterates = bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name == "__next__"
            if not iterates and code.co_code[frame.f_lasti] == dis.opmap["FOR_ITER"]:
                return
            is_iterator &= iterates or not is_users(at.file)
            yield Caller(function_of(at), is_iterator and iterates)
        frame = frame.f_back


def function_of(frame: Frame) -> Function:
    return frame.file, frame.function


def is_in(frame: Frame, modules: tuple[str, ...]) -> bool:
    """Return whether a frame is in one of these modules or below. Each name ends with a dot."""
    return f"{frame.module}.".startswith(modules)


def is_source(frame: Frame, sources: Collection[str]) -> bool:
    """Return whether `--source` names a frame's function: alone, or with its class or module."""
    whole = f".{frame.module}.{frame.function}"
    return not frame.is_ours and any(whole.endswith(f".{name}") for name in sources)


def is_in_a_loader(stack: Stack) -> bool:
    return any(is_in(frame, _LOADERS) for frame in stack)


def is_in_backward(stack: Stack) -> bool:
    return any(is_in(frame, ("torch.autograd.",)) for frame in stack)


def runs_a_model(stack: Stack) -> bool:
    """Return whether a stack is within the call of a module that is no known transform."""
    calls = any(
        frame.module == "torch.nn.modules.module" and "call" in frame.function for frame in stack
    )
    return calls and not any(is_in(frame, _PACKAGES[DATA]) for frame in stack)


@dataclass(frozen=True)
class Activities:
    """Names the activity of a sample, by what a run has shown of its functions and loaders."""

    loop: Collection[Function]  # that hold the step, or else the loop over a loader
    passing: dict[Function, int]  # that pass batches on, with the number of their loader
    untrained: Collection[int]  # loaders whose batches no step was seen to follow
    validating: Collection[int]  # those of them that are known to be for validation
    sources: Collection[str] = ()
    uses_gpu: bool = False
    _known: dict[Frame, str | None] = field(default_factory=dict)

    def of(self, seen: SampledStack) -> str:
        """Return the activity of a sample: one of ACTIVITIES, or START."""
        stack = [frame for frame in seen.stack if not _is_a_timer(frame)]
        if seen.waits_for_ranks or any(map(_is_a_collective, stack)):
            return RANKS
        inside = [frame for frame in stack if function_of(frame) not in self.loop]
        if any(is_source(frame, self.sources) for frame in inside):
            return DATA
        if any(is_in(frame, _COMPILING) for frame in inside) and not is_in_a_loader(seen.stack):
            return START
        if passing := [frame for frame in stack if function_of(frame) in self.passing]:
            return LOGGING if is_in(passing[-1], _PACKAGES[LOGGING]) else DATA
        found = next(filter(None, map(self._of_frame, inside)), None) or self._of_line(stack)
        if found in (STEP, GPU, OTHER) and seen.loader in self.validating:
            return VALIDATION
        return found

    def loader_of(self, stack: Stack) -> int | None:
        """Return the number of the loader whose batches this stack passes on, if any."""
        numbers = (self.passing.get(function_of(frame)) for frame in reversed(stack))
        return next((number for number in numbers if number is not None), None)

    def _of_frame(self, frame: Frame) -> str | None:
        """Return the activity that a frame's package or name shows, if any."""
        if frame not in self._known:
            self._known[frame] = _by_package(frame) or _by_name(frame)
        return self._known[frame]

    def _of_line(self, stack: list[Frame]) -> str:
        """Return the activity by the innermost line, for a stack whose functions show none."""
        if not stack:
            return OTHER
        code = linecache.getline(stack[-1].file, stack[-1].line)
        if self.uses_gpu and (stack[-1].module == "torch.cuda" or _only_synchronizes(code)):
            return GPU
        if code.lstrip().startswith("print("):
            return LOGGING
        named = any(frame.function.endswith(_STEP_NAMES) for frame in stack)
        own = next((frame for frame in reversed(stack) if not frame.is_standard), stack[-1])
        return STEP if named or is_in(own, _PACKAGES[STEP]) else OTHER

    def line_of(self, stack: Stack) -> Frame | None:
        """Return the line to blame for a sample.

        It is the user's innermost one, unless the loop itself lies in a framework below it.
        """
        frames = [frame for frame in stack if not (frame.is_ours or frame.is_standard)]
        for frame in reversed(frames):
            if is_users(frame.file):
                return frame
            if function_of(frame) in self.loop and frame.package != "torch":
                break
        return frames[-1] if frames else None


def functions_in(stacks: Iterable[Stack]) -> set[Function]:
    return {function_of(frame) for stack in stacks for frame in stack}


def _only_synchronizes(code: str) -> bool:
    """Return whether a line of code does no more than wait for the GPU or copy to it.

    A line that also builds or indexes an array may be loading it.
    """
    calls = set(re.findall(r"(\w+)\(", code))
    indexes = re.search(r"[\w)]\[(?![\d\"'])", code)
    return bool(calls & _SYNCHRONIZING and calls <= _SYNCHRONIZING | _HARMLESS and not indexes)


def _is_a_timer(frame: Frame) -> bool:
    """Return whether a frame is ours, and not in one of our loaders."""
    return frame.is_ours and not is_in(frame, _LOADERS)


def _is_a_collective(frame: Frame) -> bool:
    """Return whether a frame exchanges data between ranks."""
    if frame.module == "torch.nn.parallel.distributed":
        return "_sync_" in frame.function or "broadcast" in frame.function
    return frame.module == "torch.distributed.distributed_c10d"


def _by_package(frame: Frame) -> str | None:
    """Return the activity of the installed package that a frame is in, if it is known."""
    if is_users(frame.file) and frame.package != "torch":  # a `datasets.py` of the user's own
        return None
    return next((name for name, modules in _PACKAGES.items() if is_in(frame, modules)), None)


def _by_name(frame: Frame) -> str | None:
    """Return the activity that the name of a frame's function or class suggests, if any."""
    if frame.is_standard:  # a loop over a pool's `map` takes its input from there
        return DATA if frame.function.endswith(("result_iterator", "IMapIterator.next")) else None
    if _DATA_CLASSES.search(frame.function):
        return DATA
    name = frame.function.rpartition(".")[2].strip("_").lower()
    return next((kind for kind, pattern in _NAMES.items() if re.fullmatch(pattern, name)), None)
