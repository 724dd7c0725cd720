"""The commands that set revisions of the library side by side."""

import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from loaderbench.cli.options import (
    Bench,
    Budget,
    Config,
    Data,
    Json,
    Suite,
    Threshold,
    Writable,
    lab_data,
    share,
)
from loaderbench.cli.packages import KeepPackages, Releases, Upgrade
from loaderbench.cli.printing import echo
from loaderbench.errors import UserError
from loaderbench.folders import expanded
from loaderbench.progress import Progress, silent, status
from loaderbench.units import duration, plural

if TYPE_CHECKING:
    from loaderbench.gate.engine import Gate
    from loaderbench.project import Project


NoTiming = Annotated[
    bool, typer.Option("--no-timing", help="Compare only output, work and memory.")
]
Loader = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:NAME", help="Compare your own loader, in your own git repository."
    ),
]


def _project(suite: Path | None, writable: list[Path] | None, data: object) -> "Project":
    """Recordings are for the bundled suite, wherever we are."""
    from loaderbench.project.own import chosen_library, project_to_compare

    if data and (suite or writable):
        raise UserError("--data is for the bundled suite. Leave out --suite and --writable.")
    project = chosen_library() if data else project_to_compare(suite, writable or ())
    echo(f"Library: {project.description}", err=True)
    return project


@contextmanager
def _gate_of(
    project: "Project",
    progress: Progress,
    data: list[Path] | None,
    config: Path | None,
    out: Path | None = None,
) -> "Iterator[Gate]":
    from loaderbench.project.own import chosen_library

    with lab_data(data, [config], folder=out) as labs:
        lab = labs[0] if labs else None
        if lab:
            names = ", ".join(session.folder.name for session in lab.surveyed)
            echo("\nNote: ".join([f"Data: {names}", *lab.notes]), err=True)
        with chosen_library().gate(progress, lab) if lab else project.gate(progress) as gate:
            yield gate


def _loader_gate(
    target: str, writable: list[Path] | None, others: object, progress: Progress
) -> "AbstractContextManager[Gate]":
    from loaderbench.gate import engine
    from loaderbench.gate.sides.users import UsersRepository, protection_of, top_of
    from loaderbench.gate.suites.loader import LoaderSuite

    if others:
        raise UserError(
            "--loader names the one case. Leave out --bench, --suite, --data and --config."
        )
    place, _, name = target.rpartition(":")
    if not place.endswith(".py") or not name.isidentifier():
        raise UserError(
            f"--loader is {target!r}. Write FILE.py:NAME, such as train.py:make_loader."
        )
    file, cwd = expanded(place).resolve(), Path.cwd().resolve()
    if not file.is_file():
        raise UserError(f"there is no file {place}. Check the path.")
    if not (top := top_of(file)):
        raise UserError(f"{file} is in no git repository. Put it into the one to be compared.")
    inside = file.relative_to(top)
    repository = UsersRepository(top, protection_of(top, writable or ()), inside)
    suite = LoaderSuite(inside, name, cwd.relative_to(top) if cwd.is_relative_to(top) else None)
    return engine.opened(repository, suite, progress)


