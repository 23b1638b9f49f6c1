"""Takes over what jobs wrote to the overlay of HOME, which is format 1 of tools' state. Call these from a thread.

That format keeps each file at its absolute path below one folder, and marks a deletion with a device file. Most entries
move into the private HOME. Those in a folder of the user's that jobs see stay behind, and are mounted into that folder.
"""

import os
import stat
from collections.abc import Iterator

from ctxboxd.sandbox.plan import Plan, PrivateHome
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import is_within, real_path, within_any
from ctxboxd.support.safe_path import UNREACHABLE, remove_tree

# These start afresh if they would take many mounts.
_CACHES = """.cache .npm .cargo/registry .cargo/git go/pkg .m2/repository .gradle/caches .gradle/daemon .gradle/wrapper
    .bun/install/cache .bundle/cache .local/share/pnpm/store .composer/cache .nuget/packages .yarn/berry .conan2/p"""
_MAX_MOUNTS_FOR_A_CACHE = 20
_PACKAGE_FOLDERS = ("site-packages", "node_modules")


def take_over(private: PrivateHome, plan: Plan, mounted_on: set[str]) -> tuple[str, ...]:
    """Moves what it can from `private.saved_in` into the private HOME. Returns the paths to mount from there."""
    old, home = private.saved_in, private.home
    if os.path.exists(index := f"{os.path.dirname(old)}/seen.json"):
        _remove_deletion_marks(old)
        remove_tree(f"{os.path.dirname(old)}/pending")
        os.unlink(index)
    for parent in (path for path in private.own if real_path(old + path) == real_path(old) + path):
        for path in (f"{parent}/{name}" for name in _names(old + parent)):
            is_free = path not in (*private.own, *mounted_on) and not os.path.lexists(private.stored_at(path))
            if is_free and path.startswith(f"{home}/."):
                with logging_failure(f"moving {path} into the private HOME"):
                    os.rename(old + path, private.stored_at(path))
    for cache in (f"{home}/{name}" for name in _CACHES.split()):
        is_there = real_path(old + cache) == real_path(old) + cache and os.path.isdir(old + cache)
        if is_there and len([*_still_wanted(old, cache, plan, private.own)]) > _MAX_MOUNTS_FOR_A_CACHE:
            remove_tree(old + cache)
    saved = tuple(_still_wanted(old, "", plan, private.own))
    if not saved and not any(files for _, _, files in os.walk(old)):
        remove_tree(os.path.dirname(old))
    return saved


def _names(folder: str) -> list[str]:
    with logging_failure(f"listing {folder}", errnos=UNREACHABLE):
        return sorted(os.listdir(folder)) if not os.path.islink(folder) else []
    return []


def _remove_deletion_marks(folder: str) -> None:
    """It also unlocks each folder, as Go makes its own read-only."""
    os.chmod(folder, stat.S_IMODE(os.lstat(folder).st_mode) | 0o700)
    for path in (f"{folder}/{name}" for name in _names(folder)):
        if stat.S_ISCHR(mode := os.lstat(path).st_mode):
            os.unlink(path)
        elif stat.S_ISDIR(mode):
            _remove_deletion_marks(path)


def _still_wanted(old: str, folder: str, plan: Plan, own: tuple[str, ...]) -> Iterator[str]:
    """Yields the largest entries that the user has no newer version of."""
    for path in (f"{folder}/{name}" for name in _names(old + folder)):
        if within_any(path, (*plan.writable, *plan.closed())):
            continue
        kept = os.lstat(old + path)
        is_on_the_way = any(is_within(inner, path) for inner in (*own, *plan.home.shown, *plan.private))
        if stat.S_ISDIR(kept.st_mode) and (is_on_the_way or (os.path.isdir(path) and not os.path.islink(path))):
            yield from _still_wanted(old, path, plan, own)
            continue
        # A package's files come and go together, so any change of the user's to their folder outdates them.
        theirs = folder if os.path.basename(folder) in _PACKAGE_FOLDERS else path
        if not os.path.lexists(theirs) or os.lstat(theirs).st_ctime_ns <= kept.st_ctime_ns:
            yield path
