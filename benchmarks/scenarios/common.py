"""What all scenarios use: the library's features, options in pairs, errors and warnings."""

import builtins
import inspect
import itertools
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from harness.library import REFERENCE, measured, options_of
from harness.workloads.checks import is_writable
from loaderbench.errors import Skip
from loaderbench.operation import Checks
from loaderbench.output.outputs import Promises

Options = dict[str, Any]
PLAIN = bool, int, float, str, type(None)
_TRIES = 20  # random rows, of which the one that covers the most pairs is kept


def feature(module: str, name: str) -> Any:
    """Return a class or function of the measured library, or raise Skip if it lacks it."""
    return measured().feature(module, name)


def member(owner: Any, name: str) -> Any:
    """Return an attribute, or raise Skip if this commit lacks it."""
    if not hasattr(owner, name):
        raise Skip(f"this commit has no {getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)


def members(owner: Any, *names: str) -> dict[str, Any]:
    """Return these attributes by name, or raise Skip if this commit lacks one."""
    return {name: member(owner, name) for name in names}


def require_options(module: str, options: Mapping[str, Any]) -> None:
    """Raise Skip unless the module's classes take these options. They might ignore them."""
    for name in options.keys() - options_in(module):
        raise Skip(f"this commit's {module} have no option {name}")


@cache
def options_in(module: str) -> set[str]:
    """Return the parameters of all constructors and `create` methods in a library's module."""
    opened = measured().module(module)
    classes = (one for one in vars(opened).values() if inspect.isclass(one))
    own = (one for one in classes if one.__module__ == opened.__name__)
    return {name for one in own for name in options_of(one)}


def interpolator(folder: str, **options: Any) -> Any:
    """Open one device, or raise Skip if this commit lacks one of the options."""
    require_options("interpolators", options)  # also where it cannot open the recording at all
    return measured().device(folder, **options)


def answers(device: Any, queries: Mapping[str, Any]) -> dict[str, Any]:
    """Return a device's answer to each query, with and without the positions of valid times."""
    found: dict[str, Any] = {}
    with_valid = "return_valid" in inspect.signature(device.interpolate).parameters
    for name, times in queries.items():
        asked = times.copy()
        found[name] = device.interpolate(asked)
        found[f"{name}, whether it is writable"] = is_writable(found[name])
        if with_valid:
            found[f"{name}, with return_valid"] = device.interpolate(asked, return_valid=True)
        found[f"{name}, the times afterwards"] = asked
    return found


def over_options(run: Callable[..., object], what: str, **choices: Sequence[Any]) -> Checks:
    """Make checks that call `run` with no option, with each alone, and with every pair.

    `choices` gives each option's values, and `what` begins the checks' names.
    """
    alone = ({name: value} for name, values in choices.items() for value in values)
    checks: Checks = {}
    for options in {}, *alone, *_in_pairs(choices):
        checks[described(what, options)] = partial(run, **options)
    return checks


def described(what: str, options: Mapping[str, Any]) -> str:
    """Name a check by what it opens, and by the options."""
    settings = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return f"{what} with {settings}" if options else what


def _in_pairs(choices: Mapping[str, Sequence[Any]]) -> Iterator[Options]:
    """Yield a few settings of all options, in which every pair of values comes together.

    They are chosen greedily, and are always the same ones.
    """
    names, chance = list(choices), random.Random(0)
    picks = [[(name, index) for index in range(len(choices[name]))] for name in names]
    left = {
        pair
        for one, other in itertools.combinations(picks, 2)
        for pair in itertools.product(one, other)
    }
    while left:
        first = dict(min(left))
        tries = (
            [(name, first.get(name, chance.randrange(len(choices[name])))) for name in names]
            for _ in range(_TRIES)
        )
        best = max(tries, key=lambda row: len(left.intersection(itertools.combinations(row, 2))))
        left.difference_update(itertools.combinations(best, 2))
        yield {name: choices[name][index] for name, index in best}


def without_an_oracle(checks: Mapping[str, Callable[[], object]]) -> Checks:
    """Make these checks skip on the reference library, for what the library decides itself."""

    def run(check: Callable[[], object]) -> object:
        if measured() == REFERENCE:
            raise Skip("the reference library has no say in this")
        return check()

    return {name: partial(run, check) for name, check in checks.items()}


def errors(actions: Checks) -> Checks:
    """Make a check of each action's error, by its built-in class, since its words may change."""

    def error_of(action: Callable[[], object]) -> str:
        try:
            action()
        except Skip:
            raise
        except Exception as error:
            kinds = (kind.__name__ for kind in type(error).__mro__)
            return next(name for name in kinds if hasattr(builtins, name))
        return "no error"

    named = {f"the error for {name}": partial(error_of, one) for name, one in actions.items()}
    return without_an_oracle(named)


def user_warnings(actions: Checks) -> Checks:
    """Make a check of whether each action gives a UserWarning."""

    def warns(action: Callable[[], object]) -> bool:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            action()
        return any(issubclass(one.category, UserWarning) for one in caught)

    named = {f"the warning for {name}": partial(warns, one) for name, one in actions.items()}
    return without_an_oracle(named)


def how_it_is_mapped(file: str) -> list[str]:
    """Return the permissions with which this process has the file mapped, if it has."""
    with open("/proc/self/maps") as maps:
        return sorted({line.split()[1] for line in maps if line.rstrip().endswith(f"/{file}")})


def kept_arguments(made: object) -> Promises:
    """Return the arguments that an object offers as attributes of the same name."""
    found = Promises()
    for name in inspect.signature(type(made)).parameters.keys() & vars(made).keys():
        value = vars(made)[name]
        found[f"the attribute {name}"] = repr(value) if isinstance(value, PLAIN) else "is there"
    return found
