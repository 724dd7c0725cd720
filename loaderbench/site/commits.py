"""A page for each commit with all that it did, and one that compares any two."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from loaderbench.history import steps
from loaderbench.history.findings import KINDS, Finding
from loaderbench.site.views import Site, View, grouped


def write(site: Site) -> None:
    by_head = defaultdict[int, list[Finding]](list)
    for finding in site.findings:
        by_head[finding.head].append(finding)
    checked = defaultdict[int, Counter[str]](Counter)
    for change in (change for own in site.changes.values() for change in own):
        is_compared = change.evidence or change.paired
        if change.evidence and change.evidence.why_unchecked:
            continue
        how = "unreached" if change.is_unreached else "compared" if is_compared else "stored"
        checked[change.head][how] += 1
    scenarios = defaultdict[int, Counter[str]](Counter)
    evidence = steps.evidence(site.history)
    for case in site.history.scenarios:
        own = evidence[case.name]
        compared = {head for (_, head), exact in own.items() if exact.ran}
        doubted = {head for (_, head), exact in own.items() if exact.ran and exact.why_unchecked}
        for head in {head for _, head in own} - doubted:
            scenarios[head]["compared" if head in compared else "not run"] += 1
    for before, place, after in zip(
        [None, *site.paged], site.paged, [*site.paged[1:], None], strict=False
    ):
        site.write(
            site.page_of_commit(place),
            "commit.html",
            place=place,
            before=before,
            after=after,
            sections=_sections(by_head[place]),
            checked=checked[place],
            unchecked=site.unchecked.get(place, []),
            scenarios=scenarios[place],
        )
    site.write(
        "compare.html",
        "compare.html",
        sections=_sections(site.findings),
        steps=[_for_the_script(site, one) for one in site.steps if one.kind != "open"],
    )


def _sections(findings: Iterable[Finding]) -> dict[str, list[list[Finding]]]:
    """The rows of each kind that has any."""
    sections: dict[str, list[list[Finding]]] = {kind: [] for kind in KINDS}
    for row in grouped(findings):
        sections[row[0].kind].append(row)
    return {kind: rows for kind, rows in sections.items() if rows}


def _for_the_script(site: Site, step: Finding) -> View:
    case = {"name": step.case.name, "address": site.address(step.case)}
    return case | {"base": step.base, "head": step.head, "ratio": step.ratio}
