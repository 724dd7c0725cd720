"""The files that users write: parsed by their libraries, and checked by pydantic."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, cast

import pydantic
import yaml
from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, ValidationError
from pydantic_core import PydanticCustomError

from harness.errors import UserError

LARGEST = 64_000_000  # bytes
DEEPEST, MOST_REPEATED = 50, 100_000  # levels of a file, and values that its aliases stand for
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _remedy(words: str) -> pydantic.WrapValidator:
    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"is {value!r:.60}. Write {words}") from None

    return pydantic.WrapValidator(validate)


def _sensible(number: float) -> float:
    if abs(number) > 1e30:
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


class Section(pydantic.BaseModel):
    """Validates to a plain dict in the file's order. Other keys pass, unless they look misspelt."""

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _as_dict(cls, content: Any, handler: Any) -> Any:
        if not isinstance(content, dict):
            found = "empty" if content is None else f"{content!r:.60}"
            raise ValueError(f"is {found}, with no keys. Check that the file is whole")
        names = {field.alias or name: name for name, field in cls.model_fields.items()}
        for key in content.keys() - names.keys():
            if meant := nearest(str(key), names.keys() - content.keys()):
                raise PydanticCustomError("misspelt", "", {"key": key, "meant": meant})
        checked = handler({key: value for key, value in content.items() if value is not None})
        return {
            key: getattr(checked, names[key]) if key in names and value is not None else value
            for key, value in content.items()
        }


def check(section: type[Section], content: Any, file: Path, under: str = "") -> dict[str, Any]:
    try:
        return cast(dict[str, Any], section.model_validate(content))
    except ValidationError as errors:
        raise UserError(_problem(errors.errors()[0], file, under)) from None


def check_with_notes(
    section: type[Section],
    content: dict[str, Any],
    file: Path,
    notes: list[str],
    needed: Collection[str] = (),
) -> dict[str, Any]:
    """For another program's file: what is not as expected stays as it is, with a note.

    Only a section with no keys, or a bad value for a key that is `needed`, is an error.
    """
    rest = content
    while True:
        try:
            return _overlaid(content, section.model_validate(rest))
        except ValidationError as errors:
            error = errors.errors()[0]
        problem, keys = _problem(error, file), list(error["loc"])
        if error["type"] == "misspelt":
            keys.append(error["ctx"]["key"])
        elif "with no keys" in problem or error["type"] == "dict_type" or set(keys) & {*needed}:
            raise UserError(problem)
        notes.append(problem)
        rest = _without(rest, keys)


def _without(content: dict[Any, Any], keys: list[Any]) -> dict[Any, Any]:
    key, *deeper = keys
    if deeper and isinstance(content[key], dict):
        return content | {key: _without(content[key], deeper)}
    return {other: value for other, value in content.items() if other != key}


def _overlaid(raw: Any, checked: Any) -> Any:
    if not (isinstance(raw, dict) and isinstance(checked, dict)):
        return checked
    return {key: _overlaid(raw[key], checked[key]) if key in checked else raw[key] for key in raw}


def _problem(error: Any, file: Path, under: str = "") -> str:
    keys, details = [*filter(None, [under]), *map(str, error["loc"])], error.get("ctx", {})
    if error["type"] == "misspelt":
        key = ".".join([*keys, str(details["key"])])
        return f"{file}: unknown key {key}. Did you mean {details['meant']}?"
    if error["type"] == "missing":
        require(error["input"], keys[-1:], file, ".".join(keys[:-1]))
    problem = details.get("error") or f"is {error['input']!r:.60}. {error['msg']}"
    return f"{file}: {'.'.join(keys) or 'it'} {problem}."


def require(content: Mapping[str, Any], keys: Iterable[str], file: Path, under: str = "") -> None:
    """For keys that are needed only beside some others."""
    for key in keys:
        if content.get(key) is None:
            near = nearest(key, [str(other) for other in content if other != key], 0.7)
            remedy = f"Is {near} meant to be {key}?" if near else "Add it."
            raise UserError(f"{file}: {f'{under}.{key}'.lstrip('.')} is missing. {remedy}")


def nearest(word: str, known: Iterable[str], likeness: float = 0.8) -> str | None:
    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), by_lower, 1, likeness)
    return by_lower[close[0]] if close else None


def load(file: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    if not file.is_file():
        raise UserError(f"there is no file {file}. Check the path, or copy it again.")
    if file.stat().st_size > LARGEST:
        raise UserError(f"{file} is larger than {LARGEST // 10**6} MB. Is it the right file?")
    try:
        content = parse(file.read_bytes())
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
    except RecursionError:
        raise UserError(f"{file} is nested too deeply. Is it the right file?") from None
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


def parse_yaml(data: bytes) -> Any:
    """Its size is found first: a few lines of anchors can stand for more than fits in memory."""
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
            raise OverflowError(f"is nested over {DEEPEST} levels deep")
    return yaml.load(data, _YAML_LOADER)
