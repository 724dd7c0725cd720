"""The command `bisect`, which finds the commit or the release that made a case worse."""

from typing import Annotated

import typer

from loaderbench.cli.gates import Loader, NoTiming, Tests, loader_gate, project_of
from loaderbench.cli.options import (
    Bench,
    Budget,
    Json,
    Suite,
    Threshold,
    Writable,
)
from loaderbench.cli.packages import KeepPackages, Releases
from loaderbench.cli.printing import echo
from loaderbench.errors import UserError
from loaderbench.progress import status
from loaderbench.units import share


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
    tests: Tests = False,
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
    project = None if loader is not None else project_of(suite, writable, None, tests)
    with status(logs=True) as progress:
        if project is None:
            opening = loader_gate(loader or "", writable, bench or suite or tests, progress)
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
