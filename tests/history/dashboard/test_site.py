import csv
import json
import math
import shutil
import subprocess

import pytest

from harness import notes
from harness.errors import UserError
from harness.history import record
from harness.history.choice import choose
from harness.history.dashboard import publish

CASE = "interpolators.Screen.time_it"
HOSTILE = '=1+1, "<img src=x onerror=alert(1)>" {{ 7 * 7 }}'


def note(results, place, case, outcome, reason):
    file = notes.path(results.folder, results.hashes[place])
    notes.add(file, {case: notes.Note(case, outcome, reason)})


def rows(site):
    with (site / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_recorded_results_are_shown_without_a_clone(results, home, loaderbench, visit):
    results.add(CASE, {"a": [0.001, 0.004, 0.004], "b": [0.002, 0.002, 0.001]})
    results.paired(f"{CASE}('a')", 0, 1, 4.0, "slower", output_changed=True)
    stages = {"read": [0.01, 0.03, 0.03], "forward": [0.01] * 3, "wait": [0, 0.02, 0.02]}
    results.add("dataloaders.Stages.track_stage", stages)
    results.add("against_reference.Headroom.track_ratio", {"item": [2, 2, 7]}, "times")
    results.add("against_reference.Correctness.track_error", {"spikes": [3, 3, 0]}, "error")
    results.add("dataloaders.EpochEnd.track_errors", {"concat": [0, 0, 1]}, "errors")
    assert loaderbench("publish", "--recorded", "--html", home / "site").returncode == 0

    page = visit(home / "site", "overview.html", width=360)
    assert page.locator(".tiles b").all_inner_texts() == ["1", "1", "1", "0"]
    faster, slower = page.locator("#changes .card").all()
    assert all(text in faster.inner_text() for text in ("#102", "2.0× faster", "unconfirmed"))
    assert "4.0× slower" in slower.inner_text()
    assert slower.locator(".tag").inner_text() == "confirmed"
    assert slower.locator("h3 a").get_attribute("href").endswith(f"/commit/{results.hashes[1]}")
    assert "40 ms · wait 20 ms" in page.locator("#stages .row").first.inner_text()
    assert "7.0×" in page.inner_text("#floor")
    assert "wrong 00000000 #100 to 01010101 #101" in page.inner_text("#output")
    assert "1 case gave other output on 01010101" in page.inner_text("#output")
    assert "2025-06-15 15:06 UTC" in page.inner_text("#machines")
    assert "example" not in page.inner_text("body")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_csv_tells_skips_crashes_and_unselected_cases_apart(results, home):
    results.add(CASE, {"ok": [1.5], "skip": [math.nan], "crash": [None], "unselected": [math.nan]})
    results.add("interpolators.Old.time_it", [2.0], version="0")
    note(results, 0, "interpolators.Screen('skip')", "skipped", "no such feature")
    note(results, 0, "interpolators.Screen('ok')", "failed", "an earlier run's")
    publish(None, results.folder, home / "site")
    columns = "parameters", "outcome", "value", "reason"
    assert [tuple(map(row.get, columns)) for row in rows(home / "site")] == [
        ("ok", "ok", "1.5", ""),
        ("skip", "skipped", "", "no such feature"),
        ("crash", "failed", "", "It timed out or crashed, and left no message."),
        ("", "ok", "2.0", ""),
    ]


def test_subjects_and_errors_stay_text_and_are_not_recorded(results, home, clone, commit, visit):
    (clone / "refanto/new.py").touch()
    commit(clone, HOSTILE)
    results.hashes = [entry.hash for entry in record.commits_of(clone)[-2:]]
    results.add(CASE, {"a": [1, 5], "b": [1, None]})
    note(results, 1, "interpolators.Screen('b')", "failed", HOSTILE)
    publish(choose(clone), results.folder, home / "site")

    page = visit(home / "site", "overview.html")
    assert HOSTILE in page.inner_text("#changes") and HOSTILE in page.inner_text("#failures")
    assert page.locator("img").count() == 0
    [failed] = [row for row in rows(home / "site") if row["outcome"] == "failed"]
    assert failed["subject"] == failed["reason"] == f"'{HOSTILE}"

    shutil.rmtree(clone)
    publish(None, results.folder, home / "site")
    assert {row["subject"] for row in rows(home / "site")} == {""}
    assert "5.0× slower" in (home / "site/overview.html").read_text()


def test_a_change_links_to_its_call_graph_within_the_site(results, home, visit):
    results.add(CASE, [1, 5])
    (home / "profiles").mkdir()
    (home / "profiles/it.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" id="drawn"/>')
    manifest = {"library": "experanto", "call_graphs": {CASE: "it.svg"}, "files": ["it.svg"]}
    (home / "profiles/profiles.json").write_text(json.dumps(manifest | {"version": 1}))
    publish(None, results.folder, home / "site")
    page = visit(home / "site", "overview.html")
    page.get_by_role("link", name="call graph", exact=True).click()
    page.locator("#drawn").wait_for(state="attached")


def test_a_shallow_clone_still_shows_the_earlier_commits(results, home, clone):
    results.hashes = [entry.hash for entry in record.save_commits(results.folder, clone)][:2]
    results.add(CASE, [1, 5])
    subprocess.run(
        ["git", "clone", "-q", "--depth=1", clone.as_uri(), home / "shallow"], check=True
    )
    publish(choose(home / "shallow"), results.folder, home / "site")
    assert "5.0× slower" in (home / "site/overview.html").read_text()


def test_without_npm_asvs_links_are_kept_and_it_says_so(results, home, loaderbench):
    results.add(CASE, [1, 1])
    bare = {"PATH": str(home / "nothing"), "LOADERBENCH_CACHE": str(home / "cache")}
    done = loaderbench("publish", "--recorded", env=bare)
    assert done.returncode == 0
    assert "keeps asv's links" in done.stderr and "npm is not installed" in done.stderr
    assert "https://code.jquery.com/" in (home / ".asv/html/index.html").read_text()


@pytest.mark.parametrize("earlier_site, name", [(False, "index.html"), (True, "CNAME")])
def test_a_folder_with_other_files_is_refused(results, home, earlier_site, name):
    results.add(CASE, [1])
    (site := home / "site").mkdir()
    if earlier_site:
        publish(None, results.folder, site)
    (site / name).write_text("mine")
    with pytest.raises(UserError, match=name):
        publish(None, results.folder, site)
    assert (site / name).read_text() == "mine"


def test_a_failed_publish_leaves_the_earlier_site(results, home):
    results.add(CASE, [1])
    publish(None, results.folder, home / "site")
    (results.folder / "benchmarks.json").write_text("{")
    with pytest.raises(UserError, match="benchmarks.json"):
        publish(None, results.folder, home / "site")
    assert len(rows(home / "site")) == 1
    assert sorted(path.name for path in home.iterdir()) == ["results", "site"]


def test_nothing_to_show_is_an_error(results, home, clone):
    with pytest.raises(UserError, match="there are no results"):
        publish(None, results.folder, home / "site")
    results.add(CASE, [1])
    with pytest.raises(UserError, match="on this branch"):
        publish(choose(clone), results.folder, home / "site")
    assert len(record.read(results.folder, record.Commit)) == len(results.hashes)
