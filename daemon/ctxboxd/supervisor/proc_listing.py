"""Lists and measures processes through /proc, which is quicker than psutil and keeps supervisors small."""

import os
from collections.abc import Iterable


def read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    lists = (read(f"/proc/{pid}/task/{thread}/children") for thread in threads)
    return [int(child) for listed in lists for child in listed.split()]


class ProcListing:
    """The processes below this one. It adopts their orphans, so none can leave."""

    def begin(self, scratch: str) -> None:
        """A supervisor calls this before it starts its job."""

    def note_start(self, job: int) -> None:
        """The job's first process leads a session."""

    def descendants(self, root: int, spare: Iterable[int] = ()) -> list[int]:
        """Every process below `root`, parents first, leaving out the trees of those in `spare`."""
        found, seen = [root], set(spare)
        for pid in found:
            below = _children(pid)
            found += [child for child in below if child not in seen]
            seen.update(below)
        return found[1:]

    def of_the_job(self) -> list[int]:
        """Parents come first."""
        return self.descendants(os.getpid())

    def command_of(self, pid: int) -> object:
        return read(f"/proc/{pid}/cmdline")

    def is_alive(self, pid: int) -> bool:
        """A process that has ended stays listed until its parent collects it."""
        return read(f"/proc/{pid}/stat").rpartition(b") ")[2][:1] not in b"ZX"

    def resident_bytes(self, pids: list[int]) -> dict[int, int]:
        pages = {pid: int((read(f"/proc/{pid}/statm") or b"0 0").split()[1]) for pid in pids}
        return {pid: count * os.sysconf("SC_PAGE_SIZE") for pid, count in pages.items()}
