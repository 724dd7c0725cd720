from pathlib import Path
from typing import Annotated

import typer


def merge(
    shards: Annotated[list[Path], typer.Argument(help="The --results folders of the shards.")],
    results: Annotated[
        Path | None,
        typer.Option(
            file_okay=False, help="The folder to add to. [default: see `loaderbench use`]"
        ),
    ] = None,
) -> None:
    """Join the results of `nightly --shard`. On a conflict it changes nothing, and exits with 2.

    \b
    Examples:
      loaderbench merge shards/*
      loaderbench merge shards/1 shards/2 --results history
    """
    from harness.history.choice import chosen
    from harness.history.nightly.merge import merge

    folders = [shard.expanduser() for shard in shards]
    typer.echo("\n".join(merge(folders, (results or chosen().results()).expanduser())))
