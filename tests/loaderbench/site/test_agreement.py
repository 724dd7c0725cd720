"""Every page of the recorded history tells of the same findings."""

import csv
import html
import itertools
import math
import re
import shlex
import time
from collections import Counter
from xml.etree import ElementTree

import pytest
import typer
from markdown_it import MarkdownIt

from loaderbench.cases import matches
from loaderbench.cli import app
from loaderbench.folders import SUITE
from loaderbench.gate.suites.scenarios import defined_in
from loaderbench.history.commits import commits_of
from loaderbench.history.entries import Commit
from loaderbench.history.store import Store
from loaderbench.project.library import ChosenLibrary, choose
from loaderbench.site.publish import publish

KINDS = "slower", "faster", "undone", "open"
ROWS = "rows => rows.map(row => [row.dataset.case, row.dataset.commit, row.dataset.kind])"
IMPORT = "interpolators.Import.time_import"
WIDTHS = 1200, 360
# Each benchmark's page in turn, in place of this one's body, since loading it takes far longer.
BENCHMARK_PAGES = f"""async addresses => {{
    const texts = await Promise.all(addresses.map(async one => (await fetch(one)).text()));
    const all = selector => [...document.querySelectorAll(selector)];
    return texts.map(text => {{
        const {{body}} = new DOMParser().parseFromString(text, "text/html");
        const graphs = [...body.querySelectorAll("svg")];
        const marks = body.querySelectorAll("svg :is(#standing, #undone, #open)").length;
        const labels = graphs.map(graph => graph.textContent).join("");
        graphs.forEach(graph => graph.replaceChildren());  // which has no part in its width
        document.body.replaceWith(body);
        const width = document.documentElement.scrollWidth;
        return {{rows: ({ROWS})(all("[data-kind]")), marks, labels, width}};
    }});
}}"""
# Each figure on the page, with the figures of the case that it links to.
FIGURES = """async () => {
    const pages = {}, text = one => one.textContent.replace(/\\s+/g, " ").trim();
    const read = async path => new DOMParser().parseFromString(
        await (await fetch(path)).text(), "text/html");
    async function there(link, selector) {
        const page = await (pages[link.pathname] ??= read(link.pathname));
        return [...page.getElementById(link.hash.slice(1)).querySelectorAll(selector)].map(text);
    }
    const each = (all, pair) => Promise.all([...document.querySelectorAll(all)].map(pair));
    return {
        values: await each("a.figure", async a => [text(a), await there(a, "h3 .now, h3 small")]),
        findings: await each("[data-finding]", async one => [
            text(one.closest(".row").querySelector(".figure")),
            await there(one.querySelector("a"),
                `.row:has([data-finding="${one.dataset.finding}"]) .figure`)]),
        net: await each("[data-starts]:has(b)", async row => {
            const commits = [...row.querySelectorAll(":scope > span > a[href^=commits]")];
            const hrefs = commits.map(a => a.getAttribute("href"));
            const steps = hrefs.map(href => `.row:has(> span > a[href$="${href}"])`);
            const link = row.querySelector("a");
            return [text(row.querySelector("b")), await there(link, `:is(${steps}) .figure`)];
        }),
    };
}"""
# For each range, its Markdown, and the words and links of each row that can be seen.
RANGES = """ranges => ranges.map(([first, last]) => {
    const form = document.forms[0];
    [form.from.value, form.to.value] = [first, last];
    form.dispatchEvent(new Event("change"));
    const seen = [...document.querySelectorAll("#net .row")].filter(row => row.checkVisibility());
    const links = row => [...row.querySelectorAll("a")].map(a => a.href);
    return [document.querySelector("textarea").value, seen.map(row => [row.innerText, links(row)])];
})"""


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
    assert page.inner_text(".tiles [href='#broken'] b") == str(page.locator(".fault .row").count())
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("width", WIDTHS)
def test_the_benchmarks_rows_and_graphs_show_the_steps_of_the_csv_with_no_script(
    site, steps, visit, width
):
    page, found = visit(site, "overview.html", width, scripts=False), []
    addresses = page.locator("#benchmarks a").evaluate_all("all => all.map(a => a.href)")
    for address, seen in zip(addresses, page.evaluate(BENCHMARK_PAGES, addresses), strict=True):
        assert seen["marks"] == len(seen["rows"]), address
        assert seen["width"] <= width, address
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
        undone = re.findall(
            r'(?:undone|fixed) by <a href="[./]*commits/(\w+)', row.partition("</div>")[0]
        )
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
    for file in site.glob("commits/" + "?" * 8 + ".html"):
        own = {number for number, row in findings.items() if row["commit"][:8] == file.stem}
        assert rows_of(file).keys() == own
    wrong = {number for number, row in findings.items() if row["kind"] == "wrong"}
    assert wrong <= rows_of(site / "overview.html").keys()


