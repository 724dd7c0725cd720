"""Working out the plan of a change: where its probes go, and which of them must fire.

Code in a function is probed where it was changed. A name that is bound on import, such as a
constant, shows nothing by being bound, so it is probed where it is read.
"""

import ast
import builtins
import pickle
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import PurePath
from typing import Literal, NamedTuple

from loaderbench.gate.change import Change, conditions, paths
from loaderbench.gate.change.plan import BASE, HEAD, Extent, Need, Place, Plan, Probe
from loaderbench.gate.change.probing import Probing
from loaderbench.gate.change.units import (
    Function,
    Load,
    Module,
    Unit,
    edits,
    links_of,
    loads_in,
    moved_bounds,
    name_of,
)

_TABLES = ast.Dict, ast.List, ast.Set, ast.Tuple, ast.keyword
_HOLD_STATEMENTS = (
    ast.If,
    ast.For,
    ast.While,
    ast.With,
    ast.Match,
    ast.ExceptHandler,
    ast.match_case,
)


class Binding(NamedTuple):
    """A name that a file binds on import, and how other code can get at it."""

    file: str
    name: str
    kind: Literal["global", "attribute"]


def plan_of(change: Change, ignored: Collection[str] = ()) -> Plan:
    """Return the plan of a change. No case is expected to use the `ignored` files."""
    return _Planner(change).plan(ignored)


