"""The first program in a conversation's sandbox. It starts each command, and says how that ended.

The daemon sends it a length and a marshalled `Spawn`, with the command's three standard descriptors attached.
It answers in lines: "KEY" once the command has a session of its own, and then "KEY CODE". A signal is a negative code.
It is as confined as the commands are, so the daemon relies on none of that for safety.
"""

import marshal
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from ctxboxd.support import kernel

LENGTH_BYTES = 4
# A key, the arguments, the variables, the working directory and the umask.
Spawn = tuple[int, list[str], dict[str, str], str, int]
_CANNOT_RUN = 126


def _receive(gate: socket.socket) -> tuple[Spawn, list[int]]:
    header, descriptors, _, _ = socket.recv_fds(gate, LENGTH_BYTES, 3)
    if not header:
        sys.exit()
    data, size = b"", int.from_bytes(header)
    while len(data) < size:
        data += gate.recv(size - len(data)) or sys.exit()
    return marshal.loads(data), descriptors


def _start(command: Spawn, descriptors: list[int]) -> "subprocess.Popen[bytes] | None":
    _, argv, env, cwd, umask = command
    stdin, stdout, stderr = descriptors
    try:
        return subprocess.Popen(
            argv, stdin=stdin, stdout=stdout, stderr=stderr, cwd=cwd, env=env, umask=umask, start_new_session=True
        )
    except OSError as error:
        os.write(stderr, os.fsencode(f"ctxbox: {error.filename or argv[0]}: {error.strerror}\n"))
        return None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def main() -> None:
    gate = socket.socket(fileno=int(sys.argv[1]))
    gate.set_inheritable(False)
    # `pkill python` must neither find this process nor end it.
    if sys.platform == "linux":
        kernel.rename_process("ctxbox-shell")
    child_ended, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    keys: dict[int, int] = {}
    gate.sendall(b"0\n")
    while True:
        if child_ended in select.select([gate.fileno(), child_ended], [], [])[0]:
            os.read(child_ended, 4096)
            with suppress(ChildProcessError):
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if key := keys.pop(ended[0], None):
                        gate.sendall(b"%d %d\n" % (key, os.waitstatus_to_exitcode(ended[1])))
            continue
        command, descriptors = _receive(gate)
        if process := _start(command, descriptors):
            # This loop collects every child, so the object mustn't try to.
            keys[process.pid], process.returncode = command[0], 0
        gate.sendall(b"%d\n" % command[0] if process else b"%d %d\n" % (command[0], _CANNOT_RUN))
