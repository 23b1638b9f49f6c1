"""The first program inside bubblewrap: applies Landlock, which can't be done before the mounts exist.

Arguments: the rights to allow on the sandbox's own /dev and /proc, then the command.
"""

import os
import signal
import sys

from ctxboxd.launcher import kernel
from ctxboxd.launcher.spec import RULESET_FD

FRESH_MOUNTS = ("/dev", "/proc")
# Prefixes the variables that are meant for the command and must not affect this program.
HELD = "CTXBOX_HELD_"


def main() -> None:
    rights, *command = sys.argv[1:]
    for mount in FRESH_MOUNTS:
        kernel.allow(RULESET_FD, mount, int(rights))
    kernel.enforce_ruleset(RULESET_FD)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.environ.pop("LC_CTYPE", None)  # Python's own addition; the caller's is held.
    os.execve(command[0], command, {name.removeprefix(HELD): value for name, value in os.environ.items()})
