"""Rules in, a decision out. Nothing here does I/O."""
