"""asv.conf.json as people save it. asv itself ignores a misspelt key, and takes "90" as text."""

from pathlib import Path
from typing import Any

from asv.config import Config

from harness import textfiles
from harness.errors import UserError
from harness.folders import SUITE


def asv_settings(file: Path = SUITE / "asv.conf.json") -> dict[str, Any]:
    import json5  # asv's own dialect; it comes with asv

    try:
        content = json5.loads(textfiles.read_text(file))
    except ValueError as error:
        cause = str(error).replace("<string>:", "line ")
        raise UserError(f"{file} is not valid JSON: {cause}. Correct it there.") from None
    rules: dict[str, Any] = dict.fromkeys(vars(Config()), textfiles.anything)
    rules |= dict.fromkeys(("version", "hash_length", "build_cache_size"), textfiles.whole)
    rules |= dict.fromkeys(("install_timeout", "default_benchmark_timeout"), textfiles.positive)
    rules["regressions_thresholds"] = _thresholds
    return textfiles.conform(content, rules, file, ["version", "repo"])


def _thresholds(content: Any) -> dict[str, float | None]:
    if not isinstance(content, dict):
        raise ValueError('patterns with their numbers, such as {".*": 0.2}')
    return {pattern: value and textfiles.number(value) for pattern, value in content.items()}
