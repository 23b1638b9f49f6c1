"""A supervisor's work while its job lives: it answers the job's writes, obeys the daemon and checks the limits."""

import os
import re
import select
import socket
import time
from typing import Any

from ctxboxd.launcher import loopback, processes
from ctxboxd.launcher.cgroup import JobCgroup
from ctxboxd.launcher.processes import LISTING
from ctxboxd.launcher.spec import (
    BEGIN,
    INTERRUPT,
    KILLED,
    LISTENING,
    MEMORY,
    PAUSE,
    PROCESSES,
    SOCKETS,
    Ending,
    Spec,
    pack,
    read_message,
)
from ctxboxd.launcher.tree import JobTree
from ctxboxd.launcher.writes.recorder import Recorder
from ctxboxd.launcher.writes.watch import Watch

_WATCH_SECONDS = 0.25
_EXIT_CODE = re.compile(rb'"exit-code": (\d+)')


class DaemonLink:
    """The supervisor's end of the control socket."""

    def __init__(self, control: int) -> None:
        self.control = control
        self._has_gone = False

    def tell(self, message: tuple[Any, ...]) -> None:
        data = pack(message)
        while data:
            data = data[os.write(self.control, data) :]

    def hear(self) -> bytes:
        try:
            return os.read(self.control, 1)
        except ConnectionError:
            return b""

    def ask(self, *question: Any) -> Any:
        """Gives None once the daemon has closed the socket."""
        try:
            if not self._has_gone:
                self.tell(question)
                if answer := read_message(self.control):
                    return answer[0]
        except ConnectionError:
            pass
        self._has_gone = True
        return None


class RunningJob:
    """A job that has started."""

    def __init__(
        self,
        job: int,
        spec: Spec,
        cgroup: JobCgroup | None,
        daemon: DaemonLink,
        listener: int | None,
        status: int | None,
    ) -> None:
        """`status` is the file that bubblewrap has as FAREWELL_FD."""
        self._status = status
        # The script's exit code, if it has ended and left nothing, while its sandbox is still being taken down.
        self.early_code: int | None = None
        self._job, self._spec, self._cgroup, self._daemon = job, spec, cgroup, daemon
        self._tree, self.recorder = JobTree(spec.helpers), None
        if listener is not None:
            self.recorder = Recorder(Watch(*spec.watch), spec.scratch, listener, daemon.ask, self._note_close)
        # This is None while a standby or a session is idle, until the daemon says that a script has begun.
        self._next_check: float | None = None
        self._left: int | None = None

    def wait(self, orders: socket.socket, child_ended: int) -> Ending:
        daemon, recorder = self._daemon, self.recorder
        sources = [daemon.control, child_ended, orders.fileno()]
        while True:
            pause = None if self._next_check is None else max(0, self._next_check - time.monotonic())
            ready = recorder.serve(sources, pause) if recorder else select.select(sources, [], [], pause)[0]
            if self.early_code is not None:
                return Ending(self.early_code, self._cgroup.exceeded() if self._cgroup else "", left=0)
            if child_ended in ready:
                os.read(child_ended, 4096)
                if (code := _reap(self._job)) is not None:
                    left = self._left if self._spec.helpers else len(self._tree.scripts())
                    return Ending(code, self._cgroup.exceeded() if self._cgroup else "", left=left)
            if daemon.control in ready:
                if not (heard := daemon.hear()):
                    return Ending(KILLED)
                if heard == BEGIN:
                    self._begin()
                elif self._next_check is None:
                    self._tree.freeze()
            elif orders.fileno() in ready and not self._obey(orders):
                return Ending(KILLED)
            elif self._next_check is not None and time.monotonic() >= self._next_check:
                if exceeded := self._exceeded():
                    return Ending(KILLED, exceeded)
                self._next_check = time.monotonic() + _WATCH_SECONDS

    def _begin(self) -> None:
        if (record := read_message(self._daemon.control)) and self.recorder:
            self.recorder.begin(*record)
        self._tree.thaw()
        self._next_check = time.monotonic() + _WATCH_SECONDS

    def _obey(self, orders: socket.socket) -> bool:
        """Gives False if the daemon has gone."""
        try:
            name, *details = read_message(orders.fileno()) or ("",)
            inside = self._tree.innermost_helper()
            if name == SOCKETS and inside:
                loopback.send_sockets(orders, inside, *details)
            elif name == LISTENING and inside:
                orders.sendall(pack((*loopback.listening_ports(inside),)))
            elif name == PAUSE:
                orders.sendall(pack(self._pause()))
            elif name:
                if name == INTERRUPT:
                    self._tree.interrupt(*details)
                orders.sendall(pack(()))
            return bool(name)
        except ConnectionError:
            return False

    def _pause(self) -> Ending:
        self._tree.freeze()
        self._tree.end_interrupted()
        self._next_check, alive, left = None, self._tree.scripts(), len(self._tree.started_in_call())
        ending = Ending(0, self._exceeded(), left=left, memory=sum(LISTING.resident_bytes(alive).values()))
        return self.recorder.pause(ending, alive) if self.recorder else ending

    def _exceeded(self) -> str:
        # The watchdog runs beside a cgroup too: a job has the rights to start a process outside it.
        return (self._cgroup and self._cgroup.exceeded()) or _exceeded_limit(self._spec)

    def _note_close(self, pid: int) -> bool:
        """A moment later bubblewrap exits, and the kernel ends all that the script left. Gives whether that is none."""
        if pid == self._job and self._spec.helpers and self._status is not None:
            self._left = len(self._tree.scripts())
            if not self._left and (found := _EXIT_CODE.search(os.pread(self._status, 4096, 0))):
                self.early_code = int(found[1])
        return self.early_code is not None


def _reap(job: int) -> int | None:
    """Collect ended children, adopted ones too. The job's exit code, if it was among them."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == job:
            code = os.waitstatus_to_exitcode(ended[1])
            return code if code >= 0 else 128 - code
    return None


def _exceeded_limit(spec: Spec) -> str:
    tree = LISTING.of_the_job()
    if spec.max_processes and len(tree) > spec.max_processes:
        return PROCESSES
    if spec.max_memory and processes.uses_more_memory(tree, spec.max_memory):
        return MEMORY
    return ""
