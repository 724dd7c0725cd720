"""The files that users write: parsed by their libraries, and checked by pydantic."""

import json
import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import pydantic
import yaml
from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, ValidationError
from pydantic_core import PydanticCustomError

from loaderbench.errors import UserError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

LARGEST = 64_000_000  # bytes. A larger file is data that was named by mistake
DEEPEST = 50  # levels of nesting, far below those at which a parser overflows its stack
MOST_REPEATED = 100_000  # values that a file's aliases stand for, so that they fit in memory
LARGEST_NUMBER = 1e30  # so that sums and products of a few stay finite
MISSPELT = 0.8  # likeness, from 0 to 1, above which an unknown key is taken for a known one
MEANT = 0.7  # likeness for a key that is missing. It is lower, since that is an error anyway
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _remedy(words: str) -> pydantic.WrapValidator:
    """Make a validator that replaces pydantic's message by one that says to write `words`."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"is {value!r:.60}. Write {words}") from None

    return pydantic.WrapValidator(validate)


def _sensible(number: float) -> float:
    if abs(number) > LARGEST_NUMBER:
        raise ValueError
    return number


# Through text, so that true is no number and " on" is a flag. YAML reads 1e3 as text anyway.
_AS_TEXT = BeforeValidator(
    lambda value: str(value).strip() if isinstance(value, bool | str) else value
)
Text = Annotated[str, BeforeValidator(str)]
Flag = Annotated[bool, _AS_TEXT, _remedy("true or false")]
Number = Annotated[
    int | FiniteFloat,
    AfterValidator(_sensible),
    _AS_TEXT,
    _remedy("a finite number, such as 8, 0.5 or 1e3"),
]
Positive = Annotated[Number, Field(gt=0), _remedy("a number above 0")]
Whole = Annotated[
    Number, Field(ge=0, multiple_of=1), AfterValidator(int), _remedy("a whole number, 0 or more")
]
Count = Annotated[Whole, Field(gt=0), _remedy("a whole number above 0")]


@dataclass(frozen=True)
class _Unexpected:
    """A stand-in for a value that failed its check, so that the others are still converted."""

    value: Any
    error: Mapping[str, Any]  # as pydantic describes one


class Section(pydantic.BaseModel):
    """A table in a user's file. It validates to a plain dict in the file's order.

    Keys that are no field pass, unless they look like a misspelt one.
    """

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _marked(cls, value: Any, handler: Any) -> Any:
        """Convert a field's value, or mark it as unexpected in place of raising."""
        try:
            return handler(value)
        except ValidationError as errors:
            return _Unexpected(value, errors.errors()[0])

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _as_dict(cls, content: Any, handler: Any) -> Any:
        """Return the content with its known keys converted, and its misspelt keys marked."""
        if not isinstance(content, dict):
            found = "empty" if content is None else f"{content!r:.60}"
            words = f"is {found}, with no keys. Check that the file is whole"
            raise PydanticCustomError("dict_type", "", {"error": words})
        names = {field.alias or name: name for name, field in cls.model_fields.items()}
        checked = handler({key: value for key, value in content.items() if value is not None})
        result = dict(content)
        for key, value in content.items():
            if key in names:
                result[key] = None if value is None else getattr(checked, names[key])
            elif meant := nearest(str(key), names.keys() - content.keys()):
                result[key] = _Unexpected(value, {"type": "misspelt", "loc": (), "meant": meant})
        return result


def check(section: type[Section], content: Any, file: Path, under: str = "") -> dict[str, Any]:
    """Return the content with its values converted, or raise UserError on its first problem.

    The message names `file`, and the key `under` which the content lies in it.
    """
    checked, errors = _validated(section, content)
    if errors:
        raise UserError(_problem(errors[0], file, under))
    return checked


def check_with_notes(
    section: type[Section],
    content: dict[str, Any],
    file: Path,
    notes: list[str],
    needed: Collection[str] = (),
) -> dict[str, Any]:
    """Check another program's file. An unexpected value stays, and adds a line to `notes`.

    Only a section with no keys, a missing key, or a bad value for a key that is `needed` is an
    error.
    """
    checked, errors = _validated(section, content)
    for error in errors:
        is_needed = error["type"] != "misspelt" and set(error["loc"]) & set(needed)
        if is_needed or error["type"] in ("dict_type", "missing"):
            raise UserError(_problem(error, file))
        notes.append(_problem(error, file))
    return checked


