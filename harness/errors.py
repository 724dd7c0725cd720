"""The errors that reach a user as a message, with no traceback."""

import re


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


class Skip(Exception):
    """A case that cannot run on this commit or machine. The message is the reason."""


def explain(error: BaseException) -> str:
    """The error in one line, without the paths of this machine."""
    text = str(error) if isinstance(error, Skip) else f"{type(error).__name__}: {error}"
    # torch puts a worker's whole traceback into the message; its last line is the cause.
    lines = text.strip().splitlines()
    line = lines[-1] if "Traceback (most recent" in text else " ".join(" ".join(lines).split())
    return re.sub(r"(?<![\w./])/(?!dev/shm)(?:[^/'\"\n:,()]+/)+", "", line)[:300]
