"""What differs between two checkouts, which cases that reaches, and what no case covers.

If everything that a case ran on the base is the same on head, it runs the same there. So the base's
trace is enough. When in doubt, a case is reached.
"""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from loaderbench.gate import source
from loaderbench.gate.source import TOP, Part
from loaderbench.gate.worker.messages import Trace

Place = tuple[str, str]  # a file, and a part of it
LOOKS_UP = {"globals", "getmembers", "vars", "dir"}  # these find a function without naming it


class Checkout:
    """The files that the library can see: its package, and what that names beside it.

    With no `package` it is a user's repository, all of whose files count.
    """

    def __init__(self, folder: Path, package: str) -> None:
        self.folder, self.package = folder, package
        self.files: dict[str, bytes] = {}
        trees, named, patterns = dict[str, Any](), {package}, set[str]()
        unseen = {path.name for path in folder.iterdir()} if package else set()
        for name, content in () if package else _own_files(folder):
            self.files[name] = content
            if name.endswith(".py") and (tree := source.parse(content)):
                source.drop_docstrings(trees.setdefault(name, tree))
        while found := {top for top in unseen if _is_named(top, named, patterns)}:
            unseen -= found
            for path in (path for top in found for path in _walk(folder / top)):
                if path.is_symlink():
                    named |= source.words(os.readlink(path))
                if not path.is_file():
                    continue
                name = path.relative_to(folder).as_posix()
                self.files[name] = content = path.read_bytes()
                if path.suffix == ".py" and (tree := source.parse(content)):
                    trees[name] = tree
                    source.drop_docstrings(tree)
                    named |= source.words(" ".join(source.strings(tree) | source.imported(tree)))
                    named |= source.modules(tree)
                    patterns |= {text for text in source.strings(tree) if "*" in text}
                elif path.suffix not in (".md", ".rst"):
                    named |= source.words(content.decode(errors="ignore"))
        used = set[str]().union(*map(source.identifiers, trees.values()))
        if used & source.READS_DOCSTRINGS:
            trees = {name: source.parse(self.files[name]) or tree for name, tree in trees.items()}
        self.imports = {name: source.imported(tree) for name, tree in trees.items()}
        # Before Python 3.11, a tracer cannot tell which class a method is of.
        whole = bool(used & source.READS_CODE) or sys.version_info < (3, 11)
        self.code = {name: source.split(tree, whole) for name, tree in trees.items()}

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()

    @cached_property
    def parts(self) -> dict[Place, Part]:
        return {(f, name): part for f, parts in self.code.items() for name, part in parts.items()}

    def ran(self, trace: Trace) -> set[Place]:
        """The parts that a tracer saw, and the functions that those name: they may be compiled."""
        places = {(file, TOP) for file in trace.lines}
        for file, functions in trace.lines.items():
            places |= {(file, function.partition(".<locals>")[0]) for function in functions}
        while True:
            names = self.names(places)
            more = {
                (file, name)
                for (file, name), part in self.parts.items()
                if (part.free or part.compiled) and name.rpartition(".")[2] in names
            }
            if more <= places:
                return places
            places |= more

    def names(self, places: Iterable[Place]) -> set[str]:
        return set[str]().union(*(self.parts[at].names for at in places if at in self.parts))


def _own_files(folder: Path) -> Iterator[tuple[str, bytes]]:
    """A link stands for what is as in the working tree, which may be a great deal of data."""
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            name = path.relative_to(folder).as_posix()
            if path.is_symlink():
                yield name, b"\0" + os.fsencode(os.readlink(path))
            elif path.is_file():
                yield name, path.read_bytes()


def _walk(top: Path) -> list[Path]:
    """Also below a link to a folder, whose files the library knows by the link's name."""
    found = [top, *top.rglob("*")]
    return found + [path for link in found if link.is_symlink() for path in link.rglob("*")]


