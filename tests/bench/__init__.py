"""Benchmarks. Run them from tests/, with ctxbox installed: `python -m bench.NAME`."""
