"""A benchmark with one set of parameters, as asv names it, and the patterns that select it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from loaderbench.errors import UserError
from loaderbench.units import share

LONGEST_PATTERN = 10_000  # characters. A longer one is a mistake, and is slow to compile

Variables = tuple[tuple[str, str], ...]  # environment variables, as sorted names and values
Quantity = Literal["time", "size"]
# The units in which a `track_` benchmark reports a measure, each in seconds or in bytes.
_UNITS: dict[Quantity, dict[str, float]] = {
    "time": {
        "ns|nsecs?|nanoseconds?": 1e-9,
        "[uµμ]s|[uµμ]secs?|microseconds?": 1e-6,
        "ms|msecs?|milliseconds?": 1e-3,
        "s|secs?|seconds?": 1,
        "mins?|minutes?": 60,
        "h|hours?": 3600,
    },
    "size": {
        "b|bytes?": 1,
        "kb|kbytes?|kilobytes?": 1e3,
        "mb|mbytes?|megabytes?": 1e6,
        "gb|gbytes?|gigabytes?": 1e9,
        "kib|kibibytes?": 2**10,
        "mib|mebibytes?": 2**20,
        "gib|gibibytes?": 2**30,
    },
}


# A control never calls the library, and shows the machine's drift. A count explains a step, and
# raises no alarm, since time can go the other way. Any value of a check above 0 is a fault.
Tag = Literal["control", "count", "check"]
FindingKind = Literal[
    "failure", "wrong", "changed", "fix", "slower", "faster", "more memory", "less memory"
]


@dataclass(frozen=True)
class Selection:
    """The benchmarks that match one of these patterns, or have one of these units."""

    __pydantic_config__ = {"extra": "forbid"}
    names: tuple[str, ...] = ()
    units: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cause:
    """Why a commit did what it did to some cases, as a maintainer has worked it out."""

    __pydantic_config__ = {"extra": "forbid"}
    commit: str  # the start of its hash
    kind: FindingKind
    cases: str  # a regular expression
    text: str


@dataclass(frozen=True)
class Allowance:
    """How much the cases whose names match may change."""

    __pydantic_config__ = {"extra": "forbid"}
    pattern: str  # a regular expression
    tolerance: float | None = None  # for floats, as a share
    threshold: str | float | None = None  # for time, as --threshold takes it


@dataclass(frozen=True)
class Extras:
    """What any suite may declare beyond asv's own attributes."""

    __pydantic_config__ = {"extra": "forbid"}
    tags: dict[Tag, Selection] = field(default_factory=dict)
    oracle: dict[str, str] = field(default_factory=dict)  # variables that give the right output
    small: dict[str, str] = field(default_factory=dict)  # variables that give the smallest data
    computed_in: Literal["", "float16", "float32"] = ""  # whose rounding wider floats may carry
    counts_from: dict[str, str] = field(default_factory=dict)  # for re.sub, on a case's name
    cases: tuple[Allowance, ...] = ()  # where several match, the later has the say
    headline: str = ""  # matches the cases that stand for real use, which an answer names
    causes: tuple[Cause, ...] = field(default=(), repr=False)  # no key of a cache holds them

    def tags_of(self, benchmark: str, unit: str) -> frozenset[Tag]:
        """Return the tags that the suite gives a benchmark, by its name or by its unit."""
        return frozenset(
            tag
            for tag, chosen in self.tags.items()
            if unit in chosen.units or any(re.search(name, benchmark) for name in chosen.names)
        )

    def allowed_for(self, name: str) -> tuple[float, float | None]:
        """Return a case's tolerance, and its threshold if it has one of its own."""
        tolerance, threshold = 0.0, None
        for one in (one for one in self.cases if re.search(one.pattern, name)):
            tolerance = tolerance if one.tolerance is None else one.tolerance
            threshold = threshold if one.threshold is None else share(str(one.threshold))
        return tolerance, threshold

    def counted_as(self, name: str) -> str:
        """Return the name of the case whose counts stand for this one's."""
        names = (re.sub(old, new, name) for old, new in self.counts_from.items())
        return next((other for other in names if other != name), name)


