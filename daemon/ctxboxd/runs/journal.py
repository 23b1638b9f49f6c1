"""A project's log of what ran and what was refused, with one JSON object a line. Call these from a thread."""

import os
import time
from contextlib import suppress
from typing import Literal

import msgspec

from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import read_small

Kind = Literal["ran", "refused", "fetched", "edited"]
_ROTATE_AT_BYTES = 2 << 20


class LogEntry(msgspec.Struct, omit_defaults=True):
    time: float
    kind: Kind
    # The start of the script, or the path or URL.
    subject: str
    detail: str
    id: str = ""


def append(project: str, kind: Kind, subject: str, detail: str, run_id: str = "") -> None:
    """Adds an entry to the log in the folder `project`. It never raises, so a full disk can't fail a call."""
    line = msgspec.json.encode(LogEntry(round(time.time(), 3), kind, subject, detail, run_id)) + b"\n"
    path = f"{project}/log.jsonl"
    with logging_failure("writing to a project's log"):
        if not os.path.isdir(project):
            os.makedirs(project, mode=0o700, exist_ok=True)
        with open(path, "ab", buffering=0) as file:
            file.write(line)
            if file.tell() > _ROTATE_AT_BYTES:
                os.replace(path, f"{path}.1")


def events(project: str) -> list[LogEntry]:
    """Returns the entries, oldest first. A line that a crash cut short is skipped."""
    found = []
    for name in ("log.jsonl.1", "log.jsonl"):
        for line in (read_small(f"{project}/{name}", 4 * _ROTATE_AT_BYTES) or b"").splitlines():
            with suppress(msgspec.MsgspecError, UnicodeDecodeError):
                found.append(msgspec.json.decode(line, type=LogEntry))
    return found
