"""Every remedy for a slow or faulty loader, with what it needs and what it changes."""

import re
import sys
from dataclasses import dataclass
from enum import Enum
from importlib.util import find_spec
from pathlib import Path

_OUR_HARNESS = Path(__file__).resolve().parents[2] / "harness" / "__init__.py"


class Effect(Enum):
    """What a remedy changes in the training, given its condition. The mildest comes first."""

    NONE = "That changes neither data nor random numbers."
    ROUNDING = "That can change the rounding, but no random numbers."
    RANDOM_NUMBERS = "That changes the random numbers, but not the data."
    ORDER = "That changes the order of the items, and perhaps the random numbers."
    DATA = "That can change the data and the random numbers."


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """One thing to try. No field has a default, so none can leave out its condition or effect."""

    action: str
    only_if: str | None  # what else must hold, or None if nothing
    effect: Effect

    def __str__(self) -> str:
        condition = f", but only if {self.only_if}" if self.only_if else ""
        return f"{importable(self.action)}{condition}. {self.effect.value}"


def importable(text: str) -> str:
    """Spell our names so that they can be imported, for a user with a `harness` of their own."""
    if "harness." not in text or _harness_is_ours():
        return text
    text = text.replace("harness.stage", "loaderbench.stages.stage")
    return re.sub(r"harness\.(?=(Threaded)?DataLoader|cached)", "loaderbench.loaders.", text)


def _harness_is_ours() -> bool:
    """Say whether `import harness` would give the package that lies beside this one."""
    module = sys.modules.get("harness")
    file = (
        getattr(module, "__file__", None)
        if module
        else getattr(find_spec("harness"), "origin", None)
    )
    return file is not None and Path(file).resolve() == _OUR_HARNESS


def paragraphs(advice: str) -> list[str]:
    """Split advice into parts, each of which ends with one remedy."""
    for effect in Effect:
        advice = advice.replace(f"{effect.value} ", f"{effect.value}\n")
    return advice.split("\n")


def combined(action: str, *parts: Remedy) -> Remedy:
    """Return one remedy that does all the parts, with every condition and the strongest effect."""
    conditions = dict.fromkeys(part.only_if for part in parts if part.only_if)
    effect = max((part.effect for part in parts), key=list(Effect).index, default=Effect.NONE)
    return Remedy(action=action, only_if="; and if ".join(conditions) or None, effect=effect)


# The stages of loading

PREPARE_SAMPLER = Remedy(
    action="Work out what the sampler needs, such as each item's length, once before training",
    only_if="it is not random and is the same in every epoch",
    effect=Effect.NONE,
)
PREPARE_ITEMS = Remedy(
    action="Do that work once, ahead of training",
    only_if="it is not random, follows nothing random, and its result is stored without loss",
    effect=Effect.NONE,
)
CACHE = Remedy(
    action="Cache it",
    only_if="what is cached gives the same result for the same arguments in every epoch",
    effect=Effect.NONE,
)
SPLIT_OFF = Remedy(
    action="Move the slow line into a function of the index or the file's name, and put "
    "@harness.cached on that",
    only_if="that line is not random and follows nothing random",
    effect=Effect.NONE,
)
TOKENISE_ONCE = Remedy(
    action="Tokenise each text once, as the dataset is built or in a method with @harness.cached, "
    "and only pad in collate_fn",
    only_if="a text's tokens are not random and do not depend on the rest of its batch",
    effect=Effect.NONE,
)
READ_LESS = Remedy(
    action="Read less for each item, memory-map the data, or move it to a local disk",
    only_if="its dtype is kept and no item is changed in place",
    effect=Effect.NONE,
)
CACHE_DATA = Remedy(
    action="Switch cache_data",
    only_if="the memory-mapped devices hold float32, which is what experanto caches them as",
    effect=Effect.NONE,
)
DECODE_LESS = Remedy(
    action="Store the data smaller, or use a faster decoder",
    only_if="the model can do with other values",
    effect=Effect.DATA,
)
TRANSFORM_BATCHES = Remedy(
    action="Do random transforms on the whole batch, or on the GPU",
    only_if="each item keeps its own statistics and random draws",
    effect=Effect.DATA,  # another implementation of a resize or a filter gives other values
)
SMALL_DTYPE = Remedy(
    action="Keep items in a small dtype until they are on the device",
    only_if="it holds their values exactly, as uint8 does for raw pixels",
    effect=Effect.NONE,
)
REUSE_MEMORY = Remedy(
    action="With workers, use harness.DataLoader, which reuses the memory of batches",
    only_if="the loader is torch's DataLoader and not a subclass",
    effect=Effect.NONE,
)
FEW_TENSORS = Remedy(
    action="Return a few large tensors in place of NumPy arrays or many small objects",
    only_if="each value keeps its dtype and the step is adapted",
    effect=Effect.NONE,
)
DO_NOT_PIN = Remedy(
    action="Try pin_memory=False",
    only_if="the copy to the GPU need not overlap with the step",
    effect=Effect.NONE,
)
PIN = Remedy(
    action="Set pin_memory=True",
    only_if="there is memory for one more copy of each prefetched batch",
    effect=Effect.NONE,
)
ADD_TIMERS = Remedy(
    action='Put harness.stage("name") around the suspects', only_if=None, effect=Effect.NONE
)
MOVE_TO_WORKERS = Remedy(
    action="Move this work into the dataset or collate_fn of a DataLoader with workers",
    only_if="it needs neither the model, nor the GPU, nor another batch",
    effect=Effect.RANDOM_NUMBERS,
)
FETCH_BATCHES = Remedy(
    action="Fetch a whole batch at once, by giving the loader's BatchSampler as `sampler` with "
    "batch_size=None",
    only_if="there is no collate_fn, and __getitem__ takes a list of indices and treats each row "
    "by itself: a mean, a flip or one random draw would now span the batch",
    effect=Effect.RANDOM_NUMBERS,
)

