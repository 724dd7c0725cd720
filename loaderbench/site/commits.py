"""A page for each commit with all that it did, and one that compares any two."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from textwrap import shorten

from loaderbench.history import steps
from loaderbench.history.findings import KINDS, Finding
from loaderbench.site import net
from loaderbench.site.views import Site, grouped, when

LONGEST_SUBJECT = 70  # characters in a list of commits, so that it fits a narrow window
LONGEST_TEXT = 130  # characters of a finding in the net change, which is about one line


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
    _write_other_names(site)
    site.write(
        "compare.html",
        "compare.html",
        choices={place: _described(site, place, by_head[place]) for place in reversed(site.paged)},
        net=net.sections(site.history, site.findings),
        longest=LONGEST_TEXT,
        sections=_sections(site.findings),
    )


def _write_other_names(site: Site) -> None:
    """Lead to each commit's page from its hash as git and GitHub show it: of 7 digits, or whole."""
    named = defaultdict(list)
    for place in site.paged:
        for length in 7, None:
            named[site.short(place, length)].append(place)
    for name, places in named.items():
        if name != site.short(places[0]):
            site.write(f"commits/{name}.html", "redirect.html", name=name, places=places)


def _described(site: Site, place: int, findings: Iterable[Finding]) -> str:
    """Describe a commit for a list to choose from. With no subject, say what it did."""
    commit = site.history.commits[place]
    kinds = dict.fromkeys(KINDS[one.kind].partition(",")[0].lower() for one in findings)
    about = site.about["subjects"].get(commit.hash) or ", ".join(kinds)
    number = f"#{commit.pull_request}" if commit.pull_request else ""
    words = (
        site.short(place),
        when(commit.date),
        number,
        shorten(about, LONGEST_SUBJECT, placeholder=" …"),
    )
    return " · ".join(filter(None, words))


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
