"""The cases of a suite whose matrix has several combinations of environment variables.

asv lists a benchmark once for all of them. So each entry in the stored list gains a key that
names its combinations as the gate does. With one combination or none, there is no such key.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from loaderbench.cases import Case, Extras, variant_of

KEY = "loaderbench_variants"
Combination = Mapping[str, str]


def listing_of_all(listings: Sequence[tuple[Combination, dict[str, Any]]]) -> dict[str, Any]:
    """Join the lists of benchmarks that asv gave under each combination of variables."""
    if len(listings) == 1:
        return listings[0][1]
    among, joined = [variables for variables, _ in listings], {}
    for variables, listing in listings:
        for name, entry in listing.items():
            if name == "version":
                joined[name] = entry
                continue
            known = joined.setdefault(name, entry | {KEY: {}})
            known[KEY][variant_of(variables, among)] = dict(variables)
            axes = zip(known["params"], entry["params"], strict=False)
            known["params"] = [list(dict.fromkeys([*one, *other])) for one, other in axes]
    return joined


def cases_of(entry: Mapping[str, Any], extras: Extras) -> Iterator[Case]:
    """Yield the cases of one entry in asv's list, for each variant and set of parameters."""
    for variant, variables in entry.get(KEY, {"": {}}).items():
        for params in product(*entry["params"]):
            case = Case.listed(entry, params, extras)
            yield replace(case, variant=variant, variables=tuple(sorted(variables.items())))


def variant_in(entry: Mapping[str, Any], variables: Combination) -> str | None:
    """Return the name of a benchmark's variant that has these variables.

    The name is empty if the benchmark has no variants, and None if the matrix no longer has this
    one.
    """
    if KEY not in entry:
        return ""
    return next((name for name, listed in entry[KEY].items() if listed == variables), None)


def named(name: str, variant: str) -> str:
    """Return the name that a case, or a note on one, has under a variant."""
    return Case(name, variant=variant).name
