"""The command that times a user's own loader."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loaderbench.cli.options import (
    DEFAULT_BUDGET,
    LONGEST_BUDGET,
    Config,
    Data,
    Json,
    lab_data,
    size_in_bytes,
)
from loaderbench.cli.printing import echo
from loaderbench.errors import UserError

if TYPE_CHECKING:
    from loaderbench.recordings.data import Lab
    from loaderbench.training.command import LoaderRequest


def loader(
    target: Annotated[
        str | None,
        typer.Argument(help="FILE.py:NAME or module:NAME: a loader, or a function that gives one."),
    ] = None,
    data: Data = None,
    config: Config = None,
    step: Annotated[
        str | None,
        typer.Option(help="Call this with each batch: NAME in that file, or FILE.py:NAME."),
    ] = None,
    batches: Annotated[int, typer.Option(min=1, help="Time so many batches.")] = 50,
    epoch: Annotated[bool, typer.Option("--epoch", help="Time one whole epoch instead.")] = False,
    warmup: Annotated[
        int, typer.Option(min=0, help="Load so many batches before the timed ones.")
    ] = 5,
    timeout: Annotated[
        float | None, typer.Option(help="Fail if a batch takes more seconds than this.")
    ] = None,
    as_json: Json = False,
    trace: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False, help="Save the stages as a Chrome trace, which Perfetto opens."
        ),
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Search for faster settings.")] = False,
    thread_safe: Annotated[
        bool,
        typer.Option(
            "--thread-safe",
            help="Declare that threads may share the dataset, so --tune may try them.",
        ),
    ] = False,
    against: Annotated[
        str | None,
        typer.Option(
            help="Compare this second loader with the first. With --data, name a second config."
        ),
    ] = None,
    budget: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            help="Spend so long on --tune, or at most so long on timing --against.",
        ),
    ] = DEFAULT_BUDGET,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Let loading take at most so much memory, such as 8GB."),
    ] = None,
) -> None:
    """Time any dataloader, and say where the time goes.

    Under torchrun each rank times its shard, and rank 0 reports on all.

    \b
    Examples:
      loaderbench loader train.py:make_loader
      loaderbench loader train.py:loader --step train_step --trace trace.json
      loaderbench loader mypackage.data:loader --epoch --json
      loaderbench loader --data ~/sessions/mouse1 ~/sessions/mouse2 --config train.yaml
      loaderbench loader --data ~/sessions --tune --budget 300 --memory 16GB
      loaderbench loader train.py:old --against train.py:new
      loaderbench loader --data ~/sessions --config a.yaml --against b.yaml
      torchrun --nproc-per-node 2 -m loaderbench loader train.py:make_loader
    """
    from loaderbench.training.command import LoaderRequest, under_torchrun

    if trace and not trace.parent.is_dir():
        raise UserError(f"there is no folder {trace.parent} for the trace. Create it first.")
    limit, name = size_in_bytes(memory), target or "the loader"
    for wrong, message in (
        (bool(target) == bool(data), "give either FILE.py:NAME or --data SESSION."),
        (memory and not (data or tune), "--memory needs --data or --tune."),
        (data and step and ":" not in step, "with --data, write --step FILE.py:NAME."),
        (
            (tune or against) and not 0 < budget < LONGEST_BUDGET,
            "--budget must be a number of seconds above 0.",
        ),
        (thread_safe and not tune, "--thread-safe only lets --tune try threads. Add --tune."),
        (tune and (trace or epoch), "--tune chooses its own runs. Leave out --trace and --epoch."),
        (against and (tune or trace or epoch), "--against takes no --tune, --trace or --epoch."),
        (
            (tune or against) and under_torchrun(),
            "--tune and --against work in one process. Run them without torchrun.",
        ),
    ):
        if wrong:
            raise UserError(message)

    def with_file(other: str | None) -> str | None:
        """Complete a bare NAME with the file or module of the first loader."""
        return f"{name.rpartition(':')[0]}:{other}" if other and ":" not in other else other

    if data and (tune or against):
        # With no workers, experanto's spike kernel runs in the main process. Under numba's default
        # layer, that would kill every worker forked afterwards.
        os.environ.setdefault("NUMBA_THREADING_LAYER", "workqueue")
    request = LoaderRequest(
        name=str(config or "our configuration") if against and data else name,
        step=with_file(step),
        batches=None if epoch else batches,
        warmup=warmup,
        timeout=timeout,
        trace=trace,
        tuning_budget=budget if tune else None,
        memory=limit,
        as_json=as_json,
        against=against if data else with_file(against),
        budget=budget,
        thread_safe=thread_safe,
    )
    configs = [config, Path(against)] if against and data else [config]
    with lab_data(data, configs, file=trace) as labs:
        if report := _on_sessions(request, labs) if labs else _on_users_code(request):
            echo(report)


def _on_users_code(request: "LoaderRequest") -> str | None:
    """Measure the user's loader in this Python, and return the report.

    If its code imports the chosen library or one of its packages, and this Python lacks that, the
    library's environment is used.
    """
    from loaderbench.training.command import run

    try:
        return run(request)
    except UserError as error:
        if not isinstance(missing := error.__cause__, ModuleNotFoundError):
            raise
        from loaderbench.project.library import chosen

        project, name = chosen(), (missing.name or "").partition(".")[0]
        if name != project.package and not (project.path and project.supplies(name)):
            raise
    echo(f"Note: {name} is not installed here, so this is {project.description}.", err=True)
    return _with_the_chosen_library(request, [])


def _on_sessions(request: "LoaderRequest", labs: "list[Lab]") -> str | None:
    """Measure a lab's sessions with the installed experanto, the chosen clone or refanto."""
    from harness.library import installed
    from loaderbench.project.library import chosen
    from loaderbench.recordings.session import require_fit
    from loaderbench.training.command import run

    for lab in [] if request.tuning_budget else labs:
        require_fit(lab.surveyed, lab.settings, request.memory, len(labs))
    if place := installed():
        return run(request, labs, f"the experanto in {place}")
    if not chosen().path and find_spec("torch"):
        library = (
            "the bundled refanto, so these are not experanto's times. Install experanto, or "
            "choose a clone with `loaderbench use PATH`"
        )
        return run(request, labs, library)
    return _with_the_chosen_library(request, labs)


def _with_the_chosen_library(request: "LoaderRequest", labs: "list[Lab]") -> str | None:
    """Measure in a worker that has the chosen library and its pinned packages."""
    from loaderbench.gate.worker import client, server
    from loaderbench.project.library import chosen
    from loaderbench.training.command import run

    with (
        (project := chosen()).side(project.default_revision) as side,
        client.started(*project.interpreter(), for_cases=False) as worker,
    ):
        # The pinned packages come first. This environment's own follow, for the user's code.
        worker.call(server.extend_path, [str(side.folder), *filter(None, sys.path)])
        library = f"{project.description}, with the suite's pinned packages"
        # This copy is about to be deleted, so its files are named from their package.
        copy = f"{side.folder}{os.sep}"
        try:
            report = worker.call(run, request, labs, library)
        except UserError as error:
            raise UserError(str(error).replace(copy, "")) from None
        return report and report.replace(copy, "")
