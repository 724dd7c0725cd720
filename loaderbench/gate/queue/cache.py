"""Keeping exact evidence between runs, for as long as all that it depended on is the same."""

import hashlib
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from loaderbench.folders import cache_root, write_atomically
from loaderbench.gate.change import Checkout
from loaderbench.gate.instruments import exact, inputs
from loaderbench.gate.instruments.instrument import Evidence
from loaderbench.gate.worker.messages import Task

_adapter = TypeAdapter(tuple[str, Evidence])  # after the fingerprint of its inputs
_adapter_for: Any = cache(TypeAdapter)


@dataclass(frozen=True)
class EvidenceCache:
    """Keeps each case's evidence on each checkout in a file of the user's cache."""

    key: object  # stands for the suite's code and data, and for the installed packages
    environment: Mapping[str, str]

    def get(self, checkout: Checkout, task: Task, instruments: object) -> Evidence | None:
        """Return the kept evidence, unless there is none or an input of the case has changed."""
        with suppress(OSError, ValueError):
            then, evidence = _adapter.validate_json(
                self._file(checkout, task, instruments).read_bytes()
            )
            if then == inputs.fingerprint(evidence.inputs, self.environment):
                return _with_typed_readings(evidence)
        return None

    def put(self, checkout: Checkout, task: Task, instruments: object, evidence: Evidence) -> None:
        """Keep the evidence of a case that worked."""
        if not evidence.failure:  # which may be the machine's
            now = inputs.fingerprint(evidence.inputs, self.environment)
            write_atomically(
                self._file(checkout, task, instruments),
                _adapter.dump_json((now, evidence)).decode(),
            )

    def _file(self, checkout: Checkout, task: Task, instruments: object) -> Path:
        what = (
            checkout.digest,
            task.case.name,
            task.is_small,
            Path(task.probes or "").name,
            instruments,
        )
        key = what, self.key, sys.version, _processor()
        return cache_root() / "evidence" / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.json"


def _with_typed_readings(evidence: Evidence) -> Evidence:
    """Turn each reading from plain JSON values back into its instrument's type."""
    readings = {
        instrument.__name__: _adapter_for(instrument.reading_type).validate_python(reading)
        for instrument in exact.INSTRUMENTS
        if (reading := evidence.of(instrument)) is not None
    }
    return replace(evidence, readings=readings)


@cache
def _processor() -> list[str]:
    """Return the processor's model and features.

    They decide the last bits of a result, and a cache may move between machines.
    """
    lines = set(Path("/proc/cpuinfo").read_text().splitlines())
    return sorted(line for line in lines if line.startswith(("model name", "flags", "Features")))
