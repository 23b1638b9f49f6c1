"""Hides a path by naming everything else, which holds even if another file takes its name."""

import os
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

from ctxboxd.support.files import Stamp, parents, stamp, within_any


def beside(closed: Collection[str]) -> dict[str, int]:
    """Each entry, with its inode, of the folders on the way down to what is closed, but for that way itself."""
    on_the_way = {folder for path in closed for folder in parents(path)}
    folders = (folder for folder in sorted(on_the_way) if not within_any(folder, closed))
    found = {path: inode for folder in folders for path, inode in entries_of(folder, stamp(folder))}
    for path in (*closed, *on_the_way):
        found.pop(path, None)
    return found


@lru_cache(256)
def entries_of(folder: str, _version: Stamp) -> list[tuple[str, int]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted((entry.path, entry.inode()) for entry in entries)
    return []
