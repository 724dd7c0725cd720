"""Whatever raises an alarm is in the list of findings."""

import math

import pytest

from loaderbench.cases import Cause, Extras, Selection
from loaderbench.history import findings, series
from loaderbench.history.entries import Commit, Note
from loaderbench.history.store import Store

CASE = "m.C.time_it"


def listed(results, extras=None):
    store = Store(results.folder, extras or Extras())
    return findings.of(series.load(store, store.read(Commit), results.hashes))


def test_a_slowdown_below_a_step_is_listed_at_its_narrowest_range(results):
    results.add(CASE, [1, 1, 1, 1])
    results.paired(CASE, 0, 3, 1.07, "slower", interval=(1.05, 1.09))
    results.paired(CASE, 1, 2, 1.06, "slower", interval=(1.04, 1.08))
    [found] = listed(results)
    assert (found.kind, found.base, found.head) == ("slightly slower", 1, 2)
    assert (found.figure, found.source) == ("1.06× slower", "paired")


def test_a_case_that_is_skipped_after_it_worked_is_listed_until_it_runs_again(results):
    results.add(CASE, {"a": [math.nan, 1, math.nan, math.nan, 1], "b": [1] * 5})
    note = Note(f"{CASE}('a')", "skipped", "no C")
    for place in 0, 2, 3:
        Store(results.folder).add_notes(results.hashes[place], [note])
    [found] = listed(results)
    assert (found.kind, found.head, found.undone_at) == ("stopped", 2, 4)
    assert "no C" in found.text


def test_a_cause_goes_only_to_its_commit_kind_and_cases(results):
    results.add(CASE, {"a": [1, 2, 4], "b": [1, 2, 4]})
    for name in f"{CASE}('a')", f"{CASE}('b')":
        results.paired(name, 0, 1, 2.0, "slower", changed=True)
        results.paired(name, 1, 2, 2.0, "slower")
    extras = Extras(causes=(Cause(results.hashes[1][:7], "slower", "'a'", "A copy"),))
    [found] = [one for one in listed(results, extras) if one.text.startswith("A copy. ")]
    assert (found.kind, found.head, found.case.label) == ("slower", 1, "a")


def test_wrong_output_has_the_error_of_its_own_commit(results):
    results.add("m.C.track_error", [0, 3.7, 3.7, 319, 0], "error")
    fix, later, first = listed(results, Extras(tags={"check": Selection(units=("error",))}))
    assert first.text.endswith("by up to 3.7.")
    assert later.text.endswith("by up to 319.")
    assert [(one.head, one.undone_at) for one in (first, later)] == [(1, 4), (3, 4)]
    assert (fix.kind, fix.head) == ("fix", 4)


@pytest.mark.parametrize(
    "peaks, undone_at",
    [
        ([165, 120, 128, 138, 129, 130], None),
        ([165, 120, 120, 170, 120, 120], None),
        ([165, 120, 130, 140, 155], None),
        ([165, 120, 135, 155, 160, 158], 3),
        ([100, 200, 200, 100], 3),
        ([100, 200, 101, 99, 100, 200], 2),
    ],
)
def test_a_change_in_memory_is_undone_only_by_a_lasting_one(results, peaks, undone_at):
    results.add("m.C.track_peak", peaks, "bytes")
    first = listed(results)[-1]
    assert (first.head, first.undone_at, first.stands) == (1, undone_at, undone_at is None)
