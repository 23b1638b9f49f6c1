"""One process for each job. It starts the job, answers its syscalls, enforces its limits and leaves nothing behind.

The job ends when its first process exits or the control socket closes. The daemon closes that socket for
a timeout or a cancellation, and the kernel closes it if the daemon dies.
"""

import fcntl
import os
import re
import select
import signal
import socket
import time
from contextlib import suppress
from typing import Any

from ctxbox.system import SYSTEM
from ctxboxd.supervisor.cgroup import JobCgroup, cgroup_of
from ctxboxd.supervisor.dispatcher import SyscallDispatcher
from ctxboxd.supervisor.handler import Handler, JobContext
from ctxboxd.supervisor.messages import (
    HIGHEST_FD,
    HOLD_FD,
    KILLED,
    MEMORY_LIMIT,
    PROCESS_LIMIT,
    PROXY_FD,
    RULESET_FD,
    STATUS_FD,
    Answer,
    Begin,
    CloseRun,
    ExitReport,
    Freeze,
    Interrupt,
    LaunchSpec,
    OpenRun,
    Pause,
    Signal,
    encode,
    read_message,
)
from ctxboxd.supervisor.process_tree import LISTING, JobTree, kill_all, uses_more_memory
from ctxboxd.supervisor.runs import Run, Runs
from ctxboxd.supervisor.syscall import Syscall
from ctxboxd.support import kernel
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.safe_path import SafePath, remove_tree

_COULD_NOT_START = 127
_LIMIT_CHECK_SECONDS = 0.25
# The key of a job's or a session's run.
_ONLY_RUN = 0
# Python, or whoever started the daemon, may have set these signals to be ignored. The job gets their defaults.
_RESET_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_EXIT_CODE = re.compile(rb'"exit-code": (\d+)')


def supervise(control_fd: int, requests_fd: int, passed: dict[int, int]) -> None:
    """Sees one job through. `passed` maps the descriptor numbers that the job will see to this process's."""
    if SYSTEM.has_proc:
        kernel.adopt_orphans()
    spec: LaunchSpec | None = read_message(control_fd)
    if spec is None:
        return
    # `child_ended` becomes readable on SIGCHLD.
    child_ended, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # A service manager signals every process of the service, but the daemon decides when jobs end.
    signal.signal(signal.SIGTERM, lambda *_: None)
    control, cgroup = socket.socket(fileno=control_fd), _make_cgroup(spec)
    LISTING.begin(spec.scratch)
    status_file = None
    if STATUS_FD in (spec.memory_files or ()):
        status_file = kernel.memory_file(b"")
        passed = passed | {STATUS_FD: os.dup(status_file)}
    gateway = passed.pop(PROXY_FD, None) if spec.seccomp else None
    pid, listener = _start(spec, passed, cgroup)
    report, has_reported = ExitReport(_COULD_NOT_START), False
    try:
        if pid:
            LISTING.note_start(pid)
            try:
                job = RunningJob(pid, spec, cgroup, control, listener, status_file, gateway)
                report = job.wait(socket.socket(fileno=requests_fd), child_ended)
                # Taking the namespaces down is half of a short run, so the reply doesn't wait for it.
                if has_reported := job.has_ended_early():
                    control.sendall(encode(job.with_handler_reports(report)))
            finally:
                _kill_tree(pid)
            if not has_reported:
                report = job.with_handler_reports(report)
    finally:
        with logging_failure("removing a job's scratch folder", expected=(FileNotFoundError,)):
            remove_tree(spec.scratch)
        if cgroup:
            with logging_failure("removing a job's cgroup"):
                cgroup.remove()
    if not has_reported:
        control.sendall(encode(report))


