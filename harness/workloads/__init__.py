"""Each workload once: how to set it up, what one call is, and what it returns."""
