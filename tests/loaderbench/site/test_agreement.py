"""Every page of the recorded history tells of the same findings."""

import csv
import html
import re
import shlex
import time
from collections import Counter
from xml.etree import ElementTree

import pytest
import typer

from loaderbench.cases import matches
from loaderbench.cli import app
from loaderbench.folders import SUITE
from loaderbench.history.store import Store
from loaderbench.site.publish import publish

KINDS = "slower", "faster", "undone", "open"
ROWS = "rows => rows.map(row => [row.dataset.case, row.dataset.commit, row.dataset.kind])"
IMPORT = "interpolators.Import.time_import"
WIDTHS = 1200, 360
# A frame loads several times as quickly as a tab, and is as wide as we make it.
BENCHMARK_PAGE = f"""async ([address, widths]) => {{
    const frame = document.createElement("iframe");
    document.body.replaceChildren(frame);
    frame.style.cssText = "border: 0; height: 900px";
    const page = frame.contentDocument;
    page.write(await (await fetch(address)).text());
    page.close();
    const all = selector => [...page.querySelectorAll(selector)];
    return {{
        rows: ({ROWS})(all("[data-kind]")),
        marks: all("svg [id=standing], svg [id=undone], svg [id=open]").length,
        labels: all("svg").map(graph => graph.textContent).join(""),
        overflows: widths.filter(width => {{
            frame.style.width = `${{width}}px`;
            return page.documentElement.scrollWidth > width;
        }}),
    }};
}}"""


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


@pytest.mark.parametrize("width", WIDTHS)
def test_tiles_and_rows_show_the_steps_of_the_csv_with_no_script(site, steps, visit, width):
    page = visit(site, "overview.html", width, scripts=False)
    for kind in KINDS:
        expected = sorted(step for step in steps if step[2] == kind)
        assert shown(page, f"#{kind}") == expected
        assert page.inner_text(f".tiles [href='#{kind}'] b") == str(len(expected))
    assert page.inner_text(".tiles [href='#broken'] b") == str(page.locator(".fault").count())
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_benchmarks_rows_and_graphs_show_the_steps_of_the_csv_with_no_script(
    site, steps, visit
):
    page, found = visit(site, "overview.html", scripts=False), []
    addresses = page.locator("#benchmarks a").evaluate_all("all => all.map(a => a.href)")
    for address in addresses:
        seen = page.evaluate(BENCHMARK_PAGE, [address, WIDTHS])
        assert seen["marks"] == len(seen["rows"]), address
        assert seen["overflows"] == [], address
        assert not re.search(r"\de[+-]\d", seen["labels"]), address
        found += map(tuple, seen["rows"])
    assert sorted(found) == sorted(steps)


def test_every_link_within_the_site_leads_somewhere(site):
    pages = {file: file.read_text() for file in (site / "overview.html", *site.glob("*/*.html"))}
    for file, text in pages.items():
        for path, anchor in set(
            re.findall(r'(?:<a [^>]*href|<img [^>]*src)="([^"#:?]*)(?:#([^"]*))?"', text)
        ):
            target = (file.parent / path).resolve() if path else file
            assert target.exists(), (file.name, path)
            assert not anchor or target not in pages or f'id="{anchor}"' in pages[target]


@pytest.fixture(scope="module")
def findings(site):
    with (site / "findings.csv").open(newline="") as file:
        return {row["number"]: row for row in csv.DictReader(file)}


def rows_of(file):
    """The words of each finding's row on a page, by its number, less its cases and commit."""
    found = {}
    for row in file.read_text().split('<div class="row step" data-head')[1:]:
        figure = re.search(r'<span class="figure">(.*?)</span>', row, re.S)[1]
        why = html.unescape(re.search(r'<small class="why">(.*?)</small>', row, re.S)[1])
        undone = re.findall(r'undone by <a href="[./]*commits/(\w+)', row.partition("</div>")[0])
        words = " ".join(re.sub("<.*?>", "", figure).split())
        for number in re.findall(r'data-finding="(\d+)"', row):
            found[number] = words, why, "".join(undone)
    return found


