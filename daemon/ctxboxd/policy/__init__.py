"""Permission rules: their grammar, what a script would run, and whether that is allowed. Start at `decide`."""
