"""Output that is not a log, and what the reader of each kind wants."""
