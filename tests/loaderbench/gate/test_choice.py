"""Among many cases, the gate looks closely at a few, and says so."""

import pytest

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
            shapes.wait(0.01)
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


@pytest.fixture
def shapes(own):
    own.write({PACKAGE: LIBRARY, "asv_bench/benchmarks/bench.py": SUITE})
    own.write({"asv_bench/benchmarks/loaderbench.toml": "[small]\nSHAPES_SIZE = '5'"})
    own.commit()
    return own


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


def test_a_slowdown_is_confirmed_and_the_rest_is_said_to_be_untimed(shapes):
    shapes.edit(
        PACKAGE, "    return sum(", "    [sum(range(size)) for _ in 'abc']\n    return sum("
    )
    status, result, cases = shapes.compare("--accept", "time:Mixed")
    assert (status, cases["time_area"]["verdict"]) == (1, "slower")
    assert "confirming" in result["spent"]
    assert any("--thorough" in case["reason"] for case in cases.values())


def test_what_is_slower_only_in_one_python_blocks_no_merge(shapes):
    """Its forks' parent is the worker at first, and then a Python that the worker started."""
    in_the_worker = "b'worker.server' in open('/proc/self/cmdline', 'rb').read()"
    shapes.edit(PACKAGE, "STEP = 1\n", f"STEP = 1\nLUCK = {in_the_worker}\n")
    shapes.edit(PACKAGE, "    return sum(", "    LUCK and wait(0.01)\n    return sum(")
    status, result, cases = shapes.compare("--bench", "bench.time_area", "--threshold", "100%")
    assert "confirming" in result["spent"]
    assert (status, cases["time_area"]["worse"]) == (0, [])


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


def test_more_memory_in_any_one_case_earns_it_a_close_look(shapes):
    shapes.edit(
        PACKAGE, "    return sum(", "    bytearray(b'x') * (10**8 * (size == 5))\n    return sum("
    )
    status, _, cases = shapes.compare("--no-timing")
    assert (status, cases["time_all(5)"]["worse"]) == (1, ["memory"])


def test_thorough_looks_closely_at_every_reached_case(shapes):
    shapes.edit(PACKAGE, "size + 1", "1 + size")
    _, result, cases = shapes.compare("--no-timing", "--thorough")
    assert len(closely(cases)) == 6
    assert "briefly" not in result["answer"]


def test_a_page_that_shares_a_word_with_the_code_reaches_nothing(shapes):
    shapes.write({"size.ipynb": "{}", "range.md": "Words."})
    _, result, _ = shapes.compare()
    assert result["answer"].startswith("Safe: the change reaches none")
