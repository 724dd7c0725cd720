"""Reading what a suite declares beyond asv's own attributes, from a file beside its benchmarks.

It is a file and not an attribute, so that stored results can be published with no import.
"""

import re
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from loaderbench import schema
from loaderbench.cases import Extras, check_patterns
from loaderbench.errors import UserError

FILE = "loaderbench.toml"


@cache
def read(benchmark_dir: Path) -> Extras:
    """Read and check the suite's loaderbench.toml. A suite without one declares nothing."""
    file = benchmark_dir / FILE
    if not file.exists():
        return Extras()
    try:
        extras = TypeAdapter(Extras).validate_python(schema.load(file, schema.parse_toml))
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        raise UserError(f"{file}: {key}: {error['msg']}. See docs/any-asv-suite.md.") from None
    check_patterns([name for tag in extras.tags.values() for name in tag.names])
    check_patterns([*extras.counts_from, *(cause.cases for cause in extras.causes)])
    for cause in extras.causes:
        if not re.fullmatch(r"\s*[0-9a-fA-F]{7,40}\s*", cause.commit):
            raise UserError(
                f"{file}: a cause has the commit {cause.commit!r:.60}. "
                "Give at least the first 7 digits of its hash."
            )
    return extras
