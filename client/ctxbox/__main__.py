"""Also runs as a plain file under `python -I -S`, which is how installed hooks start."""

import sys

if not __package__:
    folder = __file__.rsplit("/", 2)[0]
    # The copy in share/ keeps its path when an upgrade brings another version of Python.
    if folder.endswith("/share"):
        folder = f"{folder[:-6]}/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
    sys.path.append(folder)

from ctxbox.main import main

main()
