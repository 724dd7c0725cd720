"""A page for each commit with all that it did, and one that compares any two."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain

from loaderbench.history import steps
from loaderbench.history.findings import KINDS, Finding
from loaderbench.site.views import Site, View, grouped


def write(site: Site) -> None:
    """Write a page for each commit, and the page that compares any two."""
    by_head = defaultdict[int, list[Finding]](list)
    for finding in site.findings:
        by_head[finding.head].append(finding)
    checked, scenarios = _timed_cases_checked(site), _scenarios_checked(site)
    earlier, later = [None, *site.paged], [*site.paged[1:], None]
    for before, place, after in zip(earlier, site.paged, later, strict=False):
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


def _timed_cases_checked(site: Site) -> dict[int, Counter[str]]:
    """Count each commit's timed cases as "unreached", "compared", or with only "stored" times."""
    counts = defaultdict[int, Counter[str]](Counter)
    for change in chain.from_iterable(site.changes.values()):
        if change.evidence and change.evidence.why_unchecked:
            continue
        if change.is_unreached:
            counts[change.head]["unreached"] += 1
        elif change.evidence or change.paired:
            counts[change.head]["compared"] += 1
        else:
            counts[change.head]["stored"] += 1
    return counts


def _scenarios_checked(site: Site) -> dict[int, Counter[str]]:
    """Count each commit's scenarios as "compared" or "not run"."""
    counts = defaultdict[int, Counter[str]](Counter)
    evidence = steps.evidence(site.history)
    for case in site.history.scenarios:
        own = evidence[case.name]
        compared = {head for (_, head), exact in own.items() if exact.ran}
        doubted = {head for (_, head), exact in own.items() if exact.ran and exact.why_unchecked}
        for head in {head for _, head in own} - doubted:
            counts[head]["compared" if head in compared else "not run"] += 1
    return counts


def _sections(findings: Iterable[Finding]) -> dict[str, list[list[Finding]]]:
    """Group findings into rows, and return the rows of each kind that has any."""
    sections: dict[str, list[list[Finding]]] = {kind: [] for kind in KINDS}
    for row in grouped(findings):
        sections[row[0].kind].append(row)
    return {kind: rows for kind, rows in sections.items() if rows}


def _for_the_script(site: Site, step: Finding) -> View:
    """Return what the script in compare.html needs to know of a step."""
    case = {"name": step.case.name, "address": site.address(step.case)}
    return case | {"base": step.base, "head": step.head, "ratio": step.ratio}
