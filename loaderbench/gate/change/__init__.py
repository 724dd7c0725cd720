"""What differs between two checkouts, and which cases that reaches.

If everything that a case ran on the base is the same on head, it runs the same there. So the base's
trace is enough. When in doubt, a case is reached.
"""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from fnmatch import fnmatch
from functools import cached_property, lru_cache, partial
from itertools import chain
from pathlib import Path, PurePath

from loaderbench.gate.change import source
from loaderbench.gate.change.source import TOP, Code, Statement
from loaderbench.gate.instruments.reach import Trace
from loaderbench.gate.sides import Side
from loaderbench.gate.sides.build import COMPILED_SOURCES
from loaderbench.gate.suites.parsing import parse

Part = tuple[str, str]  # a file, and a function's qualified name or TOP
LOOKS_UP = {"globals", "getmembers", "vars", "dir"}  # these find a function without naming it
_PAGES = ".md", ".rst", ".ipynb"
_READS_DOCSTRINGS = re.compile(rb"\b(__doc__|getdoc)\b")
# No benchmark is expected to cover these, so it is not worth saying that none does.
_NOT_THE_LIBRARY = re.compile(
    r"(^|/)(tests?|docs?|examples?|\.[^/]+)(/|$)|\.(md|rst|ipynb)$"
    r"|^(AUTHORS|CHANGE(LOG|S)|CITATION|COPYING|LICEN[CS]E|NOTICE|README)[^/]*$"
)

# One run makes several changes of the same sides, and most files are the same on all.
_split = lru_cache(4096)(source.split)


class Checkout:
    """The files of a side that its code can see."""

    def __init__(self, side: Side) -> None:
        self.side = side
        if side.only_package:
            self.files = _named_files(side.folder, side.only_package)
        else:
            self.files = dict(_all_files(side.folder))

    @cached_property
    def digest(self) -> str:
        """A hash of all its files and packages."""
        content = sorted(self.files.items()), self.side.upgrades
        return hashlib.sha256(repr(content).encode()).hexdigest()


