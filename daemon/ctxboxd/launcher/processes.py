"""Measuring and ending a tree of processes."""

import os
from collections.abc import Iterable

from ctxbox.system import SYSTEM
from ctxboxd.launcher.proc_listing import Listing, read

_SIGKILL = 9


def _listing() -> Listing:
    if SYSTEM.has_proc and os.path.exists("/proc/thread-self/children"):
        return Listing()
    from ctxboxd.launcher.psutil_listing import PsutilListing

    return PsutilListing()


LISTING = _listing()


def kill_all(pids: Iterable[int], signal: int = _SIGKILL) -> None:
    for pid in pids:
        try:  # noqa: SIM105 (contextlib would grow every supervisor)
            os.kill(pid, signal)
        except (ProcessLookupError, PermissionError):
            pass


def uses_more_memory(pids: list[int], limit: int) -> bool:
    resident = LISTING.resident_bytes(pids)
    in_files = _private_shm_size(pids[-1]) if pids else 0
    if sum(resident.values()) + in_files <= limit:
        return False
    # Forked workers share pages, so confirm with the slower count that divides those among them.
    rollups = {pid: read(f"/proc/{pid}/smaps_rollup") for pid in pids}
    total = sum(_field(rollups[pid], b"Pss") or size for pid, size in resident.items())
    mapped = sum(_field(rollup, b"Pss_Shmem") for rollup in rollups.values())
    return total + max(0, in_files - mapped) > limit


def _private_shm_size(pid: int) -> int:
    """Files in a sandbox's own /dev/shm take memory that belongs to no process."""
    folder = f"/proc/{pid}/root/dev/shm"
    try:
        if os.stat(folder).st_dev in (os.stat("/dev/shm").st_dev, os.stat("/").st_dev):
            return 0
        usage = os.statvfs(folder)
    except OSError:
        return 0
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize


def _field(rollup: bytes, name: bytes) -> int:
    _, found, rest = rollup.partition(b"\n%s:" % name)
    return int(rest.split()[0]) * 1024 if found else 0
