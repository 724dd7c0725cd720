"""The command `compare`, which says whether a change is safe to merge."""

import signal
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from loaderbench import clock
from loaderbench.cli.gates import Loader, NoTiming, Tests, gate_of, loader_gate, project_of
from loaderbench.cli.options import (
    LONGEST_BUDGET,
    Bench,
    Budget,
    Config,
    Data,
    Json,
    Suite,
    Threshold,
    Writable,
)
from loaderbench.cli.packages import KeepPackages, Upgrade
from loaderbench.cli.printing import echo
from loaderbench.errors import UserError
from loaderbench.progress import TimeIsUp, status
from loaderbench.units import plural, share

if TYPE_CHECKING:
    from loaderbench.gate.engine import Gate
    from loaderbench.gate.verdicts import Comparison

LOG_WIDTH = 200  # columns where there is no terminal, so that a case's name is not folded
DEADLINE = (
    600  # seconds by default, which is about as long as one waits for a pull request's checks
)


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
            help="Time every case that the change reaches, down to the threshold.",
        ),
    ] = False,
    upgrade: Upgrade = None,
    keep_packages: KeepPackages = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Also time the cases that the change does not reach.")
    ] = False,
    budget: Budget = None,
    deadline: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="Answer after so long at the latest, with what is left as unchecked. "
            "[default: 600 and the budget, from when the sides are installed and built]",
        ),
    ] = None,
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
    tests: Tests = False,
    writable: Writable = None,
) -> None:
    """Say whether a change is safe to merge: its output, its memory and then its time.

    Only the cases that the change reaches are run. The answer is 'Do not merge' (exit 1), 'Not
    verified' or 'Safe'. It exits with 2 if nothing could be checked.

    \b
    Examples:
      loaderbench compare HEAD
      loaderbench compare main...my-branch --tests
      loaderbench compare HEAD --upgrade numpy==2.3.0
      loaderbench compare A B --suite benchmarks/asv.conf.json --bench Parse --json
      loaderbench compare main --loader train.py:make_loader
      loaderbench compare main...my-branch --markdown --strict
      loaderbench compare HEAD~3 HEAD --bench Steady --budget 300 --accept memory:Steady
      loaderbench compare main --bench Item --data ~/sessions/mouse1 --config train.yaml
    """
    began = clock.now()
    from loaderbench.gate import causes, engine
    from loaderbench.gate.change import paths
    from loaderbench.gate.sides import revisions, upgrades
    from loaderbench.gate.verdicts import Comparison, accepting

    if markdown and json:
        raise UserError("give --markdown or --json, not both.")
    if everything and no_timing:
        raise UserError("--all is about which cases are timed. Leave it or --no-timing out.")
    engine.check(bench or (), budget, share(threshold))
    if deadline is not None and not 0 < deadline <= LONGEST_BUDGET:
        raise UserError(
            f"the deadline is {deadline:g}. Give from 1 to {LONGEST_BUDGET:,.0f} seconds."
        )
    accepted = sorted({*(accept or ()), *(["output"] if allow_output_change else [])})
    accepting.check(accepted)
    upgrades.check(upgrade or ())
    if prepare and (head or upgrade or loader or data or listing or tests):
        raise UserError("--prepare takes one revision, and at most --bench. Leave the rest out.")
    if base is None and not listing:
        raise UserError("name the revision to compare with, such as: loaderbench compare main")
    project = None if loader is not None else project_of(suite, writable, data, tests)
    if project and base and not listing:  # a wrong name shows before anything is installed
        old, new, remarks = revisions.named(project.clone, base, head)
        asks_for_a_run = prepare or upgrade or everything or controls
        if not asks_for_a_run and paths.only_prose_differs(project.clone, old, new):
            safe = Comparison(
                old, new, share(threshold), 1, 0, (), decision="safe", only_prose=True
            )
            return _report(replace(safe, remarks=remarks), json, markdown, strict)
    gate, result, names, notes, ending = None, None, list[str](), list[str](), None
    # The answer is printed before anything is cleared away, since that can take seconds.
    with ExitStack() as closing:
        try:
            with status(logs=True) as progress:
                ends_at = progress.stop_in(deadline)
                if project is None:
                    others = bench or suite or tests or data or config
                    opening = loader_gate(loader or "", writable, others, progress)
                else:
                    opening = (
                        project.listing_gate()
                        if listing
                        else gate_of(project, progress, data, config)
                    )
                gate = closing.enter_context(opening)
                if listing or base is None:
                    return _print_cases(gate, bench or (), controls)
                base, head, remarks = revisions.named(gate.repository.clone, base, head)
                if prepare:
                    return _prepare(gate, base, bench or (), controls)
                sides = closing.enter_context(gate.sides(base, head))
                before, after, notes = causes.with_packages(
                    gate, base, head, upgrade or (), not keep_packages
                )
                notes[:0] = *remarks, *dict.fromkeys(side.remark for side in sides if side.remark)
                closing.enter_context(gate.sides(before, after))
                ends_at = ends_at if deadline else progress.stop_in(DEADLINE + (budget or 0))
                names = gate.cases(bench or (), controls, [before, after])
                result = gate.compare(
                    before,
                    after,
                    names,
                    budget,
                    share(threshold),
                    timing=not no_timing,
                    thorough=thorough,
                    everything=everything,
                    accepted=accepted,
                    deadline=ends_at,
                )
                compared = clock.now()
                if cause := causes.of(gate, before, after, result):
                    spent = result.spent | {"finding the cause": clock.now() - compared}
                    result = replace(result, cause=cause, spent=spent)
        except (TimeIsUp, KeyboardInterrupt, SystemExit) as stop:
            if (listing or prepare) and isinstance(stop, TimeIsUp):
                raise UserError("the deadline came first. Raise --deadline.") from None
            if listing or prepare:
                raise
            ending = (
                None if isinstance(stop, TimeIsUp) else getattr(stop, "code", 128 + signal.SIGINT)
            )
            why = "it was stopped" if ending else "the deadline came"
            result = result or _so_far(gate, why, base or "", head, share(threshold))
        for option in accepted if names else ():
            if not any(accepting.accepts(option, option.partition(":")[0], name) for name in names):
                echo(f"Warning: --accept {option} matches no case.", err=True)
        preparing = clock.now() - began - sum(result.spent.values())
        spent = {"preparing the sides": preparing, **result.spent}
        _report(replace(result, remarks=tuple(notes), spent=spent), json, markdown, strict, ending)


