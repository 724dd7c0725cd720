"""Measuring what is new, confirming what changed, and joining the results of shards."""
