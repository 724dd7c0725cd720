"""The commands that choose a library, and measure and publish its history."""

import re
import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from loaderbench.cli.options import Bench, Results, Suite, Writable
from loaderbench.cli.printing import echo
from loaderbench.errors import UserError
from loaderbench.folders import SUITE, expanded, home
from loaderbench.units import plural

Range = Annotated[
    str,
    typer.Argument(
        metavar="[RANGE]", help="The commits: A..B, A^! for one, or a commit with all before it."
    ),
]


def demo(
    out: Annotated[
        Path | None, typer.Option(help="The folder for results and html. [default: .asv/demo]")
    ] = None,
    bench: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
) -> None:
    """Measure the bundled library's example history with asv, and publish its dashboard.

    It then shows one verdict of the gate and one diagnosis. After the installs it takes under
    three minutes, and it carries on where it was interrupted.

    \b
    Examples:
      loaderbench demo
      loaderbench demo --out /tmp/demo
    """
    from loaderbench.site.demo import run_demo

    html = run_demo(expanded(out or home() / ".asv/demo").absolute(), echo, bench)
    echo(how_to_open(html))


def how_to_open(html: Path) -> str:
    """Return the instructions for opening the dashboard that is in `html`."""
    return (
        f"\nThe dashboard is in {html}. To open it, run\n\n"
        f"    python3 -m http.server 8080 --bind 127.0.0.1 --directory {shlex.quote(str(html))}\n\n"
        "and go to http://127.0.0.1:8080"
    )


def use(
    path: Annotated[Path | None, typer.Argument(help="Your clone of experanto.")] = None,
    bundled: Annotated[
        bool, typer.Option("--bundled", help="Choose the bundled example library.")
    ] = False,
    extras: Annotated[
        list[str] | None,
        typer.Option(
            "--with", metavar="PACKAGE", help="Also install NAME or NAME==VERSION. May be repeated."
        ),
    ] = None,
    declared: Annotated[
        bool,
        typer.Option("--with-declared", help="Also install the packages that the clone declares."),
    ] = False,
) -> None:
    """Choose the library that asv and the other commands measure, or show the choice.

    The clone is only ever read. With --with alone, the package is added to the present choice.

    \b
    Examples:
      loaderbench use ~/code/experanto
      loaderbench use ~/code/experanto --with einops==0.8.1
      loaderbench use --bundled
    """
    from loaderbench.project.library import choose, chosen

    if path and bundled:
        raise UserError("give a path or --bundled, not both.")
    if path or bundled:
        project = choose(path, tuple(extras or ()))
    else:
        present = chosen()
        project = choose(present.path, (*present.added, *(extras or ())))
    if declared and project.path:
        from loaderbench.gate.sides.unpinned import unpinned

        project = choose(project.path, (*project.added, *unpinned(project.path, project.pins)))
    if path or bundled or extras or declared:
        project.save(home())
    echo(f"Library: {project.description}\nResults: {project.results()}")


def data(
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    size: Annotated[str, typer.Option(help="The size: smoke, standard or large.")] = "standard",
    sessions: Annotated[
        int,
        typer.Option(
            min=1,
            max=1000,
            help="Write so many sessions. If there are several, each gets a folder in OUT.",
        ),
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
    echo(f"Wrote {plural(sessions, f'{size} session')} to {out}")


def publish(
    recorded: Annotated[
        bool,
        typer.Option(
            "--recorded", help="Publish the results that are committed here. This needs no clone."
        ),
    ] = False,
    results: Results = None,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Write the site to this folder. [default: .asv/html]",
        ),
    ] = None,
    suite: Suite = None,
) -> None:
    """Write the dashboard: an overview of what changed, asv's pages, and all results as CSV.

    \b
    Examples:
      loaderbench publish
      loaderbench publish --recorded --html /tmp/site
    """
    from loaderbench.project.own import project_here
    from loaderbench.site import publish as site

    project = None if recorded else project_here(suite)
    committed = (home() if (home() / "results").exists() else SUITE) / "results"
    results = results or (project.results() if project else committed)
    html = expanded(html or (project.home if project else home() / ".asv") / "html").absolute()
    echo(f"Library: {project.description}" if project else f"Recorded results: {results}")
    site.publish(project, expanded(results).absolute(), html)
    echo(how_to_open(html))


