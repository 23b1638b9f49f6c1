"""Lists and measures processes through /proc, which is quicker than psutil and keeps supervisors small."""

import os
from collections.abc import Iterable

from ctxboxd.support.errors import logging_failure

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
    """Lists the processes below this one. A supervisor adopts their orphans, so none can leave the tree."""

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
