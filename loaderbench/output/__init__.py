"""Whether two outputs are the same: the one rule, for every command."""
