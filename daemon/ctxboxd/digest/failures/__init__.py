"""Finds failed tests and compilers' findings in output, groups them by cause, and compares them between runs."""
