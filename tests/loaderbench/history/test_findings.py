"""Whatever raises an alarm is in the list of findings."""

import math

from loaderbench.cases import Cause, Extras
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
