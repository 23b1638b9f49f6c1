"""Finds out which kind of file system a folder is on. Call these from a thread."""

import os
import re
from functools import lru_cache

from ctxbox.system import SYSTEM
from ctxboxd.support.files import parents

LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "bcachefs", "tmpfs")
# These report every change. On others, such as NFS and WSL's Windows drives, a change that is made from elsewhere
# brings no event.
WATCHABLE_FILE_SYSTEMS = (*LOCAL_FILE_SYSTEMS, "overlay", "ecryptfs", "apfs", "hfs")


@lru_cache(1)
def _parsed(table: bytes) -> dict[str, str]:
    def unescaped(field: bytes) -> str:
        return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))

    return {unescaped(row[1]): row[2].decode() for row in map(bytes.split, table.splitlines())}


def mount_table() -> dict[str, str]:
    """Returns the type of each mounted file system, by its mount point."""
    if not SYSTEM.has_proc:
        import psutil

        return {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    # Every run asks for this, and psutil would take much longer.
    with open("/proc/self/mounts", "rb") as table:
        return _parsed(table.read())


def file_system_at(folder: str, mounts: dict[str, str]) -> str:
    """Returns the type of the file system that a real path is on."""
    return next((mounts[path] for path in (folder, *parents(folder)) if path in mounts), "")


def reports_every_change(top: str) -> bool:
    """Returns whether file events report every change in a folder and below it."""
    mounts, top = mount_table(), os.path.realpath(top)
    below = (kind for path, kind in mounts.items() if path.startswith(f"{top}/"))
    return all(kind in WATCHABLE_FILE_SYSTEMS for kind in (file_system_at(top, mounts), *below))
