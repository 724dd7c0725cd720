"""The demo: a part of the suite, over the bundled library's example history."""

import time
from pathlib import Path

from harness.errors import UserError
from harness.folders import require_replaceable
from loaderbench.progress import Progress
from loaderbench.project import Project, git, packages
from loaderbench.project.workspace import Workspace
from loaderbench.results.store import Store

# Something of every kind, in about half a minute a commit.
BENCHMARKS = [
    r"^interpolators\.(TimeInterval|Spikes)\.",
    r"^interpolators\.Sequence\..*'nearest', 'memmap'",
    r"^interpolators\.PhaseShifted\..*'memmap'",
    r"^interpolators\.Screen\..*'(none|same_size)', False",
    r"^(interpolators\.Experiment|dataloaders\.Item|decoding\.EncodedScreen)\..*False",
    r"^dataloaders\.(Stages\.|DefaultConfig\..*'item')",
    r"^dataloaders\.(Steady|EpochEnd)\..*'multisession'(, 0)?\)",
    r"^decoding\.ControlChunk\..*'(h264_pyav|npy)'",
    r"^numpy_loading\..*'npy(_mmap)?', 'chunk', 'warm'",
    r"^against_reference\.Correctness\.",
    r"^against_reference\.Headroom\..*'(\w+ nearest|screen|time_interval)'",
]
MARK = ".loaderbench-demo"


def run_demo(out: Path, say: Progress, patterns: list[str] | None = None) -> Path:
    """Measure and publish into `out`, and return the site's folder."""
    require_replaceable(out, MARK)  # asv empties the html folder, and we replace asv.conf.json
    out.mkdir(parents=True, exist_ok=True)
    (out / MARK).touch()
    project = Project()
    results = out / "results" / f"{project.clone.name}-{project.origin.size}"
    workspace = Workspace(out, project, results, out / "html")
    say(f"Library: {project.description}")
    packages.installed(project.pins)
    commits = git.log(project.clone, "%h %s")
    selection = [f"--bench={pattern}" for pattern in patterns or BENCHMARKS]
    started = time.monotonic()
    workspace.log.write_text("")
    for number, commit in enumerate(commits, 1):
        say(f"[{number}/{len(commits)}, {time.monotonic() - started:3.0f} s] {commit}")
        workspace.measure(commit.split()[0], "--skip-existing", *selection)
    if not any(Store(results).results()) or workspace.asv("publish"):
        raise UserError(f"asv could not publish. See above, and {workspace.log}")
    return workspace.html
