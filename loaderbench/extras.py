"""Reading what a suite declares beyond asv's own attributes, from a file beside its benchmarks.

It is a file and not an attribute, so that stored results can be published with no import.
"""

import math
import re
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from loaderbench import schema
from loaderbench.cases import Allowance, Extras, check_patterns
from loaderbench.errors import UserError
from loaderbench.units import share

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
    check_patterns([extras.headline, *(one.pattern for one in extras.cases)])
    for allowed in extras.cases:
        _check(allowed, file)
    for cause in extras.causes:
        if not re.fullmatch(r"\s*[0-9a-fA-F]{7,40}\s*", cause.commit):
            raise UserError(
                f"{file}: a cause has the commit {cause.commit!r:.60}. "
                "Give at least the first 7 digits of its hash."
            )
    return extras


def _check(allowed: Allowance, file: Path) -> None:
    """Refuse a tolerance or a threshold that no comparison could use."""
    where = f"{file}: for the cases {allowed.pattern!r:.60}"
    if not 0 <= (allowed.tolerance or 0) < 1:
        raise UserError(f"{where}, write a tolerance from 0 to below 1, such as 1e-6.")
    try:
        threshold = 1 if allowed.threshold is None else share(str(allowed.threshold))
    except UserError as error:
        raise UserError(f"{where}, {error}") from None
    if not 0 < threshold < math.inf:
        raise UserError(f'{where}, write a threshold above 0, such as "10%".')
