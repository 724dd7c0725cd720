"""Scenarios: checks of output that lie beside a suite's benchmarks, and that only the gate runs.

A function `scenario_NAME` gives its checks by name. asv does not see it, so it starts no series.
"""

import ast
import importlib
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path

from loaderbench.cases import Case
from loaderbench.errors import Skip
from loaderbench.gate.suites import Place
from loaderbench.gate.suites.parsing import parse
from loaderbench.operation import Operation

PREFIX = "scenario_"


def cases_of(module: str) -> Iterator[Case]:
    """Import a module, and yield a case for each of its scenarios."""
    for name, function in vars(importlib.import_module(module)).items():
        if name.startswith(PREFIX) and inspect.isfunction(function):
            path = [*module.split(".")[1:], name.removeprefix(PREFIX)]
            yield Case(".".join(path), type="scenario", module=module)


def defined_in(folder: Path) -> list[Case]:
    """Return the scenarios of a folder of benchmarks, read from its source with no import."""
    found = []
    for file in sorted(folder.rglob("*.py")):
        module = parse(file.read_bytes())
        parts = file.relative_to(folder).with_suffix("").parts
        path = [part for part in parts if part != "__init__"]
        for node in module.body if module else ():
            if isinstance(node, ast.FunctionDef) and node.name.startswith(PREFIX):
                name = ".".join([*path, node.name.removeprefix(PREFIX)])
                found.append(Case(name, type="scenario"))
    return found


def opened(case: Case, place: Place) -> Operation:
    """Call a scenario's function, and return an operation with the checks that it gives."""
    name = PREFIX + case.benchmark.rpartition(".")[2]
    function = getattr(importlib.import_module(case.module), name, None)
    if function is None:
        raise Skip("this revision has no such scenario")
    try:
        checks = function()
    except NotImplementedError as error:  # as asv's benchmarks skip
        raise Skip(str(error) or "the scenario skips it") from None
    if not (isinstance(checks, Mapping) and checks and all(map(callable, checks.values()))):
        raise TypeError(f"{name} must return a dict of names and functions")
    named = {str(name): check for name, check in checks.items()}
    return Operation(lambda: None, first_checks=lambda: named, close=place.imports.prove)
