"""The bundled library's example history: a git repository that is the same on every machine.

Each commit is the one source in refanto/ with some declared edits applied.
"""

import hashlib
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

SOURCE = Path(__file__).with_name("refanto")
IDENTITY = "loaderbench example <>"
FIRST_DATE = 1767614400  # 2026-01-05 12:00 UTC; the commits are a week apart

README = """\
# refanto

An example library for loaderbench: a NumPy reader for recordings in experanto's format.
This history is generated, and its slowdowns and bugs are planted. It is not experanto's.
"""


@dataclass(frozen=True)
class Edit:
    path: str
    old: str
    new: str

    def apply(self, files: dict[str, str]) -> None:
        if files.get(self.path, "").count(self.old) != 1:
            raise ValueError(
                f"{self.path} must contain {self.old!r} exactly once. "
                "Update this edit in reference/history.py to match the source."
            )
        files[self.path] = files[self.path].replace(self.old, self.new)


@dataclass(frozen=True)
class Commit:
    subject: str
    planted: str
    edits: tuple[Edit, ...]  # from the source, not from the commit before

    def files(self) -> dict[str, str]:
        files = {f"refanto/{path.name}": path.read_text("utf-8") for path in SOURCE.glob("*.py")}
        files |= {"README.md": README, ".gitignore": "__pycache__/\n"}
        for edit in self.edits:
            edit.apply(files)
        return files


SIGNAL_BY_SIGNAL = (
    Edit(
        "refanto/interpolators.py",
        "BLOCK = 32768  # values handled at once, so that the temporaries stay in the "
        "processor's cache",
        "BLOCK = 2**24  # values handled at once",
    ),
    Edit(
        "refanto/interpolators.py",
        """\
        rows *= self.n_signals
        rows += self._columns
        return [self._stored.array[step:].reshape(-1).take(rows) for step in later]
""",
        """\
        data = self._stored.array
        return [
            np.column_stack([data[rows[:, signal] + step, signal] for signal in self._columns])
            for step in later
        ]
""",
    ),
)
WRONG_WEIGHTS = (
    Edit(
        "refanto/interpolators.py",
        "        position -= rows\n        return rows, position\n",
        "        return rows, times / self.time_delta - rows\n",
    ),
)
FRAME_BY_FRAME = (
    Edit(
        "refanto/trials.py",
        """\
        return _select(np.asarray(stored).reshape(-1, *self.size), frames)
""",
        """\
        offsets = stored.offset + frames * (stored.nbytes // self.length)
        path, dtype = str(self.path), stored.dtype
        return np.stack([np.memmap(path, dtype, "r", at, self.size).copy() for at in offsets])
""",
    ),
)
USAGE = (
    Edit(
        "README.md",
        "It is not experanto's.\n",
        "It is not experanto's.\n\n"
        '    refanto.Interpolator.create("session/responses").interpolate(times)\n',
    ),
)
INTERVAL_BY_INTERVAL = (
    Edit(
        "refanto/interpolators.py",
        """\
            # A label is on while more of its intervals have begun than have ended.
            out[:, column] = starts.searchsorted(times, "right") > ends.searchsorted(times, "right")
""",
        """\
            for start, end in zip(starts, ends, strict=True):
                out[:, column] |= (start <= times) & (times < end)
""",
    ),
)
NEEDLESS_RESCALE = (
    Edit("refanto/configs.py", '{"rescale": False}', '{"rescale": True}'),
    Edit(
        "refanto/resize.py",
        """\
    if frames.shape[1:] == (height, width):
        return frames
    if frames.shape[1] % height == 0 and frames.shape[2] % width == 0:
""",
        """\
    if frames.shape[1] > height and frames.shape[1] % height == frames.shape[2] % width == 0:
""",
    ),
    Edit(
        "refanto/resize.py",
        "    return rows @ frames.astype(np.float32) @ columns.T\n",
        """\
    resized = []
    for frame in frames.astype(np.float32):
        lower = np.stack([weights @ frame for weights in rows])
        resized.append(np.column_stack([lower @ weights for weights in columns]))
    return np.stack(resized)
""",
    ),
)
HALF_A_RENAME = (Edit("refanto/interpolators.py", "from .resize import", "from .scaling import"),)

_BASE = SIGNAL_BY_SIGNAL + WRONG_WEIGHTS
_KEPT = USAGE + INTERVAL_BY_INTERVAL
_SLOW_SCREEN = FRAME_BY_FRAME + NEEDLESS_RESCALE

COMMITS = (
    Commit(
        "Read sequences, screens, intervals and spikes",
        "The base. Linear interpolation is wrong when start_time is not 0.",
        _BASE,
    ),
    Commit(
        "Read screen frames one at a time",
        "Slower: an uncached screen maps its trial's file again for every frame.",
        _BASE + FRAME_BY_FRAME,
    ),
    Commit(
        "Show a query in the README",
        "Docs only: no code changes.",
        _BASE + FRAME_BY_FRAME + USAGE,
    ),
    Commit(
        "Test intervals one by one, and rescale by default",
        "Slower: time intervals are scanned, not searched, and this is never fixed. "
        "The default config rescales every frame to the size that it already has, line by line.",
        _BASE + _SLOW_SCREEN + _KEPT,
    ),
    Commit(
        "Rename the resize module",
        "Broken: the package cannot be imported.",
        _BASE + _SLOW_SCREEN + _KEPT + HALF_A_RENAME,
    ),
    Commit(
        "Mend the import, and count linear weights from start_time",
        "Imports again. Output changes: linear interpolation on all earlier commits is wrong "
        "when start_time is not 0.",
        SIGNAL_BY_SIGNAL + _SLOW_SCREEN + _KEPT,
    ),
    Commit(
        "Read screen frames together, and stop rescaling by default",
        "Faster: an uncached screen maps each trial once, and the default config is cheap again.",
        SIGNAL_BY_SIGNAL + _KEPT,
    ),
    Commit(
        "Gather all phase-shifted signals at once",
        "Faster: phase-shifted sequences no longer loop over their signals.",
        _KEPT,
    ),
)


def build(destination: Path) -> None:
    """Make the repository, with main checked out, in the existing, empty folder `destination`."""
    stream = _stream()
    if any(destination.iterdir()):
        raise ValueError(f"{destination} is not empty")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}

    def git(*arguments: str, stdin: bytes = b"") -> None:
        command = ["git", "-c", f"core.attributesFile={os.devnull}", *arguments]
        subprocess.run(command, cwd=destination, env=environment, input=stdin, check=True)

    git("init", "--quiet", "--template=", "--initial-branch=main", "--object-format=sha1")
    git("fast-import", "--quiet", stdin=stream)
    git("reset", "--quiet", "--hard")


def fingerprint() -> str:
    """A short digest that changes when the generated history would."""
    return hashlib.sha256(_stream()).hexdigest()[:12]


def _stream() -> bytes:
    """The whole history as input for git fast-import, which runs no hooks and no filters."""

    def data(text: str) -> str:
        return f"data {len(text.encode())}\n{text}\n"

    parts = []
    for week, commit in enumerate(COMMITS):
        date = FIRST_DATE + week * 7 * 86400
        parts.append(f"commit refs/heads/main\ncommitter {IDENTITY} {date} +0000\n")
        parts.append(data(f"{commit.subject}\n\n{commit.planted}\n") + "deleteall\n")
        for path, text in sorted(commit.files().items()):
            parts.append(f"M 100644 inline {path}\n{data(text)}")
    return "".join(parts).encode()
