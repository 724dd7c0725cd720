"""The cyclers, samplers and helpers, on datasets of plain numbers."""

import copy
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.scenarios import common
from benchmarks.scenarios.common import errors, member
from loaderbench.operation import Checks
from loaderbench.output.outputs import Promises

SIZES = {"b": 7, "session a": 12, "c": 1, "d": 4}
MOST = 200  # batches, so that a loop with no end has one


def _utility(name: str) -> Any:
    return common.feature("utils", name)


def _datasets() -> dict[str, list[int]]:
    return {name: [*range(100 * size, 101 * size)] for name, size in SIZES.items()}


def _cycler(name: str, to_its_end: bool = False) -> dict[str, Any]:
    """Return two epochs of a cycler. `to_its_end` asks for more than its length."""
    cycler = _utility(name)({key: items for key, items in _datasets().items() if key != "c"})
    most = MOST if to_its_end else len(cycler)
    return {"len": len(cycler)} | {f"epoch {n}": [*islice(cycler, most)] for n in (1, 2)}


class _Reshuffled(list[int]):
    """A dataset that moves its first item to the end whenever a loader has it shuffled."""

    def shuffle_valid_screen_times(self) -> None:
        self[:] = [*self[1:], self[0]]


def _multi_epoch(dataset: Any = range(7), **arguments: Any) -> dict[str, Any]:
    loader = _utility("MultiEpochsDataLoader")(copy.copy(dataset), batch_size=3, **arguments)
    return {"len": len(loader)} | {f"epoch {n}": [*islice(loader, MOST)] for n in (1, 2, 3)}


def scenario_cyclers() -> Checks:
    checks = common.over_options(
        _multi_epoch,
        "a MultiEpochsDataLoader",
        shuffle=[True],
        drop_last=[True],
        shuffle_each_epoch=[True, False],
        dataset=[_Reshuffled(range(8))],
    )
    for name in "LongCycler", "ShortCycler", "Exhauster":
        checks[f"a {name}"] = partial(_cycler, name)
        checks[f"the end of a {name}'s epoch"] = partial(_cycler, name, to_its_end=True)
    checks["cycle"] = lambda: [*islice(_utility("cycle")([3, 1, 2]), 8)]
    made = partial(_utility("MultiEpochsDataLoader"), range(7))
    return checks | errors(
        {"a later change of batch_size": lambda: setattr(made(), "batch_size", 2)}
    )


def _joined(named: bool = True) -> Any:
    """Join the datasets into a SessionConcatDataset, with or without their names."""
    datasets = _datasets()
    return _utility("SessionConcatDataset")([*datasets.values()], [*datasets] if named else None)


def _of_the_joined(named: bool) -> dict[str, Any]:
    joined = _joined(named)
    indices, names = range(len(joined)), [*joined.session_names, "absent"]
    return {
        "items": [joined[index] for index in indices],
        "sessions": [joined.get_session_for_idx(index) for index in indices],
        "indices": {name: joined.get_indices_for_session(name) for name in names},
        "counts": joined.get_sessions_count(),
    }


def _session_sampler(position: int = 0, count: int = 11, **arguments: Any) -> dict[str, Any]:
    sampler = _utility("SessionSpecificSampler")(range(50, 50 + count), 3, **arguments)
    found = {"len": len(sampler), "at first": [*sampler]}
    sampler.set_position(position)
    return found | {"from its position": [*sampler], "again": [*sampler]}


def _batch_sampler(**arguments: Any) -> dict[str, Any]:
    sampler = _utility("SessionBatchSampler")(_joined(), 3, **arguments)
    return {"len": len(sampler), "rounds": [sampler.get_session_cycle() for _ in range(3)]}


def _sampler_with_a_state() -> list[Any]:
    sampler = _utility("SessionSpecificSampler")(range(9), 4, shuffle=True, seed=1)
    sampler.set_state({"prv_rng_state": np.random.RandomState(2).get_state()})
    return [*sampler]


def scenario_samplers() -> Checks:
    joined = _utility("SessionConcatDataset")
    usual: dict[str, Any] = {"shuffle": [True, False], "drop_last": [True, False], "seed": [0, 5]}
    checks = common.over_options(
        _session_sampler, "a SessionSpecificSampler", position=[2, 5], count=[2, 3, 6], **usual
    )
    checks |= common.over_options(_batch_sampler, "a SessionBatchSampler", **usual)
    checks |= {
        "a SessionConcatDataset": partial(_of_the_joined, True),
        "a SessionConcatDataset with no names": partial(_of_the_joined, False),
        "a SessionSpecificSampler that is given a state": _sampler_with_a_state,
    }
    return checks | errors(
        {
            "no datasets": partial(joined, []),
            "too few names": partial(joined, [[1], [2]], ["a"]),
            "a negative index": lambda: _joined()[-1],
            "the index after the last": lambda: _joined()[len(_joined())],
        }
    )


