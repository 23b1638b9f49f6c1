"""Lists, stops, interrupts, measures and kills the processes of a job."""

import os
import signal
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from ctxbox.system import SYSTEM
from ctxboxd.support.errors import logging_failure

if TYPE_CHECKING:
    from ctxboxd.supervisor.psutil_listing import PsutilListing

# The errors of reading /proc about a process that has ended, or is another user's.
GONE = (FileNotFoundError, ProcessLookupError, PermissionError)


def read_proc(path: str) -> bytes:
    """Returns the content of a file in /proc, which is empty if its process has gone."""
    with logging_failure("reading /proc", GONE), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""


def _children(pid: int) -> list[int]:
    with logging_failure("listing a process's threads", GONE):
        lists = (read_proc(f"/proc/{pid}/task/{thread}/children") for thread in os.listdir(f"/proc/{pid}/task"))
        return [int(child) for listed in lists for child in listed.split()]
    return []


class ProcListing:
    """Lists the processes below this one through /proc, which is quicker than psutil and keeps supervisors small.

    A supervisor adopts their orphans, so none can leave the tree.
    """

    def begin(self, scratch: str) -> None:
        """Called before the job starts, for a listing that must know which processes were there already."""

    def note_start(self, job: int) -> None:
        """Called with the job's first process, which leads a new session."""

    def descendants(self, root: int, spare: Iterable[int] = ()) -> list[int]:
        """Returns every process below `root`, parents first, leaving out the trees of those in `spare`."""
        found, seen = [root], set(spare)
        for pid in found:
            below = _children(pid)
            found += [child for child in below if child not in seen]
            seen.update(below)
        return found[1:]

    def of_the_job(self) -> list[int]:
        """Returns the job's processes, parents first."""
        return self.descendants(os.getpid())

    def command_of(self, pid: int) -> object:
        return read_proc(f"/proc/{pid}/cmdline")

    def is_alive(self, pid: int) -> bool:
        """Whether the process is no zombie. One that has ended stays listed until its parent collects it."""
        return read_proc(f"/proc/{pid}/stat").rpartition(b") ")[2][:1] not in b"ZX"

    def resident_bytes(self, pids: list[int]) -> dict[int, int]:
        pages = {pid: int((read_proc(f"/proc/{pid}/statm") or b"0 0").split()[1]) for pid in pids}
        return {pid: count * os.sysconf("SC_PAGE_SIZE") for pid, count in pages.items()}


def _listing_for_this_system() -> "ProcListing | PsutilListing":
    if SYSTEM.has_proc and os.path.exists("/proc/thread-self/children"):
        return ProcListing()
    from ctxboxd.supervisor.psutil_listing import PsutilListing

    return PsutilListing()


LISTING = _listing_for_this_system()


def kill_all(pids: Iterable[int], number: int = signal.SIGKILL) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


class JobTree:
    """Every process below the supervisor. `helpers` counts the sandbox's own processes, which come first."""

    def __init__(self, helpers: int) -> None:
        self._helpers = helpers
        self._frozen: set[int] = set()
        # In a session, these are the processes of its earlier calls, and those of a call that was interrupted.
        self._earlier: set[int] = set()
        self._interrupted: set[int] = set()

    def scripts(self) -> list[int]:
        """Returns the live processes that are the script's, not the sandbox's. The interpreter is the first."""
        return [*filter(LISTING.is_alive, LISTING.of_the_job()[self._helpers :])]

    def innermost_helper(self) -> int | None:
        """Returns a process in the sandbox's namespaces that no script can move to others, once it has started."""
        found = LISTING.of_the_job()
        return found[self._helpers - 1] if 0 < self._helpers <= len(found) else None

    def freeze(self) -> None:
        while running := set(LISTING.of_the_job()) - self._frozen:
            kill_all(running, signal.SIGSTOP)
            self._frozen |= running

    def thaw(self) -> None:
        self._earlier, self._frozen = self._frozen, set()
        kill_all(self._earlier, signal.SIGCONT)

    def started_in_call(self) -> set[int]:
        return set(self.scripts()[1:]) - self._earlier

    def interrupt(self, include_forks: bool) -> None:
        """Sends SIGINT. It spares earlier calls' processes, such as a pool's workers, which are the session's state."""
        alive, self._interrupted = self.scripts(), self.started_in_call()
        targets = {*alive[:1], *self._interrupted}
        if include_forks:
            targets |= {pid for pid in alive if LISTING.command_of(pid) == LISTING.command_of(alive[0])}
        kill_all(targets, signal.SIGINT)

    def kill_interrupted(self) -> None:
        """Kills what an interrupted call has left, which would otherwise go on in the next. Freeze the tree first."""
        for pid in self._interrupted & self._frozen:
            kill_all([pid, *LISTING.descendants(pid)])
        self._interrupted = set()


def open_descriptors(pid: int) -> Iterator[tuple[str, bool]]:
    """Yields what each of a process's descriptors refers to, and whether it is open for writing."""
    with logging_failure("listing a process's descriptors", GONE):
        for number in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{number}"
            with logging_failure("reading a process's descriptor", GONE):
                # The symlink's own mode says how the file was opened.
                yield os.readlink(link), bool(os.lstat(link).st_mode & stat.S_IWUSR)


def uses_more_memory(pids: list[int], limit: int) -> bool:
    resident = LISTING.resident_bytes(pids)
    in_files = _private_shm_bytes(pids[-1]) if pids else 0
    if sum(resident.values()) + in_files <= limit:
        return False
    # Forked workers share pages, so confirm with the slower count that divides those among them.
    rollups = {pid: read_proc(f"/proc/{pid}/smaps_rollup") for pid in pids}
    total = sum(_rollup_bytes(rollups[pid], b"Pss") or size for pid, size in resident.items())
    mapped = sum(_rollup_bytes(rollup, b"Pss_Shmem") for rollup in rollups.values())
    return total + max(0, in_files - mapped) > limit


def _private_shm_bytes(pid: int) -> int:
    """Returns the size of the files in a sandbox's own /dev/shm, which take memory that belongs to no process."""
    folder = f"/proc/{pid}/root/dev/shm"
    with logging_failure("measuring a job's /dev/shm", GONE):
        if os.stat(folder).st_dev not in (os.stat("/dev/shm").st_dev, os.stat("/").st_dev):
            usage = os.statvfs(folder)
            return (usage.f_blocks - usage.f_bfree) * usage.f_frsize
    return 0


def _rollup_bytes(rollup: bytes, name: bytes) -> int:
    _, found, rest = rollup.partition(b"\n%s:" % name)
    return int(rest.split()[0]) * 1024 if found else 0
