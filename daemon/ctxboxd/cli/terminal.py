"""What the commands in this package share: who runs them, their questions, and their errors."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ctxbox.connection import call
from ctxbox.startup import ClientError
from ctxboxd.project import Caller
from ctxboxd.sandbox.backends.all_backends import BACKENDS
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable


def this_process() -> Caller:
    return Caller(cwd=os.getcwd(), env=dict(os.environ))


def confirm(description: str, question: str, effect: str = "widens the sandbox") -> None:
    """Raises Refusal unless the user says yes on a terminal, which an agent's tools don't have."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Refusal(f"This {effect}, so it needs the user's confirmation. Run it yourself, in a terminal.")
    print(printable(description))
    try:
        answer = input(f"{question} [y/N] ")
    except (EOFError, KeyboardInterrupt):
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        raise Refusal("Nothing was changed.")


@contextmanager
def exiting_on_error() -> Iterator[None]:
    """Turns an error that is meant for the user into a message and exit code 1."""
    try:
        yield
    except (Refusal, ClientError, OSError) as error:
        sys.exit(f"ctxbox: {printable(str(error))}")


def backend_without_hosts() -> str:
    """Returns the name of this project's backend if it can't open single hosts, and otherwise ""."""
    if not sys.stdin.isatty():
        return ""  # The question that this is for will be refused.
    found = call("doctor", {"runtimes": False})
    backend = BACKENDS.get(found["backend"] or "")
    return backend.name if backend and backend.confines and not found.get("filtersHosts", backend.filters_hosts) else ""