# Workers and epochs

_STATELESS = "the dataset keeps no state, such as a generator or an open file of its own"
MORE_WORKERS = Remedy(action="Try more workers", only_if=_STATELESS, effect=Effect.RANDOM_NUMBERS)
MORE_STREAM_WORKERS = Remedy(
    action="More workers may help",
    only_if="drop_last is off and __iter__ shards the stream by get_worker_info(), or else each "
    "worker repeats all of it",
    effect=Effect.ORDER,
)
FEWER_WORKERS = Remedy(
    action="Use fewer workers",
    only_if="one is left for a worker_init_fn, and a stream has no drop_last",
    effect=Effect.ORDER,  # of a stream
)
USE_THREADS = Remedy(
    action="Use threads in place of processes",
    only_if="the dataset and its collate_fn are thread-safe",
    effect=Effect.RANDOM_NUMBERS,
)
OTHER_PREFETCH = Remedy(
    action="Lower prefetch_factor",
    only_if="the sampler neither depends on the step nor shares a generator with it mid-epoch",
    effect=Effect.NONE,
)
KEEP_WORKERS = Remedy(
    action="Set persistent_workers=True",
    only_if="nothing changes the dataset, in an epoch or between two",
    effect=Effect.RANDOM_NUMBERS,  # the workers are no longer seeded anew for each epoch
)
END_THREADS = Remedy(
    action="End such threads when the worker's last item is made",
    only_if="their work is done by then",
    effect=Effect.NONE,
)
PREPARE_EPOCHS = Remedy(
    action="Move work out of __iter__ and the sampler, to do it once",
    only_if="it is not random and is the same in every epoch",
    effect=Effect.NONE,
)

# Faults

SHARD_STREAM = Remedy(
    action="In __iter__, keep each worker's own part, by torch.utils.data.get_worker_info()",
    only_if="all workers go through the stream in one order",
    effect=Effect.DATA,
)
MORE_SHARDS = Remedy(
    action="Split it into at least as many shards as all ranks have workers",
    only_if="drop_last is off",
    effect=Effect.ORDER,
)
SEED_WORKERS = Remedy(
    action="Seed it in each worker, from torch.utils.data.get_worker_info().seed",
    only_if="it does not shuffle a stream that the workers then divide",
    effect=Effect.RANDOM_NUMBERS,
)
SET_EPOCH = Remedy(
    action="Call its set_epoch(epoch) before each",
    only_if="every rank passes the same number",
    effect=Effect.ORDER,
)
HOLD_IN_ARRAYS = Remedy(
    action="Hold such data in a NumPy array or a tensor",
    only_if="each item keeps its type and precision",
    effect=Effect.NONE,
)
LET_GO = Remedy(
    action="Empty the list or cache that grows, such as one of losses kept as tensors",
    only_if="training does not read it later",
    effect=Effect.NONE,
)
MORE_CORES = Remedy(
    action="Give the job more cores of its own (taskset, srun --cpus-per-task, docker run --cpus)",
    only_if="num_workers is not worked out from their number",
    effect=Effect.ROUNDING,  # pools of threads grow with the cores, and split sums another way
)
MORE_MEMORY = Remedy(
    action="Give the job more memory (docker run --memory, --shm-size)",
    only_if=None,
    effect=Effect.NONE,
)
ONE_THREAD = Remedy(
    action="Limit each to one, with OMP_NUM_THREADS=1 or the library's own setting "
    "(NUMBA_NUM_THREADS, cv2.setNumThreads, torch.set_num_threads)",
    only_if="those threads draw no random numbers",
    effect=Effect.ROUNDING,
)
SPAWN = Remedy(
    action="If a library does not survive a fork, set multiprocessing_context='spawn'",
    only_if="the dataset can be pickled and reads no global that the script changes",
    effect=Effect.NONE,
)

# The rest of the training loop

BALANCE_RANKS = Remedy(
    action="Give each rank batches of the same cost",
    only_if="every item still comes once an epoch",
    effect=Effect.ORDER,
)
LOG_LESS = Remedy(
    action="Log less often, or log copies from another thread",
    only_if="logging neither draws random numbers nor runs the model",
    effect=Effect.NONE,
)
SAVE_LESS = Remedy(
    action="Save less often, or to a faster disk, or from another thread",
    only_if="that thread gets a copy of the weights",
    effect=Effect.NONE,
)
VALIDATE_LESS = Remedy(
    action="Validate less often, or on less data",
    only_if="no schedule or early stopping depends on it",
    effect=Effect.RANDOM_NUMBERS,  # each pass over a DataLoader draws a seed
)
EXCHANGE_LESS = Remedy(
    action="Run all but the last backward pass of an update under no_sync()",
    only_if="you accumulate gradients already",
    effect=Effect.ROUNDING,
)
