"""The first program inside bubblewrap. It does what can't be done before the namespaces exist.

Its arguments are PROXY_FD, RULESET_FD, the ports to listen on for the daemon, the Landlock rights for the sandbox's own
/dev and /proc (0 without Landlock), and then the command.
"""

import os
import signal
import sys

from ctxboxd.support import kernel

# A variable with this prefix is meant for the command, and must not affect this program.
DEFERRED_PREFIX = "CTXBOX_DEFERRED_"


def _hand_over_listeners(proxy_fd: int, proxy_port: int, *forwarded: int) -> None:
    """Listens inside the sandbox and sends the daemon the sockets, so the sandbox needs no relay and no route out."""
    import socket

    listeners = [socket.create_server(("127.0.0.1", port)) for port in (proxy_port, *forwarded)]
    try:  # noqa: SIM105
        listeners += [socket.create_server(("::1", port), family=socket.AF_INET6) for port in forwarded]
    except OSError:
        pass  # This machine has no IPv6.
    with socket.socket(fileno=proxy_fd) as daemon:
        socket.send_fds(daemon, [b"."], [listener.fileno() for listener in listeners])


def main() -> None:
    proxy_fd, ruleset_fd, ports, rights, *command = sys.argv[1:]
    if ports:
        _hand_over_listeners(int(proxy_fd), *map(int, ports.split(",")))
    if int(rights):
        for mount in ("/dev", "/proc"):
            kernel.add_rule(int(ruleset_fd), mount, int(rights))
        kernel.enforce_ruleset(int(ruleset_fd))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.environ.pop("LC_CTYPE", None)  # Python added this. The caller's own value is deferred.
    os.execve(command[0], command, {name.removeprefix(DEFERRED_PREFIX): value for name, value in os.environ.items()})
