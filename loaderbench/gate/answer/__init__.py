"""The answer: a comparison in a sentence or two, and each finding in words."""

import math
from collections.abc import Callable, Sequence
from statistics import median_low

from loaderbench.gate.verdicts import HARDLY_REACHED, LEFT_TO_OTHERS, Comparison, Verdict
from loaderbench.gate.verdicts.accepting import KINDS, options_for
from loaderbench.units import plural

Quote = Callable[[str], str]  # for the library's own words

_OUTPUT = {"base": "wrong output", "head": "output fixed", None: "output changed"}


def findings(case: Verdict) -> list[str]:
    """Return a word or two for each way in which the case got worse or was fixed."""
    words = ["newly fails"] if case.newly_failed else []
    words += [_OUTPUT[case.right]] if case.output_changed else []
    words += [one.label for one in case.worsenings]
    if case.verdict in ("slower", "fixed") and "output fixed" not in words:
        words.append(case.verdict)
    return words


def details(case: Verdict) -> list[str]:
    """Return a sentence for each finding that needed no clock."""
    lines = [f"newly fails: {case.reason}"] if case.newly_failed else []
    if case.output_changed:
        sides = {"base": ". The base agrees with the reference library", None: ""}
        verdict = sides.get(case.right, ". The base was wrong")
        lines.append(f"{_OUTPUT[case.right]} {case.output_difference}{verdict}")
    return lines + [one.sentence for one in case.worsenings]


def of(result: Comparison, quote: Quote = str) -> str:
    """Word the answer.

    Its first words are the decision, and `quote` marks the library's own words.
    """
    sentences = [_decision(result, quote), _left_out(result)]
    if result.decision == "do not merge":
        sentences.append(_how_to_accept(result, quote))
    return " ".join(filter(None, sentences))


def _left_out(result: Comparison) -> str:
    """Say what --bench left out, or return the empty string."""
    parts = [plural(result.left_out, "case")] if result.left_out else []
    if result.files_left_out:
        parts.append(f"all cases in {plural(result.files_left_out, 'file')} that it did not import")
    return f"Your --bench left out {', and '.join(parts)}." if parts else ""


def _decision(result: Comparison, quote: Quote) -> str:
    """Word the decision, with its first reason and with what was checked."""
    if result.decision == "do not merge":
        return _objections(result, quote)
    accepted = _worse(result.cases, lambda case: case.worse)
    phrases = [_worst(kind, cases, quote) for kind, cases in accepted.items()]
    if excused := [case for case in result.cases if case.state == "accepted" and not case.worse]:
        phrases.append(f"{quote(excused[0].name)} was not checked{_and_more(excused)}")
    meant = "; ".join(phrases)
    if result.decision == "safe":
        if meant:
            return f"Safe but for what is accepted: {meant}. {_sentence(checked(result))}"
        return f"Safe: {checked(result)}."
    reached = [case for case in result.cases if case.reached] or result.cases
    if result.is_unchecked and not any(case.checked for case in reached):
        first = next((case for case in reached if case.state == "unchecked"), reached[0])
        why = quote(f"{first.name}, {first.verdict}: {first.reason}")
        return f"Not verified: no case that the change reaches runs on both sides. {why}."
    gaps = result.not_covered
    more = f" (and {len(gaps) - 1:,} more)" if gaps[1:] else ""
    nothing = "nothing else" if accepted else "nothing"
    sentences = [
        f"Not verified: {nothing} was found to be worse, but {quote(gaps[0])}{more}.",
        *map(_sentence, result.remedies[:1]),
        f"Accepted: {meant}." if meant else "",
        _sentence(checked(result)),
    ]
    return " ".join(filter(None, sentences))


def _and_more(cases: Sequence[Verdict]) -> str:
    """Say how many cases there are beside the one that is named, if any."""
    return f" (and {plural(len(cases) - 1, 'more case')})" if cases[1:] else ""


def _worse(
    cases: Sequence[Verdict], kinds_of: Callable[[Verdict], Sequence[str]]
) -> dict[str, list[Verdict]]:
    """Group cases by the kinds that `kinds_of` gives for each, in the order of `KINDS`."""
    by_kind = {kind: [case for case in cases if kind in kinds_of(case)] for kind in KINDS}
    return {kind: found for kind, found in by_kind.items() if found}


def _objections(result: Comparison, quote: Quote) -> str:
    """Word the decision not to merge, with the clearest case of each kind."""
    worse = _worse(result.cases, result.objections)
    found = "; ".join(_worst(kind, cases, quote) for kind, cases in worse.items())
    cause = f" {quote(result.cause)}." if result.cause else ""
    return f"Do not merge as it is: {found}.{cause}"


def _how_to_accept(result: Comparison, quote: Quote) -> str:
    """Say which options would accept all that blocks the merge."""
    worse = _worse(result.cases, result.objections)
    options = (
        f"--accept {kind}" if result.of_a_loader else options_for(kind, [c.name for c in cases])
        for kind, cases in worse.items()
    )
    return f"If the change is meant, pass {quote(' '.join(options))}."


