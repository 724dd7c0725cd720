"""The options that several commands share."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loaderbench.cli.printing import echo
from loaderbench.errors import UserError

if TYPE_CHECKING:
    from loaderbench.recordings.data import Lab

DEFAULT_BUDGET = 180  # seconds for --tune or --against: about as long as one waits at a terminal
LONGEST_BUDGET = 1e6  # seconds. More is a mistake, and infinity cannot be set as a timer
_LARGEST_SIZE = 1e12  # in the unit that was typed. This only keeps out infinity

Bench = Annotated[
    list[str] | None,
    typer.Option(
        "--bench",
        "-b",
        metavar="REGEX",
        help="Use only the cases whose names match. May be repeated.",
    ),
]
Budget = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS",
        help="Time every case that the change reaches, for at most so long in all.",
    ),
]
Threshold = Annotated[
    str, typer.Option(metavar="PERCENT", help="Ignore smaller changes of time. Write 5% or 0.05.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Data = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="SESSION...",
        help="Read your own sessions, or a folder of them. Spell the paths as in training.",
    ),
]
Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Use this experanto configuration. [default: one for the devices found]",
    ),
]
Suite = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH", help="Use this asv.conf.json. [default: this repository's, or else ours]"
    ),
]
Writable = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FOLDER", help="Let your loader or benchmarks write here. May be repeated."
    ),
]
Results = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        file_okay=False,
        help="Keep the history here. [default: the folder that `use` prints]",
    ),
]


def tidied(arguments: list[str]) -> list[str]:
    """Rewrite `--data a b` as `--data a --data b`, since typer takes one value for an option.

    This also warns of a repeated --config.
    """
    if sum(argument.partition("=")[0] == "--config" for argument in arguments) > 1:
        echo("Warning: --config is given more than once. Only the last is read.", err=True)
    spread: list[str] = []
    for argument in arguments:
        before_last, last = ["", "", *spread][-2:]
        follows_a_session = before_last == "--data" or last.startswith("--data=")
        if follows_a_session and not argument.startswith("-"):
            spread.append("--data")
        spread.append(argument)
    return spread


def size_in_bytes(text: str | None, option: str = "--memory") -> float | None:
    """Parse an option's size, such as 8GB or 500MiB, into bytes."""
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?(?:e\d+)?|\.\d+)\s*([MGT])(i?)B?\s*", text, re.I)
    if not match or not 0 < float(match[1]) < _LARGEST_SIZE:
        raise UserError(
            f"{option} is {text!r:.60}. Write a size above 0 with its unit: 8GB or 500MB."
        )
    number, prefix, is_binary = match.groups()
    power = {"M": 2, "G": 3, "T": 4}[prefix.upper()]
    return float(number) * (1024 if is_binary else 1000) ** power


@contextmanager
def lab_data(
    data: list[Path] | None,
    configs: Sequence[Path | None],
    file: Path | None = None,
    folder: Path | None = None,
) -> Iterator["list[Lab]"]:
    """Check the sessions of --data, protect them from writes, and yield a Lab for each config.

    The command may still write `file` and `folder`. Without --data, the list is empty.
    """
    if not data:
        if any(configs):
            raise UserError("--config describes your own sessions. Name them with --data.")
        yield []
        return
    from loaderbench.recordings.prepare import prepared, protect

    with ExitStack() as stack:
        labs = [stack.enter_context(prepared(data, config)) for config in configs]
        protect(labs[0], file, folder)  # last, or the checks would take them for read-only
        yield labs
