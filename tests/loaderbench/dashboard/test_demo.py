"""The real demo, narrowed to cases whose planted slowdowns are far above any noise."""

import re

import pytest

from loaderbench.project import Project

INTERVALS = "interpolators.TimeInterval.time_interpolate"
SCREEN = "interpolators.Screen.time_interpolate"


@pytest.fixture(scope="session")
def site(program, loaderbench, tmp_path_factory):
    program("npm")
    program("chromium", "chromium-browser", "google-chrome")
    out = tmp_path_factory.mktemp("demo")
    settings = {
        "LOADERBENCH_SIZE": "smoke",
        "LOADERBENCH_HOME": str(tmp_path_factory.mktemp("home")),
    }
    cases = INTERVALS, f"{SCREEN}('same_size', True)", "track_error('sequence linear')"
    selection = [f"--bench={re.escape(case)}" for case in cases]
    done = loaderbench("demo", "--out", out, *selection, env=settings, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[8/8" in done.stdout and str(out / "html") in done.stdout
    return out / "html"


@pytest.fixture(scope="module")
def hashes():
    return [commit.hash[:8] for commit in Project().commits()]


def test_the_site_opens_on_what_the_example_planted(site, visit, hashes):
    page = visit(site)
    page.wait_for_url("**/overview.html")
    assert "This is an example" in page.inner_text(".notice")
    slow = page.locator("#changes .card", has_text="Test intervals one by one")
    assert re.search(
        r"× slower.*unconfirmed",
        slow.locator(f"[data-case^='{INTERVALS}']").first.inner_text(),
        re.S,
    )
    assert "undone later" in slow.locator(f"[data-case^='{SCREEN}']").inner_text()
    assert "Show a query in the README" not in page.inner_text("#changes")
    assert f"wrong {hashes[0]} to {hashes[3]}" in page.inner_text("#output")
    assert re.search(f"refanto.scaling.*On {hashes[4]}", page.inner_text("#failures"), re.S)


def test_the_overview_and_asvs_graph_link_to_each_other(site, visit):
    page = visit(site, "overview.html")
    page.locator(f"[data-case^='{SCREEN}'] a").first.click()
    page.locator("#main-graph canvas").first.wait_for()
    assert page.inner_text("#title") == SCREEN
    drawn = "$('#main-graph').data('plot').getData().map(s => s.data.filter(p => p[1]).length)"
    assert page.evaluate(drawn) == [7]  # the one case, on every commit that can be imported
    page.get_by_role("link", name="Overview").click()
    page.locator("#changes").wait_for()


def test_asvs_grid_and_regressions_draw_offline_and_show_the_slowdown(site, visit, hashes):
    page = visit(site, "index.html")
    page.locator("#summarygrid-display canvas").first.wait_for()
    assert "example" in page.inner_text("#project-name")
    page.get_by_role("link", name="Regressions").click()
    row = page.locator("#regressions-body tr", has_text=INTERVALS).first
    row.wait_for()
    assert hashes[3] in page.inner_text("#regressions-body")
