from pathlib import Path
from typing import Annotated

import typer


def data(
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    size: Annotated[str, typer.Option(help="smoke, standard or large.")] = "standard",
    sessions: Annotated[
        int, typer.Option(min=1, max=1000, help="With more than one, each gets a folder in OUT.")
    ] = 1,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same bytes.")] = 0,
    encoded: Annotated[bool, typer.Option(help="Store trials as H.264 and PNG.")] = False,
) -> None:
    """Write a synthetic recording with every modality, in experanto's format.

    \b
    Examples:
      loaderbench data my-session --size smoke
      loaderbench data my-sessions --sessions 4
    """
    from harness import synthetic

    members = tuple(
        synthetic.Session(synthetic.chosen_size(size), seed + index, complete=True, encoded=encoded)
        for index in range(sessions)
    )
    synthetic.write(members[0] if sessions == 1 else synthetic.Sessions(members), out)
    typer.echo(f"Wrote {sessions} {size} session{'s' * (sessions > 1)} to {out}")
