"""Hides a path by allowing everything beside it. Unlike a mount, that holds even if another file takes its name."""

import os
from collections.abc import Collection
from functools import lru_cache

from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import Stamp, parents, stamp, within_any
from ctxboxd.support.safe_path import UNREACHABLE

# A device and an inode.
Identity = tuple[int, int]


def _identity(path: str) -> Identity | None:
    with logging_failure("looking at a path for the sandbox", errnos=UNREACHABLE):
        return (status := os.lstat(path)).st_dev, status.st_ino
    return None


def siblings_of(closed: Collection[str]) -> dict[str, Identity | None]:
    """Returns the entries of each folder above a closed path, except those that are or hold one."""
    on_the_way = {folder for path in closed for folder in parents(path)}
    folders = (folder for folder in sorted(on_the_way) if not within_any(folder, closed))
    # A Landlock rule belongs to an inode. So a rule for another name of these, such as a bind mount, would open them.
    avoided, same = {*closed, *on_the_way}, {*map(_identity, (*closed, *on_the_way))}
    entries = (entry for folder in folders for entry in entries_of(folder, stamp(folder)))
    return {path: identity for path, identity in entries if path not in avoided and identity not in same}


@lru_cache(256)
def entries_of(folder: str, _version: Stamp) -> list[tuple[str, Identity | None]]:
    """Lists a folder. `_version` is its stamp, which keeps the cache current."""
    with logging_failure(f"listing {folder}", errnos=UNREACHABLE), os.scandir(folder) as entries:
        return [(path, _identity(path)) for path in sorted(entry.path for entry in entries)]
    return []
