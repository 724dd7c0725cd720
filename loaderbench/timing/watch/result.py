"""The result of watching one process: its findings, with their verdict and text."""

from dataclasses import dataclass
from typing import Any

from loaderbench.timing.watch.findings import ProcessFindings
from loaderbench.timing.watch.text import job_text
from loaderbench.timing.watch.verdict import verdict_on


@dataclass(frozen=True, repr=False)
class Diagnoses(ProcessFindings):
    """What `run.result()` returns, and `run --save` writes."""

    @property
    def verdict(self) -> str:
        return str(verdict_on([self]))

    def to_dict(self) -> dict[str, Any]:
        loaders = [report.to_dict() for report in self.loaders]
        return {"verdict": self.verdict} | super().to_dict() | {"loaders": loaders}

    def __repr__(self) -> str:
        return job_text([self])
