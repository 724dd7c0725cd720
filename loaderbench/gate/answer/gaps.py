"""The changed code that no case covers."""

from collections.abc import Iterator, Sequence

from loaderbench.gate.answer.states import Gap
from loaderbench.gate.verdicts import Verdict
from loaderbench.output.outputs import LEFT_OUT

RUN_IT = (
    "A benchmark or a scenario whose calls run that code, and use its result, would cover it. "
    "So may the project's tests, with --tests"
)
TEST_IT = "A test whose calls run that code, and use its result, would cover it"
RUN_IT_IN_THE_LOADER = "A loader whose settings lead to that code would cover it"


def of_the_code(
    uncovered: Sequence[str], cases: Sequence[Verdict], with_tests: bool
) -> Iterator[Gap]:
    """Yield the changed code that is not covered, and then the output that could not cover it."""
    remedy = RUN_IT_IN_THE_LOADER if any(case.output_seen for case in cases) else RUN_IT
    yield from (Gap(words, TEST_IT if with_tests else remedy) for words in uncovered)
    # Among thousands of tests some always vary, and naming them would bury the code.
    for case in cases if uncovered and not with_tests else ():
        if case.why_not_comparable in LEFT_OUT and not case.output_seen:
            what = f"its output for {case.not_comparable[0]} covers nothing"
            yield Gap(f"{case.name}: {what}, as {case.why_not_comparable}", "")


def of_new_files(names: Sequence[str]) -> Gap:
    """Say that the base had to be given these new files of the working tree."""
    more = f" and {len(names) - 1:,} more" if names[1:] else ""
    return Gap(
        f"{names[0]}{more}: the base cannot run without these new files, so both sides had them",
        "Have git ignore them if they are data, or else commit them first",
    )
