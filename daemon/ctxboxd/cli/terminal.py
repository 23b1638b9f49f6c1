"""What the commands in this package share: who runs them, their questions, and their errors."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ctxbox.connection import call
from ctxbox.startup import ClientError
from ctxboxd.project import Caller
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


def why_hosts_cannot_be_opened() -> str:
    """Returns why this project's backend can't open single hosts, or "" if it can."""
    if not sys.stdin.isatty():
        return ""  # The question that this is for will be refused.
    return str(call("doctor", {"runtimes": False}).get("noHostFilter", ""))
