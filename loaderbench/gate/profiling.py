"""Profiles of the suite's cases on one commit or two, with call graphs and an index page."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from loaderbench import git, markup
from loaderbench.cases import Case
from loaderbench.errors import UserError
from loaderbench.folders import (
    cache_root,
    digest,
    require_replaceable,
    scratch_folder,
    write_atomically,
)
from loaderbench.gate.engine import Gate
from loaderbench.gate.instruments.profile import of_one
from loaderbench.gate.instruments.profiler import CallProfile, changes
from loaderbench.gate.verdicts import TimeChange
from loaderbench.gate.worker.messages import Task

VERSION = 1
MANIFEST = "profiles.json"
SECONDS = 0.5  # of calls for each case, so that a quick one is called many times
SMOKE_SECONDS = 0.1  # at the smoke size, which only shows that everything runs
NO_GRAPHVIZ = (
    "Graphviz is not installed, so there are no call graphs. Get it with `apt install graphviz` "
    "or `conda install graphviz`, and profile again."
)


@dataclass
class Profiled:
    """The profile of one case on one commit, or the reason why there is none."""

    case: str
    commit: str
    outcome: str = "ok"  # or "skipped" or "failed"
    reason: str = ""
    stem: str = ""  # its files in the output folder, without their suffix
    drawn: bool = False
    times: dict[str, float] = field(default_factory=dict)  # seconds a call, slowest first
    changes: list[TimeChange] = field(default_factory=list)  # since the first commit of two

    @property
    def slowest(self) -> list[tuple[str, float, float]]:
        """The ten slowest functions, each with its seconds and its share of all."""
        total = sum(self.times.values()) or 1
        return [(name, own, own / total) for name, own in list(self.times.items())[:10]]


def profile(
    gate: Gate,
    revisions: Sequence[str],
    patterns: Sequence[str],
    out: Path,
    show: Callable[[Profiled], object],
    *,
    library: str,
    title: str,
    seconds: float,
) -> list[Profiled]:
    """Profile the timed cases that match, for `seconds` each, and write the files to `out`.

    With no revision, the working tree is profiled. `show` is called with each result as it comes.
    The files of the earlier run in `out` are replaced.
    """
    clone = gate.repository.clone
    named = [git.resolve(clone, revision) for revision in revisions]
    if len(named) > 2 or len(set(named)) < len(named):
        raise UserError("give --commit once, or twice with two different commits.")
    default = gate.repository.default_revision
    commits: list[str | None] = [*named] or [default and git.resolve(clone, default)]
    found: list[Profiled] = []
    before: dict[str, dict[str, float]] = {}
    with _replacing(out, library) as folder, gate.sides(*commits) as sides:
        cases = [gate.listed[name] for name in gate.cases(patterns, True, commits)]
        stems = _stems([case for case in cases if case.timed])
        if not stems:
            raise UserError("no timed case matches --bench. Choose a `time_` benchmark.")
        for commit, side in zip(commits, sides, strict=True):
            label = commit[:8] if commit else "working tree"
            # Of two commits, the first one's files go into a folder of its name.
            prefix = f"{label}/" if commit != commits[-1] else ""
            for case, stem in stems.items():
                profile, failure = gate.worker.call(of_one, Task(gate.suite, side, case), seconds)
                found.append(one := Profiled(case.name, label))
                if failure:
                    one.outcome, one.reason = failure.outcome, failure.reason
                elif profile:
                    one.stem, one.times = prefix + stem, profile.own_times()
                    one.drawn = _save(profile, folder / f"{one.stem}.pstats")
                    one.changes = changes(before.get(case.name, one.times), one.times)
                    before[case.name] = one.times
                show(one)
        if not before:
            raise UserError("no case could be profiled, for the reasons above.")
        _write_index(library, title, found, folder)
    return found


def copy(folder: Path, destination: Path, package: str) -> dict[str, str]:
    """Copy the folder's profiles if they are of this library, and return each case's SVG file."""
    manifest, files = _stored(folder)
    if manifest.get("library") != package:
        return {}
    for file in filter(Path.is_file, files):
        (destination / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination / file.relative_to(folder))
    return dict(manifest["call_graphs"])


def _stored(folder: Path) -> tuple[dict[str, Any], list[Path]]:
    """Return the last run's manifest, and those of its files and folders that are still there."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] == VERSION and isinstance(manifest["call_graphs"], dict):
            listed = {folder / name for name in manifest["files"]}
            return manifest, sorted(listed.intersection(folder.rglob("*")), reverse=True)
    return {}, []


