"""A comparison in a sentence or two, and each finding in words."""

from collections.abc import Callable, Sequence

from harness.units import plural, size
from loaderbench.gate.verdicts import KINDS, Comparison, Verdict

Quote = Callable[[str], str]  # for the library's own words

_OUTPUT = {"base": "wrong output", "head": "output fixed", None: "output changed"}
_RESOURCES = {
    "peak": ("more memory", "peak memory rose from {} to {}", size),
    "growth": ("leaks memory", "memory grows by {1} with each call, against {0}", size),
    "files": ("more open files", "it holds {1} files open, against {0}", "{:,.0f}".format),
    "file_growth": ("leaks files", "open files grow by {1} a call, against {0}", "{:.2g}".format),
    "size": ("larger object", "its object grew from {} to {} bytes", "{:,.0f}".format),
}


def findings(case: Verdict) -> list[str]:
    """A word or two for each way in which the case got worse or was fixed."""
    words = ["newly fails"] if case.newly_failed else []
    words += [_OUTPUT[case.right]] if case.output_changed else []
    words += [_RESOURCES[key][0] for key in _worse_resources(case)]
    return words + (
        [case.verdict]
        if case.verdict in ("slower", "fixed") and "output fixed" not in words
        else []
    )


def details(case: Verdict) -> list[str]:
    """How, for each finding that needed no clock."""
    lines = [f"newly fails: {case.reason}"] if case.newly_failed else []
    if case.output_changed:
        sides = {"base": ". The base agrees with the reference library", None: ""}
        verdict = sides.get(case.right, ". The base was wrong")
        lines.append(f"{_OUTPUT[case.right]} {case.output_difference}{verdict}")
    return lines + list(_worse_resources(case).values())


def _worse_resources(case: Verdict) -> dict[str, str]:
    return {
        key: _RESOURCES[key][1].format(*map(_RESOURCES[key][2], (measure.base, measure.head)))
        for key, measure in (vars(case.resources) if case.resources else {}).items()
        if measure.verdict == "worse"
    }


def of(result: Comparison, quote: Quote = str) -> str:
    cases, code = result.cases, result.exit_code()
    reached = [case for case in cases if case.reached]
    if code == 2:
        first = (reached or cases)[0]
        why = quote(f"{first.name}, {first.verdict}: {first.reason}")
        return (
            f"The change could not be checked: no case that it reaches runs on both sides. {why}."
        )
    worse = {kind: found for kind in KINDS if (found := [c for c in cases if kind in c.worse])}
    if code == 1:
        kinds = [kind for kind in worse if kind not in result.accepted]
        found_ = "; ".join(_worst(kind, worse[kind], quote) for kind in kinds)
        options = " ".join(f"--accept {kind}" for kind in kinds)
        return f"Do not merge as it is: {found_}. If that is meant, pass {quote(options)}."

    checked = [case for case in reached if case.checked]
    if worse:
        first_ = "Accepted: " + "; ".join(_worst(kind, worse[kind], quote) for kind in worse)
    elif not reached:
        first_ = f"No regression: the change reaches none of the {plural(len(cases), 'case')}"
    else:
        first_ = f"No regression: the change reaches {len(reached)} of {plural(len(cases), 'case')}"
        fixes = sum(case.is_fix for case in cases)
        if fixes:
            first_ += f", and fixes {fixes}"
        elif all(case.output_compared for case in checked):
            first_ += ", with the same output and no more memory"
        else:
            first_ += f", with no more memory, but {_output(checked)}"
    rest = [*_timing(checked or cases), *_gaps(result)]
    return f"{first_}. {_sentence('; '.join(rest))}".rstrip()


def _output(cases: Sequence[Verdict]) -> str:
    """For cases of which some have output that was not compared."""
    unlike = sum(bool(case.not_comparable) for case in cases)
    same = sum(case.output_compared for case in cases)
    counts = {"with no output": len(cases) - same - unlike, "not comparable": unlike}
    why = ", ".join(f"{count} {words}" for words, count in counts.items() if count)
    text = f"the output of {plural(len(cases) - same, 'case')} was not compared ({why})"
    return f"{text}, and it is the same in {same}" if same else text


def _worst(kind: str, cases: Sequence[Verdict], quote: Quote) -> str:
    """The clearest case of one kind, and how many more there are."""
    if kind == "time":
        case = max(cases, key=lambda case: case.low or 0)
        text = f"{quote(case.name)} takes {case.ratio:.2f} times as long"
    elif kind == "memory":
        case = max(cases, key=lambda case: len(_worse_resources(case)))
        text = f"in {quote(case.name)}, {[*_worse_resources(case).values()][-1]}"
    elif kind == "output":
        case = max(cases, key=lambda case: case.right == "base")
        what = "gives wrong output" if case.right else "changes its output"
        text = f"{quote(case.name)} {what} {case.output_difference.partition(', ')[0]}"
    else:
        text = f"{quote(cases[0].name)} newly fails ({quote(cases[0].reason)})"
    return text + (f" (and {plural(len(cases) - 1, 'more case')})" if cases[1:] else "")


def _timing(cases: Sequence[Verdict]) -> list[str]:
    """How large a slowdown is ruled out."""
    cases = [case for case in cases if case.verdict != "slower"]
    bounds = sorted(100 * max(0, case.high - 1) for case in cases if case.high)
    untimed = sum(case.verdict == "inconclusive" and not case.high for case in cases)
    parts = []
    if bounds:
        most, half = (
            f"{max(1, bound):.0f} %" for bound in (bounds[-1], bounds[(len(bounds) - 1) // 2])
        )
        parts.append(f"a slowdown of over {most} is ruled out in {plural(len(bounds), 'case')}")
        if bounds[2:] and half != most:
            parts[0] += f", and of over {half} in half of them"
    if faster := sum(case.verdict == "faster" for case in cases):
        parts.append(f"{faster} got faster")
    return parts + ([f"the time of {plural(untimed, 'case')} is not known"] if untimed else [])


def _gaps(result: Comparison) -> list[str]:
    count = len(result.not_covered)
    return (
        [f"{plural(count, 'change')} {'are' if count > 1 else 'is'} not covered"] if count else []
    )


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}." if text else ""
