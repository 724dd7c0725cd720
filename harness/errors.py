"""The errors on which a case of our suite is skipped."""

from loaderbench.errors import Skip


def as_skip(error: BaseException) -> Skip | None:
    """The error as a reason to skip. A package that cannot work here is no fault of the commit."""
    if "Could not load libtorchcodec" in str(error):
        remedy = "Install them, with `apt install ffmpeg` or `conda install ffmpeg`"
        return Skip(f"torchcodec needs FFmpeg's shared libraries. {remedy}")
    return error if isinstance(error, Skip) else None
