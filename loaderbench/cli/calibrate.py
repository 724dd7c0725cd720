"""The command `calibrate`, which finds out how small a change `compare` can detect."""

from pathlib import Path
from typing import Annotated

import typer

from loaderbench.cli.options import (
    Bench,
)
from loaderbench.cli.printing import echo
from loaderbench.errors import UserError
from loaderbench.progress import status


def calibrate(
    bench: Bench = None,
    minutes: Annotated[
        float, typer.Option(min=0, max=1e6, help="Go on adding runs for so long.")
    ] = 4,
    seconds: Annotated[
        float, typer.Option(help="In each run, time each case for at most so long.")
    ] = 6,
    busy: Annotated[
        bool, typer.Option("--busy", help="Do half of the runs beside a spinning process.")
    ] = False,
    save: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Add each run to this file, and carry on from the runs in it."
        ),
    ] = None,
    show: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Count the runs in this file, and measure nothing."),
    ] = None,
) -> None:
    """Find out how small a change `compare` can detect on this machine.

    It compares the chosen library's HEAD with itself, and with itself made 5 % slower (10 % for a
    loader with workers), by default on nine cases. It prints the counts as Markdown.

    \b
    Examples:
      loaderbench calibrate
      loaderbench calibrate --busy --minutes 40 --save calibration.jsonl
      loaderbench calibrate --show calibration.jsonl
    """
    from loaderbench.history import calibration
    from loaderbench.project.library import chosen

    if show:
        if not (runs := calibration.read(show)):
            raise UserError(f"{show} holds no runs. Add some with --save.")
    elif not minutes >= 0:
        raise UserError("--minutes must be a number.")
    else:
        with status() as progress:
            runs = calibration.calibrate(
                chosen(), bench or (), minutes, busy, save, progress, seconds
            )
    echo(calibration.table(runs))
