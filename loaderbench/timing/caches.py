"""What a job's cache has done, for the reports."""

from dataclasses import dataclass

from loaderbench.loaders.cache import store
from loaderbench.timing.result import Result
from loaderbench.units import plural, size


@dataclass(frozen=True)
class CacheUse(Result):
    """The calls of one cached function in all processes of a job, and the room that it takes."""

    name: str
    hits: int
    misses: int
    entries: int
    size: int  # bytes
    left_out: int  # results that did not fit

    def __str__(self) -> str:
        text = (
            f"The cache of {self.name} answered {self.hits:,} of "
            f"{plural(self.hits + self.misses, 'call')}, and holds "
            f"{plural(self.entries, 'result')} in {size(self.size)}."
        )
        if self.left_out:
            text += f" In {plural(self.left_out, 'call')}, there was no room for the result."
        return text


def cache_uses() -> list[CacheUse]:
    """List each cached function that the job has called so far."""
    return [CacheUse(*totals) for totals in store.totals()]
