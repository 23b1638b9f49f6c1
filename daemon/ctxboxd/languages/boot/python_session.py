"""Starts a Python session. Its arguments are the folder of the calls' files, and the outbox."""

import sys

# This folder is read-only in a sandbox, and the attempt to write there would be reported.
was_off, sys.dont_write_bytecode = sys.dont_write_bytecode, True
from ctxbox_session.calls import serve  # type: ignore[import-not-found]  # noqa: E402

sys.dont_write_bytecode = was_off
serve()
