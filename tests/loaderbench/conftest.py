import json
import math

import pytest

from loaderbench.history import entries
from loaderbench.history.store import Store


class Results:
    """A results folder in asv's format, with made-up numbers."""

    def __init__(self, folder):
        self.folder, self.benchmarks = folder, {}
        self.hashes = [f"{number:02x}" * 20 for number in range(40)]
        self.commits()

    def commits(self, passed_over=()):
        commits = [
            entries.Commit(commit, 1_700_000_000 + place, 100 + place, place in passed_over)
            for place, commit in enumerate(self.hashes)
        ]
        Store(self.folder).write(entries.Commit, commits)

    def add(self, name, series, unit="seconds", machine="box", version="1", varies="variant"):
        """`series` is one value a commit, or a mapping from a parameter's value to such a list."""
        named = isinstance(series, dict)
        params = [list(map(repr, series))] if named else []
        kind = "time" if ".time_" in name else "track"
        self.benchmarks[name] = {
            **{"name": name, "unit": unit, "type": kind, "code": "", "version": "1"},
            **{"params": params, "param_names": [varies] if named else []},
        }
        about = {"machine": machine, "cpu": "Abacus", "num_cpu": "2"}
        (self.folder / machine).mkdir(exist_ok=True)
        (self.folder / machine / "machine.json").write_text(json.dumps(about | {"version": 1}))
        (self.folder / "benchmarks.json").write_text(json.dumps(self.benchmarks | {"version": 2}))
        rows = zip(*(series.values() if named else [series]), strict=True)
        for commit, values in zip(self.hashes, rows, strict=False):
            file = self.folder / machine / f"{commit[:8]}-env.json"
            stored = json.loads(file.read_text())["results"] if file.exists() else {}
            if not all(value is not None and math.isnan(value) for value in values):
                stored[name] = [values, params, version, 1_750_000_000_000]
            content = {
                **{"commit_hash": commit, "date": 1_700_000_000_000, "params": about},
                **{"env_name": "env", "python": "3", "requirements": {}, "version": 2},
                **{"result_columns": ["result", "params", "version", "started_at"]},
            }
            file.write_text(json.dumps(content | {"results": stored}))

    def paired(self, case, base, head, ratio, verdict, changed=False, revision=1, interval=None):
        commits, ends = (self.hashes[base], self.hashes[head]), interval or (None, None)
        run = entries.Confirmation(
            *commits, case, ratio, *ends, verdict, changed, "box", 1, revision
        )
        Store(self.folder).add(entries.Confirmation, [run])

    def exact(self, case, head, reached=True, base=None, **found):
        commits = self.hashes[head - 1 if base is None else base], self.hashes[head]
        entry = entries.ExactEvidence(*commits, "counter", 1, reached, cases=(case,), **found)
        Store(self.folder).add(entries.ExactEvidence, [entry])


@pytest.fixture
def results(home):
    return Results(home / "results")
