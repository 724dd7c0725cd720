"""The demo: some benchmarks over the example history, then one verdict and one diagnosis."""

from pathlib import Path

from harness.workloads import training
from loaderbench import clock, git
from loaderbench.errors import UserError
from loaderbench.folders import require_replaceable
from loaderbench.gate import answer
from loaderbench.gate.sides.imports import import_environment
from loaderbench.gate.worker import client
from loaderbench.history import confirm
from loaderbench.history.store import Store
from loaderbench.history.workspace import Workspace
from loaderbench.progress import Progress
from loaderbench.project import packages
from loaderbench.project.library import ChosenLibrary

# A case for each fault that the history plants.
BENCHMARKS = [
    r"^interpolators\.(TimeInterval\..*False|PhaseShifted\..*'nearest', 'memmap')",
    r"^interpolators\.Screen\..*'(none|same_size)', False",
    r"^work\.(Labels\.|Frames\..*'none', ).*False",
    r"^against_reference\.Correctness\..*'(sequence linear|screen)'",
]
# On the last commit alone: a batch's parts, the distance from the floor, and a lab's choices.
CHOICES = [
    r"^dataloaders\.BatchParts\.",
    r"^against_reference\.Headroom\..*'(\w+ nearest|screen|time_interval)'",
    r"^decoding\.Control(Size|(Open|Chunk)\..*'(h264_pyav|png_opencv|npy)')",
    r"^numpy_loading\..*'npy(_mmap)?', 'chunk', 'warm'",
    r"^dataloaders\.(Cached|Steady\..*'multisession')",
]
NO_SCENARIOS = r"^(?!scenarios\.)"  # they would double the demo's time
GATED = "HEAD~5", "HEAD~4", r"^interpolators\.TimeInterval\..*False"  # the slower intervals
DIAGNOSED = "HEAD~2"  # its default configuration rescales every frame, line by line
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
    started = clock.monotonic()
    workspace.log.write_text("")
    for number, commit in enumerate(commits, 1):
        say(f"[{number}/{len(commits)}, {clock.monotonic() - started:3.0f} s] {commit}")
        chosen = patterns or BENCHMARKS + (CHOICES if number == len(commits) else [])
        options = (f"--bench={pattern}" for pattern in chosen)
        workspace.measure(commit.split()[0], "--skip-existing", "--attribute=rounds=1", *options)
    if not any(Store(results).results()):
        raise UserError(f"asv measured nothing. See {workspace.log}")
    say(confirm.settle(project, results, "HEAD", [NO_SCENARIOS], None, True, say))
    if workspace.asv("publish"):
        raise UserError(f"asv could not publish. See above, and {workspace.log}")
    if not patterns:
        say(f"\nThe gate, on one of these commits:\n\n{_verdict(project)}")
        say(f"\nA diagnosis, on a commit with a slow default:\n\n{_diagnosis(project)}")
    return workspace.html


def _verdict(project: ChosenLibrary) -> str:
    """Return the gate's answer on one planted slowdown."""
    base, head = (git.resolve(project.clone, revision) for revision in GATED[:2])
    with project.gate() as gate:
        return answer.of(gate.compare(base, head, gate.cases(GATED[2:])))


def _diagnosis(project: ChosenLibrary) -> str:
    """Return a diagnosis of a planted slowdown's loader, made with the pinned packages."""
    python, environment = project.interpreter()
    with (
        project.side(DIAGNOSED) as side,
        client.started(python, import_environment(side, environment)) as worker,
    ):
        return worker.call(training.diagnosis)
