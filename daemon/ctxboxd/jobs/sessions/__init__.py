"""Interpreters that keep their state from one call to the next."""
