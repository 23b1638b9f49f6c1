"""Source code: its definitions, and what a file is for."""