class RunningJob:
    """The supervisor's work from the job's start to its end."""

    def __init__(
        self,
        pid: int,
        spec: LaunchSpec,
        cgroup: JobCgroup | None,
        control: socket.socket,
        listener: int | None,
        status_file: int | None,
        gateway: int | None,
    ) -> None:
        """`listener` is where the job's syscalls arrive, and `status_file` is what bubblewrap has as STATUS_FD."""
        self._pid, self._spec, self._cgroup, self._control = pid, spec, cgroup, control
        self._tree = JobTree(spec.helpers)
        self._sandbox_exit = _SandboxExit(pid, self._tree, status_file)
        # This is None while a standby or a session is idle.
        self._next_limit_check: float | None = None
        landlock_paths = [path for path, _ in spec.ruleset.rules] if spec.ruleset else []
        context = JobContext(spec.scratch, landlock_paths, self._ask, [self._sandbox_exit], [], gateway)
        self._runs = Runs(() if listener is None else spec.interception.handlers, context)
        self._dispatcher = None if listener is None else SyscallDispatcher(listener, spec.interception, self._runs)

    def wait(self, requests: socket.socket, child_ended: int) -> ExitReport:
        """Serves the job and the daemon until the script ends, exceeds a limit, or is to be killed."""
        control = self._control.fileno()
        while True:
            ready = self._wait_for_any([control, child_ended, requests.fileno()])
            if (code := self._sandbox_exit.exit_code) is not None:
                return ExitReport(code, self._exceeded_in_cgroup(), processes_left=0)
            if child_ended in ready:
                os.read(child_ended, 4096)
                if (code := _reap(self._pid)) is not None:
                    left = self._sandbox_exit.processes_left if self._spec.helpers else len(self._tree.scripts())
                    return ExitReport(code, self._exceeded_in_cgroup(), processes_left=left)
            if control in ready:
                if not self._obey(read_message(control)):
                    return ExitReport(KILLED)
            elif requests.fileno() in ready and not self._answer_request(requests):
                return ExitReport(KILLED)
            elif self._next_limit_check is not None and time.monotonic() >= self._next_limit_check:
                if exceeded := self._exceeded_limit():
                    return ExitReport(KILLED, exceeded)
                self._next_limit_check = time.monotonic() + _LIMIT_CHECK_SECONDS

    def has_ended_early(self) -> bool:
        """Whether the script has ended and left no process, while its sandbox is still being taken down."""
        return self._sandbox_exit.exit_code is not None

    def with_handler_reports(self, report: ExitReport, paused: list[int] | None = None) -> ExitReport:
        """Ends every run. The script's processes must be gone or stopped."""
        of_runs = {key: self._finish(run, paused) for key, run in self._runs.open_runs().items()}
        return report._replace(handler_reports=of_runs.pop(_ONLY_RUN, ()), of_runs=of_runs)

    def _begin(self, run: Run, message: Begin) -> None:
        run.begin(message.changes_folder, message.max_backup_bytes)
        if self._dispatcher:
            self._dispatcher.answer_deferred()
        self._next_limit_check = self._next_limit_check or time.monotonic() + _LIMIT_CHECK_SECONDS

    def _finish(self, run: Run, paused: list[int] | None) -> tuple[object, ...]:
        run.is_open = False
        return self._dispatcher.finish(run, paused) if self._dispatcher else ()

    def _wait_for_any(self, descriptors: list[int]) -> list[int]:
        seconds = None if self._next_limit_check is None else max(0, self._next_limit_check - time.monotonic())
        if self._dispatcher:
            return self._dispatcher.serve(descriptors, seconds, self.has_ended_early)
        return select.select(descriptors, [], [], seconds)[0]

    def _obey(self, message: Begin | Freeze | None) -> bool:
        """Returns False if the daemon has gone."""
        if isinstance(message, Begin):
            self._begin(self._runs.get(_ONLY_RUN), message)
            self._tree.thaw()
        elif isinstance(message, Freeze) and self._next_limit_check is None:
            self._tree.freeze()
        return message is not None

    def _ask(self, question: object) -> Any:
        try:
            self._control.sendall(encode(question))
        except ConnectionError:
            return None
        # A standby's Freeze can arrive after its Begin, and then means nothing.
        while isinstance(message := read_message(self._control.fileno()), Freeze):
            pass
        return None if message is None else message.value

    def _answer_request(self, requests: socket.socket) -> bool:
        """Returns False if the daemon has gone."""
        try:
            match request := read_message(requests.fileno()):
                case None:
                    return False
                case Pause():
                    requests.sendall(encode(Answer(self._pause())))
                case Interrupt(include_forks):
                    self._tree.interrupt(include_forks)
                    requests.sendall(encode(Answer()))
                case Signal(number, key, is_for_first_only):
                    pids = self._tree.scripts() if key is None else self._runs.processes().get(key, [])
                    kill_all(pids[:1] if is_for_first_only else pids, number)
                    requests.sendall(encode(Answer(len(pids))))
                case OpenRun(key, begin):
                    self._begin(self._runs.add_command(key), begin)
                    requests.sendall(encode(Answer()))
                case CloseRun(key):
                    requests.sendall(encode(Answer(self._close_run(key))))
                case _ if any(handler.answer_request(request, requests) for handler in self._runs.handlers):
                    pass
                case _ if inside := self._tree.innermost_helper():
                    request.answer(requests, inside)
                case _:  # The namespaces don't exist yet.
                    requests.sendall(encode(Answer()))
        except ConnectionError:
            return False
        return True

    def _pause(self) -> ExitReport:
        self._tree.freeze()
        self._tree.kill_interrupted()
        self._next_limit_check = None
        alive = self._tree.scripts()
        memory = sum(LISTING.resident_bytes(alive).values())
        report = ExitReport(0, self._exceeded_limit(), len(self._tree.started_in_call()), memory)
        return self.with_handler_reports(report, alive)

    def _close_run(self, key: int) -> ExitReport:
        run = self._runs.get(key)
        left = self._runs.processes()[key]
        report = ExitReport(0, processes_left=len(left), handler_reports=self._finish(run, left or None))
        if not left:
            self._runs.remove(key)
        return report

    def _exceeded_in_cgroup(self) -> str:
        return self._cgroup.exceeded() if self._cgroup else ""

    def _exceeded_limit(self) -> str:
        if exceeded := self._exceeded_in_cgroup():
            return exceeded
        # The processes are measured even with a cgroup, since a job has the rights to start one outside it.
        spec, pids = self._spec, LISTING.of_the_job()
        if spec.max_processes and len(pids) > spec.max_processes:
            return PROCESS_LIMIT
        if spec.max_memory and uses_more_memory(pids, spec.max_memory):
            return MEMORY_LIMIT
        return ""


