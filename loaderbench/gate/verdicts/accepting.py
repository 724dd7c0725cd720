"""The changes that a user says are meant: KIND, or KIND:PATTERN for some cases alone."""

import re
import shlex
from collections.abc import Collection, Iterable

from loaderbench.cases import check_patterns
from loaderbench.errors import UserError
from loaderbench.folders import digest

KINDS = "failure", "output", "memory", "time"  # of getting worse
MOST_NAMED = 3  # cases in the options that we suggest. More would not fit on a line
LONGEST_LABEL = 50  # characters, as GitHub has it


def check(accepted: Iterable[str]) -> None:
    """Refuse a value of --accept that names no kind, or has no valid pattern."""
    for option in accepted:
        kind, colon, pattern = option.partition(":")
        if kind not in KINDS or (colon and not pattern):
            raise UserError(
                f"--accept is {option!r:.200}. Write one of {', '.join(KINDS)}, or for some cases "
                "alone KIND:PATTERN, such as output:Screen."
            )
        check_patterns([pattern])


def accepts(option: str, kind: str, name: str) -> bool:
    """Tell whether one value of --accept covers this kind of change in the named case.

    Its pattern is a regular expression, as for --bench, or a case's whole name or its short one.
    """
    its_kind, _, pattern = option.partition(":")
    return its_kind == kind and (pattern in (name, _short(name)) or bool(re.search(pattern, name)))


def objections(accepted: Iterable[str], kinds: Iterable[str], name: str) -> list[str]:
    """Return those of the kinds that are not accepted for the named case."""
    return [kind for kind in kinds if not any(accepts(option, kind, name) for option in accepted)]


def options_for(kind: str, names: Collection[str]) -> str:
    """Return the options that would accept this kind of change in these cases."""
    if len(names) <= MOST_NAMED:
        return " ".join(f"--accept {_quoted(f'{kind}:{_pattern_for(name)}')}" for name in names)
    return f"--accept {kind}:PATTERN"


def labels_for(kind: str, names: Collection[str]) -> list[str]:
    """Return the labels of a pull request that would accept this kind of change in these cases."""
    if len(names) > MOST_NAMED:
        return [f"accept-{kind}:PATTERN"]
    whole = {name: f"accept-{kind}:{_pattern_for(name)}" for name in names}
    return [
        label if len(label) <= LONGEST_LABEL else f"accept-{kind}:{_short(name)}"
        for name, label in whole.items()
    ]


def _short(name: str) -> str:
    """Return a name for a case that fits into any label."""
    return f"#{digest(name)}"


def _pattern_for(name: str) -> str:
    """Return the name as it is, unless it is no regular expression, as with [BACKEND=my-blas]."""
    try:
        check_patterns([name])
    except UserError:
        return f"^{re.escape(name)}$"
    return name


def _quoted(word: str) -> str:
    """Quote a word for a shell. Names hold single quotes, which read best inside double ones."""
    if "'" in word and not set(word) & set('"$`\\!'):
        return f'"{word}"'
    return shlex.quote(word)