class _Planner:
    def __init__(self, change: Change) -> None:
        self._change, self._plan = change, Plan()
        self._modules: dict[tuple[int, str], Module | None] = {}
        self._probings: dict[tuple[int, str], Probing] = {}
        self._numbers: dict[object, int] = {}

    def plan(self, ignored: Collection[str]) -> Plan:
        change, plan = self._change, self._plan
        for file in change.files:
            old, new = (self._module(side, file) for side in (BASE, HEAD))
            if file in ignored:
                continue
            if old and new:
                self._add_module(file, old, new)
            else:
                self._add_data(file)
        if change.packages or change.base.side.error or change.head.side.error:
            plan.everywhere = "runs"
        for (side, file), probing in self._probings.items():
            # Code that is read as text, or run by another loader, has no probes.
            plan.files[side].setdefault(file, []).append(self._probe("runs"))
            plan.trees[side][file] = pickle.dumps(probing.tree())
        of_the_build = {*change.base.side.version_files, *change.head.side.version_files}
        needs = (need for need in plan.needs if need.file not in of_the_build)
        plan.needs = [need for need in needs if paths.is_the_librarys(need.file)]
        return plan

    def _module(self, side: int, file: str) -> Module | None:
        """Return a file of one side, parsed. It is None for data, and for code that is broken."""
        if (side, file) not in self._modules:
            content = (self._change.base, self._change.head)[side].files.get(file)
            self._modules[side, file] = Module.of(content) if file.endswith(".py") else None
        return self._modules[side, file]

    def _probing(self, side: int, file: str) -> Probing:
        if (side, file) not in self._probings:
            module = self._module(side, file)
            assert module
            self._probings[side, file] = Probing(module.tree)
        return self._probings[side, file]

    def _probe(self, extent: Extent, place: Place | None = None) -> int:
        self._plan.probes.append(Probe(extent, place))
        return len(self._plan.probes) - 1

    def _once(
        self, key: object, extent: Extent, place: Place | None, put: Callable[[int], object]
    ) -> int:
        """Return the probe for this key. The first time, it is made and `put` into its place."""
        if key not in self._numbers:
            self._numbers[key] = self._probe(extent, place)
            put(self._numbers[key])
        return self._numbers[key]

    def _on_import(self, file: str, extent: Extent) -> int:
        """Return a probe that fires when the head's file is imported."""
        probing, module = self._probing(HEAD, file), self._module(HEAD, file)
        assert module
        return self._once((file, extent), extent, None, lambda n: probing.inside(module.tree, n))

    def _on_entry(self, side: int, file: str, function: Function) -> int:
        """Return a probe that fires when a function is called."""

        def put(probe: int) -> None:
            for node in function.nodes:
                self._probing(side, file).inside(node, probe)

        return self._once((side, file, function.name), "runs", _place(side, file, function), put)

    def _on_unit(self, side: int, file: str, unit: Unit, extent: Extent = "") -> int:
        """Return a probe that fires when a unit is evaluated."""
        return self._once(
            (unit, extent), extent, None, lambda n: self._probing(side, file).at(unit, n)
        )

    def _need(
        self, file: str, line: int, words: str, probes: Collection[int], **more: object
    ) -> Need:
        self._plan.needs.append(need := Need(file, line, words, frozenset(probes), **more))  # type: ignore[arg-type]
        return need

    def _add_data(self, file: str) -> None:
        """Add a changed file that is no valid Python: data, a binary, or a compiler's source."""
        change, plan = self._change, self._plan
        side, probe = HEAD if file in change.head.files else BASE, self._probe("runs")
        plan.files[side].setdefault(file, []).append(probe)
        listed = self._probe("loads")
        for folder in PurePath(file).parents:
            plan.files[HEAD].setdefault(str(folder), []).append(listed)
        if change.may_matter(file):
            if change.is_a_binary(file) and side == HEAD:
                self._need(file, 0, "loads this file", [probe], in_a_call=False)
            else:
                # Compiled code opens files unseen, and a file may only be tested for.
                plan.everywhere = plan.everywhere or "loads"
                self._need(file, 0, "reads this file in a call", [probe])

    def _add_module(self, file: str, old: Module, new: Module) -> None:
        """Add a changed Python file. If it is new or gone, one of its versions is empty."""
        if file not in self._change.head.files:
            self._plan.everywhere = self._plan.everywhere or "loads"  # its absence fires no probe
        elif old.outline != new.outline or file not in self._change.base.files:
            self._on_import(file, "loads")
        for name, function in new.functions.items():
            if name not in old.functions or old.functions[name].text != function.text:
                self._add_function(file, old.functions.get(name), function)
        for name, function in old.functions.items():
            if name not in new.functions:
                probes = [] if function.is_compiled else [self._on_entry(BASE, file, function)]
                words = f"ran {name}, which is gone"
                self._need(file, function.nodes[0].lineno, words, probes, side=BASE)
        self._add_top(file, old, new)

    def _add_function(self, file: str, old: Function | None, new: Function) -> None:
        """Add a function that is new or changed."""
        line, words = new.nodes[0].lineno, f"runs {new.name}"
        if new.is_compiled:
            self._on_import(file, "loads")
            self._need(file, line, words, self._readers(_binding_of(file, new)))
            return
        whole = self._need(file, line, words, [self._on_entry(HEAD, file, new)])
        gone, added = edits(old.units if old else [], new.units)
        on_line: dict[tuple[int, int], Need] = {}  # the last need of each side's lines
        for unit, earlier in added.items():
            words = f"runs this changed line of {new.name}"
            if unit.kind == "default":
                words = f"uses the default of {unit.node[1]} in {new.name}"
            on_line[HEAD, unit.line] = need = self._need(
                file, unit.line, words, [self._on_unit(HEAD, file, unit)], part_of=whole
            )
            if earlier and unit.kind in ("statement", "branch"):
                self._add_bounds(file, earlier, unit, need)
            for name in _private_stores(unit):
                # Private state is no output, so it shows only through the code that reads it.
                if readers := self._readers(Binding(file, name, "attribute"), extent=""):
                    self._need(
                        file, unit.line, f"runs the code that uses {name}", readers, part_of=need
                    )
        if old and not old.is_compiled:
            for unit in (unit for unit in gone if unit.kind not in ("function", "default")):
                probes, words = [self._on_unit(BASE, file, unit)], f"ran this line of {new.name}"
                on_line[BASE, unit.line] = self._need(
                    file, unit.line, words, probes, side=BASE, part_of=whole
                )
            self._add_conditions(file, old, new, whole, on_line)

    def _add_conditions(
        self,
        file: str,
        old: Function,
        new: Function,
        whole: Need,
        on_line: dict[tuple[int, int], Need],
    ) -> None:
        """Add the edits to conditions, each as part of its line's need, or else of the `whole`."""
        for operands in conditions.edited_operands(old, new):
            probes = [self._when_it_decides(side, file, one) for side, one in operands.items()]
            side = HEAD if HEAD in operands else BASE
            line = operands[side].node.lineno
            words = f"has this condition decided because {operands[side]}"
            part_of = on_line.get((side, line), whole)
            self._need(file, line, words, probes, side=side, part_of=part_of)

    def _when_it_decides(self, side: int, file: str, operand: conditions.Operand) -> int:
        """Return a probe that fires when an operand settles its `and` or `or`."""
        return self._once(
            operand, "", None, partial(self._probing(side, file).when_it_decides, operand)
        )

    def _add_bounds(self, file: str, old: Unit, new: Unit, whole: Need) -> None:
        """Add the comparisons whose bound has moved. Only a value at the bound can show that."""
        for chain, link, was in moved_bounds(old.node, new.node):
            put = partial(self._probing(HEAD, file).at_a_bound, chain, link, was)
            now = ast.unparse(links_of(chain)[link])
            words = f"has a value for which {now} and {ast.unparse(was)} differ"
            probe = self._once((chain, link), "", None, put)
            self._need(file, chain.lineno, words, [probe], part_of=whole)

    def _add_top(self, file: str, old: Module, new: Module) -> None:
        """Add the changes to what a file does on import, outside its functions."""
        before, after = _bound_in(file, old), _bound_in(file, new)
        for unit in _only_in(new, old):
            self._add_on_import(file, unit, before)
        for unit in _only_in(old, new):
            bindings = list(_bindings(file, unit))
            if not bindings and not isinstance(unit.statement, _HOLD_STATEMENTS):
                if file in self._change.head.files:
                    self._on_import(file, "runs")
                if not any(not any(_bindings(file, one)) for one in _only_in(new, old)):
                    self._need(file, unit.line, _ON_IMPORT, [], side=BASE)
            for binding in (one for one in bindings if (unit.owner, one.name) not in after):
                if self._in_the_library(self._readers(binding)) or _was_offered(
                    file, unit, binding.name
                ):
                    self._need(
                        file, unit.line, f"used {binding.name}, which is gone", [], side=BASE
                    )

    def _add_on_import(self, file: str, unit: Unit, before: Collection[tuple[str, str]]) -> None:
        """Add a new or changed unit that runs on import. `before` are the base's names."""
        statement, bindings = unit.statement, list(_bindings(file, unit))
        if unit.kind == "branch":
            probe, is_later = self._on_unit(HEAD, file, unit, "runs"), "Lambda" in unit.context
            self._need(file, unit.line, "runs this changed line", [probe], in_a_call=is_later)
            if is_later:
                return
        if isinstance(statement, _HOLD_STATEMENTS):  # the statements in it have changed with it
            return
        if not bindings:
            self._on_unit(HEAD, file, unit, "runs")
            if not isinstance(statement, ast.alias):
                self._need(file, unit.line, _ON_IMPORT, [])
        for binding in bindings:
            is_new = (unit.owner, binding.name) not in before
            # Only changed code can know a new name, unless it takes the place of another.
            if binding.kind == "global":
                may_shadow = hasattr(builtins, binding.name)
            else:
                may_shadow = not unit.owner or unit.owner.rpartition(".")[::2] in before
            if is_new and not may_shadow:
                continue
            readers = self._readers(binding)
            if isinstance(statement, ast.ClassDef) or _is_special(binding.name):
                owner = f"{unit.owner}.{getattr(statement, 'name', '')}".strip(".")
                readers |= self._methods(file, owner) if owner else set()
            self._need_for(unit, binding, readers, is_new)

    def _need_for(self, unit: Unit, binding: Binding, readers: set[int], is_new: bool) -> None:
        """Add what must run to cover a name that is bound anew, given the probes of its readers."""
        file, name, statement = binding.file, binding.name, unit.statement
        is_read = self._in_the_library(readers)
        is_assigned = not isinstance(statement, ast.alias | ast.ClassDef)
        if _is_special(name) or not (is_read or (is_assigned and not is_new)):
            return
        if is_assigned and not is_new:
            # Reading a table uses only some of its entries, and a field's default may be replaced.
            is_a_field = unit.owner and isinstance(statement, ast.AnnAssign)
            if is_a_field or any(isinstance(one, _TABLES) for one in ast.walk(statement)):
                self._need(file, unit.line, f"is known to use the changed value in {name}", [])
                return
        whole = self._need(file, unit.line, f"runs the code that uses {name}", readers)
        if is_assigned and unit.kind == "statement":
            probes = [self._on_unit(HEAD, file, unit)]
            self._need(
                file, unit.line, "runs this changed line", probes, in_a_call=False, part_of=whole
            )

    def _in_the_library(self, readers: set[int]) -> set[int]:
        """Leave out the probes that a benchmark fires by using a name itself."""
        return readers.difference(self._plan.names.values())

    def _methods(self, file: str, owner: str) -> set[int]:
        """Return a probe for each method of a class."""
        module = self._module(HEAD, file)
        functions = module.functions.values() if module else ()
        methods = (one for one in functions if one.name.startswith(f"{owner}."))
        return {self._on_entry(HEAD, file, one) for one in methods if not one.is_compiled}

    def _readers(self, first: Binding, extent: Extent = "runs") -> set[int]:
        """Return probes for the code that reads a name, or what is made of it on import."""
        probes, seen, waiting = set[int](), {first}, [first]
        while waiting:
            binding = waiting.pop()
            if extent:
                names = self._plan.names
                probes.add(
                    names.get(binding.name) or names.setdefault(binding.name, self._probe(extent))
                )
            for file in self._change.mentioning(binding.name):
                for found in self._uses_in(file, binding, extent):
                    if isinstance(found, int):
                        probes.add(found)
                    elif found not in seen:
                        seen.add(found)
                        waiting.append(found)
        return probes

    def _uses_in(self, file: str, binding: Binding, extent: Extent) -> Iterator[int | Binding]:
        """Yield a probe for each use of a name in a file, and each name that is made of it."""
        if not (module := self._module(HEAD, file)):
            return
        name, source = binding.name, PurePath(binding.file.removesuffix("/__init__.py")).stem
        renamed = {one.asname: one.name.rpartition(".")[2] for _, one in module.imports}

        def reads(load: Load) -> bool:
            """Tell whether this is the name in its own file, or in its module or any object."""
            if name_of(load) != name:
                return False
            if isinstance(load, ast.Name):
                return binding.kind == "global" and file == binding.file
            owner = name_of(load.value) if isinstance(load.value, Load) else ""
            return binding.kind == "attribute" or renamed.get(owner, owner) == source

        for origin, alias in module.imports if binding.kind == "global" else ():
            is_from_there = origin.rpartition(".")[2] == source or (
                origin == "." and binding.file.endswith("__init__.py")
            )
            if is_from_there and alias.name in (name, "*"):
                yield Binding(file, alias.asname or name, "global")
        for function in module.functions.values():
            loads = [*filter(reads, function.loads.get(name, ()))]
            loads = [one for one in loads if not _follows_its_own_import(one, function)]
            decorators = (one for node in function.nodes for one in node.decorator_list)
            defaults = [unit for unit in function.units if unit.kind == "default"]
            defaults = [unit for unit in defaults if any(map(reads, loads_in(unit.statement)))]
            is_decorated = any(map(reads, loads_in(*decorators)))
            if function.is_compiled:
                if loads or defaults or is_decorated:
                    yield _binding_of(file, function)
                continue
            if loads:
                yield self._on_loads(file, function, name, loads, extent)
            if is_decorated and extent:
                yield self._on_entry(HEAD, file, function)
            yield from (self._on_unit(HEAD, file, unit, extent) for unit in defaults)
        for unit in module.top if extent else ():
            yield from self._uses_on_import(file, unit, reads, binding)

    def _on_loads(
        self, file: str, function: Function, name: str, loads: list[Load], extent: Extent
    ) -> int:
        """Return a probe that fires when a function reads a name."""

        def put(probe: int) -> None:
            for load in loads:
                self._probing(HEAD, file).before(load, probe)

        key = file, function.name, name, extent, len(loads)
        return self._once(key, extent, _place(HEAD, file, function), put)

    def _uses_on_import(
        self, file: str, unit: Unit, reads: Callable[[Load], bool], binding: Binding
    ) -> Iterator[int | Binding]:
        """Yield the names that a statement makes of a changed one on import, if it reads that."""
        statement = unit.statement
        if unit.kind == "branch" or isinstance(statement, ast.alias):
            return
        fields = (held for name, held in ast.iter_fields(statement) if name not in _BLOCK_FIELDS)
        parts = [one for held in fields for one in (held if isinstance(held, list) else [held])]
        loads = loads_in(*(one for one in parts if isinstance(one, ast.AST)))
        is_beside = file == binding.file and unit.owner and binding.kind == "attribute"
        if not any(reads(one) or (is_beside and name_of(one) == binding.name) for one in loads):
            return
        if bindings := list(_bindings(file, unit)):
            yield from bindings
            if isinstance(statement, ast.ClassDef):
                yield from self._methods(file, f"{unit.owner}.{statement.name}".lstrip("."))
        else:
            self._on_unit(HEAD, file, unit, "runs")


