"""Each check has a history: the commits at which it was wrong, and the one that fixed it."""

import pytest

from loaderbench.cases import Case
from loaderbench.gate.instruments.audit import CheckOutcome
from loaderbench.history import checks, findings, series, steps
from loaderbench.history.commits import commits_of
from loaderbench.history.confirm import settle
from loaderbench.history.entries import CheckResults, Commit
from loaderbench.history.store import Store
from loaderbench.project.library import ChosenLibrary
from tests.support.history import without_torch  # noqa: F401

CASE = "m.C.time_it"
STATES = {"r": "right", "w": "wrong", "u": "unlike", "x": "raises", "o": "returns", "s": "skipped"}
WRONG, FIXED = "wrong output for a: 1 became 2", "output fixed for a: x. The base was wrong"


def history_of(results):
    store = Store(results.folder)
    return series.load(store, store.read(Commit), results.hashes)


def ran(results, **letters):
    """Stores each check's outcomes, given with a letter for each commit, or a dot for none."""
    runs = {}
    for name, row in letters.items():
        for place, letter in enumerate(row):
            if letter != ".":
                outcome = CheckOutcome(STATES[letter], f"as at {place}")
                runs.setdefault(results.hashes[place], {})[name] = outcome
    results.add(CASE, [1] * len(row))
    Store(results.folder).add(CheckResults, [checks.to_store(Case(CASE), runs, 1)])


def listed(results):
    found = (one for one in findings.of(history_of(results)) if one.kind != "open")
    return [(one.kind, one.base, one.head, one.undone_at, one.stands) for one in found][::-1]


@pytest.mark.parametrize(
    "letters, expected",
    [
        ("rww", [("wrong", 0, 1, None, True)]),
        ("ruu", [("wrong", 0, 1, None, True)]),
        ("rwr", [("wrong", 0, 1, 2, False), ("fix", 1, 2, None, False)]),
        ("wwr", [("wrong", None, 0, 2, False), ("fix", 1, 2, None, False)]),
        ("uwr", [("wrong", None, 1, 2, False), ("fix", 1, 2, None, False)]),
        ("oxo", [("failure", 0, 1, 2, False), ("fix", 1, 2, None, False)]),
        ("rwx", [("wrong", 0, 1, None, False), ("failure", 1, 2, None, True)]),
        ("rws", [("wrong", 0, 1, None, False)]),
        ("xxr", [("new", 1, 2, None, False)]),
        ("uur", []),  # another interface
        ("www", []),  # the reference has no say
        ("xxx", []),
    ],
)
def test_a_checks_outcomes_give_its_faults_and_fixes(results, letters, expected):
    ran(results, a=letters)
    assert listed(results) == expected


def test_the_fix_of_one_check_mends_no_other_and_a_fault_has_its_own_commits_words(results):
    ran(results, a="rwwr", b="rwwr", c="rrww")
    fix, standing, fixed = findings.of(history_of(results))
    assert fix.text == "Its output is right again for a (and 1 more check)."
    assert standing.is_broken
    assert fixed.text.endswith("for a (and 1 more check): as at 1.")
    assert (fixed.fault.last, fixed.undone_at) == (2, 3)


def test_a_fault_stands_only_as_far_as_comparisons_show_the_same_output(results):
    ran(results, a="rw..")
    results.exact(CASE, 2, reached=False)
    assert listed(results) == [("wrong", 0, 1, None, False)]
    results.exact(CASE, 3)
    assert listed(results) == [("wrong", 0, 1, None, True)]


@pytest.mark.parametrize(
    "letters, sentence, kinds",
    [
        ("rw", WRONG, ["wrong"]),
        ("rr", WRONG, ["wrong"]),  # it shows only on larger data
        ("wr", FIXED, ["wrong", "fix"]),
        ("xr", FIXED, ["new"]),
        ("ur", FIXED, ["changed"]),
    ],
)
def test_what_a_comparison_found_is_listed_once(results, letters, sentence, kinds):
    ran(results, a=letters)
    results.exact(CASE, 1, output_changed=True, findings=(sentence,))
    assert [kind for kind, *_ in listed(results)] == kinds


def test_checks_run_at_the_ends_and_around_each_change_and_then_only_where_needed(results):
    results.add(CASE, [1] * 8)

    def lacking(newest, done):
        evidence = steps.evidence(history_of(results))[CASE]
        return checks.lacking(range(newest + 1), evidence, done)

    results.exact(CASE, 2, output_changed=True, findings=("output changed for a: x",))
    assert lacking(6, []) == []
    results.exact(CASE, 4, output_changed=True, findings=(WRONG,))
    assert lacking(6, []) == (done := [0, 1, 2, 3, 4, 6])
    assert lacking(6, done) == []
    assert lacking(7, done) == [7]
    results.exact(CASE, 7)
    assert lacking(7, done) == []


def test_a_line_that_lacks_an_outcome_is_damaged(results):
    ran(results, a="rw")
    file = results.folder / CheckResults.FILE
    file.write_text(file.read_text().replace("[1]", "[7]"))
    assert [str(name) for name in Store(results.folder).damaged()] == [file.name]


def test_confirm_traces_a_fix_back_to_the_first_commit(results, without_torch):  # noqa: F811
    library, said = ChosenLibrary(), []
    results.folder = results.folder.rename(results.folder.with_name("example"))
    Store(results.folder).write(Commit, commits := commits_of(library))
    results.hashes = [commits[0].hash, commits[5].hash]  # the second mends the linear weights
    results.add("m.C.track_it", [1, 1])
    for _ in range(2):
        settle(library, results.folder, "HEAD", ["sequences.plain"], None, False, said.append)
    assert listed(results) == [("wrong", None, 0, 5, False), ("fix", 0, 5, None, False)]
    assert sum(line.startswith("Following") for line in said) == 1
