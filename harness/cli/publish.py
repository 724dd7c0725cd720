from pathlib import Path
from typing import Annotated

import typer

from harness.cli.demo import how_to_open


def publish(
    recorded: Annotated[
        bool, typer.Option("--recorded", help="Show the committed results. Needs no clone.")
    ] = False,
    results: Annotated[
        Path | None, typer.Option(metavar="DIR", help="[default: the chosen library's results]")
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="New, empty or an earlier site. [default: .asv/html]"),
    ] = None,
) -> None:
    """Write the dashboard: an overview of what changed, asv's pages, and all results as CSV.

    \b
    Examples:
      loaderbench publish
      loaderbench publish --recorded --html /tmp/site
    """
    from harness.folders import SUITE, home
    from harness.history import dashboard
    from harness.history.choice import chosen

    choice = None if recorded else chosen()
    committed = (home() if (home() / "results").exists() else SUITE) / "results"
    results = results or (choice.results() if choice else committed)
    html = (html or home() / ".asv/html").expanduser().absolute()
    typer.echo(f"Library: {choice.description}" if choice else f"Recorded results: {results}")
    dashboard.publish(choice, results.expanduser().absolute(), html)
    typer.echo(how_to_open(html))
