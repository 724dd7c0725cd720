from typing import Annotated

import typer

from harness.cli.options import Bench, Budget, Json, Threshold, share
from harness.cli.status import status
from harness.errors import UserError


def bisect(
    good: Annotated[str, typer.Argument(help="A revision before the change.")],
    bad: Annotated[str, typer.Argument(help="A revision after it.")],
    bench: Bench = None,
    budget: Budget = None,
    threshold: Threshold = "2%",
    json: Json = False,
) -> None:
    """Find the commit that made a case slower, with the test of `compare`.

    If several cases match, it follows the one that changed most. If none is slower, it follows
    changed output, a new failure or a speed-up. Exits with 2 if the ends cannot be told apart.

    \b
    Examples:
      loaderbench bisect HEAD~7 HEAD --bench TimeInterval
      loaderbench bisect v0.1 main --bench 'Item.*False' --json
    """
    from harness.history.choice import chosen
    from harness.history.compare import render, search

    if not bench:
        raise UserError("name the case to follow, such as: --bench TimeInterval")
    with status() as progress:
        result = search.bisect(
            chosen(), good, bad, bench, budget=budget, threshold=share(threshold), progress=progress
        )
    typer.echo(result.to_json() if json else render.bisection(result))
    raise typer.Exit(2 if result.outcome == "inconclusive" else 0)
