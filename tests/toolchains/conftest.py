import os

# These tests need the programs and the namespace that `scripts/test-toolchains` provides.
collect_ignore_glob = [] if "TOOLCHAINS" in os.environ else ["test_*.py"]