def test_a_commits_page_has_all_that_it_did(site, visit):
    page = visit(site, "commits/002ae39.html", width=360, scripts=False)  # as GitHub shortens it
    page.wait_for_url("**/002ae390.html")
    assert "1.84× slower" in page.inner_text("#slower")
    assert "interpolators.Open" in page.inner_text("#faster")
    assert "UnboundLocalError" in page.inner_text("#failure")
    assert "IndexError" in page.inner_text("#failure")
    assert "undone by 1fae2711" in page.inner_text("#slower")
    assert "still so" in page.inner_text("#less-memory")
    assert page.locator("#slower img").first.is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def ratio_in(figure):
    size = float(re.search(r"([\d.]+)×", figure)[1])
    return size if re.search("× (slower|more)", figure) else 1 / size


def holds_each_figure_to_its_link(page):
    """Checks the figures of the overview or the comparison, and returns how many there are."""
    found = page.evaluate(FIGURES)
    for here, there in found["values"]:
        assert here in there or f"{here} items a second" in there
    for here, there in found["findings"]:
        assert [here] == there
    for here, there in found["net"]:
        product = math.prod(ratio_in(figure) for figure in there if "×" in figure)
        assert ratio_in(here) == pytest.approx(product, rel=0.05), (here, there)
    return {kind: len(pairs) for kind, pairs in found.items() if pairs}


def holds_the_markdown_to_the_rows(page, ranges):
    def letters(text):
        return re.sub(r"[\s()]", "", text)

    for markdown, rows in page.evaluate(RANGES, list(ranges)):
        tokens = MarkdownIt().parse(markdown)
        items = [one.children for one in tokens if one.type == "inline" and one.level > 1]
        assert len(items) == len(rows)
        for item, (words, links) in zip(items, rows, strict=True):
            assert letters("".join(part.content for part in item)) == letters(words)
            assert [part.attrs["href"] for part in item if part.type == "link_open"] == links
        assert markdown.count("\n") < 50


def test_each_figure_is_that_of_the_page_it_links_to_and_the_parts_fit_their_whole(site, visit):
    page = visit(site, "overview.html")
    assert holds_each_figure_to_its_link(page).keys() == {"values", "findings"}
    parts = [row.split("\n") for row in page.locator("#parts .row").all_inner_texts()]
    times = [float(row[-1].partition(" ms")[0]) for row in parts]
    assert times == sorted(times, reverse=True)
    assert sum(times) == pytest.approx(float(page.inner_text("#whole").split()[0]), rel=0.01)
    assert {"Stacking the items", "Rescaling the screen"} <= {row[0] for row in parts[:3]}


def test_two_commits_have_their_net_change_with_markdown_to_copy(site, findings, visit):
    page = visit(site, "compare.html?from=1fae271&to=2a8bfd2", width=360)  # the wrong way round
    markdown = page.input_value("textarea")
    assert markdown.startswith("### [From 2a8bfd26 to 1fae2711]")
    assert markdown.count("1.84× slower") == 1
    assert "(fixed by [`86d45ba6`]" in markdown
    assert len(markdown) < 8000
    assert page.locator("#net-slower b:visible").all_inner_texts() == [
        "1.84× slower",
        "1.50× slower",
    ]
    assert "2025-05-23 · #74 · new failures" in page.inner_text("[name=from] :checked")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.context.grant_permissions(["clipboard-read"])
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == markdown

    page.click("#net-failure .more a")
    page.locator("#net-failure .more").wait_for(state="hidden")
    failures = " ".join(page.locator("#net-failure .row:visible").all_inner_texts())
    assert "It fails: UnboundLocalError" not in failures  # which came and went

    assert not page.is_visible("#all [data-head]")
    numbers = page.locator("[data-head]:not([hidden]) [data-finding]").evaluate_all(
        "all => all.map(one => one.dataset.finding)"
    )
    between = "002ae39", "2ec209d", "1fae271"
    assert {*numbers} == {n for n, row in findings.items() if row["commit"].startswith(between)}

    assert holds_each_figure_to_its_link(page).keys() == {"findings", "net"}
    commits = page.locator("[name=to] option").evaluate_all("all => all.map(one => one.value)")
    holds_the_markdown_to_the_rows(page, itertools.combinations(commits[::6], 2))
    page.goto(page.url.partition("?")[0] + "?to=abcdef")
    assert "no measured commit abcdef" in page.inner_text("#unknown")


