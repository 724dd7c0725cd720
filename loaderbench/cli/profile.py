"""The command `profile`, which profiles the suite's timed cases."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from loaderbench.cli.gates import gate_of, project_of
from loaderbench.cli.options import (
    Bench,
    Config,
    Data,
    Suite,
    Writable,
)
from loaderbench.cli.printing import echo
from loaderbench.folders import expanded
from loaderbench.progress import silent
from loaderbench.units import duration


def profile(
    bench: Bench = None,
    commit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="REV",
            help="Profile this revision. Give two to see what changed. [default: the working tree]",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the files to this folder. [default: profiles]"),
    ] = None,
    data: Data = None,
    config: Config = None,
    suite: Suite = None,
    writable: Writable = None,
) -> None:
    """Profile the suite's timed cases, loader workers included, and draw their call graphs.

    It prints the ten slowest functions of each case. It exits with 1 if a case fails.

    \b
    Examples:
      loaderbench profile --bench Screen
      loaderbench profile --bench dataloaders.Item --commit HEAD~5 --commit HEAD
      loaderbench profile --bench dataloaders.Item --data ~/sessions/mouse1
    """
    from loaderbench.gate import engine, profiling

    def show(one: profiling.Profiled) -> None:
        echo(f"\n{one.case} at {one.commit}", bold=True)
        if one.outcome != "ok":
            echo(f"  {one.outcome}: {one.reason}")
        for name, seconds, part in one.slowest:
            echo(f"  {duration(seconds):>9} {part:5.0%}  {name}")
        if one.changes:
            echo("  Changed most:")
        for change in one.changes:
            echo(
                f"  {duration(change.before):>9} -> {duration(change.after):>9}  {change.function}"
            )

    engine.check(bench or ())
    project = project_of(suite, writable, data)
    # The dashboard shows the project's profiles, which are no place for a lab's own data.
    out = expanded(out or (project.home / "data-profiles" if data else project.profiles)).resolve()
    echo("Time in each function itself for one call, summed over workers and threads.")
    with gate_of(project, silent, data, config, out) as gate:
        found = profiling.profile(
            gate,
            commit or [],
            bench or [],
            out,
            show,
            library=project.name,
            title=project.title,
            seconds=profiling.SMOKE_SECONDS if project.origin[1] == "smoke" else profiling.SECONDS,
        )
    if not shutil.which("dot"):
        echo(f"\n{profiling.NO_GRAPHVIZ}", err=True)
    elif undrawn := [one.case for one in found if one.stem and not one.drawn]:
        echo(f"\nGraphviz could not draw {', '.join(undrawn)}. Try: dot -c", err=True)
    echo(f"\nThe index of all files is {out / 'index.html'}")
    raise typer.Exit(1 if any(one.outcome == "failed" for one in found) else 0)
