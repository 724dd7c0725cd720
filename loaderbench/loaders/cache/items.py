"""A dataset's items are kept as they are before the first random member of its Compose.

On a miss, the Compose stops before that member, and gives `__getitem__` a placeholder that nothing
can be done with. The item is kept with its placeholders, beside what the Compose had made so far.
Each copy then goes through the other members. It is always the Compose itself that calls them.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from loaderbench.batches import leaves, map_leaves
from loaderbench.loaders.cache import CacheError, identities
from loaderbench.loaders.cache.copies import as_bytes, copy_from
from loaderbench.loaders.cache.functions import CachedFunction, Call, difference
from loaderbench.loaders.generators import Generators, global_states
from loaderbench.loaders.introspection import datasets_in

Address = tuple[int, str]  # of a Compose: its dataset's place in `datasets_in`, and the attribute
Plan = Callable[[list[Any]], Iterator[Any]]  # from a Compose's members to those that it is to call


class _Paused(NamedTuple):
    """One call of a Compose, which stopped before the member at `position`."""

    address: Address
    position: int
    inputs: tuple[Any, ...]  # for that member


class _Placeholder:
    """Stands for the result of a paused call, or for one of them if it had several inputs."""

    __slots__ = ("call", "part")

    def __init__(self, call: int, part: int | None) -> None:
        self.call, self.part = call, part

    def __repr__(self) -> str:
        return f"<result {self.call, self.part} of a Compose>"


class _Members(list[Any]):
    """The members of a Compose. It is a plain list, except to a thread that has given it a plan."""

    def __iter__(self) -> Iterator[Any]:
        plan = vars(_plans).get(str(id(self)))
        return plan(self[:]) if plan else super().__iter__()

    def __reduce_ex__(self, _: object) -> Any:
        return list, (self[:],)


_plans = threading.local()


@contextmanager
def _following(plans: list[tuple[Any, Plan]]) -> Iterator[None]:
    """Within `with`, each of these Composes calls what its plan says, in this thread alone."""
    own, before = vars(_plans), dict(vars(_plans))
    for compose, plan in plans:
        if type(compose.transforms) is not _Members:
            compose.transforms = _Members(compose.transforms)
        own[str(id(compose.transforms))] = plan
    try:
        yield
    finally:
        own.clear()
        own.update(before)


def _composes_in(dataset: Any) -> dict[Address, Any]:
    """Find each Compose that is an attribute of a dataset, or of one that it wraps."""
    return {
        (number, name): held
        for number, part in enumerate(datasets_in(dataset))
        for name, held in list(vars(part).items())
        if callable(held) and isinstance(getattr(held, "transforms", None), list)
    }


def holds_a_generator(member: Any) -> bool:
    """Say whether a member of a Compose has a random generator of its own."""
    return len(Generators(member).each) > len(Generators().each)


def require_indexed(kind: type) -> None:
    """Raise an error unless a DataLoader reads a dataset of this class one index at a time."""
    streams = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())
    is_indexed = hasattr(kind, "__getitem__") and not getattr(kind, "__getitems__", None)
    if not is_indexed or issubclass(kind, streams):
        raise CacheError(
            f"{kind.__name__} cannot be cached: it is not read one item at a time by __getitem__. "
            "Cache a function that it calls for each item."
        )


class CachedItems(CachedFunction):
    """Stands in for a dataset's `__getitem__`."""

    _ON_A_DRAW = (
        "Only a Compose that is an attribute of the dataset may draw. Otherwise move the part "
        "before the first draw into a method that takes the index, and cache that."
    )

    def __init__(self, function: Callable[..., Any], limit: int | None, name: str) -> None:
        super().__init__(function, limit, name)
        self._is_method = True
        # For each dataset, the position of each Compose's first random member, or else its length.
        self._first_random: dict[bytes | None, dict[Address, int]] = {}

    def _compute(self, call: Call, earlier: bytes | None) -> tuple[Any, list[_Paused]]:
        composes = _composes_in(call.args[0])
        if not composes:
            return super()._compute(call, None), []
        if earlier is not None:  # the process that wrote it may have seen other members draw
            stops = {paused.address: paused.position for paused in copy_from(earlier)[1]}
            return self._up_to(call, composes, stops)[:2]
        stops = self._first_random.setdefault(identities.name_of(call.args[0]), {})
        is_new = not composes.keys() <= stops.keys()
        for address in composes.keys() - stops.keys():
            members = composes[address].transforms[:]
            stops[address] = [*map(holds_a_generator, members), True].index(True)
        generators = Generators()
        states, before = generators.get(), global_states()
        item, paused, drew = self._up_to(call, composes, stops)
        while drew:
            stops.update(drew)
            generators.set(states)
            is_new, (item, paused, drew) = True, self._up_to(call, composes, stops)
        if is_new and paused and global_states() == before:  # or it is refused for its draws
            self._verify(call, as_bytes((item, paused)))
        return item, paused

    def _up_to(
        self, call: Call, composes: dict[Address, Any], stops: dict[Address, int]
    ) -> tuple[Any, list[_Paused], dict[Address, int]]:
        """Get an item while each Compose stops before the member at its position in `stops`.

        Return the item, the paused calls, and the position of any earlier member that drew.
        """
        paused: list[_Paused] = []
        drew: dict[Address, int] = {}

        def pause(address: Address, position: int, *inputs: Any) -> Any:
            paused.append(_Paused(address, position, inputs))
            if len(inputs) == 1:
                return _Placeholder(len(paused) - 1, None)
            return tuple(_Placeholder(len(paused) - 1, part) for part in range(len(inputs)))

        def plan(address: Address, members: list[Any]) -> Iterator[Any]:
            before = global_states()
            for position, member in enumerate(members):
                if position == stops.get(address):
                    yield partial(pause, address, position)
                    return
                yield member  # the Compose has called it when it asks for the next
                if address not in drew and global_states() != before:
                    drew[address] = position

        try:
            with _following([(one, partial(plan, address)) for address, one in composes.items()]):
                item = super()._compute(call, None)
        except Exception as error:
            if not paused:
                raise
            raise self._uses_the_result() from error
        held = (leaf for _, leaf in leaves(item) if type(leaf) is _Placeholder) if paused else ()
        if len({placeholder.call for placeholder in held}) < len(paused):
            raise self._uses_the_result()
        return item, paused, drew

    def _result(self, call: Call, kept: tuple[Any, list[_Paused]]) -> Any:
        item, paused = kept
        if not paused:
            return item
        parts, results = list(datasets_in(call.args[0])), []
        for (number, name), position, inputs in paused:
            compose = vars(parts[number]).get(name)
            if not isinstance(getattr(compose, "transforms", None), list):
                raise self._refusal(
                    f"its `{name}` is no longer the Compose that it was", "Make a new dataset."
                )
            with _following([(compose, partial(_from, position))]):
                results.append(compose(*inputs))

        def filled(leaf: Any) -> Any:
            if type(leaf) is not _Placeholder:
                return leaf
            return results[leaf.call] if leaf.part is None else results[leaf.call][leaf.part]

        return map_leaves(filled, item)

    def _verify(self, call: Call, content: bytes) -> None:
        """Raise an error unless the same random numbers make of this content the true item."""
        if threading.current_thread() is not threading.main_thread():  # others draw meanwhile
            return
        generators = Generators(call.args[0])

        def true_item() -> Any:
            with generators.borrowed():
                return self._function(*call.args, **call.kwargs)

        with generators.borrowed():
            ours = self._result(call, copy_from(content))
        if difference(true := true_item(), ours) and not difference(true, true_item()):
            raise self._uses_the_result()

    def _uses_the_result(self) -> CacheError:
        return self._refusal(
            "it does more with the result of a random Compose than to return it",
            "Make that the last member of the Compose. Or move the fixed work into a method that "
            "takes the index, and cache that.",
        )


def _from(position: int, members: list[Any]) -> Iterator[Any]:
    return iter(members[position:])
