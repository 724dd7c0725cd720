from pathlib import Path
from typing import Annotated

import typer

from harness.cli.options import Bench
from harness.cli.status import status
from harness.errors import UserError


def calibrate(
    bench: Bench = None,
    minutes: Annotated[float, typer.Option(min=0, max=1e6, help="How long to add runs.")] = 4,
    seconds: Annotated[float, typer.Option(help="The budget of a run, for each case.")] = 6,
    busy: Annotated[
        bool, typer.Option("--busy", help="Do half of the runs beside a spinning process.")
    ] = False,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add each run to this file, and resume it.")
    ] = None,
    show: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Only count the runs in this file.")
    ] = None,
) -> None:
    """Find out what `compare` can resolve on this machine.

    It compares the chosen library's HEAD with itself, and with itself made 5 % slower (10 % for a
    loader with workers), by default on nine cases. It prints the counts as Markdown.

    \b
    Examples:
      loaderbench calibrate
      loaderbench calibrate --busy --minutes 40 --save calibration.jsonl
      loaderbench calibrate --show calibration.jsonl
    """
    from harness.history.choice import chosen
    from harness.history.compare import calibration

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
    typer.echo(calibration.table(runs))