def _validated(section: type[Section], content: Any) -> tuple[dict[str, Any], list[Any]]:
    """Return the content with each sound value converted, and the errors of the others."""
    errors: list[Any] = []

    def unmarked(value: Any, keys: tuple[Any, ...]) -> Any:
        if isinstance(value, _Unexpected):
            errors.append({**value.error, "loc": (*keys, *value.error["loc"])})
            return value.value
        if isinstance(value, dict):
            return {key: unmarked(inner, (*keys, key)) for key, inner in value.items()}
        return value

    try:
        return unmarked(section.model_validate(content), ()), errors
    except ValidationError as whole:
        return content, whole.errors()


def _problem(error: Any, file: Path, under: str = "") -> str:
    """Word one of pydantic's errors for the user. A missing key raises UserError at once."""
    keys, details = [*filter(None, [under]), *map(str, error["loc"])], error.get("ctx", {})
    if error["type"] == "misspelt":
        return f"{file}: unknown key {'.'.join(keys)}. Did you mean {error['meant']}?"
    if error["type"] == "missing":
        require(error["input"], keys[-1:], file, ".".join(keys[:-1]))
    problem = details.get("error") or f"is {error['input']!r:.60}. {error['msg']}"
    return f"{file}: {'.'.join(keys) or 'it'} {problem}."


def require(content: Mapping[str, Any], keys: Iterable[str], file: Path, under: str = "") -> None:
    """Raise UserError if one of these keys is missing, and name a key that may have been meant."""
    for key in keys:
        if content.get(key) is None:
            near = nearest(key, [str(other) for other in content if other != key], MEANT)
            remedy = f"Is {near} meant to be {key}?" if near else "Add it."
            raise UserError(f"{file}: {f'{under}.{key}'.lstrip('.')} is missing. {remedy}")


def nearest(word: str, known: Iterable[str], likeness: float = MISSPELT) -> str | None:
    """Return the known word that is most like this one, or None if none is alike enough."""
    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), by_lower, 1, likeness)
    return by_lower[close[0]] if close else None


def load(file: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    """Read a user's file of keys and values, in any format, within the limits that all share."""
    if not file.is_file():
        raise UserError(f"there is no file {file}. Check the path, or copy it again.")
    if file.stat().st_size > LARGEST:
        raise UserError(f"{file} is larger than {LARGEST // 10**6} MB. Is it the right file?")
    try:
        content = parse(file.read_bytes())
        _limit_depth(content)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{file}, line {line}: {error.problem}. Write valid YAML, indented with spaces."
        ) from None
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {error.lineno}: {error.msg}. Write valid JSON, which has no comments "
            "and no comma after a last item."
        ) from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{file} is not TOML: {error}. Correct it.") from None
    except RecursionError:
        raise UserError(
            f"{file} is nested over {DEEPEST} levels deep. Is it the right file?"
        ) from None
    except (yaml.YAMLError, UnicodeError):
        raise UserError(f"{file} is not Unicode text. Save it as UTF-8.") from None
    except OverflowError as error:
        raise UserError(f"{file} {error}. Is it the right file?") from None
    except ValueError as error:  # a date that does not exist, or thousands of digits
        cause = str(error).partition(";")[0]
        raise UserError(f"{file} holds an impossible value: {cause}. Put it in quotes.") from None
    except OSError as error:
        raise UserError(
            f"{file} cannot be read: {error.strerror}. Check its permissions."
        ) from None
    return check(Section, content, file)


def _limit_depth(content: Any) -> None:
    """Raise what a parser raises when it gives up on a file's depth, but at our limit."""
    level = [content]
    for _ in range(DEEPEST + 1):
        nested = [one for one in level if isinstance(one, dict | list | tuple)]
        level = [inner for one in nested for inner in (one.values() if type(one) is dict else one)]
    if nested:
        raise RecursionError


def parse_toml(data: bytes) -> Any:
    return tomllib.loads(data.decode("utf-8-sig"))


def parse_yaml(data: bytes) -> Any:
    """Parse YAML, once it is clear that it is within our limits.

    A few lines of anchors can stand for more than fits in memory, so its size is found first.
    """
    sizes: dict[str | None, float] = {}
    opened, total, repeated = list[tuple[str | None, float]](), 0.0, 0.0
    for event in yaml.parse(data, _YAML_LOADER):
        total += 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = math.inf  # an alias within its own anchor has no end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, 1)
            total, repeated = total + size, repeated + size
        if repeated > MOST_REPEATED:
            raise OverflowError(f"has anchors that expand to over {MOST_REPEATED:,} values")
        if len(opened) > DEEPEST:
            raise RecursionError  # before the loader, which is written in C, overflows its stack
    return yaml.load(data, _YAML_LOADER)
