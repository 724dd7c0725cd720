"""The plan of a change: its probes, what each says of a case, and which must fire to cover it."""

import pickle
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from loaderbench.folders import digest
from loaderbench.gate.observer import BLIND

# How far a change reaches a case. One that only "loads" changed code has its output compared. One
# that "runs" it is also timed, and its memory is measured.
Extent = Literal["", "loads", "runs"]
BASE, HEAD = 0, 1


class Place(NamedTuple):
    """A function of the head."""

    file: str
    name: str
    first: int  # line
    last: int


class Probe(NamedTuple):
    """What the firing of one probe says."""

    extent: Extent
    function: Place | None = None  # in which a slowdown from this change would show


@dataclass(frozen=True)
class Need:
    """A piece of the change, which is covered if any one of its probes has fired."""

    file: str
    line: int  # 0 for the whole file
    words: str  # that follow "no case". Needs of one file with the same words are named together
    probes: frozenset[int]
    side: int = HEAD
    in_a_call: bool = True  # whose output was compared. If not, anywhere in a compared case will do
    part_of: "Need | None" = None  # which is named in its place, if that is not covered either


@dataclass
class Plan:
    """All that a comparison needs to know of a change before it runs a case."""

    probes: list[Probe] = field(default_factory=lambda: [Probe("runs")])  # the first is BLIND
    needs: list[Need] = field(default_factory=list)
    everywhere: Extent = ""  # how far it reaches a case in which no probe fires
    # For each side: the pickled tree of each file with probes, and the probes that fire when a file
    # or a folder is opened. On the head, a benchmark fires a probe by using one of `names`.
    trees: tuple[dict[str, bytes], dict[str, bytes]] = field(default_factory=lambda: ({}, {}))
    files: tuple[dict[str, list[int]], dict[str, list[int]]] = field(
        default_factory=lambda: ({}, {})
    )
    names: dict[str, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        """Tell whether the change can reach any case."""
        return bool(self.everywhere or self.probes[BLIND + 1 :])

    def extent(self, fired: Collection[int]) -> Extent:
        """Return how far the change reaches a case in which these probes have fired."""
        extents: set[Extent] = {self.everywhere, *(self.probes[one].extent for one in fired)}
        return "runs" if "runs" in extents else "loads" if "loads" in extents else ""

    def functions(self, fired: Collection[int]) -> set[Place]:
        """Return the functions in which these probes lie."""
        probes = (self.probes[one] for one in fired)
        return {one.function for one in probes if one.function and one.extent == "runs"}

    def write(self, side: int, folder: Path) -> str:
        """Write one side's probes into a file for the observer, and return its path.

        Its name is a hash of its content. A side with no probes gets "".
        """
        content: dict[str, Any] = {"trees": self.trees[side], "files": self.files[side]}
        if not any(content.values()):
            return ""
        content |= {"count": len(self.probes), "names": self.names if side == HEAD else {}}
        content["reaching"] = [number for number, one in enumerate(self.probes) if one.extent]
        content["loading"] = [n for n, one in enumerate(self.probes) if one.extent == "loads"]
        data = (probes for name, probes in self.files[side].items() if not name.endswith(".py"))
        content["data"] = sorted({probe for probes in data for probe in probes})
        file = folder / digest(content, self.probes)
        file.write_bytes(pickle.dumps(content))
        return str(file)

    def uncovered(self, in_calls: Collection[int], anywhere: Collection[int]) -> Iterator[str]:
        """Word each piece of the change that none of these probes covers."""

        def is_missed(need: Need) -> bool:
            return need.probes.isdisjoint(in_calls if need.in_a_call else anywhere)

        lines: dict[tuple[str, str, int], set[int]] = defaultdict(set)
        for need in filter(is_missed, self.needs):
            if not (need.part_of and is_missed(need.part_of)):
                lines[need.file, need.words, need.side].add(need.line)
        for (file, words, side), numbers in lines.items():
            place = f"{file}:{','.join(map(str, sorted(numbers)))}".removesuffix(":0")
            if len(numbers) > 1:
                words = words.replace("this changed line", "these changed lines")
                words = words.replace("this line", "these lines")
            yield f"{place}{' of the base' if side == BASE else ''}: no case {words}"
