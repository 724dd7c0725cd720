"""The errors that reach a user as a message, with no traceback."""

import re


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


class Skip(Exception):
    """A case that cannot run on this commit or machine. The message is the reason."""


def as_skip(error: BaseException) -> Skip | None:
    """The error as a reason to skip. A package that cannot work here is no fault of the commit."""
    if "Could not load libtorchcodec" in str(error):
        remedy = "Install them, with `apt install ffmpeg` or `conda install ffmpeg`"
        return Skip(f"torchcodec needs FFmpeg's shared libraries. {remedy}")
    return error if isinstance(error, Skip) else None


def cause_of(error: BaseException) -> str:
    """The error in one line, without any traceback that its message holds."""
    text = str(error) if isinstance(error, Skip | UserError) else f"{type(error).__name__}: {error}"
    if "Original Traceback" in text:  # a worker's, which torch passes on
        text = re.sub(r"(?s)^.*?Original Traceback[^\n]*\n", "", text.replace("\\n", "\n"))
        last = re.split(r"\n(?:The above exception|During handling).*\n+Traceback.*\n", text)[-1]
        text = re.sub(r"^([ \t].*\n)*", "", last)
    return " ".join(re.split(r"Traceback \(most recent|\[start of ", text)[0].split())


def explain(error: BaseException) -> str:
    """Its cause, without the paths of this machine."""
    return re.sub(r"(?<![\w./])/(?!dev/shm)(?:[^/'\"\n:,()]+/)+", "", cause_of(error))[:300]
