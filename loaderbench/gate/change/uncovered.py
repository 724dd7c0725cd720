"""The parts of a change that none of some cases ran."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from loaderbench.gate.change import Change, Part, source
from loaderbench.gate.change.source import TOP, Statement
from loaderbench.gate.instruments.reach import Trace


def uncovered(
    change: Change, on_base: Sequence[Trace], on_head: Sequence[Trace]
) -> Iterator[tuple[str, str]]:
    """Yield each changed place that none of the traces covers, with the words after "no case"."""
    reached = set[Part]().union(*(change.reached(trace) for trace in on_base if not trace.blind))
    ran_before = set[Part]().union(*(change.ran(change.base, trace) for trace in on_base))
    ran = set[Part]().union(*(change.ran(change.head, trace) for trace in on_head))
    parts = set(change.parts)
    for file in sorted(filter(change.is_the_librarys, change.files)):
        if code := change.code(change.head, file):
            parts |= {(file, name) for name in code}
        elif (file, TOP) not in reached and _may_matter(change, file):
            yield file, "uses this file"
    for part in sorted(part for part in parts if change.is_the_librarys(part[0])):
        file, name = part
        old, new = change.part(change.base, part), change.part(change.head, part)
        if not new:
            if part not in reached and part not in ran_before:
                yield f"{file}, {name}", "ran this function, which is gone"
        elif part not in ran:
            if name or old or len(change.code(change.head, file)) == 1:
                yield f"{file}:{new.line}", f"runs {name or 'this module'}"
        elif not new.compiled:
            removed, added = change.edits(part)
            if missed := _missed(added, file, on_head):
                which = "this changed line" if len(missed) == 1 else "these changed lines"
                yield f"{file}:{','.join(missed)}", f"runs {which} of {name or file}"
            elif missed := _missed(removed, file, on_base):
                which = "this line" if len(missed) == 1 else "these lines"
                yield f"{file}:{','.join(missed)} of the base", f"ran {which} of {name or file}"
            for line, constant in _constants(added) if name == TOP else ():
                if (users := change.users(constant)) and users.isdisjoint(ran):
                    yield f"{file}:{line}", f"runs the code that uses {constant}"


def _missed(statements: Sequence[Statement], file: str, traces: Sequence[Trace]) -> list[str]:
    """Return the first line of each of these statements that none of the traces ran."""
    functions = (lines for trace in traces for lines in trace.lines.get(file, {}).values())
    ran = set[int]().union(*functions)
    return [*map(str, sorted({one.lines[0] for one in statements if ran.isdisjoint(one.lines)}))]


def _constants(statements: Sequence[Statement]) -> Iterator[tuple[int, str]]:
    """Yield the line and the name of each plain assignment among these statements.

    It runs on every import, which shows nothing of its value.
    """
    for statement in statements:
        match statement.node:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield statement.lines[0], name


def _may_matter(change: Change, file: str) -> bool:
    """Tell whether a changed file may affect the library.

    A new one that no code names, such as a note or a checkpoint, does not.
    """
    if change.is_compiled_into_a_binary(file):
        return False
    if file in change.base.files or PurePath(file).suffix in (".py", ".so"):
        return True
    stem = source.words(PurePath(file).name.lstrip(".").partition(".")[0])
    code = (content for name, content in change.head.files.items() if name.endswith(".py"))
    is_in_a_package = str(PurePath(file).with_name("__init__.py")) in change.head.files
    return is_in_a_package or any(all(word.encode() in text for word in stem) for text in code)
