"""Asks the user, on a terminal. An agent's tools have none."""

import sys

from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable


def confirm(description: str, question: str, effect: str = "widens the sandbox") -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Refusal(f"This {effect}, so it needs the user's confirmation. Run it yourself, in a terminal.")
    print(printable(description))
    try:
        answer = input(f"{question} [y/N] ")
    except (EOFError, KeyboardInterrupt):
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        raise Refusal("Nothing was changed.")
