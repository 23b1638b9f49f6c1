"""The digest of a log: output in which a few lines matter, and the rest is routine."""
