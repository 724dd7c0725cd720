"""The history of one check: the commits at which it failed or was wrong, and the one that fixed it.

A case's stored result is one such check, and so is each check of its output.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

# For each kind of fault, the states that show it to be gone. A skip shows nothing, and a failure
# hides wrong output.
_BETTER = {"wrong": ("ok",), "failed": ("ok", "wrong"), "skipped": ("ok", "wrong")}


@dataclass(frozen=True)
class Fault:
    """Neighbouring results of one check that are bad in the same way. Its numbers are places."""

    state: str  # "wrong", "failed" or "skipped"
    before: int | None  # the result before it, if there is one
    first: int
    last: int
    after: int | None  # the result after it, which may be bad in another way
    fixed_at: int | None

    @property
    def fix(self) -> tuple[int, int] | None:
        """The neighbouring results between which it was fixed, unless another fault followed."""
        if self.fixed_at is None or self.fixed_at != self.after:
            return None
        return self.last, self.fixed_at


def of(states: Mapping[int, tuple[str, str]]) -> Iterator[Fault]:
    """Yield the faults in a check's results, oldest first.

    `states` has, by place, "ok" or a fault's state, and a text that tells two such faults apart.
    """
    runs = [(state, list(places)) for (state, _), places in groupby(states, states.__getitem__)]
    for number, (state, places) in enumerate(runs):
        if state == "ok":
            continue
        later = runs[number + 1 :]
        yield Fault(
            state,
            before=runs[number - 1][1][-1] if number else None,
            first=places[0],
            last=places[-1],
            after=later[0][1][0] if later else None,
            fixed_at=next((own[0] for then, own in later if then in _BETTER[state]), None),
        )
