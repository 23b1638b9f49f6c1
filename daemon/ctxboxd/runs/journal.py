"""A project's log of what ran and what was refused, with one JSON object a line. Call these from a thread."""

import os
import time
from contextlib import suppress
from typing import Literal

import msgspec

from ctxboxd.support import disk
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import read_small, write_atomically

Kind = Literal["ran", "refused", "fetched", "edited", "granted", "expired", "prompt"]
_FILES = ("log.jsonl.1", "log.jsonl")
# A run has all of a longer script.
MAX_COMMAND_CHARS = 8000
_ROTATE_AT_BYTES = 4 << 20


class LogEntry(msgspec.Struct, omit_defaults=True):
    time: float
    kind: Kind
    # The start of the script, or the path or URL.
    subject: str
    detail: str
    id: str = ""
    # The whole script or command, if `subject` has only its start.
    command: str = ""
    # The checkout, and the editor's session and its id for the turn.
    root: str = ""
    session: str = ""
    turn: str = ""
    # For what the sandbox blocked: the arguments of the `ctxbox` command that would allow it.
    remedy: tuple[str, ...] = ()


def append(project: str, kind: Kind, subject: str, detail: str, run_id: str = "") -> None:
    write(project, LogEntry(time.time(), kind, subject, detail, run_id))


def write(project: str, entry: LogEntry) -> None:
    """Adds an entry to the log in the folder `project`. It never raises, so a full disk can't fail a call."""
    entry.time = round(entry.time, 3)
    entry.command = "" if entry.subject.endswith(entry.command.strip()) else entry.command[:MAX_COMMAND_CHARS]
    entry.command, entry.root = (text.encode(errors="replace").decode() for text in (entry.command, entry.root))
    line = msgspec.json.encode(entry) + b"\n"
    path = f"{project}/log.jsonl"
    with logging_failure("writing to a project's log"):
        disk.make_folders(project)
        with open(path, "ab", buffering=0) as file:
            file.write(line)
            if file.tell() > _ROTATE_AT_BYTES:
                os.replace(path, f"{path}.1")


def events(project: str) -> list[LogEntry]:
    """Returns the entries, oldest first. A line that a crash cut short is skipped."""
    found = []
    for name in _FILES:
        for line in (read_small(f"{project}/{name}", 1 << 30) or b"").splitlines():
            with suppress(msgspec.MsgspecError, UnicodeDecodeError):
                found.append(msgspec.json.decode(line, type=LogEntry))
    return sorted(found, key=lambda entry: entry.time)


def erase(project: str, run_id: str = "") -> None:
    """Removes the whole log, or the entries of one run, since they hold its script."""
    kept = [entry for entry in events(project) if run_id and entry.id != run_id]
    if kept:
        write_atomically(f"{project}/{_FILES[0]}", b"".join(msgspec.json.encode(entry) + b"\n" for entry in kept))
    for name in _FILES[1:] if kept else _FILES:
        with suppress(FileNotFoundError):
            os.unlink(f"{project}/{name}")
