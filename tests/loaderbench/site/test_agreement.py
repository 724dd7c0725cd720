"""Every page of the recorded history tells of the same steps."""

import csv
import html
import re
import shlex
import time
from collections import Counter
from xml.etree import ElementTree

import pytest
import typer

from harness.folders import SUITE
from loaderbench.cases import matches
from loaderbench.cli import app
from loaderbench.history.store import Store
from loaderbench.site.publish import publish

KINDS = "slower", "faster", "undone", "open"
ROWS = "rows => rows.map(row => [row.dataset.case, row.dataset.commit, row.dataset.kind])"
IMPORT = "interpolators.Import.time_import"


@pytest.fixture(scope="module")
def site(program, tmp_path_factory):
    program("npm")
    publish(None, SUITE / "results", folder := tmp_path_factory.mktemp("recorded") / "site")
    return folder


@pytest.fixture(scope="module")
def steps(site):
    """The ratios in steps.csv, by case, commit and kind."""
    names = {(case.benchmark, case.label): case.name for case in Store(SUITE / "results").suite()}
    found = {}
    for row in csv.DictReader((site / "steps.csv").read_text().splitlines()):
        ratio, kind = float(row["ratio"]), row["status"]
        if kind == "standing":
            kind = "slower" if ratio > 1 else "faster"
        found[names[row["benchmark"], row["parameters"]], row["commit"], kind] = ratio
    return found


def slower(steps):
    return {(name, at[:8]): ratio for (name, at, kind), ratio in steps.items() if kind == "slower"}


def shown(page, within=""):
    return sorted(map(tuple, page.locator(f"{within} [data-kind]").evaluate_all(ROWS)))


@pytest.mark.parametrize("width", [1200, 360])
def test_tiles_rows_and_graphs_show_the_steps_of_the_csv_with_no_script(site, steps, visit, width):
    page = visit(site, "overview.html", width, scripts=False)
    for kind in KINDS:
        expected = sorted(step for step in steps if step[2] == kind)
        assert shown(page, f"#{kind}") == expected
        assert page.inner_text(f".tiles [href='#{kind}'] b") == str(len(expected))
    assert page.inner_text(".tiles [href='#broken'] b") == str(page.locator(".fault").count())
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    found, root = [], page.url.removesuffix("overview.html")
    for address in page.locator("#benchmarks a").evaluate_all("all => all.map(a => a.href)"):
        page.goto(address)
        own = shown(page)
        marks = page.locator("svg [id=standing], svg [id=undone], svg [id=open]")
        assert marks.count() == len(own), address.removeprefix(root)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert not re.search(r"\de[+-]\d", "".join(page.locator("svg").all_text_contents()))
        found += own
    assert sorted(found) == sorted(steps)


def test_every_link_within_the_site_leads_somewhere(site):
    pages = {file: file.read_text() for file in (site / "overview.html", *site.glob("bench*/*"))}
    for file, text in pages.items():
        for path, anchor in set(re.findall(r'<a [^>]*href="([^"#:]*)(?:#([^"]*))?"', text)):
            target = (file.parent / path).resolve() if path else file
            assert target.exists(), (file.name, path)
            assert not anchor or target not in pages or f'id="{anchor}"' in pages[target]


def test_each_command_on_the_overview_parses_and_selects_one_case(site):
    names = [case.name for case in Store(SUITE / "results").suite()]
    commands = re.findall("<pre>loaderbench (.*?)</pre>", (site / "overview.html").read_text())
    for name, *arguments in map(shlex.split, map(html.unescape, commands)):
        context = typer.main.get_command(app).commands[name].make_context(name, arguments)
        assert sum(matches(each, context.params["bench"]) for each in names) == 1
    assert {command.split()[0] for command in commands} == {"compare", "profile"}


def test_asvs_regressions_and_the_feed_list_what_is_still_slower(site, steps, visit):
    page = visit(site, "index.html#/regressions", width=360)
    page.locator("#regressions-body tbody tr").first.wait_for()
    rows = [row.locator("td").all_inner_texts() for row in page.locator("tbody tr").all()]
    listed = {(row[0], row[2][-8:]): float(row[3].removesuffix("x")) for row in rows}
    assert listed == pytest.approx(slower(steps), abs=0.006)

    titles = ElementTree.parse(site / "regressions.xml").findall("{*}entry/{*}title")
    assert sorted(re.match(r"(.*) is .* (\w+)", t.text).groups() for t in titles) == sorted(listed)


def test_asvs_list_blames_only_confirmed_steps(site, steps, visit):
    page = visit(site, "index.html#/summarylist?machine=amd-epyc-2cores")
    page.locator("#summarylist-body tbody tr").first.wait_for()
    cells = "rows => rows.map(row => [row.cells[0].innerText, row.cells[3].innerText])"
    rows = page.locator("#summarylist-body tbody tr").evaluate_all(cells)
    blamed = {name.replace(" (", "("): at[-8:] for name, at in rows if at and ".time_" in name}
    last = {name: at[:8] for name, at, kind in reversed(steps) if kind != "open"}
    assert blamed == last


def test_asvs_graph_has_a_plain_axis_fresh_tooltips_and_a_way_to_the_level(site, visit):
    page = visit(site, f"index.html#{IMPORT}")
    page.locator("#main-graph canvas").first.wait_for()
    assert "e+" not in page.inner_text("#main-graph")
    points = """() => { const plot = $('#main-graph').data('plot'), box = $('#main-graph').offset();
        return plot.getData().find(series => series.data.length).data.slice(0, 2).map(([x, y]) => {
            const at = plot.pointOffset({x, y});
            return [box.left + at.left, box.top + at.top]; }); }"""
    tips = []
    for x, y in page.evaluate(points):
        page.mouse.move(x, y)
        tips.append(page.inner_text(".tooltip"))
    assert tips[0] != tips[1]
    page.get_by_role("link", name="The benchmark's page").click()
    assert page.inner_text("h1") == IMPORT


def test_the_import_is_slower_since_one_commit_and_the_earlier_slowdowns_are_undone(steps):
    kinds = {
        at[:7]: kind for (name, at, kind), ratio in steps.items() if name == IMPORT and ratio > 2
    }
    assert kinds == {"21a8426": "undone", "002ae39": "undone", "266e01d": "slower"}


def test_the_findings_tell_of_the_same_steps(steps):
    text = (SUITE / "docs/findings.md").read_text()
    counts = Counter(kind for _, _, kind in steps)
    tally = "{slower} still slower, {faster} still faster, {undone} undone and {open} open"
    assert tally.format_map(counts) in " ".join(text.split())
    rows = re.findall(
        r"^\| (\w{7}) \| `(.+?)` \| \**([\d.]+).*?\| (slower|faster|undone) \|", text, re.M
    )
    told = {(name, at, kind): float(ratio) for at, name, ratio, kind in rows}
    known = {(name, at[:7], kind): ratio for (name, at, kind), ratio in steps.items()}
    assert told == pytest.approx({key: known[key] for key in told}, rel=0.02, abs=0.005)
    assert {key for key in known if key[2] == "slower"} <= told.keys()
    assert {at for _, at, kind in known if kind != "open"} == {at for _, at, _ in told}


def test_an_old_page_says_its_age(site, visit):
    page = visit(site, "overview.html")
    assert not page.is_visible("#age")
    page.clock.set_fixed_time(time.time() + 61.5 * 86400)
    page.reload()
    assert "published 61 days ago" in page.inner_text("#age")
    assert page.is_visible("#age")
