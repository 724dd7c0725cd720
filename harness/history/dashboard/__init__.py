"""The published site: asv's pages, an overview beside them, and all results as CSV."""

from harness.history.dashboard.site import publish

__all__ = ["publish"]
