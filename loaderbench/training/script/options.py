"""What `run` was asked for, as every process of the job gets it."""

import json
import os
from dataclasses import asdict, dataclass, field

_VARIABLE = "LOADERBENCH_RUN"
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")


@dataclass(frozen=True)
class RunOptions:
    """The options of `loaderbench run`, and where to find the job that they are for."""

    batches: int | None = None
    save: str | None = None  # absolute, as is `html`
    html: str | None = None
    every: float | None = None  # seconds
    sources: list[str] = field(default_factory=list)
    fast: bool = False
    cached: list[str] = field(default_factory=list)  # the names from --cache
    cache_limit: float | None = None  # bytes
    folder: str = ""  # where the job's processes leave their results
    launcher: int = 0  # the id of the process from which all of the job's descend
    root: int = 0  # the id of the process of `run` itself

    @property
    def watches(self) -> bool:
        """Whether the loop is watched. That takes time, so `--fast` and `--cache` do without it."""
        reports = [self.batches, self.save, self.html, self.every, self.sources]
        return any(reports) or not (self.fast or self.cached)

    def pass_on(self) -> None:
        """Set the variables that make each Python that this process starts join the job."""
        os.environ[_VARIABLE] = json.dumps(asdict(self))
        paths = [_STARTUP, os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def inherited() -> RunOptions | None:
    """Return the options of a `run` that started this process and is still going, or None."""
    if _VARIABLE not in os.environ:
        return None
    options = RunOptions(**json.loads(os.environ[_VARIABLE]))
    return options if os.path.isdir(options.folder) else None
