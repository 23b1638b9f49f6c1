"""Also runs as a plain file under `python -I -S`, which is how installed hooks start."""

import sys

if not __package__:
    sys.path.append(__file__.rsplit("/", 2)[0])

from ctxbox.main import main

main()
