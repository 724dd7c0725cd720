"""The changed code that no case covers."""

from collections.abc import Iterator, Sequence

from loaderbench.gate.answer.states import Gap
from loaderbench.gate.change.uncovered import uncovered
from loaderbench.gate.instruments.instrument import Evidence
from loaderbench.gate.queue.evidence import Examination
from loaderbench.gate.sides import declarations
from loaderbench.gate.verdicts import Verdict
from loaderbench.gate.worker.messages import Pair

RUN_IT = "A scenario or a benchmark that runs that code and returns its result would cover it"
RUN_IT_IN_THE_LOADER = "A loader whose settings lead to that code would cover it"


def of_the_code(passes: Sequence[Examination]) -> Iterator[Gap]:
    """Yield the changed code that no case ran, or only cases whose output was not compared."""
    change = passes[0].change
    declaring = declarations.changed_files(change.base.side, change.head.side)

    def left_by(cases: Sequence[tuple[Verdict, Pair[Evidence]]]) -> dict[str, str]:
        """Return each changed place that these cases miss, with the words after "no case"."""
        base, head = ([pair[side].trace for _, pair in cases] for side in (0, 1))
        found = uncovered(change, base, head)
        return {place: words for place, words in found if place not in declaring}

    found = ((one.verdicts[name], pair) for one in passes for name, pair in one.evidence.items())
    ran = [(case, pair) for case, pair in found if case.checked]
    is_a_loader = any(case.output_seen for case, _ in ran)
    remedy = RUN_IT_IN_THE_LOADER if is_a_loader else RUN_IT
    by_any = left_by(ran)
    for place, words in by_any.items():
        yield Gap(f"{place}: no case {words}", remedy)
    compared = [(case, pair) for case, pair in ran if case.output_compared]
    if len(compared) < len(ran) and not is_a_loader:
        for place, words in left_by(compared).items():
            if place not in by_any:
                yield Gap(f"{place}: no case whose output was compared {words}", remedy)


def of_new_files(names: Sequence[str]) -> Gap:
    """Say that the base had to be given these new files of the working tree."""
    more = f" and {len(names) - 1:,} more" if names[1:] else ""
    return Gap(
        f"{names[0]}{more}: the base cannot run without these new files, so both sides had them",
        "Have git ignore them if they are data, or else commit them first",
    )