def compare(
    base: Annotated[
        str | None,
        typer.Argument(
            help="The revision before the change. A...B compares B with where it left A."
        ),
    ] = None,
    head: Annotated[
        str | None,
        typer.Argument(help="The revision after it. [default: the working tree, with its edits]"),
    ] = None,
    bench: Bench = None,
    accept: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND[:PATTERN]",
            help="Accept a change that is meant, in all cases or in those that match. KIND is "
            "failure, output, memory or time. May be repeated.",
        ),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 2 if the answer is 'Not verified'.")
    ] = False,
    no_timing: NoTiming = False,
    thorough: Annotated[
        bool,
        typer.Option(
            "--thorough",
            help="Check and time every case that the change reaches, at its full size.",
        ),
    ] = False,
    upgrade: Upgrade = None,
    keep_packages: KeepPackages = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Also time the cases that the change does not reach.")
    ] = False,
    budget: Budget = None,
    threshold: Threshold = "2%",
    controls: Annotated[
        bool, typer.Option("--controls", help="Also time the cases that never call the library.")
    ] = False,
    allow_output_change: Annotated[
        bool, typer.Option("--allow-output-change", help="This is the same as --accept output.")
    ] = False,
    listing: Annotated[
        bool, typer.Option("--list", help="Print the names of the cases, and stop.")
    ] = False,
    prepare: Annotated[
        bool, typer.Option("--prepare", help="Only examine the base, to speed up later runs.")
    ] = False,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print Markdown for a pull request.")
    ] = False,
    json: Json = False,
    data: Data = None,
    config: Config = None,
    loader: Loader = None,
    suite: Suite = None,
    writable: Writable = None,
) -> None:
    """Say whether a change is safe to merge: its output, its memory and then its time.

    Only the cases that the change reaches are run. The answer is 'Do not merge' (exit 1), 'Not
    verified' or 'Safe'. It exits with 2 if nothing could be checked.

    \b
    Examples:
      loaderbench compare HEAD
      loaderbench compare HEAD --upgrade numpy==2.3.0
      loaderbench compare A B --suite benchmarks/asv.conf.json --bench Parse --json
      loaderbench compare main --loader train.py:make_loader
      loaderbench compare main...my-branch --markdown --strict
      loaderbench compare HEAD~3 HEAD --bench Steady --budget 300 --accept memory:Steady
      loaderbench compare main --bench Item --data ~/sessions/mouse1 --config train.yaml
    """
    began = time.perf_counter()
    from loaderbench.gate import answer, causes, engine
    from loaderbench.gate.answer import render
    from loaderbench.gate.sides import revisions, upgrades
    from loaderbench.gate.verdicts import accepting

    if markdown and json:
        raise UserError("give --markdown or --json, not both.")
    if everything and no_timing:
        raise UserError("--all is about which cases are timed. Leave it or --no-timing out.")
    engine.check(bench or (), budget, share(threshold))
    accepted = sorted({*(accept or ()), *(["output"] if allow_output_change else [])})
    accepting.check(accepted)
    upgrades.check(upgrade or ())
    if prepare and (head or upgrade or loader or data or listing):
        raise UserError("--prepare takes one revision, and at most --bench. Leave the rest out.")
    if base is None and not listing:
        raise UserError("name the revision to compare with, such as: loaderbench compare main")
    project = None if loader is not None else _project(suite, writable, data)
    with status() as progress:
        if project is None:
            opening = _loader_gate(
                loader or "", writable, bench or suite or data or config, progress
            )
        else:
            opening = (
                project.listing_gate() if listing else _gate_of(project, progress, data, config)
            )
        if project and base and not listing:  # a wrong name shows before anything is installed
            revisions.named(project.clone, base, head)
        with opening as gate:
            if listing or base is None:
                names = gate.cases(bench or (), controls)
                for sentence in gate.unimported:
                    echo(f"Warning: {sentence}", err=True)
                return echo("\n".join(names))
            base, head, remarks = revisions.named(gate.repository.clone, base, head)
            if prepare:
                with gate.sides(base):
                    count = gate.prepare(base, gate.cases(bench or (), controls, [base]))
                return echo(f"The evidence of {plural(count, 'case')} on {base[:8]} is kept.")
            with gate.sides(base, head):
                old, new, notes = causes.with_packages(
                    gate, base, head, upgrade or (), not keep_packages
                )
                with gate.sides(old, new):
                    names = gate.cases(bench or (), controls, [old, new])
                    starting = time.perf_counter() - began
                    result = gate.compare(
                        old,
                        new,
                        names,
                        budget,
                        share(threshold),
                        timing=not no_timing,
                        thorough=thorough,
                        everything=everything,
                        accepted=accepted,
                    )
                    compared = time.perf_counter()
                    cause = causes.of(gate, old, new, result)
                    searching = (
                        {"finding the cause": time.perf_counter() - compared} if cause else {}
                    )
    for option in accepted:
        if not any(accepting.accepts(option, option.partition(":")[0], name) for name in names):
            echo(f"Warning: --accept {option} matches no case.", err=True)
    spent = {"preparing the sides": starting, **result.spent, **searching}
    result = replace(result, remarks=(*remarks, *notes), cause=cause, spent=spent)
    if json:
        echo(replace(result, answer=answer.of(result)).to_json())
    elif markdown:
        echo(render.markdown(result))
    else:
        console = Console()
        console.width = console.width if console.is_terminal else 200
        console.print(render.terminal(result))
    if result.exit_code(strict) == 2:
        raise UserError(answer.of(result))
    raise typer.Exit(result.exit_code(strict))


