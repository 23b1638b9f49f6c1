"""The small process that starts jobs. It uses the standard library alone, so it is cheap to fork."""