def test_every_page_shows_a_finding_as_the_csv_has_it(site, findings):
    whole = rows_of(site / "compare.html")
    assert whole.keys() == findings.keys()
    for number, (figure, why, undone) in whole.items():
        row = findings[number]
        assert (why, undone) == (row["text"], row["undone_by"][:8])
        assert bool(row["ratio"]) == ("×" in figure) == bool(row["ratio_source"])
        if row["ratio"]:
            size = max(float(row["ratio"]), 1 / float(row["ratio"]))
            assert float(re.search(r"([\d.]+)×", figure)[1]) == pytest.approx(size, rel=0.03)
            assert row["ratio_source"] in figure
    for file in site / "overview.html", *site.glob("*/*.html"):
        assert rows_of(file).items() <= whole.items(), file.name
    for file in site.glob("commits/*"):
        own = {number for number, row in findings.items() if row["commit"][:8] == file.stem}
        assert rows_of(file).keys() == own
    wrong = {number for number, row in findings.items() if row["kind"] == "wrong"}
    assert wrong <= rows_of(site / "overview.html").keys()


def test_a_commits_page_has_all_that_it_did(site, visit):
    page = visit(site, "commits/002ae390.html", width=360, scripts=False)
    assert "1.84× slower" in page.inner_text("#slower")
    assert "interpolators.Open" in page.inner_text("#faster")
    assert "UnboundLocalError" in page.inner_text("#failure")
    assert "IndexError" in page.inner_text("#failure")
    assert "undone by 1fae2711" in page.inner_text("#slower")
    assert page.locator("#slower img").first.is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_any_two_commits_are_compared_with_markdown_to_copy(site, findings, visit):
    page = visit(site, "compare.html?from=1fae271&to=2a8bfd2", width=360)  # the wrong way round
    between = "002ae39", "2ec209d", "1fae271"
    numbers = page.locator("[data-head]:visible [data-finding]").evaluate_all(
        "all => all.map(one => one.dataset.finding)"
    )
    assert {*numbers} == {n for n, row in findings.items() if row["commit"].startswith(between)}
    markdown = page.input_value("textarea")
    assert markdown.startswith("## From 2a8bfd26 to 1fae2711")
    assert "`interpolators.Screen.time_interpolate('none', False)`: 1.84× slower" in markdown
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.select_option("[name=to]", "1fae2711")
    assert "Nothing was found" in page.input_value("textarea")
    page.goto(page.url.replace("to=1fae2711", "to=abcdef"))
    assert "no measured commit abcdef" in page.inner_text("#range")


def test_the_documented_faults_are_findings(findings):
    text = (SUITE / "docs/findings.md").read_text().partition("## Wrong output")[2]
    told = re.findall(r"^\| \**(\w{7})\b.*?\| `(\w+)` \|", text, re.M)
    faults = [row for row in findings.values() if row["kind"] in ("wrong", "failure")]
    assert len(told) > 5
    for commit, name in told:
        assert any(row["commit"][:7] == commit and name in row["case"] for row in faults), commit


def test_the_documented_causes_are_on_the_commits_pages(findings):
    text = (SUITE / "docs/findings.md").read_text()
    told = re.findall(
        r"^\| (\w{7}) \| `(.+?)` \|.*\| (.+?) \|$", text.partition("## Wrong")[0], re.M
    )
    assert len(told) > 10
    for commit, name, cause in told:
        own = (
            row for row in findings.values() if (row["commit"][:7], row["case"]) == (commit, name)
        )
        first_sentence = cause.replace("`", "").partition(". ")[0]
        assert any(row["text"].startswith(first_sentence) for row in own), (commit, name)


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


def test_each_ratio_to_the_floor_is_the_same_on_the_overview_and_on_its_own_page(site):
    page = (site / "benchmarks/against_reference.Headroom.track_ratio.html").read_text()
    own = dict(re.findall(r'class="card case" id="(.*?)".*?class="now">(.*?)<', page, re.S))
    overview = (site / "overview.html").read_text()
    told = dict(re.findall(r'Headroom\.track_ratio\.html#(.*?)">(\S+) as long', overview))
    assert len(told) == 12
    assert told == own


def test_an_old_page_says_its_age(site, visit):
    page = visit(site, "overview.html")
    assert not page.is_visible("#age")
    page.clock.set_fixed_time(time.time() + 61.5 * 86400)
    page.reload()
    assert "published 61 days ago" in page.inner_text("#age")
    assert page.is_visible("#age")
