"""The one way in which the commands print."""

import typer

from loaderbench.terminal import printable


def echo(message: object, err: bool = False, bold: bool = False) -> None:
    """Print a message with its control codes escaped. `err` sends it to the standard error."""
    text = printable(str(message))
    typer.echo(typer.style(text, bold=True) if bold else text, err=err)
