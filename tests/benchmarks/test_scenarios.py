"""The scenarios, held to what they are for: stopping one-line bugs in the bundled library."""

import pytest

from benchmarks.scenarios.common import over_options
from loaderbench.project.library import choose
from scripts import mutants, mutation_score

COUNT, SEED = 12, 0
EQUIVALENT = {
    "refanto/interpolators.py:130:17 dropped argument 1": "only a warning of NumPy's own differs",
    "refanto/interpolators.py:288:11 bound 1": "it chooses between two ways to one result",
}


def test_every_pair_of_options_comes_together():
    choices = {"mode": "abc", "cache": [True, False], "size": [1, 2, 3], "seed": [0]}
    runs = [check() for check in over_options(dict, "it", **choices).values()]
    picks = [(name, value) for name, values in choices.items() for value in values]
    for one, other in ((a, b) for a in picks for b in picks if a[0] < b[0]):
        assert any({one, other} <= run.items() for run in runs)
    assert all(dict([one]) in runs for one in picks)
    assert {} in runs


@pytest.fixture
def library(home, clone):
    return choose(clone)


@pytest.mark.slow
def test_a_seeded_sample_of_bugs_is_stopped(library):
    sample = mutants.sample(library.clone, library.package, COUNT, SEED)
    assert {one.kind for one in sample} == set(mutants.KINDS)
    bugs = [one for one in sample if one.name not in EQUIVALENT]
    with library.gate() as gate:
        rows = [*mutation_score.decisions(gate, bugs, ["^scenarios"])]
    assert {row["bug"]: row["decision"] for row in rows} == {
        one.name: "do not merge" for one in bugs
    }
