"""A static page for each benchmark."""

import ast
from collections import defaultdict
from pathlib import Path

from loaderbench.cases import Case
from loaderbench.gate.suites.parsing import parse
from loaderbench.history.findings import Finding
from loaderbench.site.choices import items
from loaderbench.site.views import Site, View, basis, runs


def descriptions(folder: Path) -> dict[str, str]:
    """What the suite's source says, read without running it.

    The keys are a module, class or method for its docstring, `module.*.method` for that of a shared
    method, and `counts of module.Class` for the name of the class that counts its work.
    """
    found = {}
    for file in folder.glob("*.py"):
        if not (module := parse(file.read_bytes())):  # it is being edited
            continue
        found[file.stem] = ast.get_docstring(module)
        for owner in (node for node in module.body if isinstance(node, ast.ClassDef)):
            found[name := f"{file.stem}.{owner.name}"] = ast.get_docstring(owner)
            for node in owner.body:
                if isinstance(node, ast.FunctionDef):
                    shared = f"{file.stem}.*" if owner.name.startswith("_") else name
                    found[f"{shared}.{node.name}"] = ast.get_docstring(node)
                elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "timed":
                    found[f"counts of {ast.unparse(node.value)}"] = name
    return {name: text.partition("\n\n")[0] for name, text in found.items() if text}


def write(site: Site, described: dict[str, str]) -> None:
    found = defaultdict[Case, list[Finding]](list)
    for finding in site.findings:
        found[finding.case].append(finding)
    for name, own in site.benchmarks.items():
        module, method = name.partition(".")[0], name.rpartition(".")[2]
        keys = own[0].group, name, f"{module}.*.{method}", module
        words = [described[key] for key in keys if key in described]
        counter = described.get(f"counts of {own[0].group}", "")
        cards = [_card(site, case, found[case], counter) for case in own]
        site.write(
            site.pages[name], "benchmark.html", name=name, words=words, cards=cards, items=items
        )


def _card(site: Site, case: Case, findings: list[Finding], counter: str) -> View:
    from loaderbench.site import plot  # its import takes a second, and asv loads us every time

    series, changes = site.history.merged.get(case, {}), site.changes.get(case, [])[::-1]
    level = defaultdict(list)
    for change in changes:
        if change.status == "level":
            level[basis(change)].append(change)
    counts = Case(f"{counter}.track_allocated", case.params).name
    graph = plot.draw(site, case) if case in site.graphs else ""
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
    }
