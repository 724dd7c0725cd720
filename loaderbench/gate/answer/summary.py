"""What a comparison has checked: in a clause, and as the rows of a small table."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from loaderbench.gate.verdicts import LARGEST_DOUBT, ONLY_IMPORTS, UNFINISHED, Comparison, Verdict
from loaderbench.units import number, plural


def checked(result: Comparison) -> str:
    """Say in one clause what was shown of the cases that are no worse."""
    if result.only_prose:
        return "only documentation and workflows change, so no case was run"
    reached = [case for case in result.cases if case.reached]
    ran = [case for case in reached if case.checked]
    if result.of_a_loader:
        return _of_a_loader(ran, result)
    if not reached:
        finished = sum(case.state == "not reached" for case in result.cases)
        which = "" if finished == len(result.cases) else " that ran"
        if finished == 1:
            return f"the change does not reach the one case{which}"
        return f"the change reaches none of the {plural(finished, 'case')}{which}"
    fixes = sum(case.is_fix for case in reached)
    meant = sum(case.is_meant for case in reached)
    done = [f"fixes {plural(fixes, 'case')}"] if fixes else []
    done += [f"passes {plural(meant, 'new or edited test')}"] if meant else []
    if not (same := [case for case in ran if not (case.worse or case.is_fix or case.is_meant)]):
        return f"it {' and '.join(done)}" if done else ""
    timed = sum(bool(_ruled_out(case, result.threshold)) for case in same)
    weighed = _with_no_more_memory(same)
    what = "same output and memory" if weighed >= max(1, timed) else "same output"
    is_alike = not any(case.reason == ONLY_IMPORTS for case in same)
    if is_alike:
        what += ", and no slower," if timed else ""
    else:
        what = "same output"
    if done or any(case.worse for case in reached):
        words = f"{what} in {plural(len(same), 'other case')}"
        if meant:
            return f"it {' and '.join(done)}, with the {words}"
        return f"it fixes {fixes}, with the {words}" if fixes else words
    which = "the one case" if len(same) == 1 else f"the {len(same):,} cases"
    rest = f", and no slower in the {timed:,} that it runs in" if timed and not is_alike else ""
    return f"{what} in {which} that it reaches{rest}"


def gain(result: Comparison, quote: Callable[[str], str]) -> str:
    """Say in a clause what the largest gain is, and what comes of it in real use."""
    faster = [case for case in result.cases if case.verdict == "faster" and case.ratio]
    if not faster:
        return ""
    best = min(faster, key=lambda case: case.ratio or 1)
    words = f"{quote(best.name)} {_speed(best)}"
    words += f" (and {len(faster) - 1:,} more got faster)" if faster[1:] else ""
    headlines = [case for case in result.cases if case.is_headline and case is not best]
    effects = [f"{quote(case.name)} {_speed(case)}" for case in headlines]
    return f"{words}. In real use, {_joined(effects)}" if effects else words


def _speed(case: Verdict) -> str:
    """Say what is known of a case's speed, after its name."""
    if case.verdict in ("faster", "slower") and case.ratio:
        is_faster = case.verdict == "faster"
        factor = f"{1 / case.ratio if is_faster else case.ratio:.3g}"
        return f"is {number(float(factor))} times as {'fast' if is_faster else 'slow'}"
    if not case.reached:
        return "is not affected"
    return "shows no certain change" if case.blocks else "was not timed"


def rows(result: Comparison) -> list[tuple[str, str]]:
    """Return each thing that was checked, with its number of cases."""
    if result.of_a_loader or not result.cases:
        return []
    unfinished = sum(case.reason == UNFINISHED and not case.checked for case in result.cases)
    reached = [case for case in result.cases if case.reached]
    ran = [case for case in reached if case.checked]
    same = [case for case in ran if not (case.output_changed or case.newly_failed)]
    same = [case for case in same if not (case.is_meant or case.is_fix)]
    timed = [case for case in result.cases if case.owed == "time" and case.verdict != "slower"]
    bounds = Counter(filter(None, (_ruled_out(case, result.threshold) for case in timed)))
    skipped = Counter(case.verdict for case in result.cases if case.state == "skipped")
    counts = {
        "Same output": sum(case.output_compared for case in same),
        "Same output, less values that cannot be compared": sum(
            bool(one.not_comparable) for one in same
        ),
        "No output to compare": sum(
            not (one.output_compared or one.not_comparable) for one in same
        ),
        "Compared only at the suite's small size": sum(case.is_brief for case in ran),
        "No more memory": _with_no_more_memory(ran),
        **{f"Not over {bound} % slower": bounds[bound] for bound in sorted(bounds, reverse=True)},
        "Faster": sum(case.verdict == "faster" for case in result.cases),
        "Not timed, as they only import changed code": sum(
            one.reason == ONLY_IMPORTS for one in ran
        ),
        "Fixed": sum(case.is_fix for case in reached),
        "New tests, and edited ones with other output": sum(one.is_meant for one in reached),
        "Worse": sum(bool(case.worse) for case in result.cases),
        "Skipped by the suite": skipped["skipped"],
        "Fail on both sides, and run no changed code": skipped["failed"],
        "Unchecked": sum(case.state == "unchecked" for case in result.cases),
    }
    first = "Reached by the change", f"{len(reached) - unfinished:,} of {len(result.cases):,}"
    return [first, *((what, f"{count:,}") for what, count in counts.items() if count)]


def _of_a_loader(ran: Sequence[Verdict], result: Comparison) -> str:
    """Say what was shown of a user's loader, which is the one case."""
    parts = [] if ran else ["the change does not reach the loader"]
    for case in ran:
        if not case.output_changed:
            others = "all other" if case.not_comparable else "the"
            parts.append(f"{others} output is the same in {case.output_seen} of two epochs")
        parts += ["memory is no higher"] if _with_no_more_memory([case]) else []
    for case in (one for one in result.cases if one.verdict in ("same", "faster", "inconclusive")):
        if (bound := _ruled_out(case, result.threshold)) and (seen := case.time_seen):
            what = "a whole epoch" if seen.how == "whole" else f"{seen} of an epoch"
            parts.append(f"a slowdown of over {bound} % is ruled out for {what} after the first")
        elif case.verdict == "inconclusive":
            parts.append("the time is not known" if case.blocks else "time was not measured")
    return _joined(parts)


def _with_no_more_memory(cases: Sequence[Verdict]) -> int:
    measured = (case for case in cases if case.resources or (case.size and case.state == "checked"))
    return sum("memory" not in case.worse for case in measured)


def _ruled_out(case: Verdict, threshold: float) -> int | None:
    """Return the smallest slowdown that is ruled out, in percent, unless it is too large.

    A case that was timed only until some slowdown was ruled out gives that, so that few differ.
    """
    if case.bound is None or not case.is_bounded(threshold):
        return None
    if case.time_seen:
        return max(1, math.ceil(round(100 * case.bound, 6)))
    levels = sorted(
        {100 * threshold, 5, 10, 25, 100 * (case.ruled_out or max(case.bound, LARGEST_DOUBT))}
    )
    return math.ceil(round(next(one for one in levels if 100 * case.bound <= one), 6))


def _joined(parts: Sequence[str]) -> str:
    """Join clauses as "a, b, and c"."""
    return f"{', '.join(parts[:-1])}, and {parts[-1]}" if parts[1:] else "".join(parts)