class _SandboxExit(Handler):
    """Catches bubblewrap closing STATUS_FD. A moment later it exits, and the kernel kills all that the script left."""

    def __init__(self, bubblewrap: int, tree: JobTree, status_file: int | None) -> None:
        self._bubblewrap, self._tree, self._status_file = bubblewrap, tree, status_file
        self.processes_left: int | None = None
        # The script's exit code, if it left no process.
        self.exit_code: int | None = None

    def close(self, call: Syscall, descriptor: int) -> None:
        if call.pid == self._bubblewrap and self._status_file is not None:
            self.processes_left = len(self._tree.scripts())
            if not self.processes_left and (found := _EXIT_CODE.search(os.pread(self._status_file, 4096, 0))):
                self.exit_code = int(found[1])


def _make_cgroup(spec: LaunchSpec) -> JobCgroup | None:
    if folder := cgroup_of(spec):
        with logging_failure("making a job's cgroup"):
            return JobCgroup(folder, spec.max_memory, spec.max_processes)
    return None


def _start(spec: LaunchSpec, passed: dict[int, int], cgroup: JobCgroup | None) -> tuple[int | None, int | None]:
    """Returns the job's pid, and the descriptor on which its syscalls arrive. The pid is None if it didn't start."""
    descriptors: dict[int, int] = {}
    try:
        descriptors = _job_descriptors(spec, passed)
        os.chdir(spec.cwd)
        needs_fork = spec.seccomp or spec.interception.filter or cgroup
        if not needs_fork and (pid := _spawn(spec, descriptors)):
            return pid, None
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                pid = os.fork() or _confine_and_exec(spec, descriptors, cgroup, theirs)
            listeners = socket.recv_fds(ours, 1, 1)[1] if spec.interception.filter else []
        return pid, next(iter(listeners), None)
    except (OSError, ValueError) as error:
        _report_failed_start(passed[2], spec, error)
        return None, None
    finally:
        for descriptor in (*passed.values(), *descriptors.values()):
            os.close(descriptor)


