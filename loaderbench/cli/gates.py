"""The options and the gates that `compare`, `bisect` and `profile` share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loaderbench.cli.options import (
    lab_data,
)
from loaderbench.cli.printing import echo
from loaderbench.errors import UserError
from loaderbench.folders import expanded
from loaderbench.progress import Progress

if TYPE_CHECKING:
    from loaderbench.gate.engine import Gate
    from loaderbench.project import Project


NoTiming = Annotated[
    bool, typer.Option("--no-timing", help="Compare only output, work and memory.")
]
Tests = Annotated[
    bool,
    typer.Option(
        "--tests",
        help="Use the project's tests too, if no benchmark covers some of the changed code.",
    ),
]
Loader = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:NAME", help="Compare your own loader, in your own git repository."
    ),
]


def project_of(
    suite: Path | None, writable: list[Path] | None, data: object, tests: bool = False
) -> "Project":
    """Return the project to work on, and print it. With --data that is the chosen library."""
    from loaderbench.project.own import chosen_library, project_to_compare

    if data and (suite or writable or tests):
        raise UserError(
            "--data is for the bundled suite. Leave out --suite, --tests and --writable."
        )
    project = chosen_library() if data else project_to_compare(suite, writable or ())
    echo(f"Library: {project.description}", err=True)
    return project.with_tests() if tests else project


@contextmanager
def gate_of(
    project: "Project",
    progress: Progress,
    data: list[Path] | None,
    config: Path | None,
    out: Path | None = None,
) -> "Iterator[Gate]":
    """Open the project's gate, on a lab's own recordings if `data` names any."""
    from loaderbench.project.own import chosen_library

    with lab_data(data, [config], folder=out) as labs:
        lab = labs[0] if labs else None
        if lab:
            names = ", ".join(session.folder.name for session in lab.surveyed)
            echo("\nNote: ".join([f"Data: {names}", *lab.notes]), err=True)
        with chosen_library().gate(progress, lab) if lab else project.gate(progress) as gate:
            yield gate


def loader_gate(
    target: str, writable: list[Path] | None, others: object, progress: Progress
) -> "AbstractContextManager[Gate]":
    """Open a gate on the loader that `target` names. `others` is true if options conflict."""
    from loaderbench.gate import engine
    from loaderbench.gate.sides.users import UsersRepository, protection_of, top_of
    from loaderbench.gate.suites.loader import LoaderSuite

    if others:
        raise UserError(
            "--loader names the one case. Leave out --bench, --suite, --tests, --data and --config."
        )
    place, _, name = target.rpartition(":")
    if not place.endswith(".py") or not name.isidentifier():
        raise UserError(
            f"--loader is {target!r}. Write FILE.py:NAME, such as train.py:make_loader."
        )
    file, cwd = expanded(place).resolve(), Path.cwd().resolve()
    if not file.is_file():
        raise UserError(f"there is no file {place}. Check the path.")
    if not (top := top_of(file)):
        raise UserError(f"{file} is in no git repository. Put it into the one to be compared.")
    inside = file.relative_to(top)
    repository = UsersRepository(top, protection_of(top, writable or ()), inside)
    suite = LoaderSuite(inside, name, cwd.relative_to(top) if cwd.is_relative_to(top) else None)
    return engine.opened(repository, suite, progress)
