"""Digests of output that is not a log: diffs, search matches, documents, listings, tables and JSON."""
