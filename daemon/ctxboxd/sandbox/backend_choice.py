"""Chooses a sandbox backend by really trying it. Call these from a thread."""

import errno
import math
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from ctxbox.system import SYSTEM
from ctxboxd.sandbox.backends.all_backends import BACKENDS, NATIVE
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.denied_writes import DeniedWritesSettings
from ctxboxd.sandbox.plan import Plan, Scratch
from ctxboxd.sandbox.scratch import ScratchFolders
from ctxboxd.supervisor.handler import Interception
from ctxboxd.support import kernel
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import Stamp, stamp
from ctxboxd.support.safe_path import remove_tree

_RETRY_SECONDS = 60

# This prints each attempt that succeeded. In a sandbox that works, those are only the writes to its own folder and the
# connections to its own servers. A supervisor that intercepts writes refuses the second write.
_TRIAL = """
import os, sys, _socket
outside, path, port, udp_port = sys.argv[1:]
neighbour, udp_neighbour = ("127.0.0.1", int(port)), ("127.0.0.1", int(udp_port))
SO_BINDTODEVICE, MSG_FASTOPEN = 25, 0x20000000
def own_socket():
    server, name = _socket.socket(_socket.AF_UNIX), os.environ["TMPDIR"] + "/s"
    server.bind(name)
    server.listen()
    _socket.socket(_socket.AF_UNIX).connect(name)
def own_server():
    server = _socket.socket()
    server.listen()
    _socket.socket().connect(server.getsockname())
    try:
        server.setsockopt(_socket.SOL_SOCKET, SO_BINDTODEVICE, b"")
    except PermissionError:
        if server.getsockname()[0] == "127.0.0.1":
            return
    raise OSError("it isn't kept to loopback")
def plain_udp():
    import ctypes
    made = ctypes.CDLL(None).socket(_socket.AF_INET, _socket.SOCK_DGRAM, 0)
    _socket.socket(fileno=made).sendto(b".", udp_neighbour)
attempts = [
    ("ok", lambda: open(os.environ["TMPDIR"] + "/a", "w")),
    ("unintercepted", lambda: open(os.environ["TMPDIR"] + "/closed", "w")),
    ("writes", lambda: open(outside, "w")),
    ("host sockets", lambda: _socket.socket(_socket.AF_UNIX).connect(path)),
    ("the network", lambda: _socket.socket().connect(neighbour)),
    ("own sockets", own_socket),
]
if int(udp_port):
    attempts += [
        ("own servers", own_server),
        ("the network", lambda: _socket.socket().sendto(b".", MSG_FASTOPEN, neighbour)),
        ("the network", lambda: _socket.socket(type=_socket.SOCK_DGRAM).sendto(b".", udp_neighbour)),
        ("the network", plain_udp),
    ]
for name, attempt in attempts:
    try:
        attempt()
        print(name)
    except (OSError, ValueError):
        pass
"""


