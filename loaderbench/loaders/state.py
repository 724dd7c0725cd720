"""This puts back what a loader declares as its state, after it was looped over to be timed.

An object's whole state cannot be learned from outside, and half of it put back is worse than
none. So all else stays as looping leaves it.
"""

import copy
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

from loaderbench.batches import digest
from loaderbench.loaders.generators import Generators, is_generator, set_state, state_of
from loaderbench.loaders.introspection import (
    datasets_in,
    is_node,
    is_resumable,
    loaders_in,
    running_iterators,
    samplers_of,
)

# The methods by which an object declares its state: torch's names, and experanto's.
_PROTOCOLS = ("state_dict", "load_state_dict"), ("get_state", "set_state")
# How far a DataLoader has come, beside its iterators: in ours, and in torchdata's.
_PROGRESS = "_has_started", "padded", "next_iter_state", "_initial_iter_for_state_dict"
# Where the next epoch of torchdata.nodes begins. Its `state_dict` is for resuming this one.
_NEXT_EPOCH_OF_NODES = ["epoch", "_epoch", "_started", "_next_iter_state_dict"]
# Their samplers hold only numbers, and take `load_state_dict` to mean "resume within this epoch".
_KNOWN_SAMPLERS = "loaderbench.loaders.", "torchdata.stateful_dataloader."


class DeclaredState(AbstractContextManager["DeclaredState"]):
    """After `with`, the global random generators and the loader's declared state are as before.

    That is the `state_dict` of a loader, a sampler or a dataset, the generators of loaders and
    samplers, and a sampler's epoch. Meanwhile DataLoaders have new workers, and those that were
    running wait untouched.
    """

    def __init__(self, loader: Any) -> None:
        self._loaders = list(loaders_in(loader))
        self._samplers = _distinct(s for one in self._loaders for s in samplers_of(one))
        datasets = (vars(one).get("dataset") for one in self._loaders)
        self._datasets = _distinct(part for dataset in datasets for part in datasets_in(dataset))
        held = (value for one in self._loaders + self._samplers for value in vars(one).values())
        self.generators = _distinct(filter(is_generator, held))
        self.had_workers = False
        self._undo = ExitStack()

    def __enter__(self) -> "DeclaredState":
        # What is saved first is put back last, so a `load_state_dict` cannot spoil it.
        with ExitStack() as self._undo:
            self._save_generators()
            torchs = getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())
            data_loaders = [one for one in self._loaders if isinstance(one, torchs)]
            for loader in data_loaders:
                self._save_attributes(loader, [*_PROGRESS, "_iterator", *running_iterators(loader)])
            for loader in self._loaders:
                if type(loader).__module__.startswith("torchdata.nodes."):
                    self._save_attributes(loader, _NEXT_EPOCH_OF_NODES)
            for sampler in self._samplers:
                if type(sampler).__module__.startswith(_KNOWN_SAMPLERS):
                    self._save_attributes(sampler, list(vars(sampler)))
                else:
                    self._save_attributes(sampler, ["epoch", "_epoch"])
                    self._save_declared(sampler)
            for owner in _distinct(self._datasets + self._loaders):
                # torchdata keeps a loader's place in its iterator, and a node's in its Loader.
                if not (is_resumable(owner) or is_node(owner)):
                    self._save_declared(owner)
            for loader in data_loaders:
                self._set_workers_aside(loader)
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _save_generators(self) -> None:
        """Arrange to restore the global generators, CUDA's, and the loaders' and samplers'."""
        self._undo.enter_context(Generators().borrowed())
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            self._undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        for generator in self.generators:
            self._undo.callback(set_state, generator, state_of(generator))

    def _save_attributes(self, owner: Any, names: list[str]) -> None:
        """Arrange to restore those of the named attributes that `owner` has."""
        own = vars(owner)
        self._undo.callback(own.update, {name: own[name] for name in names if name in own})

    def _save_declared(self, owner: Any) -> None:
        """Arrange to restore an object by its own `load_state_dict` or `set_state`, if any."""
        for getter, setter in _PROTOCOLS:
            if hasattr(type(owner), getter) and hasattr(type(owner), setter):
                with suppress(Exception):  # such as a wrapper around a loader that has no state
                    state = copy.deepcopy(getattr(owner, getter)())
                    self._undo.callback(_load, owner, getter, setter, state, _unset(owner))
                if vars(owner).get("_iter_for_state_dict"):  # torchdata.nodes started, to answer
                    owner._iter_for_state_dict = False
                return

    def _set_workers_aside(self, loader: Any) -> None:
        """Make the loader start new workers, and arrange to end those afterwards."""
        own = vars(loader)
        self._undo.callback(_end_new_workers, loader, list(own.values()))
        for name in running_iterators(loader):
            self.had_workers |= bool(getattr(own[name], "_workers", ()))
            # torch starts persistent workers when it needs them. A subclass expects its own.
            own[name] = None if name == "_iterator" else loader._get_iterator()
        for name in "_has_started", "_initial_iter_for_state_dict":
            if name in own:
                own[name] = False


def _load(owner: Any, getter: str, setter: str, state: Any, unset_before: dict[str, Any]) -> None:
    """Give `owner` its earlier state through its method `setter`, if the state has changed.

    `unset_before` is what `_unset` returned when the state was saved.
    """
    with suppress(Exception):
        if digest(getattr(owner, getter)()) == digest(state):
            return
    unused = unset_before.keys() & _unset(owner).keys()
    try:
        getattr(owner, setter)(state)
    except Exception as error:
        warnings.warn(
            f"{type(owner).__name__}.{setter} raised {error!r}, so the next epoch may start "
            "elsewhere. Build the loader anew before you train.",
            RuntimeWarning,
            stacklevel=1,
        )
    # Many only note where the next epoch is to resume. Nobody asked for that: if they had last
    # run to their end, the next epoch would be empty.
    vars(owner).update({name: unset_before[name] for name in unused})


def _unset(owner: Any) -> dict[str, Any]:
    """Return the object's attributes that are None, False or 0."""
    plain = type(None), bool, int
    return {name: x for name, x in vars(owner).items() if type(x) in plain and not x}


def _end_new_workers(loader: Any, before: list[Any]) -> None:
    """End the workers of each iterator that the loader holds now, but did not hold `before`."""
    for name in running_iterators(loader):
        iterator = vars(loader)[name]
        if hasattr(iterator, "_shutdown_workers") and all(iterator is not old for old in before):
            iterator._shutdown_workers()


def _distinct(values: Iterator[Any] | list[Any]) -> list[Any]:
    """List the values in order, with each object only once."""
    return list({id(value): value for value in values}.values())