def nightly(
    revisions: Range = "HEAD",
    bench: Bench = None,
    budget: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="Stop after so long, and leave the rest for the next run."
        ),
    ] = None,
    shard: Annotated[
        str,
        typer.Option(metavar="I/N", help="Run only part I of N of the benchmarks, counted from 1."),
    ] = "1/1",
    every_commit: Annotated[
        bool,
        typer.Option(
            "--every-commit",
            help="Also measure commits that leave the library as it was, or that are too old.",
        ),
    ] = False,
    results: Results = None,
    html: Annotated[
        Path | None,
        typer.Option(
            file_okay=False, help="Write the dashboard and the summary here. [default: .asv/html]"
        ),
    ] = None,
    suite: Suite = None,
    writable: Writable = None,
) -> None:
    """Measure the commits that this machine lacks, confirm what changed, and publish.

    It prints a summary, and writes it beside the dashboard as nightly.md and nightly.json. It exits
    with 1 if it raises a new alarm, and with 2 if it could not measure.

    \b
    Examples:
      loaderbench nightly --budget 3600
      loaderbench nightly HEAD~20..HEAD --bench interpolators
      loaderbench nightly --shard 2/4 --results shards/2
    """
    from loaderbench.history.nightly import run
    from loaderbench.project.own import project_here
    from loaderbench.site import publish as site

    part = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", shard)
    if not part or not 1 <= int(part[1]) <= int(part[2]):
        raise UserError(f"--shard is {shard!r}. Write I/N, with I from 1 to N, such as 2/4.")
    project = project_here(suite, writable or ())
    request = run.NightlyRequest(
        project,
        results=expanded(results or project.results()),
        html=html and expanded(html),
        revisions=revisions,
        patterns=bench or (),
        budget=budget,
        shard=(int(part[1]), int(part[2])),
        every_commit=every_commit,
    )
    raise typer.Exit(run.nightly(request, partial(echo, err=True), echo, site.publish))


def confirm(
    revisions: Range = "HEAD",
    bench: Bench = None,
    budget: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="Time for at most so long. The other steps stay open."
        ),
    ] = None,
    timing: Annotated[
        bool, typer.Option(help="Time the open steps, or compare only output, work and memory.")
    ] = True,
    results: Results = None,
    suite: Suite = None,
    writable: Writable = None,
) -> None:
    """Find which changes in the stored results are real, whichever machine measured them.

    It compares the output, work and memory of each commit with the one before, and then times the
    cases that may have changed. It carries on where it was interrupted. `nightly` does this too.

    \b
    Examples:
      loaderbench confirm --budget 3600
      loaderbench confirm HEAD~5.. --bench Screen
    """
    from loaderbench.history.confirm import settle
    from loaderbench.project.own import project_here

    project = project_here(suite, writable or ())
    folder, say = expanded(results or project.results()), partial(echo, err=True)
    echo(settle(project, folder, revisions, bench or (), budget, timing, say))


def merge(
    shards: Annotated[list[Path], typer.Argument(help="The --results folders of the shards.")],
    results: Results = None,
) -> None:
    """Join the results of `nightly --shard`. On a conflict it changes nothing, and exits with 2.

    \b
    Examples:
      loaderbench merge shards/*
      loaderbench merge shards/1 shards/2 --results history
    """
    from loaderbench.history.merge import merge
    from loaderbench.history.store import Store
    from loaderbench.project.own import project_here

    usual = project_here().results().resolve()
    target = expanded(results or usual).resolve()
    stores = [Store(expanded(shard)) for shard in shards]
    echo("\n".join(merge(stores, Store(target), trusted=target == usual)))
