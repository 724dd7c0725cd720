import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness.cli.lab import Config, Data, lab_loader, size_in_bytes
from harness.cli.status import status
from harness.errors import UserError

if TYPE_CHECKING:
    from harness.loaders.ranks import Ranks
    from harness.timing.diagnose import Report
    from harness.timing.tune import Tuning


def loader(
    target: Annotated[
        str | None,
        typer.Argument(help="FILE.py:NAME or module:NAME: a loader, or a function that gives one."),
    ] = None,
    data: Data = None,
    config: Config = None,
    step: Annotated[
        str | None, typer.Option(help="A function of a batch: NAME in that file, or FILE.py:NAME.")
    ] = None,
    batches: Annotated[int, typer.Option(min=1, help="How many batches to time.")] = 50,
    epoch: Annotated[bool, typer.Option("--epoch", help="Time one epoch instead.")] = False,
    warmup: Annotated[int, typer.Option(min=0, help="Batches before the timed ones.")] = 5,
    timeout: Annotated[float | None, typer.Option(help="Seconds to wait for a batch.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    trace: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Save a Chrome trace, for Perfetto.")
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Search for faster settings.")] = False,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="For all of --tune.")] = 180,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="What loading may take, such as 8GB.")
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
      torchrun --nproc-per-node 2 -m harness loader train.py:make_loader
    """
    from harness.timing.diagnose import diagnose
    from harness.timing.target import find, find_loader, users_code

    if trace and not trace.parent.is_dir():
        raise UserError(f"there is no folder {trace.parent} for the trace. Create it first.")
    limit, name = size_in_bytes(memory), target or "the loader"
    for wrong, message in (
        (bool(target) == bool(data), "give either FILE.py:NAME or --data SESSION."),
        (config and not data, "--config describes your own sessions. Name them with --data."),
        (memory and not (data or tune), "--memory needs --data or --tune."),
        (data and step and ":" not in step, "with --data, write --step FILE.py:NAME."),
        (tune and not 0 < budget < 1e6, "--budget must be a number of seconds above 0."),
        (tune and (trace or epoch), "--tune chooses its own runs. Leave out --trace and --epoch."),
        (tune and _under_torchrun(), "--tune works in one process. Run it without torchrun."),
    ):
        if wrong:
            raise UserError(message)

    def measure(batches_from: Any, rank: int | None = None) -> "Report":
        with users_code(name), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=__name__)  # the report shows them
            count = None if epoch else batches
            report = diagnose(batches_from, run_step, count, warmup, timeout=timeout)
        if trace and report.stages:
            report.save_trace(trace if rank is None else trace.with_stem(f"{trace.stem}-{rank}"))
        return report

    if data and tune:
        # A trial with no workers runs experanto's spike kernel here. Under numba's default layer,
        # that would kill every worker forked afterwards.
        os.environ.setdefault("NUMBA_THREADING_LAYER", "workqueue")
    result: Report | Tuning | Ranks | None
    with ExitStack() as held:
        own = held.enter_context(lab_loader(data, config, limit, not tune)) if data else None
        held.enter_context(_stdout_to_stderr())
        found = None if own else find_loader(name)
        if step and ":" not in step:
            step = f"{name.rpartition(':')[0]}:{step}"
        run_step = find(step) if step else None
        if tune:
            with users_code(name):
                result = _tuned(own or found, own is not None, budget, limit, run_step)
        else:
            with users_code(name):
                found = own.unstarted() if own else found
            result = _on_ranks(found, measure) if _under_torchrun() else measure(found)
        del found  # its workers end before the views of the sessions go
    if result is not None:
        _show(result, as_json, own.notes if own else [])


def _tuned(found: Any, tunable: bool, budget: float, limit: float | None, step: Any) -> "Tuning":
    from harness.timing.tunable import PlainLoader
    from harness.timing.tune import tune

    with status() as progress:
        return tune(found if tunable else PlainLoader(found), budget, limit, step, progress)


def _under_torchrun() -> bool:
    if "WORLD_SIZE" not in os.environ:  # asked first, as torch may not be installed
        return False
    from harness.loaders.ranks import under_torchrun

    return under_torchrun()


def _on_ranks(found: Any, measure: Callable[[Any, int], "Report"]) -> "Ranks | None":
    from harness.loaders.ranks import RankResult, joined

    with joined() as rank:
        shard = rank.shard(found)
        rank.wait_for_all()
        report = measure(shard, rank.index)
        timing = report.timing
        seconds = sum(timing.batch_times) / report.stall if report.stages else 0
        rate = timing.items_per_second
        items = None if rate is None else round(rate * seconds)
        return rank.gather(RankResult(rank.index, len(timing.batch_times), items, seconds, report))


def _show(result: Any, as_json: bool, about_data: list[str]) -> None:
    from harness.timing.diagnose import Report
    from harness.timing.record import Record

    if isinstance(result, Record):
        reports = [result] if isinstance(result, Report) else []
        text, data = str(result), result.to_dict()
    else:
        reports = [rank.detail for rank in result.results]
        text, data = _ranks_text(result), _ranks_data(result)
    for report in reports:
        if not report.stages:
            raise UserError(" ".join(["no batch was timed.", *report.timing.warnings]))
    if about_data:
        text, data = "\n".join([*about_data, "", text]), data | {"data": about_data}
    typer.echo(json.dumps(data, indent=1) if as_json else text)


def _ranks_text(ranks: "Ranks") -> str:
    items, slowest = ranks.items_per_second, ranks.straggler
    total = f"Total: {ranks.batches_per_second:,.1f} batches/s"
    total += "." if items is None else f", {items:,.1f} items/s."
    straggler = f"Straggler: rank {slowest.rank}, at {slowest.batch_time * 1e3:.2f} ms a batch."
    each = [f"Rank {result.rank}\n{result.detail}" for result in ranks.results]
    return "\n\n".join([*each, f"{total}\n{straggler}"])


def _ranks_data(ranks: "Ranks") -> dict[str, Any]:
    from harness.timing.record import VERSION

    return {
        "version": VERSION,
        "ranks": [result.detail.to_dict() for result in ranks.results],
        "batches_per_second": ranks.batches_per_second,
        "items_per_second": ranks.items_per_second,
        "straggler": ranks.straggler.rank,
    }


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep what the user's code prints, in workers too, out of the report."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
