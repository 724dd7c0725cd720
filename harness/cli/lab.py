"""The options through which commands take a lab's own sessions."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.errors import UserError

if TYPE_CHECKING:
    from harness.recordings.lab import Lab
    from harness.recordings.loading import LabLoader

Data = Annotated[
    list[Path] | None,
    typer.Option(metavar="SESSION...", help="Your own sessions, or a folder of them. Only read."),
]
Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Your experanto YAML. [default: one for the devices found]"),
]

# The pinned packages come first. This environment's own follow, for typer and the user's --step.
_AGAIN = "import sys; sys.path += {path!r}; from harness.cli import main; main()"


def one_session_each(arguments: list[str]) -> list[str]:
    """`--data a b` as `--data a --data b`: an option can take only a fixed number of values."""
    spread: list[str] = []
    for argument in arguments:
        more = spread[-2:-1] == ["--data"] or "".join(spread[-1:]).startswith("--data=")
        spread += ["--data", argument] if more and not argument.startswith("-") else [argument]
    return spread


def size_in_bytes(text: str | None) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?(?:e\d+)?|\.\d+)\s*([MGT])(i?)B?\s*", text, re.I)
    if not match or not float(match[1]):
        raise UserError(f"--memory is {text!r}. Write a size above 0 with its unit: 8GB or 500MB.")
    return float(match[1]) * (1024 if match[3] else 1000) ** (2 + "MGT".index(match[2].upper()))


@contextmanager
def on_data(data: list[Path] | None, config: Path | None) -> Iterator[None]:
    """While this lasts, the suite's workloads run on the sessions, if there are any."""
    if not data:
        if config:
            raise UserError("--config describes your own sessions. Name them with --data.")
        yield
        return
    from harness.recordings.prepare import prepared

    with prepared(data, config) as lab:
        typer.echo(f"Data: {', '.join(session.folder.name for session in lab.sessions)}", err=True)
        for note in lab.notes:
            typer.echo(f"Note: {note}", err=True)
        yield


@contextmanager
def lab_loader(
    data: list[Path], config: Path | None, limit: float | None, must_fit: bool
) -> Iterator["LabLoader"]:
    """With no experanto installed, the command runs again on the chosen clone, and ends here."""
    from harness.history.choice import chosen
    from harness.library import installed
    from harness.recordings import lab, sizing
    from harness.recordings.prepare import prepared

    if own := lab.given():  # this is the second run
        yield _opened(own, f"{chosen().description}, with the suite's pinned packages")
        return
    with prepared(data, config) as own:
        if must_fit:
            sizing.require_fit(own.sessions, own.config, limit)
        if place := installed():
            yield _opened(own, f"the experanto in {place}")
        elif not chosen().path and find_spec("torch"):
            yield _opened(
                own,
                "the bundled refanto, so these are not experanto's times. Install experanto, or "
                "choose a clone with `loaderbench use PATH`",
            )
        else:
            raise typer.Exit(_again_on_the_clone())


def _opened(own: "Lab", library: str) -> "LabLoader":
    from harness.library import measured
    from harness.recordings.loading import LabLoader

    loader = LabLoader(own, measured())
    loader.notes[:0] = [f"Library: {library}."]
    return loader


def _again_on_the_clone() -> int:
    from harness.folders import home
    from harness.history import checkouts, git, packages
    from harness.history.choice import chosen

    choice = chosen()
    python, environment = packages.interpreter(choice)
    bare = git.git(choice.clone, "rev-parse", "--is-bare-repository") == "true"
    with checkouts.exported(choice, "HEAD" if bare or not choice.path else None) as checkout:
        code = _AGAIN.format(path=[str(checkout), *filter(None, sys.path)])
        environment["LOADERBENCH_HOME"] = str(home())
        with subprocess.Popen([python, "-c", code, *sys.argv[1:]], env=environment) as again:
            try:
                status = again.wait()
            finally:
                again.terminate()
    if status < 0:
        raise UserError("the measuring process was killed. Check the free memory.")
    return status