@contextlib.contextmanager
def _replacing(out: Path, package: str) -> Iterator[Path]:
    """Yield a scratch folder whose files then replace the earlier run's in `out`.

    Other files in `out` are kept.
    """
    require_replaceable(out, MANIFEST)
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(cache_root() / f"profile-{digest(out)}.lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"another run is writing to {out}. Wait until it ends.") from None
    with lock, scratch_folder() as scratch:
        yield scratch
        for path in _stored(out)[1]:
            if path.is_file():
                path.unlink()
            elif not any(path.iterdir()):
                path.rmdir()
        shutil.copy(scratch / MANIFEST, out)  # first: it marks the folder as ours
        copy(scratch, out, package)


def _stems(cases: Sequence[Case]) -> dict[Case, str]:
    """Give each case a path for its files that is safe and its own, with no suffix.

    For interpolators.Sequence.time_x('linear', 'npy') it is interpolators.Sequence/linear_npy.
    """
    stems: dict[Case, str] = {}
    for case in cases:
        method = case.benchmark.rpartition(".")[2].removeprefix("time_")
        words = re.findall(r"[A-Za-z0-9][\w-]*", " ".join(case.params))
        if not words or any(c.group == case.group and c.benchmark != case.benchmark for c in cases):
            words.insert(0, method)
        folder = re.sub(r"[^\w.]+|^\W*$", "_", case.group)
        stem = f"{folder}/{re.sub(r'[^A-Za-z0-9_-]', '_', '_'.join(words))[:100]}"
        stems[case] = f"{stem}-{len(stems)}" if stem in stems.values() else stem
    return stems


def _save(profile: CallProfile, file: Path) -> bool:
    """Write the .pstats file, and say whether its call graph could be drawn beside it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    profile.save(file)
    return _draw(file)


def _draw(file: Path) -> bool:
    """Draw a .pstats file's call graph beside it, as SVG and PNG, and tell whether that worked."""
    if not shutil.which("dot"):
        return False
    graph = [sys.executable, "-m", "gprof2dot", "-f", "pstats", "-n", "1", "-e", "0.5", str(file)]
    draw = ["dot", "-Tsvg", f"-o{file.stem}.svg", "-Tpng", f"-o{file.stem}.png"]
    run = partial(subprocess.run, capture_output=True, check=True, timeout=60)
    try:
        run(draw, input=run(graph).stdout, cwd=file.parent)
    except subprocess.SubprocessError:
        return False
    return True


def _write_index(library: str, title: str, found: list[Profiled], folder: Path) -> None:
    """Write the page that links all profiles, and the manifest of the folder's files."""
    page = markup.page(
        Path(__file__).with_name("profiling.html"),
        title=title,
        commits=list(dict.fromkeys(one.commit for one in found)),
        cases={one.case: [other for other in found if other.case == one.case] for one in found},
        notice="" if shutil.which("dot") else NO_GRAPHVIZ,
    )
    write_atomically(folder / "index.html", page)
    manifest = {
        "version": VERSION,
        "library": library,
        "call_graphs": {one.case: f"{one.stem}.svg" for one in found if one.drawn},
        "files": sorted(str(path.relative_to(folder)) for path in folder.rglob("*")),
    }
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")
