"""This package holds two faster loaders, and splits a loader across devices."""

from loaderbench.errors import UserError


class LoaderError(UserError, ValueError):
    """A loader cannot be built, split or timed as asked. This is a ValueError, as torch's are."""
