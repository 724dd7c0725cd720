"""Whether a loader gives the same data under other settings, its random parts aside."""

import time
from collections import defaultdict
from itertools import islice

from harness.batches import leaf_digests, leaves
from harness.loaders.generators import seed_globally
from harness.timing.diagnose import diagnose
from loaderbench.loader.tunable import Settings, Tunable

CHANGES_DATA = "it changes the data"
_RANDOM = "Part of the data is random, so only its shapes and the other parts were compared."
_LONG = (
    "The stream is too long to read whole. Its workers ask which they are and begin with "
    "different items; check that an epoch keeps its length."
)

Contents = dict[object, list[str]]  # for each leaf, its values and its shapes


class Sameness:
    def __init__(self, subject: Tunable, present: Settings, batches: int, seconds: float) -> None:
        """So many `batches` are compared, or all of a stream that ends within `seconds`."""
        self._subject, self._present = subject, present
        self._batches, self._seconds = batches, seconds
        self.notes: set[str] = set()
        first = self._read(present, 0)
        second = first and self._read(present, 1)
        self._steady = second and {key: one for key, one in second.items() if one == first.get(key)}
        self._places = first.keys()
        if second and self._steady != second:
            self.notes.add(_RANDOM)

    def objection(self, settings: Settings) -> str | None:
        other_workers = settings.num_workers != self._present.num_workers
        if self._steady:
            found = self._read(settings, 0)
            if found.keys() != self._places or not self._steady.items() <= found.items():
                return CHANGES_DATA
        elif other_workers and not self._present.num_workers < settings.num_workers:
            return "the stream is too long to check that fewer workers read all of it"
        if settings.num_workers < 2 or settings.threads or not other_workers:
            return None
        if self._steady and not self.notes:
            return None
        batches = 4 * settings.num_workers * self._subject.loaders
        evidence = diagnose(self._subject.build(settings), None, batches, 0)._evidence
        if evidence.repeated_draws():
            return "its workers would draw the same random numbers"
        if self._subject.streams and not evidence.is_sharded:
            return "each worker may repeat the whole stream: shard it by get_worker_info()"
        self.notes.update([] if self._steady else [_LONG])
        return None

    def _read(self, settings: Settings, seed: int) -> Contents:
        """It is empty for a stream that does not end in time."""
        seed_globally(seed)
        streams, deadline = self._subject.streams, time.monotonic() + self._seconds
        found: Contents = defaultdict(list)
        loader = self._subject.build(settings, self._batches)
        for batch in islice(loader, None if streams else self._batches):
            if streams and time.monotonic() > deadline:
                return {}
            found["count"].append("")
            for (place, leaf), digest in zip(leaves(batch), leaf_digests(batch), strict=True):
                found[place, "values"].append(digest)
                found[place, "shapes"].append(str(getattr(leaf, "shape", "")))
                found[place, "types"].append(str(getattr(leaf, "dtype", type(leaf))))
        return {key: sorted(one) if streams else one for key, one in found.items()}
