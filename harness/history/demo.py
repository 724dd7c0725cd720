"""The demo: a part of the suite, over the bundled library's example history."""

import time
from collections.abc import Callable
from pathlib import Path

from harness import synthetic
from harness.errors import UserError
from harness.history import packages
from harness.history.choice import Choice
from harness.history.git import git
from harness.history.workspace import Workspace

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


def run_demo(out: Path, say: Callable[[str], object], patterns: list[str] | None = None) -> Path:
    """Measure and publish into `out`, and return the site's folder."""
    # asv empties the html folder, and we replace asv.conf.json.
    if out.exists() and not (out / MARK).exists() and any(out.iterdir()):
        raise UserError(f"{out} holds other files. Name a new or empty folder with --out.")
    out.mkdir(parents=True, exist_ok=True)
    (out / MARK).touch()
    choice = Choice()
    results = out / "results" / f"{choice.clone.name}-{synthetic.chosen_size().name}"
    workspace = Workspace(out, choice, results, out / "html")
    say(f"Library: {choice.description}")
    packages.installed(choice.pins)
    commits = git(choice.clone, "log", "--reverse", "--format=%h %s").splitlines()
    selection = [f"--bench={pattern}" for pattern in patterns or BENCHMARKS]
    started = time.monotonic()
    with (out / "asv.log").open("w") as log:
        for number, commit in enumerate(commits, 1):
            say(f"[{number}/{len(commits)}, {time.monotonic() - started:3.0f} s] {commit}")
            revision = f"{commit.split()[0]}^!"
            # 2 means that benchmarks failed, as they do on the commit that cannot be imported.
            if workspace.asv("run", revision, "--skip-existing", *selection, log=log) not in (0, 2):
                raise UserError(f"asv could not measure. It says why in {log.name}")
    if not any(results.glob("*/*-*.json")) or workspace.asv("publish"):
        raise UserError(f"asv could not publish. See above, and {out / 'asv.log'}")
    return workspace.html
