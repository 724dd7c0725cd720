"""Reading what a suite declares beyond asv's own attributes, from a file beside its benchmarks.

It is a file and not an attribute, so that stored results can be published with no import.
"""

import sys
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from harness.errors import UserError
from loaderbench.cases import Extras, check_patterns

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE = "loaderbench.toml"


@cache
def read(benchmark_dir: Path) -> Extras:
    file = benchmark_dir / FILE
    if not file.exists():
        return Extras()
    try:
        extras = TypeAdapter(Extras).validate_python(tomllib.loads(file.read_text("utf-8-sig")))
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        raise UserError(f"{file}: {key}: {error['msg']}. See docs/any-asv-suite.md.") from None
    except ValueError as error:
        raise UserError(f"{file} is not TOML in UTF-8 ({error}). Correct it.") from None
    check_patterns(
        [*(name for tag in extras.tags.values() for name in tag.names), *extras.counts_from]
    )
    return extras
