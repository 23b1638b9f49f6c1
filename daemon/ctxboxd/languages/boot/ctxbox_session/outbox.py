"""Leaves a call's notes and pictures in the folder that the daemon empties after each call."""

import itertools
import os
import sys

_FOLDER = sys.argv.pop()
_numbers = itertools.count()


def _put(suffix: str, content: bytes) -> None:
    os.makedirs(_FOLDER, exist_ok=True)
    with open(f"{_FOLDER}/{next(_numbers):09}.{suffix}", "wb") as file:
        file.write(content)


def add_note(text: str) -> None:
    _put("note", text.encode(errors="replace"))


def add_picture(content: bytes) -> None:
    _put("picture", content)


def summary_of(error: BaseException) -> str:
    """Returns an error as one short line."""
    try:
        message = str(error).strip().partition("\n")[0][:150]
    except Exception:
        message = ""
    return type(error).__name__ + (f": {message}" if message else "")