def _fast(**arguments: Any) -> Any:
    return _utility("FastSessionDataLoader")(_joined(), **{"batch_size": 3} | arguments)


def _two_epochs(loader: Any) -> dict[str, Any]:
    return {"len": len(loader)} | {f"epoch {n}": [*islice(loader, MOST)] for n in (1, 2)}


def _counters(loader: Any) -> dict[str, Any]:
    """Return the part of a loader's state that says how far it has come."""
    state = member(loader, "get_state")()
    names = "current_batch", "epoch", "session_positions"
    return {name: state[name] for name in names} | {"active": sorted(state["active_sessions"])}


def _resumed(after: int = 2, lacking: str = "", **arguments: Any) -> dict[str, Any]:
    """Stop a loader `after` so many batches, and return how it and a restored one go on.

    The key `lacking` is left out of the saved state.
    """
    loader, new = _fast(seed=3, **arguments), _fast(seed=3, **arguments)
    for _ in range(after // len(loader)):
        [*islice(loader, MOST)]
    before = [*islice(loader, after % len(loader))]
    state = member(loader, "get_state")()
    saved = copy.deepcopy({key: value for key, value in state.items() if key != lacking})
    new.set_state(saved)
    found = {"before": before, "saved": _counters(loader), "restored": _counters(new)}
    (briefly := _fast(seed=3, **arguments)).set_state(copy.deepcopy(saved))
    found |= {"one batch on": [*islice(briefly, 1), _counters(briefly)]}
    found |= {"resumed": _two_epochs(new), "gone on": _two_epochs(loader)}
    return found | {"at the end": _counters(new), "the state as saved": state["session_positions"]}


def _with_no_state() -> dict[str, Any]:
    loader = _fast()
    next(iter(loader))
    member(loader, "set_state")({})
    return _counters(loader) | _two_epochs(loader)


def _worker_of(_: object) -> int:
    """Collate a batch into the number of workers, which shows where it was made."""
    import torch

    return getattr(torch.utils.data.get_worker_info(), "num_workers", 0)


def _pinning() -> list[bool]:
    """Return each inner loader's pin_memory. With no GPU, only the setting can be seen."""
    loaders = member(_fast(pin_memory=True), "session_dataloaders")
    return [loader.pin_memory for loader in loaders.values()]


def scenario_resuming() -> Checks:
    _utility("SessionConcatDataset")
    checks = common.over_options(
        lambda **arguments: _two_epochs(_fast(**arguments)),
        "a FastSessionDataLoader",
        batch_size=[1, 4],
        shuffle=[True],
        drop_last=[True],
        seed=[0, 5],
        collate_fn=[sum],
    )
    checks |= common.over_options(
        _resumed, "resuming", after=[0, 5, 8, 9, 13], shuffle=[True, False], drop_last=[True, False]
    )
    for key in "current_batch", "epoch", "session_positions", "batches_from_session":
        checks[f"resuming from a state with no {key}"] = partial(_resumed, 14, key)
    for key in "active_sessions", "batch_sampler_state", "session_sampler_states":
        checks[f"resuming from a state with no {key}"] = partial(_resumed, 17, key, shuffle=True)
    checks["num_workers=1"] = lambda: [*islice(_fast(num_workers=1, collate_fn=_worker_of), MOST)]
    checks |= common.without_an_oracle({"pin_memory=True": _pinning})
    checks["resuming from an empty state"] = _with_no_state
    checks["the keys of a state"] = lambda: Promises.fromkeys(_fast().get_state(), "is there")
    return checks


def _behavior(planes: bool) -> dict[str, Any]:
    """Add behavior to the screen as channels, from values or from whole `planes`."""
    import torch

    shapes = {"screen": (2, 5, 3, 4), "eye_tracker": (5, 4), "treadmill": (5, 1)}
    if planes:
        shapes |= {"eye_tracker": (5, 3, 4), "treadmill": (5, 3, 4)}
    item = _utility("add_behavior_as_channels")({k: torch.rand(v) for k, v in shapes.items()})
    return item | {"is contiguous": item["screen"].is_contiguous()}


def _without_nans() -> Any:
    values = np.random.random((5, 4)) * [1, 1e3, 1e-3, 10]
    values[[0, 3, 1], [0, 0, 2]] = values[:, 3] = np.nan
    return _utility("replace_nan_with_batch_mean")(values)


def scenario_helpers() -> Checks:
    return {
        "add_behavior_as_channels": partial(_behavior, planes=False),
        "add_behavior_as_channels, of whole planes": partial(_behavior, planes=True),
        "replace_nan_with_batch_mean": _without_nans,
    }
