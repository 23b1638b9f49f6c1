"""Fuzzing of what ctxbox parses itself. Scripts are only judged, never run, and nothing is connected to."""