def bisect(
    good: Annotated[str | None, typer.Argument(help="A revision before the change.")] = None,
    bad: Annotated[str | None, typer.Argument(help="A revision after it.")] = None,
    bench: Bench = None,
    budget: Budget = None,
    threshold: Threshold = "2%",
    no_timing: NoTiming = False,
    upgrade: Releases = None,
    keep_packages: KeepPackages = False,
    json: Json = False,
    loader: Loader = None,
    suite: Suite = None,
    writable: Writable = None,
) -> None:
    """Find the commit, or the release of a package, that made a case worse.

    If several cases match, it follows the largest slowdown of 10 % or more. Failing that, it
    follows changed output, a new failure or more memory, then a smaller slowdown, and last a fix or
    a speed-up. It exits with 2 if it cannot tell whether the two ends differ.

    \b
    Examples:
      loaderbench bisect HEAD~7 HEAD --bench TimeInterval
      loaderbench bisect v1 main --loader train.py:make_loader
      loaderbench bisect v0.1 main --bench 'Item.*False' --json
      loaderbench bisect --upgrade numpy
    """
    from loaderbench.gate import bisection, causes, engine
    from loaderbench.gate.answer import render
    from loaderbench.gate.sides import revisions, upgrades

    if upgrade is not None:
        upgrades.check([upgrade])
        if bad:
            raise UserError(f"--upgrade searches releases, on one revision. Leave {bad} out.")
    elif not (good and bad):
        raise UserError("name a revision before the change and one after it, or --upgrade NAME.")
    elif not (bench or loader):
        raise UserError("name the case to follow: --bench TimeInterval, or --loader FILE.py:NAME.")
    engine.check(bench or (), budget, share(threshold))
    project = None if loader is not None else _project(suite, writable, None)
    with status() as progress:
        if project is None:
            opening = _loader_gate(loader or "", writable, bench or suite, progress)
        else:
            if good and bad:
                revisions.between(project.clone, good, bad)  # before anything is installed
            opening = project.gate(progress)
        with opening as gate:
            line, side_of = causes.line_to_search(gate, good, bad, upgrade, keep_packages)
            ends = side_of(line[0]), side_of(line[-1])
            with gate.sides(*ends):
                names = gate.cases(bench or (), revisions=ends)
                result = bisection.bisect(
                    gate, line, names, budget, share(threshold), not no_timing, side_of, bool(bench)
                )
    echo(result.to_json() if json else render.bisection(result))
    raise typer.Exit(2 if result.outcome == "inconclusive" else 0)


def calibrate(
    bench: Bench = None,
    minutes: Annotated[
        float, typer.Option(min=0, max=1e6, help="Go on adding runs for so long.")
    ] = 4,
    seconds: Annotated[
        float, typer.Option(help="In each run, time each case for at most so long.")
    ] = 6,
    busy: Annotated[
        bool, typer.Option("--busy", help="Do half of the runs beside a spinning process.")
    ] = False,
    save: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Add each run to this file, and carry on from the runs in it."
        ),
    ] = None,
    show: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Count the runs in this file, and measure nothing."),
    ] = None,
) -> None:
    """Find out how small a change `compare` can detect on this machine.

    It compares the chosen library's HEAD with itself, and with itself made 5 % slower (10 % for a
    loader with workers), by default on nine cases. It prints the counts as Markdown.

    \b
    Examples:
      loaderbench calibrate
      loaderbench calibrate --busy --minutes 40 --save calibration.jsonl
      loaderbench calibrate --show calibration.jsonl
    """
    from loaderbench.history import calibration
    from loaderbench.project.library import chosen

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
    echo(calibration.table(runs))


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
    project = _project(suite, writable, data)
    # The dashboard shows the project's profiles, which are no place for a lab's own data.
    out = expanded(out or (project.home / "data-profiles" if data else project.profiles)).resolve()
    echo("Time in each function itself for one call, summed over workers and threads.")
    with _gate_of(project, silent, data, config, out) as gate:
        found = profiling.profile(
            gate,
            commit or [],
            bench or [],
            out,
            show,
            library=project.name,
            title=project.title,
            seconds=0.1 if project.origin[1] == "smoke" else 0.5,
        )
    if not shutil.which("dot"):
        echo(f"\n{profiling.NO_GRAPHVIZ}", err=True)
    elif undrawn := [one.case for one in found if one.stem and not one.drawn]:
        echo(f"\nGraphviz could not draw {', '.join(undrawn)}. Try: dot -c", err=True)
    echo(f"\nThe index of all files is {out / 'index.html'}")
    raise typer.Exit(1 if any(one.outcome == "failed" for one in found) else 0)
