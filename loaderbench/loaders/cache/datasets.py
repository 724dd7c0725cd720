"""The dataset that `cached` returns for a dataset."""

import copy
from functools import cache
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from loaderbench.loaders.cache import identities
from loaderbench.loaders.cache.items import CachedItems, require_indexed


def cached_dataset(dataset: Any, limit: int | None) -> Any:
    """Wrap a dataset. Of torch's own wrappers, which only map indices, it wraps what they hold."""
    if type(dataset) is Subset:
        return Subset(cached_dataset(dataset.dataset, limit), dataset.indices)
    if type(dataset) is ConcatDataset:
        twin = copy.copy(dataset)
        twin.datasets = [cached_dataset(part, limit) for part in dataset.datasets]
        return twin
    if type(dataset) is CachedDataset:
        return dataset
    require_indexed(type(dataset))
    return CachedDataset(dataset, limit)


class CachedDataset(Dataset[Any]):
    """Gives the items of a dataset from the cache. Its attributes are that dataset's."""

    __wrapped__: Any
    _limit: int | None
    _items: CachedItems

    def __init__(self, dataset: Any, limit: int | None) -> None:
        items = _items_of(type(dataset).__name__, limit)
        vars(self).update(__wrapped__=dataset, _limit=limit, _items=items)

    def __getitem__(self, index: Any) -> Any:
        return self._items(self, index)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> Any:
        return CachedDataset, (self.__wrapped__, self._limit)

    def __copy__(self) -> "CachedDataset":
        return CachedDataset(copy.copy(self.__wrapped__), self._limit)

    def __repr__(self) -> str:
        return f"cached({self.__wrapped__!r})"


@cache
def _items_of(name: str, limit: int | None) -> CachedItems:
    """Return the one `__getitem__` of all wrappers that are counted under this name and limit."""
    return CachedItems(lambda wrapper, index: wrapper.__wrapped__[index], limit, name)


identities.identify_instances(CachedDataset)
