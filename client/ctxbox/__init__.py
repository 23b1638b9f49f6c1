"""The thin client. It uses the standard library alone, so that it starts quickly."""

__version__ = "0.2.0"
