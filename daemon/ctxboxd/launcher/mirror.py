"""Mirrors a package cache inside the sandbox.

Arguments: source, target, the parts to link (never rewritten) and the parts to copy (updated in place).
"""

import os
import sys
from collections.abc import Iterator

_REWRITTEN = (".lock", "list", "latest")


def _files(source: str, parts: str) -> Iterator[str]:
    for part in filter(None, parts.split(",")):
        if os.path.isfile(f"{source}/{part}"):
            yield part
        for folder, _, names in os.walk(f"{source}/{part}"):
            inside = folder[len(source) + 1 :]
            yield from (f"{inside}/{name}" for name in names if not name.endswith(_REWRITTEN))


def main() -> None:
    source, target, linked, copied = sys.argv[1:]
    for name in _files(source, linked):
        if not os.path.lexists(f"{target}/{name}") and os.access(f"{source}/{name}", os.R_OK):
            os.makedirs(os.path.dirname(f"{target}/{name}"), exist_ok=True)
            os.symlink(f"{source}/{name}", f"{target}/{name}")
    for name in _files(source, copied):
        theirs, ours = f"{source}/{name}", f"{target}/{name}"
        if not os.path.exists(ours) or os.path.getmtime(ours) < os.path.getmtime(theirs):
            os.makedirs(os.path.dirname(ours), exist_ok=True)
            with open(theirs, "rb") as original, open(ours, "wb") as copy:
                copy.write(original.read())
