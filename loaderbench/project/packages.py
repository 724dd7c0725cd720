"""A library's pinned packages, installed once into the cache for every commit and command."""

import subprocess
import sys
import sysconfig
from collections import deque
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from loaderbench.errors import UserError
from loaderbench.folders import build_once, cache_root, digest

_SHARED_PINS = {
    "asv-runner": "0.3.2",
    "av": "18.1.1",
    "filelock": "4.7.0",
    "numpy": "2.4.6",
    "opencv-python-headless": "5.1.0.95",
    "psutil": "7.2.2",
    "pyyaml": "6.0.5",
    "rich": "15.0.0",
}
# One fixed set serves every commit: experanto's own declarations are incomplete or absent on many.
# The set names the environment in the results, so any change here starts new series.
PINS = {
    "experanto": _SHARED_PINS
    | {
        "hydra-core": "1.3.8",
        "llvmlite": "0.50.0",
        "numba": "0.68.1",
        "omegaconf": "2.3.1",
        "scipy": "1.17.1",
        "torch": "2.14.1",
        "torchcodec": "1.0.0",
        "torchvision": "0.29.1",
    },
    "refanto": _SHARED_PINS | {"torch": "2.13.0"},
}

LINES_OF_A_CAUSE = 6  # an installer's last, which the error repeats
SIZE = (
    "With torch's CUDA libraries, the packages take about 6 GB. docs/reference.md says how to get "
    "the much smaller CPU build."
)


def installed(pins: Mapping[str, str]) -> Path:
    """Return a virtualenv of this Python that holds the pins, and install it on first use.

    Packages that the user added get a small virtualenv of their own, on top of the usual one.
    """
    if sys.version_info < (3, 11):
        raise UserError("the suite's pinned packages need Python 3.11 or later. Install it there.")
    wanted = _requirements(pins)
    contained = (each for each in PINS.values() if each.items() <= pins.items())
    usual = max(contained, key=len, default=pins)
    added = [name for name in pins if name not in usual]

    def install(folder: Path) -> None:
        import_module("virtualenv")  # so that the missing extra is named
        below = _beneath(pins, added)
        if below:
            new = {name: pins[name] for name in added if name not in below}
            site = f"lib/python{sysconfig.get_python_version()}/site-packages"
            link = f"import site; site.addsitedir({ascii(str(installed(below) / site))})\n"
            print(f"Adding, once: {' '.join(_requirements(new))}", file=sys.stderr)
        else:
            print(f"Installing, once, into {cache_root()}. {SIZE}", file=sys.stderr)
        _run([sys.executable, "-m", "virtualenv", "--quiet", str(folder)])
        if below:
            (folder / site / "below.pth").write_text(link)
        # With all the pins, so that a new package cannot replace one.
        options = "--disable-pip-version-check", "--quiet" if below else "--progress-bar=off"
        _run([str(folder / "bin/python"), "-I", "-m", "pip", "install", *options, *wanted])

    return build_once(_folder(pins), install)


def _requirements(pins: Mapping[str, str]) -> list[str]:
    return [f"{name}=={version}" if version else name for name, version in sorted(pins.items())]


def _folder(pins: Mapping[str, str]) -> Path:
    """Return the place in the cache of the virtualenv for these pins."""
    return cache_root() / "packages" / digest(_requirements(pins), sys.version, sys.base_prefix)


def _beneath(pins: Mapping[str, str], added: list[str]) -> Mapping[str, str]:
    """Return the pins of the virtualenv on top of which the `added` packages are installed.

    That is the fullest installed one that lacks only the latest additions, or else the usual one.
    With nothing added, the answer is empty.
    """
    fewer = [
        {name: version for name, version in pins.items() if name not in added[count:]}
        for count in reversed(range(len(added)))
    ]
    return next((each for each in fewer if _folder(each).exists()), fewer[-1] if fewer else {})


def _run(command: list[str]) -> None:
    """Run an installer, and show what it says as it goes, since downloads can take minutes."""
    said: deque[str] = deque(maxlen=LINES_OF_A_CAUSE)
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, errors="replace", **output) as process:  # type: ignore[call-overload]
        for line in filter(None, map(str.strip, process.stdout)):
            print(f"  {line}", file=sys.stderr, flush=True)
            said.append(line)
    if process.returncode:
        cause = "\n".join(said)
        raise UserError(
            f"the packages could not be installed:\n{cause}\nCheck the network, the free space in "
            f"{cache_root()}, and any name given to `loaderbench use --with`."
        )