def _is_named(name: str, words: set[str], patterns: set[str]) -> bool:
    stem = source.words(name.lstrip(".").partition(".")[0])
    steps = (step for pattern in patterns for step in pattern.split("/"))
    return stem <= words or any(fnmatch(name, step) for step in steps if "*." in step)


class Change:
    def __init__(self, base: Checkout, head: Checkout) -> None:
        self.base, self.head = base, head
        code = base.code.keys() & head.code.keys()
        # Data, and code that is new, gone or broken. Only the whole file can be compared.
        self.files = {
            name
            for name in (base.files.keys() | head.files.keys()) - code
            if base.files.get(name) != head.files.get(name)
        }
        self.parts = {
            place
            for place in base.parts.keys() | head.parts.keys()
            if place[0] in code and _text(base, place) != _text(head, place)
        }

    def __bool__(self) -> bool:
        return bool(self.files or self.parts)

    def reached(self, trace: Trace) -> set[Place]:
        """What a case meets of the change, from its trace on the base."""
        every = self.parts | {(file, TOP) for file in self.files}
        if trace.blind:
            return every
        ran = self.base.ran(trace)
        names = self.base.names(ran)
        names = names.union(*(self.base.imports.get(file, ()) for file in trace.lines))

        def meets(file: str, name: str) -> bool:
            if (file, name) in ran or any(PurePath(file).is_relative_to(at) for at in opened):
                return True
            if file in self.files:  # native code opens files unseen, and one may test for a file
                return self._is_named(file, names)
            on_one_side = (file, name) not in self.base.parts.keys() & self.head.parts.keys()
            return on_one_side and (name in names or bool(names & LOOKS_UP))

        opened = [name or "." for name in trace.files]
        return {place for place in every if meets(*place)}

    def _is_named(self, file: str, names: set[str]) -> bool:
        *folders, name = PurePath(file).parts
        if name == "__init__.py":
            return True
        steps = [step for step in (*folders, name) if step != self.base.package]
        return any(_is_named(step, names, set()) for step in steps)

    def not_covered(self, on_base: Sequence[Trace], on_head: Sequence[Trace]) -> Iterator[str]:
        """The changes that none of the checked cases ran, a sentence for each."""
        reached = set[Place]().union(*(self.reached(t) for t in on_base if not t.blind))
        ran = set[Place]().union(*map(self.head.ran, on_head))
        lines: dict[str, set[int]] = {}
        for file, functions in (item for trace in on_head for item in trace.lines.items()):
            lines.setdefault(file, set()).update(*functions.values())
        for file in sorted(self.files - self.head.code.keys()):
            if (file, TOP) not in reached:
                yield f"{file}: no case uses this file"
        new = {place for place in self.head.parts if place[0] in self.files}
        for file, name in sorted(self.parts | new):
            if not (part := self.head.parts.get((file, name))):
                if (file, name) not in reached:
                    yield f"{file}: {name} is gone, and no case ran it"
            elif (file, name) not in ran:
                if name or file in self.base.code or len(self.head.code[file]) == 1:
                    yield f"{file}:{part.line}: no case runs {name or 'this module'}"
            elif missed := self._missed(file, name, lines.get(file, set())):
                which = "this changed line" if len(missed) == 1 else "these changed lines"
                yield f"{file}:{','.join(map(str, missed))}: no case runs {which} of {name or file}"

    def _missed(self, file: str, name: str, ran: set[int]) -> list[int]:
        part, old = self.head.parts[file, name], self.base.parts.get((file, name), Part())
        if part.compiled:
            return []
        new = Counter(text for text, _ in part.statements)
        new.subtract(text for text, _ in old.statements)
        return sorted(
            {at[0] for text, at in part.statements if new[text] > 0 and ran.isdisjoint(at)}
        )


def _text(checkout: Checkout, place: Place) -> str | None:
    return checkout.parts[place].text if place in checkout.parts else None
