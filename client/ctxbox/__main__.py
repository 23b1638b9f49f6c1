"""Runs the client. Installed hooks run this as a plain file under `python -I -S`, for the quickest start."""

import sys

if not __package__:
    folder = __file__.rsplit("/", 2)[0]
    # Hooks name a copy of this file in share/, whose path survives an upgrade to another version of Python.
    if folder.endswith("/share"):
        prefix = folder.removesuffix("/share")
        folder = f"{prefix}/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    sys.path.append(folder)

from ctxbox.main import main

main()
