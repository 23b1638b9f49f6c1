"""One process per job: it starts the job, watches its limits, and leaves nothing of it behind.

The job ends when its first process exits or the control socket closes. The daemon closes that for
a timeout or a cancel, and the kernel closes it when the daemon dies.
"""

import fcntl
import os
import re
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from ctxbox.system import SYSTEM
from ctxboxd.network import namespace
from ctxboxd.protected.path_rules import Watch
from ctxboxd.supervisor import process_tree
from ctxboxd.supervisor.cgroup import JobCgroup
from ctxboxd.supervisor.dispatcher import Recorder
from ctxboxd.supervisor.messages import (
    BEGIN,
    HIGHEST_FD,
    INTERRUPT,
    KILLED,
    LISTENING,
    MEMORY,
    PAUSE,
    PROCESSES,
    RULESET_FD,
    SOCKETS,
    STATUS_FD,
    ExitReport,
    LaunchSpec,
    pack,
    read_message,
)
from ctxboxd.supervisor.process_tree import LISTING, JobTree
from ctxboxd.support import kernel
from ctxboxd.support.safe_path import remove_tree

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
        spec: LaunchSpec,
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

    def wait(self, orders: socket.socket, child_ended: int) -> ExitReport:
        daemon, recorder = self._daemon, self.recorder
        sources = [daemon.control, child_ended, orders.fileno()]
        while True:
            pause = None if self._next_check is None else max(0, self._next_check - time.monotonic())
            ready = recorder.serve(sources, pause) if recorder else select.select(sources, [], [], pause)[0]
            if self.early_code is not None:
                return ExitReport(self.early_code, self._cgroup.exceeded() if self._cgroup else "", left=0)
            if child_ended in ready:
                os.read(child_ended, 4096)
                if (code := _reap(self._job)) is not None:
                    left = self._left if self._spec.helpers else len(self._tree.scripts())
                    return ExitReport(code, self._cgroup.exceeded() if self._cgroup else "", left=left)
            if daemon.control in ready:
                if not (heard := daemon.hear()):
                    return ExitReport(KILLED)
                if heard == BEGIN:
                    self._begin()
                elif self._next_check is None:
                    self._tree.freeze()
            elif orders.fileno() in ready and not self._obey(orders):
                return ExitReport(KILLED)
            elif self._next_check is not None and time.monotonic() >= self._next_check:
                if exceeded := self._exceeded():
                    return ExitReport(KILLED, exceeded)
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
                namespace.send_sockets(orders, inside, *details)
            elif name == LISTENING and inside:
                orders.sendall(pack((*namespace.listening_ports(inside),)))
            elif name == PAUSE:
                orders.sendall(pack(self._pause()))
            elif name:
                if name == INTERRUPT:
                    self._tree.interrupt(*details)
                orders.sendall(pack(()))
            return bool(name)
        except ConnectionError:
            return False

    def _pause(self) -> ExitReport:
        self._tree.freeze()
        self._tree.end_interrupted()
        self._next_check, alive, left = None, self._tree.scripts(), len(self._tree.started_in_call())
        ending = ExitReport(
            0, self._exceeded(), left=left, memory=sum(LISTING.resident_bytes(alive).values())
        )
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


def _exceeded_limit(spec: LaunchSpec) -> str:
    tree = LISTING.of_the_job()
    if spec.max_processes and len(tree) > spec.max_processes:
        return PROCESSES
    if spec.max_memory and process_tree.uses_more_memory(tree, spec.max_memory):
        return MEMORY
    return ""


_COULD_NOT_START = 127
# Signals that Python, or whoever started the daemon, may have set to be ignored.
_IGNORED = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def supervise(control: int, orders: int, passed: dict[int, int]) -> None:
    """`passed` maps the numbers that the job will see to descriptors of this process."""
    if SYSTEM.has_proc:
        kernel.adopt_orphans()
    message = read_message(control)
    if message is None:
        return
    spec = LaunchSpec(*message)
    child_ended, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # A service manager signals every process of the service; the daemon decides when jobs end.
    signal.signal(signal.SIGTERM, lambda *_: None)
    ending, cgroup, daemon = ExitReport(_COULD_NOT_START), _make_cgroup(spec), DaemonLink(control)
    LISTING.begin(spec.scratch)
    status = kernel.memory_file(b"") if STATUS_FD in (spec.documents or ()) else None
    job, listener = _start(spec, passed | ({} if status is None else {STATUS_FD: os.dup(status)}), cgroup)
    has_told = False
    try:
        if job:
            LISTING.note_start(job)
            running = RunningJob(job, spec, cgroup, daemon, listener, status)
            try:
                ending = running.wait(socket.socket(fileno=orders), child_ended)
                # Taking the namespaces down is half of a short run, so the reply doesn't wait for it.
                if has_told := running.early_code is not None:
                    daemon.tell(running.recorder.finish(ending) if running.recorder else ending)
            finally:
                _end_tree(job)
            if running.recorder and not has_told:
                ending = running.recorder.finish(ending)
    finally:
        with suppress(OSError):
            remove_tree(spec.scratch)
            if cgroup:
                cgroup.remove()
    if not has_told:
        daemon.tell(ending)


