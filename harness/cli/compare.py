from typing import Annotated

import typer

from harness.cli.lab import Config, Data, on_data
from harness.cli.options import Bench, Budget, Json, Threshold, share
from harness.cli.status import status
from harness.errors import UserError


def compare(
    base: Annotated[str, typer.Argument(help="A revision of the chosen library.")],
    head: Annotated[
        str | None, typer.Argument(help="Another. [default: the working tree, with its edits]")
    ] = None,
    bench: Bench = None,
    budget: Budget = None,
    threshold: Threshold = "2%",
    controls: Annotated[
        bool, typer.Option("--controls", help="Include cases that never call the library.")
    ] = False,
    allow_output_change: Annotated[
        bool, typer.Option("--allow-output-change", help="Changed output alone exits with 0.")
    ] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print for a pull request.")] = False,
    json: Json = False,
    data: Data = None,
    config: Config = None,
) -> None:
    """Say whether a change made the library slower, or changed its output.

    The two revisions are measured in turns, over fresh processes. Exits with 1 if a case is slower,
    newly fails or changes its output, and with 2 if no case could be settled.

    \b
    Examples:
      loaderbench compare HEAD --bench Screen
      loaderbench compare main my-branch --bench interpolators --markdown
      loaderbench compare HEAD~3 HEAD --bench Steady --threshold 5% --budget 120
      loaderbench compare main --bench Item --data ~/sessions/mouse1 --config train.yaml
    """
    from rich.console import Console

    from harness.history.choice import chosen
    from harness.history.compare import driver, render

    if markdown and json:
        raise UserError("give --markdown or --json, not both.")
    with on_data(data, config), status() as progress:
        result = driver.compare(
            chosen(),
            base,
            head,
            bench or (),
            budget=budget,
            threshold=share(threshold),
            controls=controls,
            progress=progress,
        )
    if json or markdown:
        typer.echo(result.to_json() if json else render.markdown(result))
    else:
        console = Console()
        console.width = console.width if console.is_terminal else 200
        console.print(render.terminal(result))
    code = result.exit_code(allow_output_change)
    if code == 2:
        first = result.cases[0]
        raise UserError(f"no case was settled. {first.name}, {first.verdict}: {first.reason}.")
    raise typer.Exit(code)
