import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness.errors import UserError

if TYPE_CHECKING:
    from harness.loaders.ranks import Ranks
    from harness.timing.diagnose import Report


def loader(
    target: Annotated[
        str,
        typer.Argument(help="FILE.py:NAME or module:NAME: a loader, or a function that gives one."),
    ],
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
) -> None:
    """Time any dataloader, and say where the time goes.

    Under torchrun each rank times its shard, and rank 0 reports on all.

    \b
    Examples:
      loaderbench loader train.py:make_loader
      loaderbench loader train.py:loader --step train_step --trace trace.json
      loaderbench loader mypackage.data:loader --epoch --json
      torchrun --nproc-per-node 2 -m harness loader train.py:make_loader
    """
    from harness.timing.diagnose import diagnose
    from harness.timing.target import find, find_loader, users_code

    if trace and not trace.parent.is_dir():
        raise UserError(f"there is no folder {trace.parent} for the trace. Create it first.")

    def measure(batches_from: Any, rank: int | None = None) -> "Report":
        with users_code(target), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=__name__)  # the report shows them
            count = None if epoch else batches
            report = diagnose(batches_from, run_step, count, warmup, timeout=timeout)
        if trace and report.stages:
            report.save_trace(trace if rank is None else trace.with_stem(f"{trace.stem}-{rank}"))
        return report

    with _stdout_to_stderr():
        found = find_loader(target)
        run_step = step and find(step if ":" in step else f"{target.rpartition(':')[0]}:{step}")
        result = _on_ranks(found, measure) if _under_torchrun() else measure(found)
    if result is not None:
        _show(result, as_json)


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


def _show(result: "Report | Ranks", as_json: bool) -> None:
    from harness.timing.diagnose import Report

    if isinstance(result, Report):
        reports, text, data = [result], str(result), result.to_dict()
    else:
        reports = [rank.detail for rank in result.results]
        text, data = _ranks_text(result), _ranks_data(result)
    for report in reports:
        if not report.stages:
            raise UserError(" ".join(["no batch was timed.", *report.timing.warnings]))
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
