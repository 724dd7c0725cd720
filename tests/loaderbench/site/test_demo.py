"""The real demo, narrowed to cases whose planted slowdowns are far above any noise."""

import csv
import re

import pytest

from loaderbench.history.commits import commits_of
from loaderbench.project.library import ChosenLibrary
from loaderbench.site.demo import NO_SCENARIOS
from tests.support.history import cache_without_torch

INTERVALS = "interpolators.TimeInterval.time_interpolate"
SCREEN = "interpolators.Screen.time_interpolate"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def site(program, loaderbench, tmp_path_factory):
    program("npm")
    program("chromium", "chromium-browser", "google-chrome")
    out = tmp_path_factory.mktemp("demo")
    settings = {
        "LOADERBENCH_SIZE": "smoke",
        "LOADERBENCH_CACHE": str(cache_without_torch(tmp_path_factory)),
        "LOADERBENCH_HOME": str(tmp_path_factory.mktemp("home")),
    }
    cases = f"{INTERVALS}(False)", f"{SCREEN}('same_size', True)", "track_error('sequence linear')"
    cases += "work.Labels.track_calls(False)", "work.Labels.track_read(False)"
    selection = [f"--bench={re.escape(case)}" for case in cases]
    done = loaderbench("demo", "--out", out, *selection, env=settings, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[8/8" in done.stdout
    assert " 0 open." in done.stdout
    assert str(out / "html") in done.stdout
    return out / "html"


@pytest.fixture(scope="module")
def hashes():
    return [commit.hash[:8] for commit in commits_of(ChosenLibrary())]


def test_the_site_opens_on_what_the_example_planted(site, visit, hashes):
    page = visit(site)
    page.wait_for_url("**/overview.html")
    assert "This is an example" in page.inner_text(".notice")
    slow = page.locator("#slower .card", has_text="Test intervals one by one")
    assert re.search(r"× slower.*calls \d+ → \d+", slow.inner_text(), re.S)
    assert page.locator(f"#undone [data-case^='{SCREEN}']").count() == 1
    assert "Show a query in the README" not in page.text_content("body")
    assert re.search(f"at {hashes[0]}.*fixed by {hashes[5]}", page.inner_text("#output"), re.S)
    assert re.search(f"refanto.scaling.*On {hashes[4]}", page.text_content("#failures"), re.S)


def test_the_overview_and_asvs_graph_link_to_each_other(site, visit):
    page = visit(site, "overview.html")
    page.locator(f"[data-case^='{SCREEN}'] a").first.click()
    page.get_by_role("link", name="asv's graph").click()
    page.locator("#main-graph canvas").first.wait_for()
    assert page.inner_text("#title") == SCREEN
    drawn = "$('#main-graph').data('plot').getData().map(s => s.data.filter(p => p[1]).length)"
    assert 7 in page.evaluate(drawn)  # every commit that can be imported
    page.get_by_role("link", name="Overview").click()
    page.locator("#slower").wait_for()


def test_counts_are_flat_but_where_the_code_changed(site, hashes):
    rows = csv.DictReader((site / "results.csv").read_text().splitlines())
    calls = {r["commit"][:8]: r["value"] for r in rows if r["benchmark"].endswith("track_calls")}
    before, after = ({calls[at] for at in part} - {""} for part in (hashes[:3], hashes[3:]))
    assert len(before) == len(after) == 1
    assert float(*before) != float(*after)


def test_confirming_again_measures_nothing(site, loaderbench, home):
    [results] = site.parent.glob("results/*")
    before = {file: file.read_bytes() for file in results.glob("*.jsonl")}
    done = loaderbench("confirm", "--no-timing", "--results", results, "--bench", NO_SCENARIOS)
    assert done.returncode == 0
    assert "1 still slower" in done.stdout
    assert not done.stderr
    assert before == {file: file.read_bytes() for file in results.glob("*.jsonl")}
    for arguments, cause in (
        (["--bench", "Nothing"], "--bench matches"),
        (["--budget", "0"], "above 0"),
    ):
        done = loaderbench("confirm", "--results", results, *arguments)
        assert done.returncode == 2
        assert cause in done.stderr


def test_asvs_grid_and_regressions_draw_offline_and_show_the_slowdown(site, visit, hashes):
    page = visit(site, "index.html")
    page.locator("#summarygrid-display canvas").first.wait_for()
    assert "example" in page.inner_text("#project-name")
    page.get_by_role("link", name="Regressions").click()
    row = page.locator("#regressions-body tr", has_text=INTERVALS).first
    row.wait_for()
    assert hashes[3] in page.inner_text("#regressions-body")
