"""Measuring and ending a tree of processes."""

import os
import signal
from collections.abc import Iterable

from ctxbox.system import SYSTEM
from ctxboxd.supervisor import process_tree
from ctxboxd.supervisor.proc_listing import ProcListing, read

_SIGKILL = 9


def _listing() -> ProcListing:
    if SYSTEM.has_proc and os.path.exists("/proc/thread-self/children"):
        return ProcListing()
    from ctxboxd.supervisor.psutil_listing import PsutilListing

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


class JobTree:
    """Everything below the supervisor. `helpers` counts the sandbox's own processes, which come first."""

    def __init__(self, helpers: int) -> None:
        self._helpers = helpers
        self._frozen: set[int] = set()
        # Of a session: the processes of its earlier calls, and those of a call that was interrupted.
        self._earlier: set[int] = set()
        self._interrupted: set[int] = set()

    def scripts(self) -> list[int]:
        """The live processes that are the script's, not the sandbox's."""
        return [*filter(LISTING.is_alive, LISTING.of_the_job()[self._helpers :])]

    def innermost_helper(self) -> int | None:
        """It is in the sandbox's namespaces, and no script can move it to others. None until it has started."""
        found = LISTING.of_the_job()
        return found[self._helpers - 1] if 0 < self._helpers <= len(found) else None

    def freeze(self) -> None:
        while running := set(LISTING.of_the_job()) - self._frozen:
            process_tree.kill_all(running, signal.SIGSTOP)
            self._frozen |= running

    def thaw(self) -> None:
        self._earlier, self._frozen = self._frozen, set()
        process_tree.kill_all(self._earlier, signal.SIGCONT)

    def started_in_call(self) -> set[int]:
        """The first of the script's processes is the interpreter."""
        return set(self.scripts()[1:]) - self._earlier

    def interrupt(self, with_copies: bool) -> None:
        """Earlier calls' helpers, such as a pool's workers, are part of the session's state and are spared."""
        alive, self._interrupted = self.scripts(), self.started_in_call()
        copies = (
            pid for pid in alive if with_copies and LISTING.command_of(pid) == LISTING.command_of(alive[0])
        )
        process_tree.kill_all({*alive[:1], *copies, *self._interrupted}, signal.SIGINT)

    def end_interrupted(self) -> None:
        """What an interrupted call has left would otherwise go on in the next. Freeze the tree first."""
        for pid in self._interrupted & self._frozen:
            process_tree.kill_all([pid, *LISTING.descendants(pid)])
        self._interrupted = set()