def test_the_pages_agree_with_a_clone_and_with_open_steps_too(results, home, clone, visit):
    Store(results.folder).write(Commit, commits := commits_of(ChosenLibrary(clone)))
    results.hashes = [commits[place].hash for place in (0, 1, 3, 5, 7)]
    name, odd = "m.C.time_it", "`*a*` [b](c) <i>"
    results.add(name, {"open": [1, 1, 5, 5, 5], odd: [1, 4, 4, None, 8]})
    results.paired(f"{name}({odd!r})", 0, 1, 4.0, "slower")
    results.paired(f"{name}({odd!r})", 2, 4, 2.0, "slower")
    results.add("dataloaders.BatchSize.time_batch", {1: [0.01] * 5}, varies="batch_size")
    publish(choose(clone), results.folder, home / "site")

    page = visit(home / "site", "overview.html")
    assert holds_each_figure_to_its_link(page).keys() == {"values", "findings"}
    page.get_by_role("link", name="Compare two commits").click()
    page.wait_for_load_state()
    assert "Gather all phase-shifted signals" in page.inner_text("[name=to] :checked")
    assert holds_each_figure_to_its_link(page).keys() == {"findings", "net"}
    shorts = [commit[:8] for commit in results.hashes]
    holds_the_markdown_to_the_rows(page, itertools.combinations_with_replacement(shorts, 2))
    assert "Nothing was found" in page.input_value("textarea")
    page.select_option("[name=from]", shorts[0])
    assert "8.0× slower" in page.inner_text("#net-slower")
    assert "5.0× slower" in page.inner_text("#net-open")


def test_every_fault_says_whether_the_newest_commit_has_it(findings):
    faults = [row for row in findings.values() if row["kind"] in ("wrong", "failure")]
    assert [row for row in faults if row["stands"] == "False" and not row["undone_by"]] == []
    [item] = (row for row in faults if row["kind"] == "wrong" and "item(False)" in row["case"])
    assert "eye_tracker" in item["text"]
    assert item["undone_by"].startswith("86d45ba")


def test_a_new_feature_is_no_fix(findings):
    spikes = (row for row in findings.values() if row["commit"].startswith("266e01d"))
    assert [row["kind"] for row in spikes if "for spikes." in row["text"][-12:]] == ["new"]


def test_every_scenario_has_a_description_and_every_graph_a_level(site):
    for file in site.glob("benchmarks/scenarios.*.html"):
        assert re.search(r"</h1>\n<p>\w", file.read_text()), file.name
    for name in "Memory.track_peak", "Stages.track_stage", "Headroom.track_ratio":
        [file] = site.glob(f"benchmarks/*.{name}.html")
        graphs = file.read_text().split("<svg")[1:]
        assert graphs
        for graph in graphs:
            assert re.search(r'id="level">\s*<path d="M [^"]*L', graph), name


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


def test_the_documented_parts_of_a_batch_are_on_the_overview(site):
    text = (SUITE / "docs/findings.md").read_text().partition("## What to optimise")[2]
    told = re.findall(r"^\| (.+?) \| ([\d.]+ ms) \| (.+?) \|$", text.partition("##")[0], re.M)
    words = " ".join(re.sub("<.*?>", "", (site / "overview.html").read_text()).split())
    assert told
    for part, seconds, reference in told:
        assert re.search(rf"{part} {seconds}, \d+% · reference {reference}", words), part


def test_each_command_on_the_overview_parses_and_selects_one_case(site):
    cases = *Store(SUITE / "results").suite(), *defined_in(SUITE / "benchmarks")
    names = [case.name for case in cases]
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
    page.clock.set_system_time(time.time())  # for the next test in this tab
    assert "published 61 days ago" in page.inner_text("#age")
    assert page.is_visible("#age")
