"""What `loaderbench loader` does to a user's loader: find it, diagnose it on each rank, tune it."""
