"""One process per job: it starts the job, watches its limits, and leaves nothing of it behind.

The job ends when its first process exits or the control socket closes. The daemon closes that for
a timeout or a cancel, and the kernel closes it when the daemon dies.
"""

import fcntl
import os
import signal
import socket
import sys
from contextlib import suppress

from ctxbox.system import SYSTEM
from ctxboxd.launcher import kernel, processes
from ctxboxd.launcher.cgroup import JobCgroup
from ctxboxd.launcher.processes import LISTING
from ctxboxd.launcher.running import DaemonLink, RunningJob
from ctxboxd.launcher.scratch import remove_tree
from ctxboxd.launcher.spec import (
    FAREWELL_FD,
    HIGHEST_FD,
    RULESET_FD,
    Ending,
    Spec,
    read_message,
)
from ctxboxd.launcher.tree import JobTree
from ctxboxd.launcher.writes.watch import Watch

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
    spec = Spec(*message)
    child_ended, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # A service manager signals every process of the service; the daemon decides when jobs end.
    signal.signal(signal.SIGTERM, lambda *_: None)
    ending, cgroup, daemon = Ending(_COULD_NOT_START), _make_cgroup(spec), DaemonLink(control)
    LISTING.begin(spec.scratch)
    status = kernel.memory_file(b"") if FAREWELL_FD in (spec.documents or ()) else None
    job, listener = _start(spec, passed | ({} if status is None else {FAREWELL_FD: os.dup(status)}), cgroup)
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
        descriptors[number] = passed.get(number) or kernel.memory_file(content)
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
        processes.kill_all(LISTING.of_the_job())
    processes.kill_all([-job])
    try:
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                processes.kill_all(LISTING.of_the_job())
                os.waitpid(-1, 0)
    except ChildProcessError:
        pass
