"""Add runs of `asv continuous` to a calibration, on the cases of `loaderbench calibrate`.

    python scripts/calibrate_asv.py FILE [--minutes 10] [--busy]

Each run measures the chosen library's HEAD and an empty commit on top of it, in a temporary clone.
The verdicts come from asv's own rule, at the threshold that `compare` uses. asv has no place to
inject a slowdown, so each run is judged twice: as measured, and with head's samples scaled up.
"""

import argparse
import itertools
import re
import tempfile
from pathlib import Path

from asv.commands.compare import _is_result_better, unroll_result
from asv.results import iter_results
from asv_runner.statistics import compute_stats

from loaderbench import clock
from loaderbench.gate.engine import THRESHOLD
from loaderbench.git import git, resolve
from loaderbench.history import calibration, jsonl
from loaderbench.history.workspace import Workspace
from loaderbench.project.library import choose, chosen

TOOL = "asv continuous"


def samples(results: Path, commit: str) -> dict[str, list[float]]:
    """Return the times that asv recorded at a commit, by the name of each case."""
    [result] = (result for result in iter_results(str(results)) if result.commit_hash == commit)
    found = {}
    for key in result.get_all_result_keys():
        params = result.get_result_params(key)
        for name, values in unroll_result(key, params, result.get_result_samples(key, params)):
            if values:
                found[name] = values
    return found


def judged(name: str, base: list[float], head: list[float], slowed: bool) -> calibration.Trial:
    """Judge two sets of samples by asv's own rule. With `slowed`, head's are scaled up first."""
    workers = bool(re.search(calibration.WITH_WORKERS, name))
    truth = calibration.truth(slowed, workers)
    head = [sample * truth for sample in head]
    (old, old_stats), (new, new_stats) = compute_stats(base, 1), compute_stats(head, 1)
    before, after, verdict = (old_stats, base), (new_stats, head), "not changed"
    if _is_result_better(old, new, before, after, 1 + THRESHOLD):
        verdict = "slower"
    elif _is_result_better(new, old, after, before, 1 + THRESHOLD):
        verdict = "faster"
    return calibration.Trial(name, verdict, None, None, truth, workers, new / old)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--busy", action="store_true", help="every other run beside a spinner")
    args = parser.parse_args()
    project, deadline = chosen(), clock.monotonic() + 60 * args.minutes
    about = calibration.setting(project)
    runs = calibration.resume(args.file, about)
    loads = ["idle", "busy"] if args.busy else ["idle"]

    with tempfile.TemporaryDirectory() as name:
        folder, clone = Path(name), Path(name, "clone")
        git(folder, "clone", "--quiet", "--shared", str(project.clone), str(clone))
        identity = "-c", "user.name=calibration", "-c", "user.email=calibration@example.invalid"
        git(clone, *identity, "commit", "--allow-empty", "--no-gpg-sign", "-m", "Change nothing")
        commits = resolve(clone, "HEAD~"), resolve(clone, "HEAD")
        options = ["--record-samples", *(f"--bench={case}" for case in calibration.CASES)]
        for count in itertools.count():
            done = [run.load for run in runs if run.tool == TOOL]
            load, results = min(loads, key=done.count), folder / f"results-{count}"
            workspace = Workspace(folder, choose(clone, project.added), results, folder / "html")
            if not count:  # the environment is made once, outside the time
                workspace.asv("setup")
            began = clock.monotonic()
            with calibration.other_core(load):
                workspace.asv("continuous", f"--factor={1 + THRESHOLD}", *options, *commits)
            seconds = clock.monotonic() - began
            base, head = (samples(results, commit) for commit in commits)
            if not base or base.keys() != head.keys():
                raise SystemExit("asv did not measure every case on both commits: see above.")
            for slowed in False, True:
                cases = [judged(case, base[case], head[case], slowed) for case in base]
                runs.append(
                    calibration.CalibrationRun(*about, TOOL, load, slowed, None, seconds, cases)
                )
                jsonl.write(args.file, calibration.CalibrationRun, runs)
            if clock.monotonic() + seconds > deadline:
                break
    print(calibration.table(calibration.read(args.file)))


if __name__ == "__main__":
    main()
