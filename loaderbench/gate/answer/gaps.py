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
    """Code is covered only by a case whose output was compared."""
    change = passes[0].change
    declaring = declarations.changed_files(change.base.side, change.head.side)

    def left_by(cases: Sequence[tuple[Verdict, Pair[Evidence]]]) -> dict[str, str]:
        base, head = ([pair[side].trace for _, pair in cases] for side in (0, 1))
        found = uncovered(change, base, head)
        return {place: deed for place, deed in found if place not in declaring}

    found = ((one.verdicts[name], pair) for one in passes for name, pair in one.evidence.items())
    ran = [(case, pair) for case, pair in found if case.checked]
    is_a_loader = any(case.output_seen for case, _ in ran)
    remedy = RUN_IT_IN_THE_LOADER if is_a_loader else RUN_IT
    by_any = left_by(ran)
    for place, deed in by_any.items():
        yield Gap(f"{place}: no case {deed}", remedy)
    compared = [(case, pair) for case, pair in ran if case.output_compared]
    if len(compared) < len(ran) and not is_a_loader:
        for place, deed in left_by(compared).items():
            if place not in by_any:
                yield Gap(f"{place}: no case whose output was compared {deed}", remedy)


def of_new_files(names: Sequence[str]) -> Gap:
    more = f" and {len(names) - 1:,} more" if names[1:] else ""
    return Gap(
        f"{names[0]}{more}: the base cannot run without these new files, so both sides had them",
        "Have git ignore them if they are data, or else commit them first",
    )