def _so_far(
    gate: "Gate | None", why: str, base: str, head: str | None, threshold: float
) -> "Comparison":
    """Return the answer of a comparison that was cut short, perhaps before it had any case."""
    from loaderbench.gate.verdicts import Comparison

    if gate and gate.so_far:
        return gate.so_far(why)
    gap = f"{why} before any case had run"
    return Comparison(base, head, threshold, 1, 0, (), not_covered=(gap,), stopped=why)


def _print_cases(gate: "Gate", patterns: Sequence[str], controls: bool) -> None:
    names = gate.cases(patterns, controls)
    for sentence in gate.unimported:
        echo(f"Warning: {sentence}", err=True)
    echo("\n".join(names))


def _prepare(gate: "Gate", base: str, patterns: Sequence[str], controls: bool) -> None:
    """Examine the cases that match on the base, and keep their evidence for later runs."""
    with gate.sides(base):
        count = gate.prepare(base, gate.cases(patterns, controls, [base]))
    echo(f"The evidence of {plural(count, 'case')} on {base[:8]} is kept.")


def _report(
    result: "Comparison", json: bool, markdown: bool, strict: bool, ending: int | None = None
) -> None:
    """Print a comparison in the form that was asked for, and exit with its status or `ending`."""
    from loaderbench.gate import answer
    from loaderbench.gate.answer import render

    if json:
        echo(replace(result, answer=answer.of(result)).to_json())
    elif markdown:
        echo(render.markdown(result))
    else:
        console = Console()
        console.width = console.width if console.is_terminal else LOG_WIDTH
        console.print(render.terminal(result))
    if ending:
        raise typer.Exit(ending)
    if result.exit_code(strict) == 2:
        raise UserError(answer.of(result))
    raise typer.Exit(result.exit_code(strict))
