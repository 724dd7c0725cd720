"""What a user's code relies on beside the data: signatures, defaults, attributes and imports."""

import builtins
import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any
from unittest.mock import patch

from benchmarks.scenarios import common
from benchmarks.scenarios.datasets import devices
from benchmarks.scenarios.recordings import Intervals, Spikes, session, written
from harness.library import measured
from loaderbench.batches import leaves
from loaderbench.operation import Checks
from loaderbench.output.outputs import Promises

MODULES = (
    *("interpolators", "intervals", "experiment", "datasets", "dataloaders", "utils"),
    "filters.common_filters",
)
FRAMEWORKS = "torch", "torchvision", "tensorflow", "jax"  # which take seconds to import


def _functions(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield a module's public functions and methods, also those inherited within the library."""
    package = module.__name__.partition(".")[0]
    for name, value in vars(module).items():
        if name.startswith("_") or getattr(value, "__module__", None) != module.__name__:
            continue
        if inspect.isfunction(value):
            yield name, value
        for part, function in (
            inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ()
        ):
            is_public = part == "__init__" or not part.startswith("_")
            if is_public and function.__module__.partition(".")[0] == package:
                yield f"{name}.{part}", function


def _signatures(name: str) -> Promises:
    """Return a module's functions, with their arguments' order and defaults, as promises.

    A new function, or a new argument with a default that comes last, breaks no promise.
    """
    found = Promises()
    for path, function in _functions(measured().module(name)):
        found[path] = "is there"
        for position, one in enumerate(inspect.signature(function).parameters.values()):
            if one.name in ("self", "cls"):
                continue
            if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD):
                found[f"argument {position} of {path}"] = one.name
            if isinstance(one.default, common.PLAIN):
                found[f"the default of {one.name} in {path}"] = repr(one.default)
    return found


def _defaults() -> Promises:
    """Return each setting of the library's default configurations as a promise."""

    def settings(value: Any) -> Mapping[Any, Any] | None:
        return value if isinstance(value, Mapping) else None

    found = Promises()
    for name, config in vars(measured().module("configs")).items():
        for keys, value in leaves(config, children=settings) if name.startswith("DEFAULT_") else ():
            found[".".join([name, *keys])] = str(value)
    return found


def scenario_signatures() -> Checks:
    checks: Checks = {f"the signatures in {name}": partial(_signatures, name) for name in MODULES}
    return common.without_an_oracle(checks | {"the default configuration": _defaults})


def scenario_attributes() -> Checks:
    """Check that each class keeps its arguments as attributes, as it did."""

    def kept(module: str, name: str, *arguments: Any, **options: Any) -> Promises:
        return common.kept_arguments(common.feature(module, name)(*arguments, **options))

    def of_sessions(name: str, **options: Any) -> Promises:
        joined = common.feature("utils", "SessionConcatDataset")([range(5)])
        return kept("utils", name, joined, batch_size=2, seed=3, **options)

    def of_a_session(module: str, name: str, *arguments: Any, option: str) -> Promises:
        config = {option: measured().config(devices())}
        return kept(module, name, written(session()), *arguments, **config)

    def of_a_device(recording: Any) -> Promises:
        return common.kept_arguments(common.interpolator(written(recording)))

    recordings = {**session().devices, "time intervals": Intervals(), "spikes": Spikes()}
    checks: Checks = {name: partial(of_a_device, one) for name, one in recordings.items()}
    for module, name in ("experiment", "Experiment"), ("datasets", "ChunkDataset"):
        checks[name] = partial(of_a_session, module, name, option="modality_config")
    name = "SimpleChunkedDataset"
    checks[name] = partial(of_a_session, "datasets", name, 9.1, 4, option="interp_config")
    for name in "SessionBatchSampler", "FastSessionDataLoader":
        checks[name] = partial(of_sessions, name)
    return common.without_an_oracle(checks)


def _does_without(name: str) -> Promises:
    """Return the frameworks that importing this module does not ask for, as promises."""
    package, asked = measured().package, set[str]()
    usual = builtins.__import__

    def noting(module: str, globals: Any = None, *arguments: Any, **more: Any) -> Any:
        if (globals or {}).get("__name__", "").partition(".")[0] == package:
            asked.add(module.partition(".")[0])
        return usual(module, globals, *arguments, **more)

    for loaded in [one for one in sys.modules if one.partition(".")[0] == package]:
        del sys.modules[loaded]
    with patch.object(builtins, "__import__", noting):
        measured().module(name)
    return Promises({f"that it does without {one}": True for one in FRAMEWORKS if one not in asked})


def scenario_imports() -> Checks:
    light = "intervals", "interpolators", "experiment"
    return common.without_an_oracle(
        {f"importing {name}": partial(_does_without, name) for name in light}
    )
