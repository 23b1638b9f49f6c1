"""What the command line prints."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def show(result: dict[str, Any], as_json: bool) -> int:
    """Print a method's result and return the exit code that it stands for."""
    if as_json:
        print(json.dumps(result, ensure_ascii=False))
    elif text := result["text"]:
        print(text, end="" if text.endswith("\n") else "\n")
    return int(result.get("exitCode") or result["failed"])


@contextmanager
def progress_line() -> Iterator[Callable[[dict[str, Any]], None] | None]:
    """On a terminal, yields a function that shows a progress notification on one line, cleared at the end."""

    def draw(text: str) -> None:
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    if not sys.stderr.isatty():
        yield None
        return
    try:
        yield lambda update: draw(f"{update['message']} ({update['progress']:.0f} s)")
    finally:
        draw("")


def complain(message: str) -> None:
    print(f"ctxbox: {message}", file=sys.stderr)