def _job_descriptors(spec: LaunchSpec, passed: dict[int, int]) -> dict[int, int]:
    """Maps each number that the job sees to a copy above HIGHEST_FD, where no dup2 can overwrite it."""
    descriptors = {0: os.open(spec.stdin, os.O_RDONLY), **passed}
    for number, content in (spec.memory_files or {}).items():
        descriptors[number] = passed.get(number) or kernel.memory_file(content)
    for number, (path, flags) in (spec.files or {}).items():
        try:
            with SafePath(path) as entry, entry.open(flags, 0o666) as file:
                descriptors[number] = os.dup(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        os.set_blocking(descriptors[number], True)
    if spec.ruleset:
        descriptors[RULESET_FD] = kernel.build_ruleset(spec.ruleset)
    return {to: fcntl.fcntl(at, fcntl.F_DUPFD_CLOEXEC, HIGHEST_FD + 1) for to, at in descriptors.items()}


def _spawn(spec: LaunchSpec, descriptors: dict[int, int]) -> int | None:
    """Starts a job that needs nothing done between fork and exec, without copying this interpreter."""
    moves = [(os.POSIX_SPAWN_DUP2, at, to) for to, at in descriptors.items()]
    try:
        return os.posix_spawn(
            spec.argv[0], spec.argv, spec.env, file_actions=moves, setsid=True, setsigdef=_RESET_SIGNALS
        )
    except NotImplementedError:
        return None  # Portable builds of Python, such as conda's, lack `setsid` here.


def _confine_and_exec(
    spec: LaunchSpec, descriptors: dict[int, int], cgroup: JobCgroup | None, supervisor: socket.socket
) -> int:
    """Runs in the forked child, and never returns."""
    try:
        signal.set_wakeup_fd(-1)
        for number in _RESET_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.setsid()
        if SYSTEM.has_proc:
            kernel.die_with_parent()
        if cgroup:
            cgroup.join()
        if spec.interception.filter:
            socket.send_fds(supervisor, [b"."], [kernel.intercept_syscalls(spec.interception.filter)])
        if spec.seccomp and HOLD_FD in descriptors:
            os.read(descriptors.pop(HOLD_FD), 1)
        for to, at in descriptors.items():
            os.dup2(at, to)
        if spec.seccomp:
            kernel.enforce_ruleset(RULESET_FD)
            kernel.drop_capabilities()
            kernel.enforce_seccomp(spec.seccomp)
        os.execve(spec.argv[0], spec.argv, spec.env)
    except BaseException as error:
        _report_failed_start(descriptors[2], spec, error)
    finally:
        os._exit(_COULD_NOT_START)


def _report_failed_start(stderr: int, spec: LaunchSpec, error: BaseException) -> None:
    os.write(stderr, os.fsencode(f"ctxbox: could not start {spec.argv[0]}: {error}\n"))


def _reap(pid: int) -> int | None:
    """Collects the children that have ended, adopted ones too. Returns the exit code of `pid` if it was among them."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == pid:
            code = os.waitstatus_to_exitcode(ended[1])
            return code if code >= 0 else 128 - code
    return None


def _kill_tree(pid: int) -> None:
    # Only Linux hands us the orphans. Elsewhere they are searched for, and stopped first so that they start no more.
    if not SYSTEM.has_proc:
        JobTree(0).freeze()
        kill_all(LISTING.of_the_job())
    kill_all([-pid])
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                kill_all(LISTING.of_the_job())
                os.waitpid(-1, 0)