def checked(result: Comparison) -> str:
    """Say in one clause what was shown of the cases that are no worse, and what was not."""
    reached = [case for case in result.cases if case.reached]
    ran = [case for case in reached if case.checked]
    measured = (case for case in result.cases if case.blocks or case.verdict == "inconclusive")
    timed = _time([case for case in measured if case.owed != "memory"], result.threshold)
    if result.of_a_loader:
        if not ran:
            return _joined(["the change does not reach the loader", *timed])
        return _joined([*_batches(ran[0]), *_memory(ran), *timed])
    if not reached:
        finished = sum(case.state == "not reached" for case in result.cases)
        which = "" if finished == len(result.cases) else " that ran"
        return _joined(
            [f"the change reaches none of the {plural(finished, 'case')}{which}", *timed]
        )
    parts = [f"the change reaches {len(reached)} of {plural(len(result.cases), 'case')}"]
    if fixes := sum(case.is_fix for case in reached):
        parts.append(f"it fixes {fixes}")
    if unrun := sum(not case.settled for case in reached):
        parts.append(f"{unrun} could not run")
    return _joined([*parts, *_output(ran), *_memory(ran), *timed])


def _batches(case: Verdict) -> list[str]:
    """Return the clause on a user's loader whose output is the same, or none if it changed."""
    if case.output_changed:
        return []
    others = "all other" if case.not_comparable else "the"
    return [f"{others} output is the same in {case.output_seen} of two epochs"]


def _output(cases: Sequence[Verdict]) -> list[str]:
    """Return clauses on how many cases have the same output, and how many were not compared."""
    same = sum(case.output_compared and not case.output_changed for case in cases)
    parts = [f"the output is the same in {same}"] if same else []
    if parts and (brief := sum(case.is_brief and case.output_compared for case in cases)):
        parts[0] += f" ({'all' if brief >= same else brief} of them checked briefly)"
    if others := sum(not case.output_compared for case in cases):
        has_none = sum(
            not (case.output_compared or case.not_comparable or case.output_changed)
            for case in cases
        )
        why = f" ({has_none} with no output)" if has_none else ""
        parts.append(f"the output of {others} was not compared{why}")
    return parts


def _memory(cases: Sequence[Verdict]) -> list[str]:
    """Return the clause on how many cases need no more memory, or none if there are none."""
    measured = (case for case in cases if case.resources or (case.size and case.state == "checked"))
    count = sum("memory" not in case.worse for case in measured)
    if not count:
        return []
    return [f"memory is no higher in {count}" if len(cases) > 1 else "memory is no higher"]


def _joined(parts: Sequence[str]) -> str:
    """Join clauses as "a, b, and c"."""
    return f"{', '.join(parts[:-1])}, and {parts[-1]}" if parts[1:] else "".join(parts)


def _worst(kind: str, cases: Sequence[Verdict], quote: Quote) -> str:
    """Describe the clearest of the cases that got worse in this kind, and count the others."""
    worded = {
        case.name: [one.sentence for one in case.worsenings if one.kind == kind] for case in cases
    }
    name = max(worded, key=lambda name: len(worded[name]))
    if worded[name]:
        text = f"in {quote(name)}, {worded[name][-1]}"
    elif kind == "time":
        case = max(cases, key=lambda case: case.low or 0)
        text = f"{quote(case.name)} takes {case.ratio:.2f} times as long"
        text += f" {case.reason}" if case.time_seen and case.reason else ""
    elif kind == "output":
        case = max(cases, key=lambda case: case.right == "base")
        what = "gives wrong output" if case.right else "changes its output"
        text = f"{quote(case.name)} {what} for {quote(case.first_changed)}"
    else:
        text = f"{quote(cases[0].name)} newly fails ({quote(cases[0].reason)})"
    return text + _and_more(cases)


def _time(cases: Sequence[Verdict], threshold: float) -> list[str]:
    """Return clauses on how large a slowdown is ruled out, and on what was not timed."""
    cases = [case for case in cases if case.verdict != "slower"]
    hardly = sum(case.reason == HARDLY_REACHED for case in cases)
    if cases and not hardly and not any(case.blocks for case in cases):
        return ["time was not measured"]
    bounds = {case.name: bound for case in cases if (bound := _ruled_out(case, threshold))}
    parts = []
    if bounds and (seen := cases[0].time_seen):
        what = "a whole epoch" if seen.how == "whole" else f"{seen} of an epoch"
        [bound] = bounds.values()
        parts.append(f"a slowdown of over {bound} % is ruled out for {what} after the first")
    elif rising := sorted(bounds.values()):
        parts.append(f"a slowdown of over {rising[-1]} % is ruled out in {len(rising)}")
        if (middle := median_low(rising)) != rising[-1]:
            parts[0] += f" (of over {middle} % in {sum(one <= middle for one in rising)} of them)"
    if faster := sum(case.verdict == "faster" for case in cases):
        parts.append("it got faster" if cases[0].time_seen else f"{faster} got faster")
    if hardly:
        parts.append(f"the changed code takes under 1 % of the time in {hardly}")
    left = sum(case.reason == LEFT_TO_OTHERS for case in cases)
    if unknown := len(cases) - len(bounds) - hardly - left:
        parts.append(f"the time{'' if cases[0].time_seen else f' of {unknown}'} is not known")
    if left:
        parts.append(f"{plural(left, 'other case')} {'were' if left > 1 else 'was'} not timed")
    return parts


def _ruled_out(case: Verdict, threshold: float) -> int | None:
    """Return the smallest slowdown that is ruled out, in percent, unless it is too large."""
    if case.bound is None or not case.is_bounded(threshold):
        return None
    return max(1, math.ceil(round(100 * case.bound, 6)))


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}." if text else ""
