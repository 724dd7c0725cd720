"""The `loaderbench` command.

Each command parses, calls and renders. It imports what it needs only when it runs, so that `--help`
is quick and works with the base install.
"""

import os
import signal
import sys
from importlib import metadata
from typing import Annotated

import typer

from loaderbench.cli.bisect import bisect
from loaderbench.cli.calibrate import calibrate
from loaderbench.cli.checkout import hand_over
from loaderbench.cli.compare import compare
from loaderbench.cli.loader import loader
from loaderbench.cli.options import tidied
from loaderbench.cli.printing import echo
from loaderbench.cli.profile import profile
from loaderbench.cli.script import report, run
from loaderbench.cli.suite import confirm, data, demo, merge, nightly, publish, use
from loaderbench.errors import UserError

COMMANDS = (
    *(report, demo, use, data, loader, publish, profile),
    *(nightly, confirm, merge, compare, bisect, calibrate),
)
# These read the suite or the choice of library, and so depend on the checkout.
OF_A_CHECKOUT = {command.__name__ for command in COMMANDS} - {"report", "data"}
SUITE_MODULES = {
    "asv",
    "asv_runner",
    "av",
    "gprof2dot",
    "matplotlib",
    "scipy",
    "virtualenv",
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        echo(f"loaderbench {metadata.version('loaderbench')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Gate a change with any asv suite, keep its history, or time any dataloader."""


# All that follows the script's name is the script's.
app.command(context_settings={"allow_interspersed_args": False})(run)
for _command in COMMANDS:
    app.command()(_command)


def main() -> None:
    """Run the command line. An error that the user can put right is one line and exit status 2."""
    # Unwinding lets every command end its processes and remove its temporary folders.
    for ending in signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    color = False if os.environ.get("NO_COLOR") else None  # None: only on a terminal
    try:
        if OF_A_CHECKOUT.intersection(sys.argv[1:2]):
            hand_over(sys.argv[1:])
        arguments = sys.argv[1:] if sys.argv[1:2] == ["run"] else tidied(sys.argv[1:])
        app(arguments, prog_name="loaderbench", color=color)
        return
    except UserError as error:
        message = str(error)
    except ModuleNotFoundError as error:
        if error.name not in SUITE_MODULES:
            raise
        message = (
            f"this command needs {error.name}, from the extra 'suite', and Python 3.11 or later. "
            'In a checkout of loaderbench, run: pip install ".[suite]"'
        )
    except OSError as error:
        message = f"{error}. Check the path, its permissions and the free space."
    echo(f"error: {message}", err=True)
    sys.exit(2)