_ON_IMPORT = "is known to depend on this line, which runs on import"
_BLOCK_FIELDS = "body", "orelse", "finalbody", "handlers", "cases", "annotation"


def _place(side: int, file: str, function: Function) -> Place | None:
    return Place(file, function.name, *function.lines) if side == HEAD else None


def _follows_its_own_import(load: Load, function: Function) -> bool:
    """Tell whether a function reads a name that it has itself imported, whichever way it went."""
    return isinstance(load, ast.Name) and any(
        (alias.asname or alias.name).partition(".")[0] == load.id
        for node in function.nodes
        for statement in node.body
        if isinstance(statement, ast.Import | ast.ImportFrom)
        and statement.lineno < load.lineno <= (node.end_lineno or 0)
        for alias in statement.names
    )


def _binding_of(file: str, function: Function) -> Binding:
    owner, _, name = function.name.rpartition(".")
    return Binding(file, name, "attribute" if owner else "global")


def _bindings(file: str, unit: Unit) -> Iterator[Binding]:
    """Yield the names that a unit's statement binds. Setting `a.b` binds the attribute `b`."""
    kind: Literal["global", "attribute"] = "attribute" if unit.owner else "global"
    match statement := unit.statement:
        case ast.alias(name="*"):
            pass
        case ast.alias():
            yield Binding(file, (statement.asname or statement.name).partition(".")[0], kind)
        case ast.ClassDef():
            yield Binding(file, statement.name, kind)
        case ast.Assign() | ast.AnnAssign() | ast.AugAssign() | ast.Delete():
            targets = getattr(statement, "targets", None) or [statement.target]  # type: ignore[union-attr]
            for target in (one for each in targets for one in ast.walk(each)):
                if isinstance(target, Load) and not isinstance(target.ctx, ast.Load):
                    is_a_name = isinstance(target, ast.Name)
                    yield Binding(file, name_of(target), kind if is_a_name else "attribute")


