import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.options import Bench
from harness.errors import UserError


def nightly(
    revisions: Annotated[
        str, typer.Argument(metavar="[RANGE]", help="A..B, A^!, or all up to a commit.")
    ] = "HEAD",
    bench: Bench = None,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Leave the rest for the next run.")
    ] = None,
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Only part I of N of the benchmarks, from 1.")
    ] = "1/1",
    every_commit: Annotated[
        bool,
        typer.Option(
            "--every-commit",
            help="Also those that leave the library as it was, or are too old to be supported.",
        ),
    ] = False,
    results: Annotated[
        Path | None, typer.Option(file_okay=False, help="[default: see `loaderbench use`]")
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(file_okay=False, help="For the dashboard and summary. [default: .asv/html]"),
    ] = None,
) -> None:
    """Measure the commits that this machine lacks, confirm what changed, and publish.

    It prints a summary, and writes it beside the dashboard as nightly.md and nightly.json. Exit 0
    if all is well, 1 for a newly confirmed regression or breakage, 2 if it could not measure.

    \b
    Examples:
      loaderbench nightly --budget 3600
      loaderbench nightly HEAD~20..HEAD --bench interpolators
      loaderbench nightly --shard 2/4 --results shards/2
    """
    from harness.history.choice import chosen
    from harness.history.nightly import run

    part = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", shard)
    if not part or not 1 <= int(part[1]) <= int(part[2]):
        raise UserError(f"--shard is {shard!r}. Write I/N, with I from 1 to N, such as 2/4.")
    choice = chosen()
    request = run.Request(
        choice,
        results=(results or choice.results()).expanduser(),
        html=html and html.expanduser(),
        revisions=revisions,
        patterns=bench or (),
        budget=budget,
        shard=(int(part[1]), int(part[2])),
        every_commit=every_commit,
    )
    raise typer.Exit(run.nightly(request, partial(typer.echo, err=True), typer.echo))
