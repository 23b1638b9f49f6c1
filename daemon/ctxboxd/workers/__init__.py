"""Processes for work that would hold the interpreter, or that may have to be killed."""
