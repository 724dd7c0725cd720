"""The published site: asv's pages, an overview beside them, and all results as CSV."""
