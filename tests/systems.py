"""Starts a program as another system would, under a seccomp filter like that system's."""

import sys

_UNDER_A_FILTER = """
import os, struct, sys
from ctxboxd.support import kernel
def program(name, action):
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, kernel.NUMBERS[name]), (6, 0, 0, action), (6, 0, 0, 0x7FFF0000)]
    return b"".join(struct.pack("=HBBI", *step) for step in steps)
if sys.argv[1] == "docker":
    kernel.syscall("prctl", kernel.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    kernel.enforce_seccomp(program("pidfd_getfd", 0x50001))
else:
    os.set_inheritable(kernel.intercept_syscalls(program("open_by_handle_at", 0x7FC00000)), True)
os.execv(sys.argv[2], sys.argv[2:])
"""


def as_on(system):
    """Returns the words to put before a command. "docker" refuses pidfd_getfd, and "mirrored" is WSL2's listener."""
    return [sys.executable, "-c", _UNDER_A_FILTER, system]
