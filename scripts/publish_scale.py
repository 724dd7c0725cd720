"""Publishing 1,000 commits may take at most 12 times the time and memory of 100. Exit 1 if not.

    python scripts/publish_scale.py [RESULTS]

The histories are made up from the fullest result in RESULTS (default: results): 5 % noise, and in
each benchmark a step about every 200 commits. They live in a temporary folder.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

from loaderbench import clock
from loaderbench.folders import SUITE
from loaderbench.history import entries
from loaderbench.history.store import Store

TARGET = 12  # times the cost, for 10 times the commits: linear growth, with a fifth to spare
SCALED = {"result", "stats_ci_99_a", "stats_ci_99_b", "stats_q_25", "stats_q_75"}


def invent(template: Path, results: Path, count: int) -> None:
    """Fill `results` with `count` commits, whose values are the template's with noise and steps."""
    machine = results / template.parent.name
    machine.mkdir(parents=True)
    shutil.copy(template.parents[1] / "benchmarks.json", results)
    shutil.copy(template.with_name("machine.json"), machine)
    chance, commits = random.Random(0), []
    levels: dict[str, float] = {}
    for number in range(count):
        commit = hashlib.sha1(str(number).encode()).hexdigest()
        commits.append(entries.Commit(commit, 1_700_000_000 + number * 86400, number + 1, False))
        content = json.loads(template.read_bytes())
        content |= {"commit_hash": commit, "date": commits[-1].date * 1000}
        for name, row in content["results"].items():
            step = chance.choice((0.5, 2)) if chance.random() < 1 / 200 else 1
            levels[name] = levels.get(name, 1) * step
            factor = levels[name] * chance.lognormvariate(0, 0.05)
            for column, values in zip(content["result_columns"], row, strict=False):
                if column in SCALED and values:
                    values[:] = [value and value * factor for value in values]
        (machine / f"{commit[:8]}-{content['env_name']}.json").write_text(json.dumps(content))
    Store(results).write(entries.Commit, commits)


def publish(results: Path, html: Path) -> tuple[float, float]:
    """Publish a folder, and return the seconds and the largest process's peak megabytes."""
    command = [
        "-m",
        "loaderbench",
        "publish",
        "--recorded",
        f"--results={results}",
        f"--html={html}",
    ]
    silent = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    start = clock.now()
    child = os.posix_spawn(
        sys.executable, [sys.executable, *command], os.environ, file_actions=silent
    )
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit("publishing failed")
    return clock.now() - start, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="?", type=Path, default=SUITE / "results")
    source = parser.parse_args().results
    if not (files := list(source.glob("*/*-*.json"))):
        sys.exit(f"there are no results in {source}")
    template = max(files, key=lambda file: file.stat().st_size)
    print(f"{len(json.loads(template.read_bytes())['results'])} benchmarks a commit")
    measured = {}
    with tempfile.TemporaryDirectory() as name:
        for count in 2, 100, 1000:  # the first fills the cache of scripts and styles
            invent(template, Path(name, f"results{count}"), count)
            measured[count] = publish(Path(name, f"results{count}"), Path(name, f"html{count}"))
            print("{:5} commits: {:5.1f} s, {:4.0f} MB".format(count, *measured[count]), flush=True)
    ratios = [large / small for small, large in zip(measured[100], measured[1000], strict=True)]
    print("{:.1f} times the time, {:.1f} times the memory (target: {})".format(*ratios, TARGET))
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()
