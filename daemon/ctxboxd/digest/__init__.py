"""Output in, reply out. Nothing here does I/O."""
