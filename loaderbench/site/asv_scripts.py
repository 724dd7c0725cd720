"""Edits to the pages and scripts that the pinned version of asv copies into a site."""

from collections.abc import Mapping
from pathlib import Path

from loaderbench import markup

_TAB = '<li id="nav-li-" '
_SUMMARY = "'graphs/summary/' + {} + '.json'".format
# Each edit is a file, a text in it, and what takes the place of that text wherever it stands.
# asv's axis had exponents, and its tooltip kept its first text.
_LOOKS = (
    ("index.html", _TAB, f'<li><a href="overview.html">Overview</a></li>\n{_TAB}'),
    ("graphdisplay.js", "(min < unit_list[i+1][2])", "(max < unit_list[i+1][2])"),
    (
        "graphdisplay.js",
        "(v / multiplier).toPrecision(3)",
        "String(+(v / multiplier).toPrecision(3))",
    ),
    ("graphdisplay.js", ".fadeIn(0)", ".fadeIn(0).tooltip('destroy')"),
    ("regressions.js", "Best after", "After"),
)
# asv joins names, units and source code into HTML. `asText` is defined in asv_head.html.
_TEXTS = (
    ("asv_ui.js", "' + heading + '", "' + asText(heading) + '"),
    ("summarygrid.js", "' + display_name + '", "' + asText(display_name) + '"),
    ("summarygrid.js", "'<h1>' + group", "'<h1>' + asText(group)"),
    ("summarygrid.js", "summarygrid-' + bm.name", "summarygrid-' + encodeURIComponent(bm.name)"),
    ("summarygrid.js", "html: true", "html: false"),
    ("summarylist.js", "html: true", "html: false"),
    ("summarylist.js", "join('<br/>')", r"join('\n')"),
    ("graphdisplay.js", "html: true", "html: false"),
    ("graphdisplay.js", "join('<br/>')", r"join('\n')"),
    ("graphdisplay.js", "' + parts[j] +", "' + asText(parts[j]) +"),
    ("graphdisplay.js", "' + name + '</li>'", "' + asText(name) + '</li>'"),
    ("graphdisplay.js", '" + tag + "', '" + asText(tag) + "'),
)
# It also joins names into addresses and selectors, and takes them apart at / and (.
_ADDRESSES = (
    ("asv.js", "'#' + info['location']", "'#' + encodeURIComponent(info['location'])"),
    ("asv.js", r".replace(/\/+/, '/').split('/')", ".split()"),
    ("asv_ui.js", _SUMMARY("benchmark_basename"), "summaryOf(benchmark_basename)"),
    ("summarygrid.js", _SUMMARY("bm.name"), "summaryOf(bm.name)"),
    ("summarygrid.js", "href=\"#' + bm.name", "href=\"#' + encodeURIComponent(bm.name)"),
    ("graphdisplay.js", "href=\"#' + bm_name", "href=\"#' + encodeURIComponent(bm_name)"),
    ("regressions.js", r"benchmark_name.replace(/\([\s\S]*/, '')", "item[7]"),
    ("regressions.js", r"benchmark_name.replace(/\(.*/, '')", "item[7]"),
    ("regressions.js", "'#' + ignore_key", "'#' + $.escapeSelector(ignore_key)"),
)
EDITS = *_LOOKS, *_TEXTS, *_ADDRESSES


def edit(site: Path, pages: Mapping[str, str]) -> None:
    """Edit asv's files in `site`. `pages` has the address of our page for each benchmark."""
    added = markup.page(Path(__file__).with_name("asv_head.html"), pages=list(pages.items()))
    for name, old, new in (*EDITS, ("index.html", "</head>", f"{added}</head>")):
        file = site / name
        file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
