"""What all pages share: the steps, each case's level, addresses, and the evidence in words."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from harness.units import duration, times
from loaderbench import markup
from loaderbench.cases import Case
from loaderbench.history import steps
from loaderbench.history.rows import Setup
from loaderbench.history.series import History, numbers

View = dict[str, Any]
_COUNTS = {"allocated": "bytes allocated", "read": "bytes read", "calls": "calls"}
_BYTES = (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")


@dataclass
class Site:
    folder: Path
    history: History
    about: View  # of the library

    @cached_property
    def changes(self) -> dict[Case, list[steps.Change]]:
        return steps.changes(self.history)

    @cached_property
    def steps(self) -> list[steps.Change]:
        return steps.among(self.changes)

    @cached_property
    def cases(self) -> dict[str, Case]:
        return {case.name: case for case in self.history.merged}

    @cached_property
    def measured(self) -> list[int]:
        return sorted({place for series in self.history.merged.values() for place in series})

    @cached_property
    def levels(self) -> dict[Case, dict[Setup, dict[int, float]]]:
        """Of each timed case. The machine that measured it last comes last."""
        return {
            case: {
                setup: steps.level(self.changes.get(case, ()), numbers(series))
                for setup, series in machines.items()
                if numbers(series)
            }
            for case, machines in self.history.machines.items()
            if case.timed
        }

    def now(self, name: str, setup: Setup | None = None) -> float | None:
        """A case's level or else its value, if it worked when it was last tried."""
        if not (case := self.cases.get(name)):
            return None
        setup = setup or self.newest(case)
        series = self.history.machines[case].get(setup)
        if not series or series[last := max(series)].outcome != "ok":
            return None
        return self.levels.get(case, {}).get(setup, {}).get(last, series[last].value)

    def newest(self, case: Case) -> Setup:
        """The machine that has the case's newest commit."""
        machines = self.history.machines[case]
        return max(reversed(machines), key=lambda setup: max(machines[setup]))

    def command(self, case: Case, base: int | None, head: int) -> str:
        """The one that shows what happened at `head`."""
        new = self._short(head)
        if base is None:
            return f"asv run '{new}^!' --show-stderr {bench(case)}"
        option = "--threshold 10%" if case.timed else "--no-timing"
        return f"loaderbench compare {self._short(base)} {new} {bench(case)} {option}"

    def _short(self, place: int) -> str:
        return re.sub(r"\W", "", self.history.commits[place].hash[:8])

    def write(self, name: str, template: str, /, **values: object) -> None:
        shared = {
            **{each.__name__: each for each in (address, amount, factor, why, basis, when)},
            **{"site": self, "history": self.history, "root": "../" * name.count("/")},
        }
        text = markup.page(Path(__file__).with_name(template), **self.about, **shared, **values)
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text, encoding="utf-8", errors="replace")


def page_of(benchmark: str) -> str:
    return f"benchmarks/{_slug(benchmark)}.html"


def address(case: Case) -> str:
    return f"{page_of(case.benchmark)}#{_slug(case.label) or 'case'}"


def _slug(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text, flags=re.ASCII)


def bench(case: Case) -> str:
    """The option that selects a case. In the quotes there is nothing that a shell would expand."""
    plain = re.sub(r"[^\w .,'()-]", ".", case.name).replace("(", r"\(").replace(")", r"\)")
    return f'--bench "{plain}"'


def when(seconds: float, form: str = "%F") -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime(form)


def amount(value: float, unit: str = "") -> str:
    """Three digits, in a unit that suits them."""
    if unit == "seconds":
        return duration(value)
    if unit == "bytes":
        value = float(f"{value:.3g}")
        scale, name = next((step for step in _BYTES if value >= step[0]), _BYTES[-1])
        return f"{value / scale:.4g} {name}"
    if unit.startswith("times") and value:
        return times(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def factor(ratio: float) -> str:
    return f"{times(max(ratio, 1 / ratio))} {'slower' if ratio > 1 else 'faster'}"


def basis(change: steps.Change) -> str:
    """The evidence on which a case is level."""
    if change.is_unreached:
        return "The change does not reach this case, so any jump in the stored times is noise"
    if change.is_timed:
        return "A paired comparison found no step"
    if not change.evidence:
        return "Not checked yet, but the stored times do not stay shifted"
    same = "The output and the counts are" if change.counts else "It has no counts. The output is"
    return f"{same} the same, and the stored times do not stay shifted"


def why(step: steps.Change) -> list[str]:
    """Sentences on what is known of a step, and where it was measured."""
    said = []
    if step.counts:
        moves = ", ".join(
            f"{_COUNTS.get(key, key)} "
            + " → ".join(amount(count, "" if key == "calls" else "bytes") for count in pair)
            for key, pair in step.moved.items()
        )
        whose = "In a call" if step.counts is step.evidence else "With no workers or threads"
        said.append(f"{whose}: {moves or 'the same counts'} (on {step.counts.machine}).")
    if any(each and each.output_changed for each in (step.evidence, step.paired)):
        said.append("Its output changed too.")
    if step.shift and not step.confirmed:
        said.append(f"The stored times stay {factor(step.shift)}.")
    if step.paired:
        # The interval reads in the same direction as the factor.
        ends = sorted(end ** math.copysign(1, step.ratio - 1) for end in _ends(step))
        interval = " (interval {:.3g} to {:.3g})".format(*ends) if ends else ""
        result = factor(step.ratio) + interval + ("" if step.confirmed else ", inconclusive")
        said.append(f"Paired timing on {step.paired.machine}: {result}.")
    else:
        said.append("It has had no paired timing yet.")
    return said


def _ends(step: steps.Change) -> list[float]:
    return [step.low, step.high] if step.low and step.high else []


def runs(places: Iterable[int], state: Callable[[int], object]) -> list[View]:
    """The stretches of neighbouring places that have one state."""
    return [{"state": key, "places": list(run)} for key, run in groupby(places, state)]
