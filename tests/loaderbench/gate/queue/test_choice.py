"""Among many cases, the gate looks closely at a few, and says so."""

from dataclasses import replace

import pytest

from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.instruments.resources import ResourcesInstrument
from loaderbench.gate.instruments.sampling import SamplingInstrument
from loaderbench.gate.queue.evidence import Examiner

LIBRARY = """
    import os, time

    STEP = 1

    def wait(seconds):
        time.sleep(seconds)

    def area(size):
        return sum(range(0, size, STEP))

    def label(size):
        return size + 1

    def table(size):
        return [0.0] * size

    def border(size):
        if size > 100:
            return wide(size)
        return 4 * size

    def wide(size):
        return size * 4
"""
SUITE = """
    import os, shapes

    def time_area():
        shapes.area(50_000)

    class Mixed:
        params = [1, 2, 3, 4, 5, 6]

        def time_all(self, size):
            shapes.wait(0.001)
            shapes.area(size) + shapes.label(size)

    class Table:
        def setup(self):
            self.pauses = shapes.table(2)

        def time_use(self):
            [shapes.wait(pause) for pause in self.pauses]

    def time_border():
        shapes.border(int(os.environ.get("SHAPES_SIZE", 500)))
"""
PACKAGE = "shapes.py"


# The function in which each benchmark spends its time.
SPENT_IN = {"time_area": "area", "time_all": "wait", "time_use": "wait", "time_border": "border"}


@pytest.fixture(autouse=True)
def made_up_profiles(monkeypatch):
    """Every figure that the choice takes from the clock is as on a perfectly quiet machine."""
    real = Examiner.evidence

    def steady(name, evidence):
        if not (profile := evidence.of(SamplingInstrument)):
            return evidence
        busy = SPENT_IN[name.partition("(")[0].rpartition(".")[2]]
        shares = [(function, float(function[1] == busy)) for function, _ in profile.shares]
        profile = replace(profile, seconds=0.001, runs=20, shares=shares)
        readings = evidence.readings | {SamplingInstrument.__name__: profile}
        return replace(evidence, readings=readings, setup=0.01)

    def evidence(*arguments):
        return {name: steady(name, one) for name, one in real(*arguments).items()}

    monkeypatch.setattr(Examiner, "evidence", evidence)


@pytest.fixture
def shapes(project):
    project.write({PACKAGE: LIBRARY, "asv_bench/benchmarks/bench.py": SUITE})
    project.write({"asv_bench/benchmarks/loaderbench.toml": "[small]\nSHAPES_SIZE = '5'"})
    project.commit()
    return project


def closely(cases):
    return {name for name, case in cases.items() if case["resources"]}


@pytest.mark.parametrize(
    "old, new", [("sum(range(0, size, STEP))", "0 + sum(range(0, size, STEP))"), ("= 1", "= +1")]
)
def test_a_function_or_its_constant_gets_the_case_that_spends_most_in_it(shapes, old, new):
    shapes.edit(PACKAGE, old, new)
    status, result, cases = shapes.compare("--no-timing")
    assert (status, result["decision"]) == (0, "safe")
    assert closely(cases) == {"time_area"}
    assert "of them checked briefly)" in result["answer"]
    assert "memory is no higher in 1" in result["answer"]


def test_a_slowdown_is_confirmed_and_the_rest_is_said_to_be_untimed(shapes, made_up_times):
    shapes.edit(PACKAGE, "    return sum(", "    return 0 + sum(")
    made_up_times(lambda task: 4 if task.side.commit.endswith("-dirty") else 1)
    status, result, cases = shapes.compare("--accept", "time:Mixed")
    assert (status, cases["time_area"]["verdict"]) == (1, "slower")
    assert "confirming" in result["spent"]
    assert any("--thorough" in case["reason"] for case in cases.values())


def test_code_that_takes_next_to_no_time_is_not_timed(shapes):
    shapes.edit(PACKAGE, "size + 1", "1 + size")
    status, result, cases = shapes.compare()
    assert status == 0
    assert "under 1 % of the time in 1, and 5 other cases were not timed" in result["answer"]
    assert not any(case["blocks"] for case in cases.values())


def test_a_difference_ends_the_comparison_before_the_clock(shapes):
    shapes.edit(PACKAGE, "size + 1", "size + 1 + (size == 4)")
    status, result, cases = shapes.compare()
    assert (status, cases["time_all(4)"]["worse"]) == (1, ["output"])
    assert "timing" not in result["spent"]


def test_code_that_only_the_full_size_runs_is_compared_there(shapes):
    shapes.edit(PACKAGE, "size * 4", "size * 5")
    status, _, cases = shapes.compare("--no-timing")
    assert (status, cases["time_border"]["worse"]) == (1, ["output"])


def test_more_memory_in_any_one_case_earns_it_a_close_pass(shapes):
    shapes.edit(
        PACKAGE,
        "    return sum(",
        "    bytearray(b'x') * (5 * 10**7 * (size == 5))\n    return sum(",
    )
    status, _, cases = shapes.compare("--no-timing")
    assert (status, cases["time_all(5)"]["worse"]) == (1, ["memory"])


def test_thorough_checks_every_reached_case_closely(shapes, only):
    only(OutputInstrument, ResourcesInstrument)
    shapes.edit(PACKAGE, "size + 1", "1 + size")
    _, result, cases = shapes.compare("--no-timing", "--thorough")
    assert len(closely(cases)) == 6
    assert "briefly" not in result["answer"]


def test_a_page_that_shares_a_word_with_the_code_reaches_nothing(shapes):
    shapes.write({"size.ipynb": "{}", "range.md": "Words."})
    _, result, _ = shapes.compare()
    assert result["answer"].startswith("Safe: the change reaches none")
