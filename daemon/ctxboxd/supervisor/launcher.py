"""Forks a supervisor for each job that the daemon sends.

Forking here and not in the daemon keeps threads away from fork, keeps the event loop free, and gives
bubblewrap's --die-with-parent a parent that lasts as long as the job.
"""

import gc
import os
import signal
import socket
import sys

from ctxbox.system import SYSTEM
from ctxboxd.supervisor import process_tree
from ctxboxd.supervisor.messages import HIGHEST_FD
from ctxboxd.supervisor.process_tree import LISTING
from ctxboxd.supervisor.supervisor import supervise
from ctxboxd.support import kernel

# A request is the job's descriptor numbers, padded to this size, with the supervisor's two sockets and
# those descriptors attached.
REQUEST_SIZE = HIGHEST_FD


def main() -> None:
    daemon = socket.socket(fileno=0)
    supervisors: set[int] = set()
    if SYSTEM.has_proc:
        kernel.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGCHLD, lambda *_: _reap(supervisors))
    kernel.yield_when_memory_is_short()
    gc.freeze()
    while True:
        numbers, descriptors, _, _ = socket.recv_fds(daemon, REQUEST_SIZE, HIGHEST_FD + 2)
        if not numbers:
            return
        if not SYSTEM.keeps_sockets_in_flight:
            daemon.send(b".")
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        try:
            supervisors.add(_fork_supervisor(daemon, numbers.rstrip(b"\0"), descriptors))
        except OSError as error:
            print(f"launcher: can't fork: {error}", file=sys.stderr)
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
        supervise(descriptors[0], descriptors[1], dict(zip(numbers, descriptors[2:], strict=True)))
        code = 0
    except ConnectionError:
        code = 0  # The daemon has gone, and the job with it.
    except BaseException as error:
        print(f"supervisor: {error!r}", file=sys.stderr)
    finally:
        os._exit(code)


def _reap(supervisors: set[int]) -> None:
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            supervisors.discard(ended[0])
            if ended[1]:
                # A supervisor was killed, and what it looked after has fallen to this process.
                process_tree.kill_all(LISTING.descendants(os.getpid(), spare=supervisors))
    except ChildProcessError:
        pass