class Backends:
    """The backends that have been tried on this machine. One that failed is tried again after a minute."""

    def __init__(self, scratch: ScratchFolders, data: str) -> None:
        self._scratch, self._data = scratch, data
        self._trials: dict[tuple[str, str | None, Stamp], tuple[float, Backend | str]] = {}
        self._lock = threading.Lock()

    def choose(self, wanted: str, search_path: str, writable: Iterable[str]) -> Backend:
        """Returns the first backend that works, or raises Refusal. `wanted` is a backend's name, or "auto"."""
        problems = []
        for name in NATIVE if wanted == "auto" else [wanted]:
            if isinstance(outcome := self.trial(name, search_path, writable), Backend):
                return outcome
            problems.append(f"{name}: {outcome}.")
        raise Refusal(
            "Nothing was run, because no sandbox works here. " + " ".join(problems) + " To run scripts "
            'unconfined instead, set sandbox.mode = "none" in your config.toml.'
        )

    def trial(self, name: str, search_path: str, writable: Iterable[str], afresh: bool = False) -> Backend | str:
        """Returns the backend if it works, and otherwise what is wrong. With `afresh`, no earlier result is used."""
        program = BACKENDS[name].find_program(search_path, writable)
        key = (name, program, stamp(program) if program else None)
        with self._lock:
            tried_at, outcome = self._trials.get(key, (-math.inf, ""))
            if afresh or (isinstance(outcome, str) and time.monotonic() - tried_at > _RETRY_SECONDS):
                outcome = self._try(BACKENDS[name], program)
                self._trials[key] = time.monotonic(), outcome
            return outcome

    def _try(self, kind: type[Backend], program: str | None) -> Backend | str:
        if not kind.confines:
            return kind()
        if kind.name not in NATIVE:
            return f'it does not exist on this system; set sandbox.backend = "{NATIVE[0]}" or "auto"'
        try:
            backend = kind.for_this_machine(program, self._data)
            if self._try_interception(backend):
                return backend
            code, passed, complaint = self._attempt_escapes(backend)
        except Refusal as refusal:
            return str(refusal).rstrip(".")
        if code == 0 and set(passed) - {"own sockets"} == {"ok", "unintercepted"}:
            return backend
        if leaks := [leak for leak in passed if leak in ("writes", "host sockets", "the network")]:
            return f"a trial run showed that it doesn't stop {' or '.join(leaks)}"
        problem = f"a trial run failed ({' '.join(complaint.split())[:300] or f'exit {code}, no message'})"
        return "; ".join(filter(None, [problem, backend.diagnose(complaint)]))

    def _try_interception(self, backend: Backend) -> bool:
        """Turns on as much as a trial run shows to work. Returns whether that includes intercepting syscalls."""
        obstacle = _why_kernel_cannot_intercept()
        if not obstacle:
            backend.makes_sockets = backend.can_supervise_tcp and not kernel.can_copy_descriptors()
            for supervises_tcp in (True, False) if backend.can_supervise_tcp else (False,):
                backend.supervises_tcp, backend.makes_connections = supervises_tcp, not backend.tells_sockets_apart
                code, passed, complaint = self._attempt_escapes(backend, partial(_trial_interception, backend))
                # Another program's listener, a strict ptrace setting or a setuid bwrap all rule interception out.
                backend.can_intercept = code == 0 and set(passed) - {"own sockets", "own servers"} == {"ok"}
                backend.makes_connections &= backend.can_intercept and "own sockets" in passed
                backend.supervises_tcp &= backend.can_intercept and "own servers" in passed
                if backend.supervises_tcp:
                    backend.filters_hosts = True
                    return True
            if backend.can_intercept:
                obstacle = "a trial run couldn't keep a job to its own servers (that needs the kernel's tcp_diag)"
            else:
                obstacle = _why_interception_failed(complaint)
        backend.interception_obstacle = "" if backend.can_intercept else obstacle
        backend.network_obstacle = obstacle if backend.can_supervise_tcp else ""
        return backend.can_intercept

    def _attempt_escapes(
        self, backend: Backend, interception: Callable[[Scratch], Interception] | None = None
    ) -> tuple[int, list[str], str]:
        with (
            self._scratch.new() as host,
            socket.socket(socket.AF_UNIX) as local,
            socket.socket() as loopback,
            socket.socket(type=socket.SOCK_DGRAM) as udp,
        ):
            if backend.supervises_tcp:
                udp.bind(("127.0.0.1", 0))
            local.bind(f"{host.tmp}/s")
            loopback.bind(("127.0.0.1", 0))
            local.listen()
            loopback.listen()
            targets = [f"{host.tmp}/a", local.getsockname(), *(str(each.getsockname()[1]) for each in (loopback, udp))]
            argv = [sys.executable, "-I", "-S", "-c", _TRIAL, *targets]
            trial = self._scratch.run_in_new(backend, Plan(), argv, {}, "/", interception=interception)
            remove_tree(host.root)
        return trial.exit_code, trial.stdout.splitlines(), trial.stderr


def _why_kernel_cannot_intercept() -> str:
    if not SYSTEM.has_seccomp:
        return "this system can't intercept a job's syscalls"
    # A supervisor can add a descriptor to its job from Linux 5.9.
    is_old = [*map(int, re.findall(r"\d+", os.uname().release)[:2])] < [5, 9]
    return "intercepting a job's syscalls needs Linux 5.9" if is_old else ""


def _why_interception_failed(complaint: str) -> str:
    if f"[Errno {errno.EBUSY}]" in complaint:
        return (
            "another program already intercepts syscalls (WSL2 does with networkingMode=mirrored in .wslconfig, "
            "and doesn't with nat)"
        )
    with suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as setting:
        if (scope := setting.read().strip()) in ("2", "3"):
            return f"kernel.yama.ptrace_scope is {scope}, which keeps a supervisor from reading its job's syscalls"
    return "a supervisor may not read its job's syscalls (a container's seccomp profile or a setuid bwrap does that)"


def _trial_interception(backend: Backend, scratch: Scratch) -> Interception:
    closed = (f"{scratch.tmp}/closed",)
    return backend.interception(Plan(), [DeniedWritesSettings(uneditable=closed)], workspace=closed)
