"""Settings and rules: their schema, the files that hold them, and which are in force for a call."""
