from pathlib import Path
from typing import Annotated

import typer

from harness.cli.lab import Config, Data, on_data
from harness.cli.options import Bench


def profile(
    bench: Bench = None,
    commit: Annotated[
        list[str] | None,
        typer.Option(metavar="REV", help="Give two to see what changed. [default: working tree]"),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="[default: profiles]")] = None,
    data: Data = None,
    config: Config = None,
) -> None:
    """Profile the suite's timed cases, loader workers included, and draw their call graphs.

    It prints the ten slowest functions of each case. Exit 1 means that some case failed.

    \b
    Examples:
      loaderbench profile --bench Screen
      loaderbench profile --bench dataloaders.Item --commit HEAD~5 --commit HEAD
      loaderbench profile --bench dataloaders.Item --data ~/sessions/mouse1
    """
    import shutil

    from harness.folders import home
    from harness.history import profiling
    from harness.history.choice import chosen
    from harness.history.pages import amount

    def show(one: profiling.Profiled) -> None:
        typer.secho(f"\n{one.case} at {one.commit}", bold=True)
        if one.outcome != "ok":
            typer.echo(f"  {one.outcome}: {one.reason}")
        for name, seconds, share in one.slowest:
            typer.echo(f"  {amount(seconds):>9} {share:5.0%}  {name}")
        if one.changes:
            typer.echo("  Changed most:")
        for change in one.changes:
            typer.echo(
                f"  {amount(change.before):>9} -> {amount(change.after):>9}  {change.function}"
            )

    # The dashboard shows what is in profiles, which is no place for a lab's own data.
    default = ".asv/data-profiles" if data else "profiles"
    choice, out = chosen(), (out or home() / default).expanduser().resolve()
    typer.echo(f"Library: {choice.description}")
    typer.echo("Time in each function itself for one call, summed over workers and threads.")
    with on_data(data, config):
        found = profiling.profile(choice, commit or [], bench or [], out, show)
    if not shutil.which("dot"):
        typer.echo(f"\n{profiling.NO_GRAPHVIZ}", err=True)
    elif undrawn := [one.case for one in found if one.stem and not one.drawn]:
        typer.echo(f"\nGraphviz could not draw {', '.join(undrawn)}. Try: dot -c", err=True)
    typer.echo(f"\nThe index of all files is {out / 'index.html'}")
    raise typer.Exit(1 if any(one.outcome == "failed" for one in found) else 0)
