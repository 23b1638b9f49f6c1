"""The file systems that folders lie on. Call these from a thread."""

import os
import re
from functools import lru_cache

from ctxbox.system import SYSTEM
from ctxboxd.support.files import parents

LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "bcachefs", "tmpfs")
# On the rest, such as NFS and WSL's Windows drives, a change that is made from elsewhere brings no event.
REPORT_EVERY_CHANGE = (*LOCAL_FILE_SYSTEMS, "overlay", "ecryptfs", "apfs", "hfs")


@lru_cache(1)
def _parsed(table: bytes) -> dict[str, str]:
    def unescaped(field: bytes) -> str:
        return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))

    return {unescaped(row[1]): row[2].decode() for row in map(bytes.split, table.splitlines())}


def mounted() -> dict[str, str]:
    """Each mount's kind of file system, by its path. Every run asks, and on Linux psutil would take much longer."""
    if not SYSTEM.has_proc:
        import psutil

        return {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    with open("/proc/self/mounts", "rb") as table:
        return _parsed(table.read())


def kind_at(folder: str, mounts: dict[str, str]) -> str:
    return next((mounts[path] for path in (folder, *parents(folder)) if path in mounts), "")


def reports_every_change(top: str) -> bool:
    """Whether file events tell of all that happens in a folder and below it."""
    mounts, top = mounted(), os.path.realpath(top)
    below = (kind for path, kind in mounts.items() if path.startswith(f"{top}/"))
    return all(kind in REPORT_EVERY_CHANGE for kind in (kind_at(top, mounts), *below))