@dataclass(frozen=True, order=True)
class Case:
    """A benchmark with one set of parameters, under one set of environment variables."""

    benchmark: str  # module.Class.method
    params: tuple[str, ...] = ()  # as Python writes them
    param_names: tuple[str, ...] = ()
    version: str = ""
    unit: str = ""
    # Or "time", "memory" or "peakmemory", as asv has it, or else "scenario" or "loader". A
    # "test" has its calls timed, a "benchmark test" says what to time, and an "opaque test", such
    # as a doctest, only passes or fails.
    type: str = "track"
    variant: str = ""  # what tells its variables from the other combinations of asv's matrix
    variables: Variables = field(default=(), compare=False)
    tags: frozenset[Tag] = field(default=frozenset(), compare=False)
    # These say how to open it, and are known only where it was just listed.
    module: str = field(default="", compare=False)
    position: tuple[int, int] = field(default=(0, 1), compare=False)  # of how many combinations
    timeout: float | None = field(default=None, compare=False)
    setup_cache: str | None = field(default=None, compare=False)  # alike where they share one
    tolerance: float = field(default=0, compare=False)  # for its floats, as a share
    threshold: float | None = field(default=None, compare=False)  # for its time, if not the run's
    is_headline: bool = field(default=False, compare=False)

    @classmethod
    def listed(cls, entry: Mapping[str, Any], params: tuple[str, ...], extras: Extras) -> "Case":
        """Make a case from its benchmark's entry in asv's list, and its parameters."""
        name, unit = entry["name"], str(entry["unit"])
        tolerance, threshold = extras.allowed_for(name + brackets(params))
        return cls(
            name,
            params,
            param_names=tuple(entry.get("param_names", ())),
            version=entry["version"],
            unit=unit,
            type=entry["type"],
            tags=extras.tags_of(name, unit),
            tolerance=tolerance,
            threshold=threshold,
            is_headline=bool(
                extras.headline and re.search(extras.headline, name + brackets(params))
            ),
        )

    @property
    def timed(self) -> bool:
        return self.type in ("time", "loader", "test", "benchmark test")

    @property
    def is_test(self) -> bool:
        """Whether pytest runs it. Its `benchmark` is then pytest's id, and its `module` a file."""
        return self.type in ("test", "benchmark test", "opaque test")

    @property
    def quantity(self) -> Quantity | None:
        """What a `track_` benchmark measures, if its unit is a time or a size."""
        found = measured_in(self.unit) if self.type == "track" else None
        return found[0] if found else None

    @property
    def is_measure(self) -> bool:
        """Whether its value is a time or a size, where lower is better, and so is not output."""
        return self.quantity is not None

    @property
    def is_scenario(self) -> bool:
        """Whether it is a set of checks of output, which only the gate runs."""
        return self.type == "scenario"

    @property
    def is_loader(self) -> bool:
        """Whether it is a user's loader, which is compared and timed by whole epochs."""
        return self.type == "loader"

    @property
    def uses_resources(self) -> bool:
        """Whether its work and memory are of interest, and not only its value."""
        return self.type in ("time", "loader", "memory", "peakmemory")

    @property
    def name(self) -> str:
        return f"{self.plain_name} [{self.variant}]" if self.variant else self.plain_name

    @property
    def plain_name(self) -> str:
        """The name that asv gives it, which is the same under all variables."""
        return self.benchmark + brackets(self.params)

    @property
    def group(self) -> str:
        """The benchmark's module and class, or the test's file."""
        return self.module if self.is_test else self.benchmark.rpartition(".")[0]

    @property
    def name_in_notes(self) -> str:
        """Its name without the method, as it stands in a suite's notes."""
        return self.group + brackets(self.params)

    @property
    def label(self) -> str:
        """Its parameters' values, without quotes."""
        return ", ".join(value.strip("'") for value in self.params)

    @property
    def settings(self) -> dict[str, str]:
        """Its parameters by name, without quotes."""
        values = (value.strip("'") for value in self.params)
        return dict(zip(self.param_names, values, strict=False))

    @property
    def named_label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())

    @property
    def is_control(self) -> bool:
        return "control" in self.tags

    @property
    def is_count(self) -> bool:
        return "count" in self.tags

    @property
    def is_check(self) -> bool:
        return "check" in self.tags

    @property
    def revision(self) -> int:
        """The benchmark's revision: N for a version that starts with "rN-", and otherwise 1."""
        return int(later[1]) if (later := re.match(r"r(\d+)-", self.version)) else 1


def measured_in(unit: str) -> tuple[Quantity, float] | None:
    """Return the quantity that a unit stands for, and the unit's size in seconds or bytes.

    "ms/row" is a time. A rate such as "MB/s" gives None, since there more is better.
    """
    amount, *others = re.split(r"/|\bper\b", unit.lower())
    if any(map(measured_in, others)):
        return None
    for quantity, units in _UNITS.items():
        for spellings, size in units.items():
            if re.fullmatch(spellings, amount.strip()):
                return quantity, size
    return None


def variant_of(variables: Mapping[str, str], among: Sequence[Mapping[str, str]]) -> str:
    """Name one combination of variables by those that are not the same in all combinations."""
    names = sorted({name for other in among for name in other})
    return ", ".join(
        f"{name}={variables[name]}" if name in variables else f"{name} unset"
        for name in names
        if len({other.get(name) for other in among}) > 1
    )


def brackets(params: Sequence[str]) -> str:
    """Write parameters as asv does after a benchmark's name."""
    return f"({', '.join(params)})" if params else ""


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Tell whether any of the regular expressions is found in a name, or is that whole name.

    With none, all names match.
    """
    return not patterns or any(one == name or re.search(one, name) for one in patterns)


def may_match(start: str, patterns: Sequence[str]) -> bool:
    """Tell whether a name with this start could match. Only a pattern such as ^io rules one out."""
    for pattern in patterns:
        # The plain letters after ^, but for a last one that may be left out or repeated.
        anchored = re.match(r"\^((?:(?:\w|\\\.)(?![?*{]))*)", pattern)
        literal = anchored[1].replace("\\", "") if anchored and "|" not in pattern else ""
        if start.startswith(literal) or literal.startswith(start):
            return True
    return not patterns


def check_patterns(patterns: Sequence[str]) -> None:
    """Refuse a pattern that is no usable regular expression."""
    for pattern in patterns:
        if len(pattern) > LONGEST_PATTERN:
            raise UserError(f"a pattern is over {LONGEST_PATTERN:,} characters. Give several.")
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise UserError(
                f"{pattern!r:.200} is not a regular expression ({error}). Put \\ before ( and )."
            ) from None
