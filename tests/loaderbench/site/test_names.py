"""Whatever a user has named stays text on every page, and the links to it lead there."""

import json
from pathlib import Path
from xml.etree import ElementTree

import asv
import pytest

from loaderbench.site import asv_scripts
from loaderbench.site.publish import publish

MARK = '<u id=mine>&amp;"'
NAME = f"group{MARK}.Class{MARK}.time_a/b?c#d%(e)"
MACHINE = f"box{MARK}#%"
VALUES = f"<{MARK}", f">{MARK}"  # alike but for a sign
TOOLTIPS = """() => $("body *").get().filter(one => $(one).data("bs.tooltip")).map(one => {
    const tooltip = $(one).data("bs.tooltip");
    tooltip.setContent();
    return tooltip.tip().text(); })"""


@pytest.mark.parametrize(("name", "old", "_"), asv_scripts.EDITS)
def test_each_edit_finds_its_text_in_asv(name, old, _):
    assert old in (Path(asv.__file__).with_name("www") / name).read_text()


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.fixture
def site(results, home, program):
    program("npm")
    results.add(NAME, {VALUES[0]: [1, 5], VALUES[1]: [2, 2]}, machine=MACHINE, varies=f"size{MARK}")
    results.add("é.track_é", [1, 1], unit=f"unit{MARK}", machine=MACHINE)
    results.add("ü.track_ü", [2, 2], machine=MACHINE)
    results.add("ü.track_ü", [2, 2], machine="other")
    results.paired(f"{NAME}({VALUES[0]!r})", 0, 1, 5.0, "slower")
    texts = {"pretty_name": f"pretty{MARK}", "code": f"source{MARK}"}
    edit(results.folder / "benchmarks.json", lambda listing: listing[NAME].update(texts))
    edit(results.folder / MACHINE / "machine.json", lambda about: about.update(cpu=f"cpu{MARK}"))
    for file in results.folder.glob("other/*-env.json"):
        edit(file, lambda result: result["params"].update({f"package{MARK}": f"version{MARK}"}))
    (results.folder / "origin.jsonl").write_text(
        json.dumps({"version": 1, "library": f"project{MARK}", "size": "usual"})
    )
    publish(None, results.folder, home / "site")
    edit(home / "site/index.json", lambda index: index.update(tags={f"tag{MARK}": 1}))
    return home / "site"


def shows(page, *words):
    """Holds a page and its tooltips to having each word with the mark as text, and no markup."""
    text = page.text_content("body") + "".join(page.evaluate(TOOLTIPS))
    for word in words:
        assert word + MARK in text
    assert page.locator("#mine").count() == 0


def test_names_stay_text_on_every_page_and_their_links_work(site, visit):
    page, missing = visit(site, "overview.html"), []
    page.on("response", lambda answer: missing.append(answer.url) if answer.status == 404 else None)
    assert f"project{MARK}" in page.inner_text("h1")
    assert MACHINE in page.inner_text("#machines")
    assert page.locator("#mine").count() == 0
    links = page.locator("#benchmarks a").evaluate_all("all => all.map(a => a.href)")
    titles = []
    for link in links:
        page.goto(link)
        titles.append(page.inner_text("h1"))
        assert page.locator("#mine").count() == 0
    assert titles == [NAME, "é.track_é", "ü.track_ü"]

    page.goto(links[0])
    anchors = page.locator("section.case").evaluate_all("all => all.map(one => one.id)")
    assert len(set(anchors)) == len(VALUES)
    page.get_by_role("link", name="asv's graph").click()
    page.locator("#main-graph .legendLabel").first.wait_for()
    assert page.inner_text("#title") == NAME
    shows(page, "size", "group", "Class", "pretty", "source", "box", "cpu", "package", "tag", "<")
    page.get_by_role("link", name="The benchmark's page").click()
    assert page.inner_text("h1") == NAME
    page.go_back()

    page.get_by_role("link", name="Benchmark grid").click()
    page.locator(".benchmark-plot canvas").first.wait_for()
    shows(page, "pretty", "source", "group")
    page.locator(".benchmark-container", has_text="pretty").click()
    page.wait_for_function("name => $('#title').text() == name", arg=NAME)

    page.get_by_role("link", name="Benchmark list").click()
    page.locator("#summarylist-body tbody tr").first.wait_for()
    shows(page, "pretty", "unit", "cpu", "package", "version")

    page.get_by_role("link", name="Regressions").click()
    page.get_by_role("button", name="Ignore", exact=True).click()
    page.get_by_role("button", name="Show ignored").click()
    shows(page, "group", "<")
    page.locator("#regressions-body tbody a").first.hover()
    page.locator(".popover canvas").first.wait_for()
    page.locator("#regressions-body tbody a").first.click()
    page.wait_for_function("name => $('#title').text() == name", arg=NAME)
    assert not [url for url in missing if "other" not in url]  # which lacks two benchmarks

    [entry] = ElementTree.parse(site / "regressions.xml").findall("{*}entry")
    assert entry.find("{*}title").text.startswith(f"{NAME}({VALUES[0]!r})")
    page.goto(page.url.partition("index.html")[0] + entry.find("{*}link").get("href"))
    assert page.get_attribute(":target", "data-name") == f"{NAME}({VALUES[0]!r})"
