"""The `loaderbench` command, with all that drives asv and git."""
