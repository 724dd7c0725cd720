import csv
import json
import math
import shutil
import subprocess

import pytest

from loaderbench.errors import UserError
from loaderbench.git import git
from loaderbench.history import entries
from loaderbench.history.commits import commits_of
from loaderbench.history.store import Store
from loaderbench.project.library import ChosenLibrary, choose
from loaderbench.site.publish import publish

CASE = "interpolators.Screen.time_it"
HOSTILE = '=1+1, "<img src=x onerror=alert(1)>" {{ 7 * 7 }}'


def note(results, place, case, outcome, reason):
    Store(results.folder).add_notes(results.hashes[place], [entries.Note(case, outcome, reason)])


def rows(site):
    with (site / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_recorded_results_are_shown_without_a_clone(results, home, loaderbench, visit):
    results.add(CASE, {"a": [0.001, 0.004, 0.004], "b": [0.002, 0.002, 0.0005]})
    results.paired(f"{CASE}('a')", 0, 1, 4.0, "slower", changed=True)
    results.add("against_reference.Correctness.track_error", {"spikes": [3, 3, 0]}, "error")
    results.add("dataloaders.EpochEnd.track_errors", {"concat": [0, 0, 1]}, "errors")
    results.add("dataloaders.ThreadedMemory.track_peak", [2e8, 4e8, 3.9e8], "bytes")
    assert loaderbench("publish", "--recorded", "--html", home / "site").returncode == 0

    page = visit(home / "site", "overview.html", width=360)
    assert page.locator(".tiles b").all_inner_texts() == ["2", "1", "0", "0", "1"]
    epoch, memory = page.locator("#broken .card").all_inner_texts()
    assert "raises after the last batch" in epoch
    assert "compare 01010101 02020202" in epoch
    assert "from 200 MB to 400 MB" in memory
    assert "4.0× slower" in page.inner_text("#slower")
    assert "stored times stay 4.0× faster" in page.text_content("#open")
    assert "Not measured yet" in page.inner_text("#floor")
    assert "fixed by 02020202" in page.text_content("#wrong")
    assert "2025-06-15 15:06 UTC" in page.inner_text("#machines")
    assert "loaderbench confirm" in page.inner_text(".notice")
    assert "example" not in page.inner_text("body")

    page.click("#slower h3 a")
    assert "4.0× slower" in page.inner_text("#slower")
    assert "The output changed" in page.inner_text("#changed")
    assert page.get_attribute("#diff", "href").endswith(f"/commit/{results.hashes[1]}")


def test_a_benchmarks_page_explains_each_step_gap_and_level_commit(results, home, visit):
    results.add(CASE, {"a": [0.025, 0.05, None, 0.1, 0.03, 0.05], "b": [None] * 6})
    case = f"{CASE}('a')"
    note(results, 2, "interpolators.Screen('a')", "failed", "KeyError: tier")
    results.exact(case, 1, moved={"allocated": (1_920_000, 3_840_000)})
    results.paired(case, 0, 1, 2.0, "slower", interval=(1.8, 2.2))
    results.exact(case, 3, reached=False, base=1)
    results.exact(case, 4, moved={})
    results.exact(case, 5, moved={"calls": (10, 20)})
    publish(None, results.folder, home / "site")

    page = visit(home / "site", f"benchmarks/{CASE}.html", width=360)
    text = " ".join(page.text_content("#a").split())
    for part in (
        "variant=a 50 ms",
        "bytes allocated 1.92 MB → 3.84 MB (on counter)",
        "Paired timing on box: 2.0× slower (interval 1.8 to 2.2)",
        "failed 02020202 #102 KeyError: tier",
        "any jump in the stored times is noise: 03030303",
        "The output and the counts are the same, and the stored times do not stay shifted: 0404",
        "calls 10 → 20 (on counter). It has had no paired timing yet",
    ):
        assert part in text
    assert [page.locator(f"#a svg [id={kind}]").count() for kind in ("standing", "open")] == [1, 1]
    assert "There is no graph: it gave no number" in page.inner_text("#b")
    assert "Frames of one video trial" in page.inner_text("body")


def test_every_page_has_the_median_ratio_to_the_floor_since_the_last_step(results, home):
    floor, timed = "against_reference.Headroom.track_ratio", "dataloaders.Item.time_item"
    results.add(timed, {False: [0.04, 0.04, 0.008, 0.008, 0.008]})
    results.paired(f"{timed}(False)", 1, 2, 0.2, "faster")
    results.add(floor, {"item": [20, 20, 3, 4, 7]}, "times")
    publish(None, results.folder, home / "site")
    assert '"now">4.0×<' in (home / f"site/benchmarks/{floor}.html").read_text()
    [asvs_list] = (home / "site/graphs").rglob("summary.json")
    rows = json.loads(asvs_list.read_text())
    assert [row["last_value"] for row in rows if row["name"] == floor] == [4]


def test_a_labs_choices_compare_items_and_name_no_winner_within_the_noise(results, home, visit):
    results.add("dataloaders.BatchSize.time_batch", {1: [0.01], 16: [0.04]}, varies="batch_size")
    sources = {"npy": [0.0011], "png_opencv": [0.001], "h264_pyav": [0.02]}
    results.add("decoding.ControlChunk.time_read", sources)
    results.add("decoding.ControlSize.track_bytes", {"npy": [11.1e6], "h264": [2e5]}, "bytes")
    publish(None, results.folder, home / "site")
    storage, loaders = visit(home / "site", "overview.html").locator("#choices .card").all()
    assert "About equally quick: PNG with OpenCV; .npy, mapped." in storage.inner_text()
    assert "200 kB" in storage.locator("tr", has_text="PyAV").inner_text()
    assert "Quickest: No workers, batches of 16." in loaders.inner_text()
    assert loaders.locator("td a").all_inner_texts() == ["400", "100"]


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
    results.hashes = [entry.hash for entry in commits_of(ChosenLibrary(clone))[-2:]]
    (results.folder / "commits.jsonl").unlink()
    results.add(CASE, {"a": [1, 5], "b": [1, None]})
    note(results, 1, "interpolators.Screen('b')", "failed", HOSTILE)
    publish(choose(clone), results.folder, home / "site")

    page = visit(home / "site", "overview.html")
    assert HOSTILE in page.inner_text("#open")
    assert HOSTILE in page.inner_text("#broken")
    assert page.locator("img").count() == 0
    page = visit(home / "site", f"benchmarks/{CASE}.html")
    assert HOSTILE in page.inner_text("#b")
    assert page.locator("img").count() == 0
    for address in f"commits/{results.hashes[1][:8]}.html", "compare.html":
        page = visit(home / "site", address)
        assert HOSTILE in page.text_content("#failure")
        assert page.locator("img:not(.marked img)").count() == 0
    [failed] = [row for row in rows(home / "site") if row["outcome"] == "failed"]
    assert failed["subject"] == failed["reason"] == f"'{HOSTILE}"

    shutil.rmtree(clone)
    publish(None, results.folder, home / "site")
    assert {row["subject"] for row in rows(home / "site")} == {""}
    assert "5.0× slower" in (home / "site/overview.html").read_text()


def test_a_change_links_to_its_call_graph_within_the_site(results, home, visit):
    results.add(CASE, [1, 5])
    results.paired(CASE, 0, 1, 5.0, "slower")
    (home / "profiles").mkdir()
    (home / "profiles/it.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" id="drawn"/>')
    manifest = {"library": "experanto", "call_graphs": {CASE: "it.svg"}, "files": ["it.svg"]}
    (home / "profiles/profiles.json").write_text(json.dumps(manifest | {"version": 1}))
    publish(None, results.folder, home / "site")
    page = visit(home / "site", "overview.html")
    page.get_by_role("link", name="call graph", exact=True).click()
    page.locator("#drawn").wait_for(state="attached")


def test_a_shallow_clone_still_shows_the_earlier_commits(results, home, clone):
    Store(results.folder).write(entries.Commit, commits := commits_of(ChosenLibrary(clone)))
    results.hashes = [entry.hash for entry in commits][:2]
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
    assert "keeps asv's links" in done.stderr
    assert "npm is not installed" in done.stderr
    assert "https://code.jquery.com/" in (home / ".asv/html/index.html").read_text()


@pytest.mark.parametrize("earlier_site, name", [(False, "index.html"), (True, "notes.txt")])
def test_a_folder_with_other_files_is_refused(results, home, earlier_site, name):
    results.add(CASE, [1])
    (site := home / "site").mkdir()
    if earlier_site:
        publish(None, results.folder, site)
    (site / name).write_text("mine")
    with pytest.raises(UserError, match=name):
        publish(None, results.folder, site)
    assert (site / name).read_text() == "mine"


@pytest.mark.parametrize("text", ["{", "[" * 2000], ids=["cut short", "nested"])
def test_a_failed_publish_leaves_the_earlier_site(results, home, text):
    results.add(CASE, [1])
    publish(None, results.folder, home / "site")
    (results.folder / "benchmarks.json").write_text(text)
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
    assert len(Store(results.folder).read(entries.Commit)) == len(results.hashes)


@pytest.fixture
def recorded(results, clone):
    """Results on the first and the last commit of the example history, with its list of commits."""
    Store(results.folder).write(entries.Commit, commits := commits_of(ChosenLibrary(clone)))
    results.hashes = [commits[0].hash, commits[-1].hash]
    results.add(CASE, [1, 5])
    return results.folder / "commits.jsonl"


@pytest.mark.parametrize("depth", [None, 1])
def test_an_older_clone_removes_no_commit_and_hides_no_result(recorded, home, clone, depth):
    before = recorded.read_bytes()
    git(clone, "reset", "--hard", "HEAD~4")
    git(home, "clone", *(["--depth=1"] if depth else []), clone.as_uri(), "older")
    publish(choose(home / "older"), recorded.parent, home / "site")
    assert recorded.read_bytes() == before
    assert "5.0× slower" in (home / "site/overview.html").read_text()


def test_new_commits_are_added_and_another_branch_replaces_none(recorded, home, clone, commit):
    before, new = recorded.read_text(), commit(clone)
    publish(choose(clone), recorded.parent, home / "site")
    assert (grown := recorded.read_text()).startswith(before)
    assert new in grown
    git(clone, "reset", "--hard", "HEAD~3")
    commit(clone, "Another way")
    publish(choose(clone), recorded.parent, home / "site")
    assert recorded.read_text() == grown
    assert "1 stored result of commits that" in (home / "site/overview.html").read_text()


def test_publishing_beside_a_run_writes_no_result(recorded, home, clone, commit, loaderbench):
    before = recorded.read_bytes()
    commit(clone)
    choose(clone).save(home)
    with Store(recorded.parent).locked():
        done = loaderbench("publish", "--results", recorded.parent)
    assert done.returncode == 0
    assert "another run is writing" in done.stderr
    assert recorded.read_bytes() == before


@pytest.mark.parametrize("cut", ["within a line", "after a line"])
def test_a_half_written_list_of_commits_is_named_and_the_clone_mends_it(
    recorded, home, clone, loaderbench, cut
):
    whole = recorded.read_bytes()
    recorded.write_bytes(whole[: whole.index(b"\n") + (20 if cut == "within a line" else 1)])
    done = loaderbench("publish", "--recorded")
    for said in done.stderr, (home / ".asv/html/overview.html").read_text():
        assert "1 stored result of commits that" in said
        assert ("commits.jsonl in the results is damaged" in said) == (cut == "within a line")
    publish(choose(clone), recorded.parent, home / "site")
    assert recorded.read_bytes() == whole
    assert "Not drawn" not in (home / "site/overview.html").read_text()


def test_a_verdict_on_another_revision_confirms_nothing_and_is_counted(results, home):
    results.add(CASE, [1, 5])
    results.paired(CASE, 0, 1, 5.0, "slower", revision=2)
    publish(None, results.folder, home / "site")
    page = (home / "site/overview.html").read_text()
    assert 'data-kind="slower' not in page
    assert "1 paired verdict of an" in page
