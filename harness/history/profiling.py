"""Profiles of the suite's cases on one commit or two, with call graphs and an index page."""

import contextlib
import json
import marshal
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from harness.errors import UserError
from harness.folders import cache_root, write_atomically
from harness.history import checkouts, git, names, packages, pages
from harness.history.choice import Choice
from harness.timing.profiles import Change, Profile, changes
from harness.workloads.process import thread_limits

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
    outcome: str  # "ok", "skipped" or "failed"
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
    choice: Choice,
    revisions: Sequence[str],
    patterns: Sequence[str],
    out: Path,
    show: Callable[[Profiled], object],
) -> list[Profiled]:
    """With no revision, the working tree. The files of the earlier run in `out` are replaced."""
    names.check_patterns(patterns)
    commits = [git.resolve(choice.clone, revision) for revision in revisions]
    if len(commits) > 2 or len(set(commits)) < len(commits):
        raise UserError("give --commit once, or twice with two different commits.")
    bare = git.git(choice.clone, "rev-parse", "--is-bare-repository") == "true"
    sides = commits or [git.resolve(choice.clone, "HEAD") if bare or not choice.path else ""]
    found: list[Profiled] = []
    with _replacing(out) as folder:
        before: dict[str, dict[str, float]] = {}
        for commit in sides:
            # Of two commits, the first one's files go into a folder of its name.
            prefix = f"{commit[:8]}/" if commit != sides[-1] else ""
            for answer, stats in _measure(choice, commit, patterns):
                label = commit[:8] or "working tree"
                one = Profiled(answer["case"], label, answer["outcome"], answer.get("reason", ""))
                if stats:
                    one.stem, one.times = prefix + _stem(one.case), stats.own_times()
                    one.drawn = _save(stats, folder / f"{one.stem}.pstats")
                    if one.case in before:
                        one.changes = changes(before[one.case], one.times)
                    before[one.case] = one.times
                found.append(one)
                show(one)
        if not found:
            raise UserError("no timed case matches --bench. Try a part of a name, such as: Screen")
        if not before:
            raise UserError("no case could be profiled, for the reasons above.")
        _write_index(choice, found, folder)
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
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] == VERSION and isinstance(manifest["call_graphs"], dict):
            listed = {folder / name for name in manifest["files"]}
            return manifest, sorted(listed.intersection(folder.rglob("*")), reverse=True)
    return {}, []


@contextlib.contextmanager
def _replacing(out: Path) -> Iterator[Path]:
    """A scratch folder whose files replace the earlier run's. Other files in `out` are kept."""
    manifest = out / MANIFEST
    if out.exists() and not manifest.exists() and any(out.iterdir()):
        raise UserError(f"{out} holds other files. Name a new or empty folder with --out.")
    out.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="loaderbench-") as scratch,
        contextlib.ExitStack() as held,
    ):
        try:
            held.enter_context(FileLock(cache_root() / f"profile-{packages.digest(out)}.lock", 0))
        except Timeout:
            raise UserError(f"another run is writing to {out}. Wait until it ends.") from None
        yield Path(scratch)
        for path in _stored(out)[1]:
            if path.is_file():
                path.unlink()
            elif not any(path.iterdir()):
                path.rmdir()
        shutil.copyfile(Path(scratch, MANIFEST), manifest)  # first: it marks the folder as ours
        mode = out.stat().st_mode
        shutil.copytree(scratch, out, dirs_exist_ok=True)
        out.chmod(mode)  # copytree gave it the scratch folder's


def _measure(
    choice: Choice, commit: str, patterns: Sequence[str]
) -> Iterator[tuple[dict[str, str], Profile | None]]:
    python, environment = packages.interpreter(choice)
    with (
        checkouts.exported(choice, commit or None) as checkout,
        tempfile.TemporaryDirectory(prefix="loaderbench-", ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile("w+", errors="replace") as log,
    ):
        request = json.dumps({"checkout": str(checkout), "patterns": list(patterns)})
        command = [python, "-m", "harness.workloads.profiling", request]
        with subprocess.Popen(
            command,
            cwd=scratch,
            env=environment | thread_limits(),
            stdout=subprocess.PIPE,
            stderr=log,
        ) as child:
            try:
                for answer in map(json.loads, child.stdout or ()):
                    if answer["outcome"] == "ok":
                        stats = marshal.loads(Path(answer["file"]).read_bytes())
                        yield answer, Profile(stats, answer["calls"])
                    else:
                        yield answer, None
                child.wait()
            finally:
                child.kill()
        if child.returncode:
            log.seek(0)
            cause = (log.read().strip().splitlines() or [f"exit code {child.returncode}"])[-1]
            raise UserError(f"the measuring process stopped: {cause}")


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
    try:
        source = subprocess.run(graph, capture_output=True, check=True, timeout=60).stdout
        subprocess.run(
            draw, input=source, cwd=file.parent, capture_output=True, check=True, timeout=60
        )
    except subprocess.SubprocessError:
        return False
    return True


def _write_index(choice: Choice, found: list[Profiled], folder: Path) -> None:
    cases: dict[str, list[Profiled]] = {}
    for one in found:
        cases.setdefault(one.case, []).append(one)
    page = pages.render(
        Path(__file__).with_name("profiling.html"),
        title=choice.title,
        commits=list(dict.fromkeys(one.commit for one in found)),
        cases=cases,
        notice="" if shutil.which("dot") else NO_GRAPHVIZ,
    )
    write_atomically(folder / "index.html", page)
    manifest = {
        "version": VERSION,
        "library": choice.package,
        "call_graphs": {one.case: f"{one.stem}.svg" for one in found if one.drawn},
        "files": sorted(str(path.relative_to(folder)) for path in folder.rglob("*")),
    }
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")
