"""Reading YAML and JSON as people save them, and checking the keys and values in them."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from harness.errors import UserError

LARGEST = 64_000_000  # bytes

# Each key's rule: a function that converts its value or raises ValueError, or a mapping's rules.
Rules = Mapping[str, "Callable[[Any], Any] | Rules"]

_STRING = r'("(?:\\.|[^"\\])*")'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\r\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])")


def read_bytes(file: Path) -> bytes:
    try:
        if not file.is_file():
            raise UserError(f"there is no file {file}. Check the path, or copy it again.")
        if file.stat().st_size > LARGEST:
            raise UserError(f"{file} is larger than {LARGEST // 10**6} MB. Is it the right file?")
        return file.read_bytes()
    except OSError as error:
        raise UserError(
            f"{file} cannot be read: {error.strerror}. Check its permissions."
        ) from None


def read_yaml(file: Path) -> dict[str, Any]:
    return parse_yaml(read_bytes(file), file)


def parse_yaml(data: bytes, file: Path) -> dict[str, Any]:
    try:
        return _mapping(yaml.load(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), file)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{file}, line {line}: {error.problem}. Write valid YAML, indented with spaces."
        ) from None
    except yaml.YAMLError:
        raise UserError(f"{file} is not Unicode text. Save it as UTF-8.") from None
    except ValueError as error:  # a date that does not exist
        raise UserError(f"{file} holds an impossible value: {error}. Put it in quotes.") from None


def read_text(file: Path) -> str:
    data = read_bytes(file)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise UserError(f"{file} is not Unicode text. Save it as UTF-8.") from None


def read_json(file: Path) -> dict[str, Any]:
    """Comments and a comma after the last entry are allowed."""
    text = read_text(file)
    for extra in _COMMENT, _LAST_COMMA:  # blanked, so that errors keep their line
        text = extra.sub(lambda found: found[1] or re.sub(r"\S", " ", found[0]), text)
    try:
        return _mapping(json.loads(text), file)
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.msg}. Write valid JSON.") from None


def _mapping(content: Any, file: Path) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise UserError(f"{file} holds no keys with values. Is it the right file, and whole?")
    return content


def conform(
    content: Any, rules: Rules, file: Path, required: Iterable[str] = (), under: str = ""
) -> dict[str, Any]:
    """The content with its values converted. Other keys pass, unless they look misspelt."""
    if not isinstance(content, dict):
        raise UserError(
            f"{file}: {under.rstrip('.') or 'it'} must hold keys with values, not {content!r}."
        )
    absent = [key for key in rules if key not in content]
    result = dict(content)
    for key, value in content.items():
        if key not in rules:
            if meant := nearest(str(key), absent):
                raise UserError(f"{file}: unknown key {under}{key}. Did you mean {meant}?")
        elif value is None:
            continue
        elif isinstance(rule := rules[key], Mapping):
            result[key] = conform(value, rule, file, under=f"{under}{key}.")
        else:
            try:
                result[key] = rule(value)
            except ValueError as error:
                raise UserError(f"{file}: {under}{key} is {value!r}. Write {error}.") from None
    require(result, required, file, under)
    return result


def require(content: Mapping[str, Any], keys: Iterable[str], file: Path, under: str = "") -> None:
    for key in keys:
        if content.get(key) is None:
            near = nearest(key, [str(other) for other in content if other != key], 0.7)
            remedy = f"Is {near} meant to be {key}?" if near else "Add it."
            raise UserError(f"{file}: {under}{key} is missing. {remedy}")


def nearest(word: str, known: Iterable[str], likeness: float = 0.8) -> str | None:
    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), by_lower, 1, likeness)
    return by_lower[close[0]] if close else None


def composed(name: object) -> str:
    """macOS and Linux spell an accented letter differently. This is one spelling for both."""
    return unicodedata.normalize("NFC", str(name))


def anything(value: Any) -> Any:
    return value


def number(value: Any) -> int | float:
    """YAML reads 1e3, like "30", as text."""
    if isinstance(value, str):
        try:
            value = int(value) if value.strip().isdigit() else float(value)
        except ValueError:
            raise ValueError("a number, such as 8, 0.5 or 1e3") from None
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError("a finite number")
    return value


def positive(value: Any) -> int | float:
    if (value := number(value)) <= 0:
        raise ValueError("a number above 0")
    return value


def whole(value: Any) -> int:
    if (value := number(value)) < 0 or value != int(value):
        raise ValueError("a whole number, 0 or more")
    return int(value)


def count(value: Any) -> int:
    return whole(positive(value))


def flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def each(rule: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    def convert(values: Any) -> list[Any]:
        if not isinstance(values, list):
            raise ValueError("a list, in [ ]")
        return [rule(value) for value in values]

    return convert
