"""The commands that watch a training script, and show what they saved."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from loaderbench.cli.options import DEFAULT_BUDGET, LONGEST_BUDGET, Json, size_in_bytes
from loaderbench.cli.printing import echo
from loaderbench.errors import UserError
from loaderbench.folders import expanded

_SHORTEST_INTERVAL = 0.1  # seconds between reports. More of them would slow the training
_LONGEST_INTERVAL = 1e9  # seconds. This only keeps out infinity

Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the report as one page, for sharing.")
]


def run(
    script: Annotated[
        list[str] | None,
        typer.Argument(metavar="SCRIPT [ARGS]...", help="What you would write after `python`."),
    ] = None,
    module: Annotated[
        bool, typer.Option("-m", help="Take SCRIPT as a module's name, as `python -m` does.")
    ] = False,
    batches: Annotated[
        int | None, typer.Option(min=1, help="End the script after so many batches.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the report as JSON.")
    ] = None,
    html: Html = None,
    every: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="Also report and save at this interval, while the script runs."
        ),
    ] = None,
    source: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Count this function of yours as loading data. May be repeated."
        ),
    ] = None,
    fast: Annotated[
        bool,
        typer.Option("--fast", help="Speed up the script's loaders, without changing any batch."),
    ] = False,
    cache: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Compute each result of this function or dataset class once. May be repeated.",
        ),
    ] = None,
    cache_limit: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Let the results of each --cache take so much, such as 8GB."
        ),
    ] = None,
    tune: Annotated[
        bool,
        typer.Option(
            "--tune", help="Search for faster settings of the loader, and then end the script."
        ),
    ] = False,
    budget: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help=f"Spend so long on --tune.  [default: {DEFAULT_BUDGET}]"
        ),
    ] = None,
    thread_safe: Annotated[
        bool,
        typer.Option(
            "--thread-safe",
            help="Declare that threads may share the dataset, so --tune may try them.",
        ),
    ] = False,
) -> None:
    """Run a training script as it is, and say where its loop's time goes.

    The report goes to standard error when the script ends, also by Ctrl-C or SIGTERM. The exit
    status is the script's.

    \b
    Examples:
      loaderbench run train.py --epochs 2
      loaderbench run --batches 200 --html run.html -m mylab.train
      loaderbench run --every 600 --save run.json torchrun --nproc-per-node 4 train.py
      loaderbench run --fast train.py
      loaderbench run --cache Photos train.py
      loaderbench run --tune train.py
    """
    if os.name != "posix":
        raise UserError(
            "run needs Linux or macOS. Put `with harness.watch():` around the training."
        )
    from loaderbench.training.script.command import run_script
    from loaderbench.training.script.job import siblings
    from loaderbench.training.script.options import RunOptions

    sources = [name.rpartition(":")[2] for name in _function_names("--source", source)]
    cached, limit = _function_names("--cache", cache), size_in_bytes(cache_limit, "--cache-limit")
    reports = save or html or every is not None or sources
    for wrong, message in (
        (not script, "name the script: loaderbench run train.py ARGS, or -m MODULE."),
        (
            every is not None and not _SHORTEST_INTERVAL <= every < _LONGEST_INTERVAL,
            f"--every must be {_SHORTEST_INTERVAL} seconds or more.",
        ),
        (
            budget is not None and not 0 < budget < LONGEST_BUDGET,
            "--budget must be seconds above 0.",
        ),
        (
            (budget or thread_safe) and not tune,
            "--budget and --thread-safe are for --tune. Add it.",
        ),
        (limit and not cached, "--cache-limit is for --cache. Add it."),
        (
            tune and (fast or cached or reports),
            "--tune takes only --batches, --budget and --thread-safe.",
        ),
        (tune and siblings() > 1, "--tune works in one process. Run it without torchrun."),
        (save and save == html, "--save and --html name the same file. Give each its own."),
    ):
        if wrong:
            raise UserError(message)
    assert script
    if tune:
        from loaderbench.training.script.tuning import tune_script

        tune_script(script, module, batches, budget or DEFAULT_BUDGET, thread_safe)
    saved, page = (str(_writable(file)) if file else None for file in (save, html))
    run_script(
        script, module, RunOptions(batches, saved, page, every, sources, fast, cached, limit)
    )


def report(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="The files that `run --save` wrote for one job."),
    ],
    html: Html = None,
    as_json: Json = False,
) -> None:
    """Show one report on the saved files of a job's ranks, from any number of machines.

    \b
    Examples:
      loaderbench report run.json
      loaderbench report node*/run*.json --html job.html
    """
    from loaderbench.timing.watch import text, verdict
    from loaderbench.training.script.saved import read_job

    if missing := next((file for file in files if not file.is_file()), None):
        raise UserError(f"there is no file {missing}. Name what `run --save` wrote.")
    runs = read_job(files)
    if html:
        from loaderbench.training.script.page import write_page

        write_page(runs, _writable(html, is_page=True))
    if not as_json:
        echo(text.job_text(runs))
        return
    whole = verdict.verdict_on(runs).to_dict()
    whole["warnings"] = verdict.warnings_on(runs)
    whole["processes"] = dict(text.shares_by_process(runs))
    echo(json.dumps(whole, indent=1))


def _function_names(option: str, given: list[str] | None) -> list[str]:
    """Parse an option's NAME, Class.NAME, FILE.py:NAME or NAME(), or several with commas."""
    names = [part.strip().removesuffix("()") for value in given or [] for part in value.split(",")]
    for name in names:
        if not all(word.isidentifier() for word in name.rpartition(":")[2].split(".")):
            raise UserError(
                f"{option} takes a function's name, such as get_batch, and not {name!r}."
            )
    return names


def _writable(given: Path, is_page: bool = False) -> Path:
    """Return the absolute path for a report, unless it cannot or must not be written there."""
    file = expanded(given).absolute()
    if file.is_dir():
        raise UserError(f"{given} is a folder. Name a file in it.")
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise UserError(f"cannot save into {given.parent}. Create that folder, or choose another.")
    if file.suffix == ".py" or (is_page and file.suffix == ".json"):
        raise UserError(f"{given} would be overwritten. The option takes a file for the report.")
    return file
