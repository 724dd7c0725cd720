"""Measuring scripts. A package, so that `-m scripts.NAME` does not find experanto's `scripts`."""
