"""Two faster loaders, and splitting a loader across devices."""

from loaderbench.errors import UserError


class LoaderError(UserError, ValueError):
    """A loader that cannot be built, split or timed as asked. A ValueError, as torch's are."""
