"""The answer: a comparison in a sentence or two, and each finding in words."""

from collections.abc import Callable, Sequence

from loaderbench.gate.answer.summary import checked, gain
from loaderbench.gate.queue.sequential import FIRST_CALL, FIRST_EPOCH
from loaderbench.gate.verdicts import Comparison, Verdict
from loaderbench.gate.verdicts.accepting import KINDS, labels_for, options_for
from loaderbench.units import plural

Quote = Callable[[str], str]  # for the library's own words

_OUTPUT = {"base": "wrong output", "head": "output fixed", None: "output changed"}


def findings(case: Verdict) -> list[str]:
    """Return a word or two for each way in which the case got worse or was fixed."""
    words = ["newly fails"] if case.newly_failed else []
    words += [_OUTPUT[case.right]] if case.output_changed else []
    if case.is_meant:
        words.append("edited" if case.output_changed else "new")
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
    if result.decision != "safe" and (gained := gain(result, quote)):
        sentences.insert(1, f"It gains too: {gained}.")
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
        if gained := gain(result, quote):
            return f"Safe, and faster: {gained}. {_sentence(checked(result))}"
        return f"Safe: {checked(result)}."
    reached = [case for case in result.cases if case.reached] or result.cases
    if result.is_unchecked and not result.stopped and not any(case.checked for case in reached):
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
        _sentence(checked(result)) if result.of_a_loader else "",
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


def labels(result: Comparison) -> list[str]:
    """Return the labels of a pull request that would accept all that blocks its merge."""
    worse = _worse(result.cases, result.objections)
    by_kind = (labels_for(kind, [case.name for case in cases]) for kind, cases in worse.items())
    return [] if result.of_a_loader else [label for each in by_kind for label in each]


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
        text += f" {case.reason}" if case.reason in (FIRST_CALL, FIRST_EPOCH) else ""
    elif kind == "output":
        case = max(cases, key=lambda case: case.right == "base")
        what = "gives wrong output" if case.right else "changes its output"
        text = f"{quote(case.name)} {what} for {quote(case.first_changed)}"
    else:
        text = f"{quote(cases[0].name)} newly fails ({quote(cases[0].reason)})"
    return text + _and_more(cases)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}." if text else ""
