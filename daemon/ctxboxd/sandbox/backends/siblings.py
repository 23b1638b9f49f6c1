"""Hides a path by naming everything else, which holds even if another file takes its name."""

import os
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

from ctxboxd.support.files import Stamp, parents, stamp, within_any

# A device and an inode.
Identity = tuple[int, int]


def _identity(path: str) -> Identity | None:
    with suppress(OSError):
        return (status := os.lstat(path)).st_dev, status.st_ino
    return None


def beside(closed: Collection[str]) -> dict[str, Identity | None]:
    """Each entry of the folders on the way down to what is closed, but for that way itself."""
    on_the_way = {folder for path in closed for folder in parents(path)}
    folders = (folder for folder in sorted(on_the_way) if not within_any(folder, closed))
    # A rule belongs to an inode, so one for another name of these, as a bind mount gives, would open them.
    avoided, same = {*closed, *on_the_way}, {*map(_identity, (*closed, *on_the_way))}
    entries = (entry for folder in folders for entry in entries_of(folder, stamp(folder)))
    return {path: identity for path, identity in entries if path not in avoided and identity not in same}


@lru_cache(256)
def entries_of(folder: str, _version: Stamp) -> list[tuple[str, Identity | None]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [(path, _identity(path)) for path in sorted(entry.path for entry in entries)]
    return []
