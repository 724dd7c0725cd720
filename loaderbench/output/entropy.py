"""Seeding the generators that are made with no seed, such as `np.random.default_rng()`."""

import hashlib
import random
import secrets
import sys
from contextlib import AbstractContextManager
from itertools import repeat
from multiprocessing.synchronize import SemLock
from typing import Any

import numpy as np

_Random: Any = random.Random
_SemLock: Any = SemLock


class Entropy(AbstractContextManager["Entropy"]):
    """A seeded stand-in for the system's randomness, within `with` and in forked workers."""

    def __init__(self, seed: int) -> None:
        self.restart(seed)

    def __enter__(self) -> "Entropy":
        """Make Python's and NumPy's unseeded generators take their seeds from this object."""
        numpys = vars(np.random.bit_generator)
        self._before = usual, _ = _Random.seed, numpys.get("randbits")

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            usual(generator, self._bits(128) if a is None else a, version)

        _Random.seed, numpys["randbits"] = seed, self._bits
        # Semaphores are named for the whole machine, so seeded names would collide between runs.
        _SemLock._rand = map(secrets.token_hex, repeat(8))
        return self

    def __exit__(self, *_: object) -> None:
        _Random.seed, vars(np.random.bit_generator)["randbits"] = self._before

    def restart(self, seed: int) -> None:
        """Begin the series of seeds again, from `seed`."""
        self._seed, self._draws = seed, 0

    def _bits(self, count: int) -> int:
        """Return the next `count` bits, which differ between a DataLoader's workers."""
        data = sys.modules.get("torch.utils.data")
        worker = getattr(data, "get_worker_info", lambda: None)()
        self._draws += 1
        state = repr((self._seed, self._draws, worker and worker.seed)).encode()
        return int.from_bytes(hashlib.shake_128(state).digest(count // 8 + 1), "big") % 2**count