def _bound_in(file: str, module: Module) -> set[tuple[str, str]]:
    """Return each name that a file binds on import, after the class that it is bound in."""
    bound = {(unit.owner, one.name) for unit in module.top for one in _bindings(file, unit)}
    return bound | {name.rpartition(".")[::2] for name in module.functions}


def _only_in(module: Module, other: Module) -> list[Unit]:
    """Return the units that run on import in one version of a file, and not in the other."""
    known = {(unit.context, unit.text, _text_of(unit)) for unit in other.top}
    return [unit for unit in module.top if (unit.context, unit.text, _text_of(unit)) not in known]


def _text_of(unit: Unit) -> str:
    """Return what tells a branch from the same expression in another statement."""
    return " ".join(one.name for one in _bindings("", unit)) if unit.kind == "branch" else ""


def _is_special(name: str) -> bool:
    """Tell whether a name is one such as `__all__` or `__slots__`, which Python itself reads."""
    return name.startswith("__") and name.endswith("__")


def _was_offered(file: str, unit: Unit, name: str) -> bool:
    """Tell whether users could count on a name that is gone. Most imports offer nothing."""
    is_imported = isinstance(unit.statement, ast.alias)
    is_exported = file.endswith("__init__.py") and getattr(unit.node, "level", 0) > 0
    return not name.startswith("_") and (is_exported or not is_imported)


def _private_stores(unit: Unit) -> Iterator[str]:
    """Yield the private attributes to which a unit's statement assigns."""
    if isinstance(unit.statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        for binding in _bindings("", unit):
            if binding.kind == "attribute" and binding.name.startswith("_"):
                yield binding.name
