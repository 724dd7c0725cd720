from pathlib import Path
from typing import Annotated

import typer

from harness.errors import UserError


def use(
    path: Annotated[Path | None, typer.Argument(help="Your clone of experanto.")] = None,
    bundled: Annotated[bool, typer.Option("--bundled", help="The bundled library.")] = False,
    extras: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="PACKAGE", help="Add NAME or NAME==VERSION. Repeatable."),
    ] = None,
) -> None:
    """Choose the library that asv and the other commands measure, or show the choice.

    The clone is only ever read. With --with alone, the package is added to the present choice.

    \b
    Examples:
      loaderbench use ~/code/experanto
      loaderbench use ~/code/experanto --with einops==0.8.1
      loaderbench use --bundled
    """
    from harness.folders import home
    from harness.history.choice import choose, chosen

    if path and bundled:
        raise UserError("give a path or --bundled, not both.")
    if path or bundled:
        choice = choose(path, tuple(extras or ()))
    else:
        present = chosen()
        choice = choose(present.path, (*present.extras, *(extras or ())))
    if path or bundled or extras:
        choice.save(home())
    typer.echo(f"Library: {choice.description}\nResults: {choice.results()}")
