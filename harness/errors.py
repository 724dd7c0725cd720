"""The errors on which a case of our suite is skipped."""

from loaderbench.errors import Skip


def as_skip(error: BaseException) -> Skip | None:
    """Return the error as a reason to skip a case, or None if it is a real failure.

    A package that cannot work on this machine is no fault of the commit.
    """
    if "Could not load libtorchcodec" in str(error):
        remedy = "Install them, with `apt install ffmpeg` or `conda install ffmpeg`"
        return Skip(f"torchcodec needs FFmpeg's shared libraries. {remedy}")
    return error if isinstance(error, Skip) else None
