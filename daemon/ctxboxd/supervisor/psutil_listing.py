"""Lists and measures processes where /proc can't, as on macOS. It starts no process to do so."""

import os
from collections.abc import Callable, Iterable
from typing import TypeVar

import psutil

from ctxboxd.supervisor.sandbox_marker import has_marker

T = TypeVar("T")


def _ask(pid: int, question: Callable[[psutil.Process], T], otherwise: T) -> T:
    """Returns `otherwise` for a process that has ended or is another user's."""
    try:
        return question(psutil.Process(pid))
    except (psutil.Error, OSError, SystemError):  # psutil 7.2.2 raises the last if macOS withholds a command line.
        return otherwise


def _session_of(pid: int) -> int:
    return _ask(pid, lambda _: os.getsid(pid), 0)


class PsutilListing:
    """Stands in for ProcListing. Nothing adopts orphans there, so a job's are told by other signs."""

    def __init__(self) -> None:
        self._scratch, self._job = "", 0
        self._members: dict[int, None] = {}
        # Processes that are older than the job, or have been found to be someone else's.
        self._others: set[int] = set()

    def begin(self, scratch: str) -> None:
        self._scratch, self._others = scratch, set(psutil.pids())

    def note_start(self, job: int) -> None:
        self._job = job

    def descendants(self, root: int, spare: Iterable[int] = ()) -> list[int]:
        def below(pid: int) -> list[int]:
            children: list[psutil.Process] = _ask(pid, lambda process: process.children(recursive=True), [])
            return [child.pid for child in children]

        spared = {pid for top in spare for pid in (top, *below(top))}
        return [pid for pid in below(root) if pid not in spared]

    def of_the_job(self) -> list[int]:
        present = set(psutil.pids())
        sessions = {self._job, *map(_session_of, self._members)} - {0, os.getsid(0)}
        self._others &= present
        self._members = {pid: None for pid in self._members if pid in present}
        new = present - self._others - self._members.keys()
        parents = {pid: _ask(pid, psutil.Process.ppid, 0) for pid in sorted(new)}
        strays = [pid for pid in parents if self._is_stray(pid, sessions)]
        while found := [pid for pid, parent in parents.items() if parent in (os.getpid(), *self._members)] or strays:
            self._members |= dict.fromkeys(found)
            parents = {pid: parent for pid, parent in parents.items() if pid not in found}
            strays = [pid for pid in strays if pid not in found]
        self._others |= parents.keys()
        return [*self._members]

    def _is_stray(self, pid: int, sessions: set[int]) -> bool:
        if _session_of(pid) in sessions:
            return True
        if not self._scratch:
            return False
        if has_marker(pid, self._scratch):
            return True
        # This is for a job without a sandbox. Apple's own programs show no environment.
        env = _ask(pid, psutil.Process.environ, dict[str, str]())
        # A shell's commands have a $TMPDIR that outlasts the scratch folder.
        return env.get("TMPDIR", "").startswith(f"{self._scratch}/") or env.get("CTXBOX_SCRATCH") == self._scratch

    def command_of(self, pid: int) -> object:
        return _ask(pid, psutil.Process.cmdline, list[str]())

    def is_alive(self, pid: int) -> bool:
        return _ask(pid, psutil.Process.status, psutil.STATUS_ZOMBIE) != psutil.STATUS_ZOMBIE

    def resident_bytes(self, pids: list[int]) -> dict[int, int]:
        return {pid: _ask(pid, lambda process: process.memory_info().rss, 0) for pid in pids}

    def kill_strays(self, scratch: str) -> None:
        """Kills what is left of a job whose supervisor was killed."""
        self._scratch = scratch
        for pid in [pid for pid in psutil.pids() if self._is_stray(pid, set())]:
            for each in (pid, *self.descendants(pid)):
                _ask(each, psutil.Process.kill, None)


def listening_ports() -> set[int]:
    """Returns the ports of this user's processes. macOS shows no others without root."""

    def ports_of(process: psutil.Process) -> set[int]:
        return {link.laddr.port for link in process.net_connections("tcp") if link.status == psutil.CONN_LISTEN}

    return {port for pid in psutil.pids() for port in _ask(pid, ports_of, set[int]())}
