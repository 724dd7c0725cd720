"""Keeping exact evidence between runs, for as long as all that it depended on is the same."""

import hashlib
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from harness.folders import cache_root, write_atomically
from loaderbench.cases import Case
from loaderbench.gate.change import Checkout
from loaderbench.gate.instruments import inputs
from loaderbench.gate.instruments.exact import Evidence

_adapter = TypeAdapter(tuple[str, Evidence])  # after the fingerprint of its inputs


@dataclass(frozen=True)
class EvidenceCache:
    key: object  # stands for the suite's code and data, and for the installed packages
    environment: Mapping[str, str]

    def get(self, checkout: Checkout, case: Case) -> Evidence | None:
        with suppress(OSError, ValueError):
            then, evidence = _adapter.validate_json(self._file(checkout, case).read_bytes())
            if then == inputs.fingerprint(evidence.inputs, self.environment):
                return evidence
        return None

    def put(self, checkout: Checkout, case: Case, evidence: Evidence) -> None:
        if not evidence.failure:  # which may be the machine's
            now = inputs.fingerprint(evidence.inputs, self.environment)
            write_atomically(
                self._file(checkout, case), _adapter.dump_json((now, evidence)).decode()
            )

    def _file(self, checkout: Checkout, case: Case) -> Path:
        key = checkout.digest, case.name, self.key, sys.version
        return cache_root() / "evidence" / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.json"
