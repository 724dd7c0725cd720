"""The errors that reach a user as a message, with no traceback."""

import re
import traceback
from typing import NamedTuple

LONGEST_REASON = 300  # characters, since a reason is stored and shown with each case


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


class Skip(Exception):
    """A case that cannot run on this commit or machine. The message is the reason."""


class TracebackFrame(NamedTuple):
    file: str
    line: int
    function: str


def frames_of(error: BaseException) -> list[TracebackFrame]:
    """List where the error came from, innermost last, and then where its cause did.

    torch passes a worker's frames on only as text in the message, so those are read from there.
    """
    frames = [
        TracebackFrame(f.filename, f.lineno or 0, f.name)
        for f in traceback.extract_tb(error.__traceback__)
    ]
    quoted = re.findall(r'File "([^"]+)", line (\d+), in (\S+)', str(error).replace("\\n", "\n"))
    frames += [TracebackFrame(file, int(line), function) for file, line, function in quoted]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append(TracebackFrame(error.filename, error.lineno or 0, "<module>"))
    cause = error.__cause__
    return frames + (frames_of(cause) if cause and cause is not error else [])


def cause_of(error: BaseException) -> str:
    """Return the error in one line, without any traceback that its message holds."""
    text = str(error) if isinstance(error, Skip | UserError) else f"{type(error).__name__}: {error}"
    if "Original Traceback" in text:  # a worker's, which torch passes on
        text = re.sub(r"(?s)^.*?Original Traceback[^\n]*\n", "", text.replace("\\n", "\n"))
        # The last of a chain of errors counts. Its indented lines are frames.
        last = re.split(r"\n(?:The above exception|During handling).*\n+Traceback.*\n", text)[-1]
        text = re.sub(r"^([ \t].*\n)*", "", last)
    return " ".join(re.split(r"Traceback \(most recent|\[start of ", text)[0].split())


def explain(error: BaseException) -> str:
    """Return the error in one short line, without the folders of this machine."""
    return without_paths(cause_of(error))


def without_paths(text: str) -> str:
    """Shorten a text, and cut each path in it down to the file's name, except in /dev/shm."""
    return re.sub(r"(?<![\w./])/(?!dev/shm)(?:[^/'\"\n:,()]+/)+", "", text)[:LONGEST_REASON]
