"""The manual names what the product has, and its links lead somewhere."""

import re

import pytest
import typer

import harness
from loaderbench.cli import app
from loaderbench.folders import SUITE

PAGES = [SUITE / "README.md", SUITE / "CHANGELOG.md", *sorted(SUITE.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands
REFERENCE = (SUITE / "docs/reference.md").read_text()


def section(part, name):
    text = REFERENCE.partition(f"\n## {part}\n")[2].partition("\n## ")[0]
    return text.partition(f"\n### {name}\n")[2].partition("\n### ")[0]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_gives_each_command_an_example_and_all_its_options(name):
    text = section("Commands", name)
    assert f"```sh\nloaderbench {name}" in text
    for option in COMMANDS[name].params:
        spellings = [*option.opts, *option.secondary_opts]
        if spellings[0].startswith("-") and not option.hidden:
            assert any(re.search(rf"[` ]{word}\b(?!-)", text) for word in spellings), spellings


@pytest.mark.parametrize("name", harness.__all__)
def test_the_reference_gives_each_function_an_example(name):
    assert f"harness.{name}(" in section("Functions", name).partition("```python")[2]


def anchors(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    found = []
    for heading in re.findall(r"(?m)^#+ (.*)", prose):
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        found.append(f"{anchor}-1" if anchor in found else anchor)  # as GitHub names a second one
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)
