"""Changes to the bundled library that block no merge, and what the gate says of them."""

import json

import pytest

from loaderbench.gate import answer
from loaderbench.gate.instruments.counts import CountsInstrument
from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.sides import revisions
from loaderbench.git import git
from tests.support.planting import (
    INTERVAL,
    ITEM,
    LABELS,
    READ,
    SCREEN,
    SHIFTED,
    SPIKES,
    WORKERS,
    before,
)


def test_more_work_is_shown_and_fails_nothing(gate, edit, only):
    only(OutputInstrument, CountsInstrument)
    edit("trials", READ, READ.replace(', mmap_mode="r"', ""))
    result = gate.compare("HEAD", None, [SCREEN, SPIKES], timing=False, thorough=True)
    screen, spikes = result.cases
    assert result.exit_code() == 0
    assert {"read", "allocated"} <= screen.work_moved().keys()
    assert (spikes.reached, spikes.verdict, spikes.work) == (False, "same", None)


def test_a_heavier_import_shows_in_the_bytes_read(gate, edit, only):
    only(CountsInstrument)
    edit("files", "", "import asyncio, unittest, xml.dom.minidom")
    result = gate.compare("HEAD", None, ["interpolators.Import.time_import"], timing=False)
    before, after = result.cases[0].work_moved()["read"]
    assert after > before + 500_000


@pytest.mark.parametrize("name", [SHIFTED, ITEM, WORKERS])
def test_a_refactoring_has_the_same_output_work_and_memory(gate, edit, name):
    edit(
        "interpolators",
        "return (values, valid) if return_valid else values",
        "return values if not return_valid else (values, valid)",
    )
    [case] = gate.compare("HEAD", None, [name], timing=False).cases
    assert case.checked
    assert not (case.worse)
    assert not (case.work_moved())
    assert not (case.not_comparable)
    assert (case.work is None) == (name == WORKERS)


def test_output_that_varies_on_the_base_is_not_called_changed(gate, edit, clone, commit, only):
    only(OutputInstrument)
    edit("interpolators", *before(LABELS, "times = times + __import__('os').urandom(1)[0] / 255"))
    commit(clone)
    edit("interpolators", "(times < end)", "(end > times)")
    result = gate.compare("HEAD", None, [INTERVAL], timing=False)
    assert result.exit_code() == 0
    assert not result.cases[0].output_compared
    assert "varies from run to run" in result.cases[0].why_not_comparable


def test_what_no_case_runs_and_a_hidden_dependency_are_not_covered(gate, edit, clone, only):
    only(OutputInstrument)
    edit("interpolators", "radius = int(4 * sigma", "radius = int(3 * sigma")
    edit("interpolators", "use center, left or right", "use left, center or right")
    (clone / "requirements.txt").write_text("numpy<2\n")
    result = gate.compare("HEAD", None, [SPIKES], timing=False)
    gaps = "\n".join(result.not_covered)
    assert result.exit_code() == 0
    assert result.exit_code(strict=True) == 2
    assert answer.of(result).startswith("Not verified")
    assert "(and 2 more)" in answer.of(result)
    assert "_smooth" in gaps
    assert "SpikeInterpolator.__init__" in gaps
    assert "requirements.txt: its packages were not installed" in gaps


def test_a_notebook_comments_and_layout_run_no_case(chosen_clone, edit, inline):
    (chosen_clone / "demo.ipynb").write_text("{}")
    edit(
        "interpolators",
        '"""One device\'s values at any times."""',
        '"""One device\'s values at any times."""  # hm',
    )
    edit("interpolators", "1.0 / meta", "(1.0)   / meta")
    done = inline("compare", "HEAD", "--json")
    result, listed = json.loads(done.stdout), inline("compare", "--list").stdout.splitlines()
    assert done.returncode == 0
    assert f"reaches none of the {len(listed)} cases" in result["answer"]
    assert [case["name"] for case in result["cases"]] == listed
    assert not result["not_covered"]
    found = {(case["verdict"], case["reached"], case["blocks"]) for case in result["cases"]}
    assert found == {("same", False, 0)}


def test_a_change_that_is_meant_passes_and_is_still_shown(chosen_clone, edit, inline):
    edit("interpolators", "(times < end)", "(times <= end)")
    arguments = "compare", "HEAD", "-b", "TimeInterval.*True", "--no-timing"
    assert inline(*arguments, "--accept", "memory").returncode == 1
    done = inline(*arguments, "--accept", "output")
    assert done.returncode == 0
    assert done.stdout.startswith("Safe but for what is accepted: ")
    assert "wrong output" in done.stdout


def test_three_dots_start_from_the_merge_base(clone, commit):
    start, ours = git(clone, "rev-parse", "HEAD"), commit(clone, "Ours")
    git(clone, "checkout", "--quiet", start)
    theirs = commit(clone, "Theirs")
    assert revisions.named(clone, f"{theirs}...{ours}", None) == (start, ours, ())
    assert revisions.named(clone, f"{ours}...", None) == (start, None, ())
    assert revisions.named(clone, start, ours) == (start, ours, ())
    *pair, [remark] = revisions.named(clone, theirs, ours)
    assert pair == [theirs, ours]
    assert "lacks 1 commit" in remark
