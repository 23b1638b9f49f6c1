"""One process per job: it starts the job, watches its limits, and leaves nothing of it behind.

The job ends when its first process exits or the control socket closes. The daemon closes that for
a timeout or a cancel, and the kernel closes it when the daemon dies.
"""

import fcntl
import os
import select
import signal
import socket
import sys
import time
from typing import Any

from ctxboxd.launcher import kernel, processes
from ctxboxd.launcher.cgroup import JobCgroup
from ctxboxd.launcher.scratch import remove_tree
from ctxboxd.launcher.spec import (
    BEGIN,
    HIGHEST_FD,
    KILLED,
    MEMORY,
    PROCESSES,
    RULESET_FD,
    Ending,
    Spec,
    pack,
    read_message,
)
from ctxboxd.launcher.writes.recorder import Recorder
from ctxboxd.launcher.writes.watch import Watch

_WATCH_SECONDS = 0.25
_COULD_NOT_START = 127
# Signals that Python, or whoever started the daemon, may have set to be ignored.
_IGNORED = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def supervise(control: int, passed: dict[int, int]) -> None:
    """`passed` maps the numbers that the job will see to descriptors of this process."""
    kernel.adopt_orphans()
    message = read_message(control)
    if message is None:
        return
    spec = Spec(*message)
    child_ended, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # A service manager signals every process of the service; the daemon decides when jobs end.
    signal.signal(signal.SIGTERM, lambda *_: None)
    ending, cgroup, daemon = Ending(_COULD_NOT_START), _make_cgroup(spec), _Daemon(control)
    job, listener = _start(spec, passed, cgroup)
    if job:
        recorder = (
            Recorder(Watch(*spec.watch), spec.scratch, listener, daemon.ask) if listener is not None else None
        )
        try:
            ending = _wait(job, spec, cgroup, daemon, child_ended, recorder)
        finally:
            _end_tree(job)
        if recorder:
            outside = recorder.outside
            ending = ending._replace(
                held=recorder.finish(),
                refused=[*outside.refused],
                was_last_refused=outside.was_last_refused,
                removed=[*outside.removed],
                dialled=[*recorder.dialled.commands.items()],
            )
    try:
        remove_tree(spec.scratch)
        if cgroup:
            cgroup.remove()
    finally:
        daemon.tell(ending)


class _Daemon:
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


def _make_cgroup(spec: Spec) -> JobCgroup | None:
    if not spec.cgroups or not spec.max_memory:
        return None
    try:
        return JobCgroup(spec.cgroups, spec.max_memory, spec.max_processes)
    except OSError as error:
        print(f"supervisor: no cgroup, so the watchdog alone limits this job: {error}", file=sys.stderr)
        return None


def _descriptors(spec: Spec, passed: dict[int, int]) -> dict[int, int]:
    """What the job gets at each number, parked where putting one in place can't overwrite another."""
    descriptors = {0: os.open(spec.stdin, os.O_RDONLY), **passed}
    for number, content in (spec.documents or {}).items():
        descriptors[number] = kernel.memory_file(content)
    if spec.ruleset:
        descriptors[RULESET_FD] = kernel.build_ruleset(spec.ruleset)
    return {to: fcntl.fcntl(at, fcntl.F_DUPFD_CLOEXEC, HIGHEST_FD + 1) for to, at in descriptors.items()}


def _start(spec: Spec, passed: dict[int, int], cgroup: JobCgroup | None) -> tuple[int | None, int | None]:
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


def _spawn(spec: Spec, descriptors: dict[int, int]) -> int | None:
    """Where nothing must happen between fork and exec, this saves copying the interpreter."""
    moves = [(os.POSIX_SPAWN_DUP2, at, to) for to, at in descriptors.items()]
    try:
        return os.posix_spawn(
            spec.argv[0], spec.argv, spec.env, file_actions=moves, setsid=True, setsigdef=_IGNORED
        )
    except NotImplementedError:
        return None  # Portable builds of Python, such as conda's, lack `setsid` here.


def _complain(stderr: int, spec: Spec, error: BaseException) -> None:
    os.write(stderr, os.fsencode(f"ctxbox: could not start {spec.argv[0]}: {error}\n"))


def _confine_and_run(
    spec: Spec, descriptors: dict[int, int], cgroup: JobCgroup | None, supervisor: socket.socket
) -> int:
    try:
        signal.set_wakeup_fd(-1)
        for ignored in _IGNORED:
            signal.signal(ignored, signal.SIG_DFL)
        os.setsid()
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


def _wait(
    job: int,
    spec: Spec,
    cgroup: JobCgroup | None,
    daemon: _Daemon,
    child_ended: int,
    recorder: Recorder | None,
) -> Ending:
    # A standby is idle until the daemon says that its script has begun.
    next_check = None
    frozen: set[int] = set()
    while True:
        pause = None if next_check is None else max(0, next_check - time.monotonic())
        sources = [daemon.control, child_ended]
        ready = recorder.serve(sources, pause) if recorder else select.select(sources, [], [], pause)[0]
        if child_ended in ready:
            os.read(child_ended, 4096)
            if (code := _reap(job)) is not None:
                return Ending(code, cgroup.exceeded() if cgroup else "")
        if daemon.control in ready:
            if not (heard := daemon.hear()):
                return Ending(KILLED)
            if heard == BEGIN:
                if (record := read_message(daemon.control)) and recorder:
                    recorder.begin(*record)
                processes.kill_all(frozen, signal.SIGCONT)
                next_check = time.monotonic() + _WATCH_SECONDS
            elif next_check is None:
                while running := set(processes.descendants(os.getpid())) - frozen:
                    processes.kill_all(running, signal.SIGSTOP)
                    frozen |= running
        elif next_check is not None and time.monotonic() >= next_check:
            # The watchdog runs beside a cgroup too: a job has the rights to start a process outside it.
            if exceeded := (cgroup and cgroup.exceeded()) or _exceeded_limit(spec):
                return Ending(KILLED, exceeded)
            next_check = time.monotonic() + _WATCH_SECONDS


def _reap(job: int) -> int | None:
    """Collect ended children, adopted ones too. The job's exit code, if it was among them."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == job:
            code = os.waitstatus_to_exitcode(ended[1])
            return code if code >= 0 else 128 - code
    return None


def _exceeded_limit(spec: Spec) -> str:
    tree = processes.descendants(os.getpid())
    if spec.max_processes and len(tree) > spec.max_processes:
        return PROCESSES
    if spec.max_memory and processes.uses_more_memory(tree, spec.max_memory):
        return MEMORY
    return ""


def _end_tree(job: int) -> None:
    # Only Linux hands us the orphans; elsewhere they must be listed while their parents live.
    tree = [] if sys.platform == "linux" else processes.descendants(os.getpid())
    processes.kill_all([-job, *tree])
    try:
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                processes.kill_all(processes.descendants(os.getpid()))
                os.waitpid(-1, 0)
    except ChildProcessError:
        pass
