"""What differs between two checkouts. `planner.py` turns that into probes."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from functools import cached_property, lru_cache
from pathlib import Path, PurePath

from loaderbench.gate.change import paths, source
from loaderbench.gate.sides import Side
from loaderbench.gate.sides.build import COMPILED_SOURCES
from loaderbench.gate.suites.parsing import parse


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
    """The files and the packages that differ between two checkouts."""

    def __init__(self, base: Checkout, head: Checkout) -> None:
        self.base, self.head = base, head
        self.packages = set(base.side.upgrades) ^ set(head.side.upgrades)
        every = base.files.keys() | head.files.keys()
        differing = (one for one in every if base.files.get(one) != head.files.get(one))
        self.files = sorted(file for file in differing if not paths.is_prose(file))

    def mentioning(self, name: str) -> list[str]:
        """Return the Python files of the head's library that hold this word, or import all."""
        word = re.compile(rb"\b%s\b|import \*" % re.escape(name.encode()))
        return [file for file in self._library if word.search(self.head.files[file])]

    @cached_property
    def _library(self) -> list[str]:
        python = (file for file in self.head.files if file.endswith(".py"))
        return sorted(filter(paths.is_the_librarys, python))

    def is_a_binary(self, file: str) -> bool:
        return ".so" in PurePath(file).suffixes

    def may_matter(self, file: str) -> bool:
        """Tell whether a changed file that is no valid Python may affect the library.

        A new one that no code names, such as a note or a checkpoint, does not. Nor does the source
        of a binary that has changed with it, since that binary stands for it.
        """
        path = PurePath(file)
        is_a_source = path.suffix in COMPILED_SOURCES and any(map(self.is_a_binary, self.files))
        if is_a_source or not paths.is_the_librarys(file):
            return False
        if file in self.base.files or path.suffix in (".py", ".so"):
            return True
        stem = source.words(path.name.lstrip(".").partition(".")[0])
        code = (content for name, content in self.head.files.items() if name.endswith(".py"))
        is_in_a_package = any(f"{one}/__init__.py" in self.head.files for one in path.parents)
        return is_in_a_package or any(all(word.encode() in text for word in stem) for text in code)


def packages_imported_by(checkout: Checkout, files: Iterable[str]) -> set[str]:
    """Return the packages that these files import, also inside their functions."""
    contents = filter(None, map(checkout.files.get, files))
    return set[str]().union(*map(_packages_in, contents))


@lru_cache(4096)
def _packages_in(content: bytes) -> set[str]:
    tree = parse(content)
    return source.packages(tree) if tree else set()
