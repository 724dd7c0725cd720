"""`harness.cached`: the fixed part of loading is done once, for all processes of a job.

This file and `store` import neither NumPy nor torch, since `run` opens the store before the script
has set their variables.
"""

from loaderbench.loaders import LoaderError


class CacheError(LoaderError):
    """Something that was declared as cached cannot be."""
