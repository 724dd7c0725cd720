"""What `run` was asked for, as every process of the job gets it."""

import json
import os
from dataclasses import asdict, dataclass, field

_VARIABLE = "LOADERBENCH_RUN"
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")


@dataclass(frozen=True)
class RunOptions:
    batches: int | None = None
    save: str | None = None  # absolute, as is `html`
    html: str | None = None
    every: float | None = None  # seconds
    sources: list[str] = field(default_factory=list)
    fast: bool = False
    folder: str = ""  # the job's
    launcher: int = 0  # the process below which all of the job's lie
    root: int = 0  # the process of `run` itself

    @property
    def watches(self) -> bool:
        """Watching takes a little time, so `--fast` does it only where a report is asked for."""
        return not self.fast or any([self.batches, self.save, self.html, self.every, self.sources])

    def pass_on(self) -> None:
        """To each Python that this process starts."""
        os.environ[_VARIABLE] = json.dumps(asdict(self))
        paths = [_STARTUP, os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def inherited() -> RunOptions | None:
    """The options of the `run` that this process is below, while that is going on."""
    if _VARIABLE not in os.environ:
        return None
    options = RunOptions(**json.loads(os.environ[_VARIABLE]))
    return options if os.path.isdir(options.folder) else None
