import shlex
from pathlib import Path
from typing import Annotated

import typer


def demo(
    out: Annotated[
        Path | None, typer.Option(help="The folder for results and html. [default: .asv/demo]")
    ] = None,
    bench: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
) -> None:
    """Measure the bundled library's example history with asv, and publish its dashboard.

    It takes a few minutes after the installs, and carries on where it was interrupted.

    \b
    Examples:
      loaderbench demo
      loaderbench demo --out /tmp/demo
    """
    from harness.folders import home
    from harness.history.demo import run_demo

    html = run_demo((out or home() / ".asv/demo").expanduser().absolute(), typer.echo, bench)
    typer.echo(how_to_open(html))


def how_to_open(html: Path) -> str:
    return (
        f"\nThe dashboard is in {html}. To open it, run\n\n"
        f"    python3 -m http.server 8080 --bind 127.0.0.1 --directory {shlex.quote(str(html))}\n\n"
        "and go to http://127.0.0.1:8080"
    )
