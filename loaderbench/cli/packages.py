"""The options that choose the packages of a comparison's sides."""

from typing import Annotated

import typer

Upgrade = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[==VERSION]",
        help="Give the head this release of a package, or its newest. May be repeated.",
    ),
]
KeepPackages = Annotated[
    bool,
    typer.Option(
        "--keep-packages", help="Use the installed packages, whatever the revisions declare."
    ),
]
Releases = Annotated[
    str | None,
    typer.Option(
        metavar="NAME[==VERSION]",
        help="Search this package's releases, from the installed one to that or the newest.",
    ),
]
