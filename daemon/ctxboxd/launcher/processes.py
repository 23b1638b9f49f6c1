"""Finding, measuring and ending a tree of processes."""

import os
import sys
from collections.abc import Iterable

_SIGKILL = 9


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _ps_table() -> dict[int, tuple[int, int]]:
    """pid -> (parent, resident bytes), for systems without /proc."""
    import subprocess

    listing = subprocess.run(["/bin/ps", "-axo", "pid=,ppid=,rss="], capture_output=True).stdout
    rows = ([int(field) for field in line.split()] for line in listing.splitlines())
    return {pid: (parent, resident * 1024) for pid, parent, resident in rows}


def _parent_table() -> dict[int, int]:
    if sys.platform != "linux":
        return {pid: parent for pid, (parent, _) in _ps_table().items()}
    statuses = ((int(name), _read(f"/proc/{name}/stat")) for name in os.listdir("/proc") if name.isdigit())
    return {pid: int(status.rpartition(b")")[2].split()[1]) for pid, status in statuses if status}


def _listed_children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    lists = (_read(f"/proc/{pid}/task/{thread}/children") for thread in threads)
    return [int(child) for listed in lists for child in listed.split()]


def descendants(root: int, spare: Iterable[int] = ()) -> list[int]:
    """Every process below `root`, parents first, leaving out the trees of those in `spare`."""
    children: dict[int, list[int]] | None = None
    if not os.path.exists("/proc/thread-self/children"):
        children = {}
        for pid, parent in _parent_table().items():
            children.setdefault(parent, []).append(pid)
    found, seen = [root], set(spare)
    for pid in found:
        below = _listed_children(pid) if children is None else children.get(pid, [])
        found += [child for child in below if child not in seen]
        seen.update(below)
    return found[1:]


def command_of(pid: int) -> bytes:
    return _read(f"/proc/{pid}/cmdline")


def is_alive(pid: int) -> bool:
    """A process that has ended stays listed until its parent collects it."""
    if sys.platform != "linux":
        return True
    return _read(f"/proc/{pid}/stat").rpartition(b") ")[2][:1] not in b"ZX"


def kill_all(pids: Iterable[int], signal: int = _SIGKILL) -> None:
    for pid in pids:
        try:  # noqa: SIM105 (contextlib would grow every supervisor)
            os.kill(pid, signal)
        except (ProcessLookupError, PermissionError):
            pass


def resident_bytes(pids: list[int]) -> dict[int, int]:
    if sys.platform != "linux":
        return {pid: size for pid, (_, size) in _ps_table().items() if pid in pids}
    pages = {pid: int((_read(f"/proc/{pid}/statm") or b"0 0").split()[1]) for pid in pids}
    return {pid: count * os.sysconf("SC_PAGE_SIZE") for pid, count in pages.items()}


def uses_more_memory(pids: list[int], limit: int) -> bool:
    resident = resident_bytes(pids)
    in_files = _private_shm_size(pids[-1]) if pids else 0
    if sum(resident.values()) + in_files <= limit:
        return False
    # Forked workers share pages, so confirm with the slower count that divides those among them.
    rollups = {pid: _read(f"/proc/{pid}/smaps_rollup") for pid in pids}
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
