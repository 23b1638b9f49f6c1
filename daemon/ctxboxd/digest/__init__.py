"""Turns a run's output into a reply that fits a byte budget. Nothing here does I/O."""
