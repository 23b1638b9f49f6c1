"""A small, single-threaded process that forks a supervisor for each job.

Forking here and not in the daemon keeps threads away from fork, keeps the event loop free, and gives
bubblewrap's --die-with-parent a parent that lasts as long as the job. Its arguments name the modules of the
syscall handlers, which are imported once here so that no supervisor has to.
"""

import gc
import importlib
import os
import signal
import socket
import sys
from contextlib import suppress

from ctxbox.system import SYSTEM
from ctxboxd.supervisor.messages import HIGHEST_FD
from ctxboxd.supervisor.process_tree import LISTING, kill_all
from ctxboxd.supervisor.supervisor import supervise
from ctxboxd.support import kernel
from ctxboxd.support.errors import logging_failure


def main() -> None:
    for module in sys.argv[1:]:
        importlib.import_module(module)
    daemon = socket.socket(fileno=0)
    supervisors: set[int] = set()
    if SYSTEM.has_proc:
        kernel.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGCHLD, lambda *_: _reap(supervisors))
    kernel.yield_when_memory_is_short()
    gc.freeze()
    while True:
        # A request is the job's descriptor numbers, a byte each, padded with zeros. The supervisor's two sockets
        # are attached, and then those descriptors.
        numbers, descriptors, _, _ = socket.recv_fds(daemon, HIGHEST_FD, HIGHEST_FD + 2)
        if not numbers:
            return
        if not SYSTEM.keeps_sockets_in_flight:
            daemon.send(b".")
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        with logging_failure("forking a supervisor"):
            supervisors.add(_fork_supervisor(daemon, numbers.rstrip(b"\0"), descriptors))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_supervisor(daemon: socket.socket, numbers: bytes, descriptors: list[int]) -> int:
    if pid := os.fork():
        return pid
    code = 1
    try:
        daemon.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        control, requests, *passed = descriptors
        supervise(control, requests, dict(zip(numbers, passed, strict=True)))
        code = 0
    except ConnectionError:
        code = 0  # The daemon has gone, and the job with it.
    except BaseException as error:
        print(f"supervisor: {error!r}", file=sys.stderr)
    finally:
        os._exit(code)


def _reap(supervisors: set[int]) -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            supervisors.discard(pid)
            if status:
                # A supervisor was killed, and this process has adopted its job.
                kill_all(LISTING.descendants(os.getpid(), spare=supervisors))