def _make_cgroup(spec: LaunchSpec) -> JobCgroup | None:
    if not spec.cgroups or not spec.max_memory:
        return None
    try:
        return JobCgroup(spec.cgroups, spec.max_memory, spec.max_processes)
    except OSError as error:
        print(f"supervisor: no cgroup, so the watchdog alone limits this job: {error}", file=sys.stderr)
        return None


def _descriptors(spec: LaunchSpec, passed: dict[int, int]) -> dict[int, int]:
    """What the job gets at each number, parked where putting one in place can't overwrite another."""
    descriptors = {0: os.open(spec.stdin, os.O_RDONLY), **passed}
    for number, content in (spec.documents or {}).items():
        descriptors[number] = passed.get(number) or kernel.memory_file(content)
    if spec.ruleset:
        descriptors[RULESET_FD] = kernel.build_ruleset(spec.ruleset)
    return {to: fcntl.fcntl(at, fcntl.F_DUPFD_CLOEXEC, HIGHEST_FD + 1) for to, at in descriptors.items()}


def _start(
    spec: LaunchSpec, passed: dict[int, int], cgroup: JobCgroup | None
) -> tuple[int | None, int | None]:
    """Gives the job's pid, and the descriptor on which its writes are heard."""
    descriptors: dict[int, int] = {}
    try:
        descriptors = _descriptors(spec, passed)
        os.chdir(spec.cwd)
        if job := None if spec.seccomp or spec.watch or cgroup else _spawn(spec, descriptors):
            return job, None
        near, far = socket.socketpair()
        with near:
            with far:
                job = os.fork() or _confine_and_run(spec, descriptors, cgroup, far)
            sent = socket.recv_fds(near, 1, 1)[1] if spec.watch else []
        return job, next(iter(sent), None)
    except (OSError, ValueError) as error:
        _complain(passed[2], spec, error)
        return None, None
    finally:
        for descriptor in (*passed.values(), *descriptors.values()):
            os.close(descriptor)


def _spawn(spec: LaunchSpec, descriptors: dict[int, int]) -> int | None:
    """Where nothing must happen between fork and exec, this saves copying the interpreter."""
    moves = [(os.POSIX_SPAWN_DUP2, at, to) for to, at in descriptors.items()]
    try:
        return os.posix_spawn(
            spec.argv[0], spec.argv, spec.env, file_actions=moves, setsid=True, setsigdef=_IGNORED
        )
    except NotImplementedError:
        return None  # Portable builds of Python, such as conda's, lack `setsid` here.


def _complain(stderr: int, spec: LaunchSpec, error: BaseException) -> None:
    os.write(stderr, os.fsencode(f"ctxbox: could not start {spec.argv[0]}: {error}\n"))


def _confine_and_run(
    spec: LaunchSpec, descriptors: dict[int, int], cgroup: JobCgroup | None, supervisor: socket.socket
) -> int:
    try:
        signal.set_wakeup_fd(-1)
        for ignored in _IGNORED:
            signal.signal(ignored, signal.SIG_DFL)
        os.setsid()
        if SYSTEM.has_proc:
            kernel.die_with_parent()
        if cgroup:
            cgroup.join()
        if spec.watch:
            socket.send_fds(supervisor, [b"."], [kernel.listen_to_calls(Watch(*spec.watch).filter)])
        for number, descriptor in descriptors.items():
            os.dup2(descriptor, number)
        if spec.seccomp:
            kernel.enforce_ruleset(RULESET_FD)
            kernel.drop_capabilities()
            kernel.enforce_seccomp(spec.seccomp)
        os.execve(spec.argv[0], spec.argv, spec.env)
    except BaseException as error:
        _complain(descriptors[2], spec, error)
    finally:
        os._exit(_COULD_NOT_START)


def _end_tree(job: int) -> None:
    # Only Linux hands us the orphans. Elsewhere they are looked for, and stopped first so that they start no more.
    if not SYSTEM.has_proc:
        JobTree(0).freeze()
        process_tree.kill_all(LISTING.of_the_job())
    process_tree.kill_all([-job])
    try:
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                process_tree.kill_all(LISTING.of_the_job())
                os.waitpid(-1, 0)
    except ChildProcessError:
        pass
