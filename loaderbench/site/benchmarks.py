"""A static page for each benchmark."""

import ast
from collections import defaultdict
from functools import cache
from pathlib import Path

from loaderbench.cases import Case
from loaderbench.gate.suites.parsing import parse
from loaderbench.gate.suites.scenarios import PREFIX
from loaderbench.history.findings import Finding
from loaderbench.site.choices import items
from loaderbench.site.operations import timed_case_of
from loaderbench.site.views import Site, View, basis, runs


def descriptions(folder: Path) -> dict[str, str]:
    """Return the first paragraph of each docstring in a suite, read without running it.

    A key is the name of a module, scenario, class or method, or `module.*.method` for a method that
    classes share. The key `counts of module.Class` gives the class that counts that one's work.
    """
    found: dict[str, str] = {}
    for file in folder.rglob("*.py"):
        path = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
        found |= _described(path, file.read_bytes())
    return found


@cache
def _described(path: str, source: bytes) -> dict[str, str]:
    """Return the descriptions in the source of the module with this dotted path."""
    if not (module := parse(source)):  # it is being edited
        return {}
    found = {path: ast.get_docstring(module)}
    for function in (node for node in module.body if isinstance(node, ast.FunctionDef)):
        found[f"{path}.{function.name.removeprefix(PREFIX)}"] = ast.get_docstring(function)
    for owner in (node for node in module.body if isinstance(node, ast.ClassDef)):
        found[name := f"{path}.{owner.name}"] = ast.get_docstring(owner)
        for node in owner.body:
            if isinstance(node, ast.FunctionDef):
                shared = f"{path}.*" if owner.name.startswith("_") else name
                found[f"{shared}.{node.name}"] = ast.get_docstring(node)
            elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "timed":
                found[f"counts of {ast.unparse(node.value)}"] = name
    return {name: text.partition("\n\n")[0] for name, text in found.items() if text}


def write(site: Site, described: dict[str, str]) -> None:
    """Write each benchmark's page. `described` is the result of `descriptions`."""
    graphs, found = _graphs(site), defaultdict[Case, list[Finding]](list)
    for finding in site.findings:
        found[finding.case].append(finding)
    for name, own in site.benchmarks.items():
        module, method = name.partition(".")[0], name.rpartition(".")[2]
        keys = own[0].group, name, f"{module}.*.{method}", module
        words = [described[key] for key in dict.fromkeys(keys) if key in described]
        counter = described.get(f"counts of {own[0].group}", "")
        cards = [_card(site, case, found[case], graphs.get(case, ""), counter) for case in own]
        site.write(
            site.pages[name], "benchmark.html", name=name, words=words, cards=cards, items=items
        )


def _graphs(site: Site) -> dict[Case, str]:
    """Draw each case that ever gave a number, as SVG."""
    if not site.graphs:
        return {}
    from loaderbench.site.plot import Plotter  # matplotlib is slow, and asv imports us every time

    plotter = Plotter(site)
    return {case: plotter.draw(case) for case in site.graphs}


def _card(site: Site, case: Case, findings: list[Finding], graph: str, counter: str) -> View:
    """Return all that a case's section of the page shows, and save its graph if others need it.

    `counter` names the class that counts this case's work, if there is one.
    """
    series, changes = site.history.merged.get(case, {}), site.changes.get(case, [])[::-1]
    level = defaultdict(list)
    for change in changes:
        if change.status == "level":
            level[basis(change)].append(change)
    counts = Case(f"{counter}.track_allocated", case.params).name
    if graph and findings:  # for the commits' pages
        (site.folder / site.graphs[case]).parent.mkdir(exist_ok=True)
        (site.folder / site.graphs[case]).write_text(graph, encoding="utf-8")
    return {
        "case": case,
        "plot": graph,
        "steps": [finding for finding in findings if finding.step],
        "level": level,
        "others": [finding for finding in findings if not finding.step],
        "gaps": runs(series, lambda place: (series[place].outcome, series[place].reason)),
        "counts": site.cases.get(counts),
        "timed": site.cases.get(timed_case_of(case)),
    }