def _all_files(folder: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the path and content of each file under a folder.

    A link stands for itself and is not followed, since it may lead to a great deal of data.
    """
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.endswith(("__pycache__", ".dist-info"))]
        for path in (Path(parent, name) for name in folders + files):
            name = path.relative_to(folder).as_posix()
            if path.is_symlink():
                yield name, b"\0" + os.fsencode(os.readlink(path))
            elif path.is_file():
                yield name, path.read_bytes()


def _named_files(folder: Path, package: str) -> dict[str, bytes]:
    """Return the content of the package's files, and of those beside it that they name.

    A file that is named may name further ones.
    """
    files: dict[str, bytes] = {}
    named, patterns = {package}, set[str]()
    unseen = {path.name for path in folder.iterdir()}
    while found := {top for top in unseen if _is_named(top, named, patterns)}:
        unseen -= found
        for path in (path for top in found for path in _walk(folder / top)):
            if path.is_symlink():
                named |= source.words(os.readlink(path))
            if not path.is_file() or "__pycache__" in path.parts:
                continue
            files[path.relative_to(folder).as_posix()] = content = path.read_bytes()
            names, globs = _named_in(content, path.suffix)
            named |= names
            patterns |= globs
    return files


@lru_cache(1024)
def _named_in(content: bytes, suffix: str) -> tuple[set[str], set[str]]:
    """Return the words by which a file may name another, and its patterns for files."""
    if suffix == ".py" and (tree := parse(content)):
        source.drop_docstrings(tree)
        strings = source.strings(tree)
        names = source.words(" ".join(strings | source.imported(tree))) | source.modules(tree)
        return names, {text for text in strings if "*" in text}
    text = "" if suffix in (".md", ".rst") else content.decode(errors="ignore")
    return source.words(text), set()


def _walk(top: Path) -> list[Path]:
    """List a path and all below it, and also what lies below a link to a folder."""
    found = [top, *top.rglob("*")]
    return found + [path for link in found if link.is_symlink() for path in link.rglob("*")]


def _is_named(name: str, words: set[str], patterns: set[str]) -> bool:
    """Tell whether these words spell a file's name without its suffix, or a pattern fits it."""
    stem = source.words(name.lstrip(".").partition(".")[0])
    steps = (step for pattern in patterns for step in pattern.split("/"))
    return stem <= words or any(fnmatch(name, step) for step in steps if "*." in step)


class Change:
    """The files, functions and packages that differ between two checkouts.

    Files are parsed only when they differ, or when a case ran them.
    """

    def __init__(self, base: Checkout, head: Checkout) -> None:
        self.base, self.head = base, head
        python = (
            content
            for side in (base, head)
            for name, content in side.files.items()
            if name.endswith(".py") and not _NOT_THE_LIBRARY.search(name)
        )
        docstrings = any(map(_READS_DOCSTRINGS.search, python))
        # Before Python 3.11, a tracer cannot tell which class a method is of.
        whole = sys.version_info < (3, 11)
        self._split = partial(_split, docstrings=docstrings, whole=whole)
        # Data, and code that is new, gone or broken. Only the whole file can be compared.
        self.files: set[str] = set()
        self.parts: set[Part] = set()
        self.packages = set(base.side.upgrades) ^ set(head.side.upgrades)
        for file in base.files.keys() | head.files.keys():
            if base.files.get(file) == head.files.get(file):
                continue
            old, new = self.code(base, file), self.code(head, file)
            if not (old and new):
                self.files.add(file)
                continue
            for name in old.keys() | new.keys():
                if name not in old or name not in new or old[name].text != new[name].text:
                    self.parts.add((file, name))

    def __bool__(self) -> bool:
        return bool(self.files or self.parts or self.packages)

    def code(self, checkout: Checkout, file: str) -> dict[str, Code]:
        """Return a file's parts by name. It has none if it is absent or no valid Python."""
        content = checkout.files.get(file)
        return self._split(content) if content is not None and file.endswith(".py") else {}

    def part(self, checkout: Checkout, part: Part) -> Code | None:
        return self.code(checkout, part[0]).get(part[1])

    def edits(self, part: Part) -> tuple[list[Statement], list[Statement]]:
        """Return a part's statements that are gone, and those that are new. A moved one is both."""
        codes = self.part(self.base, part), self.part(self.head, part)
        before, after = (code.statements if code else [] for code in codes)
        old, new = ([statement.text for statement in side] for side in (before, after))
        removed, added = list[Statement](), list[Statement]()
        matcher = SequenceMatcher(None, old, new, autojunk=False)
        for kind, start, end, new_start, new_end in matcher.get_opcodes():
            if kind != "equal":
                removed += before[start:end]
                added += after[new_start:new_end]
        return removed, added

    def users(self, name: str) -> set[Part]:
        """Return the parts of head's library that read this name."""
        files = (
            file
            for file, content in self.head.files.items()
            if name.encode() in content and self.is_the_librarys(file)
        )
        return {
            (file, part)
            for file in files
            for part, code in self.code(self.head, file).items()
            if name in code.reads
        }

    def names_bound(self, file: str) -> set[str] | None:
        """Return the names that the edits outside a file's functions assign or import.

        It is None if the edits may do more than that.
        """
        old, new = self.part(self.base, (file, TOP)), self.part(self.head, (file, TOP))
        if not (old and new) or old.classes != new.classes:
            return None
        names: set[str] = set()
        for statement in chain(*self.edits((file, TOP))):
            if (bound := source.bound_by(statement.node)) is None:
                return None
            names |= bound
        for other, part in set[Part]().union(*map(self.users, names)):
            top = self.part(self.head, (other, TOP)) if part == TOP else None
            # What is computed from one of the names on import may show anywhere.
            if top and any(names & source.read_by(one.node) for one in top.statements):
                return None
        return names

    def _names(self, checkout: Checkout, parts: Iterable[Part]) -> set[str]:
        """Return all names that the code of these parts uses."""
        found = (self.part(checkout, part) for part in parts)
        return set[str]().union(*(code.names for code in found if code))

    def ran(self, checkout: Checkout, trace: Trace) -> set[Part]:
        """Return the parts that a case ran: those in its trace, and those that a compiler ran."""
        ran = {(file, TOP) for file in trace.lines}
        for file, functions in trace.lines.items():
            ran |= {_outermost(file, function) for function in functions}
        imported = {
            (file, name): code
            for file in trace.lines
            for name, code in self.code(checkout, file).items()
        }
        # numba reads every kernel as it is defined, but compiles only those that are called.
        read = {_outermost(*function) for function in trace.bodies} & imported.keys()
        compiled = {part for part in read if not imported[part].compiled}
        while True:
            called = self._names(checkout, ran | compiled)
            called_by_compiled = self._names(checkout, compiled)
            more = {
                (file, name)
                for (file, name), code in imported.items()
                if (code.compiled and name.rpartition(".")[2] in called)
                or name in called_by_compiled
            }
            if more <= compiled:
                return ran | compiled
            compiled |= more

    def reached(self, trace: Trace) -> set[Part]:
        """Return the changed parts that may affect a case, given its trace on the base."""
        every = self.parts | {(file, TOP) for file in self.files}
        if trace.blind:
            return every
        ran, opened = self.ran(self.base, trace), {name.rstrip("/") or "." for name in trace.files}
        names = self._names(self.base, ran)
        for file in trace.lines:
            names |= self.code(self.base, file).get(TOP, Code()).imports

        def meets(file: str, name: str) -> bool:
            """Tell whether the case ran, opened, named or inspected this changed part."""
            its_folders = map(str, PurePath(file).parents)
            if (file, name) in ran or not opened.isdisjoint([file, *its_folders]):
                return True
            if file in self.files:  # native code opens files unseen, and one may test for a file
                return self._is_named(file, names)
            old, new = self.part(self.base, (file, name)), self.part(self.head, (file, name))
            if not (old and new):
                is_inspected = (file, name) in trace.signatures
                return is_inspected or name in names or bool(names & LOOKS_UP)
            # A function's arguments and docstring can matter though its body never runs.
            is_named = name.rpartition(".")[2] in names or (file, name) in trace.signatures
            return is_named and old.interface != new.interface

        return {part for part in every if meets(*part)}

    def imports(self, checkout: Checkout, trace: Trace) -> set[str]:
        """Return the packages that a case used, or that the files which it ran import."""
        parts = (part for file in trace.lines for part in self.code(checkout, file).values())
        return {*trace.packages}.union(*(part.modules for part in parts))

    def _is_named(self, file: str, names: set[str]) -> bool:
        """Tell whether code with these names may refer to the file, or to one of its folders."""
        path, side = PurePath(file), self.base.side
        if path.name == "__init__.py":
            return True
        if path.suffix in _PAGES and path.suffix[1:] not in names:  # its stem may be any word
            return False
        if self.is_compiled_into_a_binary(file):  # which reaches the cases that load it
            return False
        everywhere = {side.only_package, *side.packages, "src"}
        return any(_is_named(step, names, set()) for step in path.parts if step not in everywhere)

    def is_compiled_into_a_binary(self, file: str) -> bool:
        """Tell whether the file is source for a compiler, and some binary has changed."""
        return PurePath(file).suffix in COMPILED_SOURCES and bool(self._binaries)

    @cached_property
    def _binaries(self) -> set[str]:
        return {file for file in self.files if ".so" in PurePath(file).suffixes}

    def is_the_librarys(self, file: str) -> bool:
        """Tell whether a file is the library's, and no test, example or document."""
        return bool(self.base.side.only_package) or not _NOT_THE_LIBRARY.search(file)


def _outermost(file: str, function: str) -> Part:
    """Return the part to which a function belongs. A nested one belongs to that around it."""
    return file, function.partition(".<locals>")[0]
