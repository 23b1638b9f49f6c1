"""A project's record of what ran and what was refused: one JSON object a line. Call these from a thread."""

import os
import time
from contextlib import suppress
from typing import Literal

import msgspec

from ctxboxd.support.files import read_small

Kind = Literal["ran", "refused", "fetched", "edited"]
_LARGEST = 2 << 20


class LogEntry(msgspec.Struct, omit_defaults=True):
    time: float
    kind: Kind
    # The start of the script, or the path or URL.
    subject: str
    detail: str
    id: str = ""


def note(project: str, kind: Kind, subject: str, detail: str, run_id: str = "") -> None:
    """A full disk must not turn a result into an error."""
    line = msgspec.json.encode(LogEntry(round(time.time(), 3), kind, subject, detail, run_id)) + b"\n"
    path = f"{project}/log.jsonl"
    with suppress(OSError):
        if not os.path.isdir(project):
            os.makedirs(project, mode=0o700, exist_ok=True)
        with open(path, "ab", buffering=0) as file:
            file.write(line)
            if file.tell() > _LARGEST:
                os.replace(path, f"{path}.1")


def events(project: str) -> list[LogEntry]:
    """Oldest first. A line cut short by a crash is passed over."""
    found = []
    for name in ("log.jsonl.1", "log.jsonl"):
        for line in (read_small(f"{project}/{name}", 4 * _LARGEST) or b"").splitlines():
            with suppress(msgspec.MsgspecError, UnicodeDecodeError):
                found.append(msgspec.json.decode(line, type=LogEntry))
    return found
