"""Stored runs: their output and records on disk, and the replies made from them."""
