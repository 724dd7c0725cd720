"""The three answers, scenarios, and what is accepted, on a project's own suite."""

import pytest

from loaderbench.gate.instruments.output import OutputInstrument

LIBRARY = """
    SIDES = 4

    def area(size, rounded=False):
        if rounded:
            return round(size * size)
        return size * size

    def length(size):
        return 4 * size

    def corners():
        return SIDES
"""
SUITE = """
    import shapes

    def time_area():
        shapes.area(1.5)

    def scenario_lengths():
        return {"a square": lambda: shapes.length(2), "no size": lambda: shapes.length(None)}

    def scenario_volumes():
        if not hasattr(shapes, "volume"):
            raise NotImplementedError("this commit has no volume")
        return {"a cube": lambda: shapes.volume(2)}
"""
PACKAGE = "shapes/__init__.py"


@pytest.fixture
def shapes(project, only):
    only(OutputInstrument)
    project.write({PACKAGE: LIBRARY, "asv_bench/benchmarks/bench.py": SUITE})
    project.commit()
    return project


def test_a_change_whose_every_line_was_compared_is_safe(shapes):
    shapes.edit(PACKAGE, "4 * size", "size * 4")
    status, result, cases = shapes.compare("--strict")
    assert (status, result["decision"]) == (0, "safe")
    assert result["answer"].startswith("Safe: same output in the one case that it reaches.")
    assert "no slower" not in result["answer"]
    assert cases["lengths"]["output_compared"]
    assert cases["volumes"]["reason"] == "this commit has no volume"


@pytest.mark.parametrize(
    "old, new, gap",
    [
        ("round(size * size)", "int(size * size)", "__init__.py:6: no case runs this changed line"),
        ("        return round(size * size)", "        pass", "py:6 of the base: no case ran"),
        ("SIDES = 4", "SIDES = 5", "no case runs the code that uses SIDES"),
    ],
)
def test_code_that_did_not_run_is_not_verified(shapes, old, new, gap):
    shapes.edit(PACKAGE, old, new)
    status, result, _ = shapes.compare("--no-timing", "--strict")
    assert (status, result["decision"]) == (2, "not verified")
    assert result["answer"].startswith("Not verified: nothing was found to be worse, but")
    assert gap in result["answer"]
    assert "would cover it" in result["answer"]


def test_one_accepted_change_hides_no_other(shapes):
    shapes.edit(PACKAGE, "4 * size", "5 * size")
    shapes.edit(PACKAGE, "return size * size", "return size + size")
    status, result, _ = shapes.compare("--no-timing", "--accept", "output:area")
    assert (status, result["decision"]) == (1, "do not merge")
    assert "bench.lengths changes its output for a square" in result["answer"]
    suggested = result["answer"].rpartition("pass ")[2].removesuffix(".").split()
    status, result, _ = shapes.compare("--no-timing", "--accept", "output:area", *suggested)
    assert status == 0
    assert result["answer"].startswith("Safe but for what is accepted")


@pytest.mark.parametrize("new", ["size / (size > 8) + 1", "size / (size < 9) + 1"])
def test_many_differences_of_one_kind_hide_none_of_the_other(shapes, new):
    checks = "{size: lambda size=size: shapes.length(size) for size in range(10)}"
    shapes.write({"asv_bench/benchmarks/many.py": f"import shapes\nscenario_it = lambda: {checks}"})
    shapes.edit(PACKAGE, "4 * size", new)
    _, _, cases = shapes.compare("--no-timing", "-b", "^many")
    assert cases["it"]["worse"] == ["failure", "output"]


def test_an_error_is_part_of_a_scenarios_output(shapes):
    shapes.edit(PACKAGE, "4 * size", "4 * size.real")
    status, _, cases = shapes.compare("--no-timing")
    assert status == 1
    assert "no size: it raises AttributeError" in cases["lengths"]["output_difference"]


def test_what_comes_in_place_of_an_error_is_a_fix_that_is_not_verified(shapes):
    shapes.edit(PACKAGE, "4 * size", "4 * (size or 7)")
    status, result, cases = shapes.compare("--no-timing")
    assert (status, result["decision"], cases["lengths"]["right"]) == (0, "not verified", "head")


@pytest.mark.parametrize("option", ["speed", "output:", "output:("])
def test_a_wrong_acceptance_is_refused(shapes, option):
    done = shapes.run("compare", "HEAD", "--accept", option)
    assert done.returncode == 2
    assert "KIND:PATTERN" in done.stderr or "regular expression" in done.stderr


def test_subjects_names_and_errors_stay_text_on_a_terminal(shapes, commit):
    codes = "\x1b]0;title\x07\x1b[2J\u202e"
    shapes.edit(PACKAGE, "return 4 * size", f"raise ValueError({codes!a})")
    commit(shapes.top, f"Break it {codes}")
    for command in "compare", "bisect":
        done = shapes.run(command, "HEAD~", "HEAD", "-b", "lengths", "--no-timing")
        assert not set(done.stdout + done.stderr) & set("\x1b\x07\u202e")
        assert r"\x1b]0;title\x07" in done.stdout
