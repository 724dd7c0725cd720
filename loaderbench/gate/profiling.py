"""Profiles of the suite's cases on one commit or two, with call graphs and an index page."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from harness.errors import UserError
from harness.folders import cache_root, digest, require_replaceable, write_atomically
from harness.process import case_timeout
from harness.workloads.data import Data
from loaderbench import git, markup
from loaderbench.cases import check_patterns, matches
from loaderbench.gate.instruments.profiler import Change, Profile, changes
from loaderbench.gate.sides import checkouts
from loaderbench.gate.worker import client, server
from loaderbench.gate.worker.messages import Task
from loaderbench.project import Project

VERSION = 1
MANIFEST = "profiles.json"
NO_GRAPHVIZ = (
    "Graphviz is not installed, so there are no call graphs. Get it with `apt install graphviz` "
    "or `conda install graphviz`, and profile again."
)


@dataclass
class Profiled:
    """One case on one commit."""

    case: str
    commit: str
    outcome: str = "ok"  # or "skipped" or "failed"
    reason: str = ""
    stem: str = ""  # its files in the output folder, without their suffix
    drawn: bool = False
    times: dict[str, float] = field(default_factory=dict)  # seconds a call, slowest first
    changes: list[Change] = field(default_factory=list)  # since the first commit of two

    @property
    def slowest(self) -> list[tuple[str, float, float]]:
        """Ten functions, each with its seconds and its share of all."""
        total = sum(self.times.values()) or 1
        return [(name, own, own / total) for name, own in list(self.times.items())[:10]]


def profile(
    project: Project,
    revisions: Sequence[str],
    patterns: Sequence[str],
    out: Path,
    show: Callable[[Profiled], object],
    data: Data | None = None,
) -> list[Profiled]:
    """With no revision, the working tree. The files of the earlier run in `out` are replaced."""
    check_patterns(patterns)
    commits = [git.resolve(project.clone, revision) for revision in revisions]
    if len(commits) > 2 or len(set(commits)) < len(commits):
        raise UserError("give --commit once, or twice with two different commits.")
    commits = commits or [git.resolve(project.clone, "HEAD") if project.default_revision else ""]
    seconds = 0.1 if project.origin.size == "smoke" else 0.5
    found: list[Profiled] = []
    before: dict[str, dict[str, float]] = {}
    with _replacing(out, project.package) as folder, client.started(project) as runner:
        names = [name for name in runner.call(server.revisions) if matches(name, patterns)]
        if not names:
            raise UserError("no timed case matches --bench. Try a part of a name, such as: Screen")
        for commit in commits:
            # Of two commits, the first one's files go into a folder of its name.
            prefix = f"{commit[:8]}/" if commit != commits[-1] else ""
            with checkouts.exported(project, commit or None) as checkout:
                for name in names:
                    task = Task(name, data, case_timeout(180))
                    stats, failure = runner.call(server.profile, task, str(checkout), seconds)
                    found.append(one := Profiled(name, commit[:8] or "working tree"))
                    if failure:
                        one.outcome, one.reason = failure.outcome, failure.reason
                    elif stats:
                        one.stem, one.times = prefix + _stem(name), stats.own_times()
                        one.drawn = _save(stats, folder / f"{one.stem}.pstats")
                        one.changes = changes(before.get(name, one.times), one.times)
                        before[name] = one.times
                    show(one)
        if not before:
            raise UserError("no case could be profiled, for the reasons above.")
        _write_index(project, found, folder)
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
    """The manifest of the last run, and those of its files and folders that are still there."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] == VERSION and isinstance(manifest["call_graphs"], dict):
            listed = {folder / name for name in manifest["files"]}
            return manifest, sorted(listed.intersection(folder.rglob("*")), reverse=True)
    return {}, []


@contextlib.contextmanager
def _replacing(out: Path, package: str) -> Iterator[Path]:
    """A scratch folder whose files replace the earlier run's. Other files in `out` are kept."""
    require_replaceable(out, MANIFEST)
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(cache_root() / f"profile-{digest(out)}.lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"another run is writing to {out}. Wait until it ends.") from None
    with lock, tempfile.TemporaryDirectory(prefix="loaderbench-") as scratch:
        yield Path(scratch)
        for path in _stored(out)[1]:
            if path.is_file():
                path.unlink()
            elif not any(path.iterdir()):
                path.rmdir()
        shutil.copy(Path(scratch, MANIFEST), out)  # first: it marks the folder as ours
        copy(Path(scratch), out, package)


def _stem(case: str) -> str:
    """interpolators.Sequence.time_x('linear', 'npy') is interpolators.Sequence/linear_npy."""
    benchmark, _, params = case.partition("(")
    workload, _, method = benchmark.rpartition(".")
    words = re.findall(r"[A-Za-z0-9][\w-]*", params)
    return f"{workload}/{'_'.join(words) or method.removeprefix('time_')}"


def _save(profile: Profile, file: Path) -> bool:
    """Write the .pstats file, and say whether its call graph could be drawn beside it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    profile.save(file)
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


def _write_index(project: Project, found: list[Profiled], folder: Path) -> None:
    page = markup.page(
        Path(__file__).with_name("profiling.html"),
        title=project.title,
        commits=list(dict.fromkeys(one.commit for one in found)),
        cases={one.case: [other for other in found if other.case == one.case] for one in found},
        notice="" if shutil.which("dot") else NO_GRAPHVIZ,
    )
    write_atomically(folder / "index.html", page)
    manifest = {
        "version": VERSION,
        "library": project.package,
        "call_graphs": {one.case: f"{one.stem}.svg" for one in found if one.drawn},
        "files": sorted(str(path.relative_to(folder)) for path in folder.rglob("*")),
    }
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")
