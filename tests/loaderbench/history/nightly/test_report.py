"""An alarm is a finding from the history's list."""

from dataclasses import replace

from loaderbench.history import series
from loaderbench.history.entries import Commit, Note, ReportedFinding
from loaderbench.history.nightly.report import Reporter
from loaderbench.history.store import Store

CASE = "m.C.time_it"


def reporter(results):
    store = Store(results.folder)
    return Reporter(series.load(store, store.read(Commit), results.hashes), "box", 7)


def test_an_alarm_is_the_listed_finding_and_is_stored_as_it_was_reported(results):
    results.add(CASE, [1, 2])
    results.paired(CASE, 0, 1, 2.0, "slower")
    base, head = results.hashes[:2]
    alarm = reporter(results).as_listed(ReportedFinding(base, head, CASE, "slower", 2.0))
    assert [alarm] == reporter(results).findings_at({(head, CASE)})
    assert alarm.figure == "2.0× slower, paired"
    assert (alarm.machine, alarm.date) == ("box", 7)
    Store(results.folder).add(ReportedFinding, [alarm])
    assert Store(results.folder).read(ReportedFinding) == [alarm]


def test_a_case_that_stopped_with_an_error_has_failed(results):
    results.add(CASE, [1, None])
    base, head = results.hashes[:2]
    Store(results.folder).add_notes(head, [Note(CASE, "failed", "KeyError")])
    alarm = reporter(results).as_listed(ReportedFinding(base, head, CASE, "stopped"))
    [listed] = reporter(results).findings_at({(head, CASE)})
    assert alarm == replace(listed, kind="failed")
    assert "KeyError" in alarm.reason


def test_a_slowdown_since_a_commit_that_was_pushed_away_is_still_reported(results):
    results.add(CASE, [1, 2])
    found = ReportedFinding("gone", results.hashes[1], CASE, "slower", 2.0)
    alarm = reporter(results).as_listed(found)
    assert alarm == replace(found, machine="box", date=7, figure="2.0× slower, paired")
