"""The demo: a part of the suite, over the bundled library's example history."""

import time
from pathlib import Path

from harness.errors import UserError
from harness.folders import require_replaceable
from loaderbench import git
from loaderbench.history import confirm
from loaderbench.history.store import Store
from loaderbench.history.workspace import Workspace
from loaderbench.progress import Progress
from loaderbench.project import packages
from loaderbench.project.library import ChosenLibrary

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
    r"^work\.(Labels\.|ShiftedSignals\..*'memmap'|Frames\..*'(none|same_size)', False)",
    r"^against_reference\.Correctness\.",
    r"^against_reference\.Headroom\..*'(\w+ nearest|screen|time_interval)'",
]
# On the last commit alone, for a lab's choices.
CHOICES = [
    r"^decoding\.Control(Size|(Open|Chunk)\..*'(h264_pyav|png_opencv|npy)')",
    r"^numpy_loading\..*'npy(_mmap)?', '(chunk|whole)'",
    r"^dataloaders\.(Cached|Reusing|(Steady|Memory)\..*'multisession')",
]
TIMING = 180  # seconds at most
MARK = ".loaderbench-demo"


def run_demo(out: Path, say: Progress, patterns: list[str] | None = None) -> Path:
    """Measure and publish into `out`, and return the site's folder."""
    require_replaceable(out, MARK)  # asv empties the html folder, and we replace asv.conf.json
    out.mkdir(parents=True, exist_ok=True)
    (out / MARK).touch()
    project = ChosenLibrary()
    results = out / "results" / f"{project.clone.name}-{project.origin[1]}"
    workspace = Workspace(out, project, results, out / "html")
    say(f"Library: {project.description}")
    packages.installed(project.pins)
    commits = git.log(project.clone, "%h %s")
    started = time.monotonic()
    workspace.log.write_text("")
    for number, commit in enumerate(commits, 1):
        say(f"[{number}/{len(commits)}, {time.monotonic() - started:3.0f} s] {commit}")
        chosen = patterns or BENCHMARKS + (CHOICES if number == len(commits) else [])
        options = (f"--bench={pattern}" for pattern in chosen)
        workspace.measure(commit.split()[0], "--skip-existing", *options)
    if not any(Store(results).results()):
        raise UserError(f"asv measured nothing. See {workspace.log}")
    say(confirm.settle(project, results, "HEAD", (), TIMING, True, say))
    if workspace.asv("publish"):
        raise UserError(f"asv could not publish. See above, and {workspace.log}")
    return workspace.html
