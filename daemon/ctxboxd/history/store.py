"""Reads a run's changes back from its folder. Call this from a thread."""

import dataclasses
import fcntl
import json
import os
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, BinaryIO

from ctxboxd.history import change_log
from ctxboxd.history.backups import is_intact
from ctxboxd.history.change_log import Change
from ctxboxd.history.checksums import checksum
from ctxboxd.policy.decide import Policy
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import read_small
from ctxboxd.support.safe_path import FileState
from ctxboxd.support.text import printable

FOLDER = "changes"
_PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class RunChanges:
    """Every path that one run changed, ignored ones and git's own too."""

    folder: str
    root: str
    # False where the files were only compared, so that some changes may be the user's.
    is_exact: bool
    changes: list[Change]
    # HEAD and its branch as the run left them, in each repository whose refs or index it changed.
    heads: dict[str, FileState | None]

    @cached_property
    def by_inode(self) -> dict[int, Change]:
        """The changes, by the inode that each left at its path."""
        return {change.after.inode: change for change in self.changes if change.after}

    def copy_of(self, change: Change) -> str:
        return f"{self.folder}/{change.number}"

    def can_restore(self, change: Change) -> bool:
        before = change.before
        if not before or not stat.S_ISREG(before.mode) or is_intact(self.copy_of(change), before):
            return True
        # Copying ctxbox's data to another disk may have changed the files' times.
        with suppress(OSError), open(self.copy_of(change), "rb") as copy:
            return bool(before.detail) and checksum(copy) == before.detail
        return False

    def name(self, path: str) -> str:
        return printable(path.removeprefix(f"{self.root}/")).replace("\n", "?")


def _state(fields: list[Any] | None) -> FileState | None:
    return FileState(*fields) if fields else None


def load_changes(
    run_folder: str, has_just_ended: bool = False, is_running: bool = False
) -> RunChanges | None:
    """Gives None for a run that wrote nothing. If its end wasn't recorded, the files as they are now stand in."""
    folder = f"{run_folder}/{FOLDER}"
    if not os.path.isdir(folder):
        return None
    with suppress(FileNotFoundError), open(f"{folder}/{change_log.UNFINISHED}", "rb") as journal:
        is_abandoned = not is_running and _await_writer(journal)
        if not os.path.exists(f"{folder}/{change_log.FINISHED}") and (
            run := _from_journal(folder, journal.read())
        ):
            if not (is_abandoned and has_just_ended):
                return dataclasses.replace(
                    run, changes=[change._replace(is_certain=False) for change in run.changes]
                )
            with suppress(OSError):
                change_log.save(folder, run.root, run.changes, is_exact=True)
            return run
    try:
        stored = _checked(json.loads(read_small(f"{folder}/{change_log.FINISHED}", 1 << 30) or b""))
    except ValueError:
        return None  # A power cut or a full disk can leave this.
    changes = [Change(path, _state(old), _state(new), *rest) for path, old, new, *rest in stored["changes"]]
    heads = {path: _state(state) for path, state in stored["heads"].items()}
    return RunChanges(folder, stored["root"], stored["isExact"], changes, heads)


def _await_writer(journal: BinaryIO) -> bool:
    """A supervisor outlives a daemon that was killed, and finishes its record. Says whether it has gone."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(journal, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
        time.sleep(0.02)
    return False


def _checked(header: dict[str, Any]) -> dict[str, Any]:
    if header["format"] > change_log.FORMAT:
        raise Refusal("This run's changes were kept by a newer ctxbox. Upgrade to read or undo them.")
    return header


def _from_journal(folder: str, content: bytes) -> RunChanges | None:
    rows = []
    with suppress(ValueError):  # The last line may have been cut short.
        for line in content.splitlines():
            rows.append(json.loads(line))
    if not rows:
        return None
    root = _checked(rows[0])["root"]
    found = (
        change_log.change_since(folder, root, path, _state(old), number)
        for number, (path, old) in enumerate(chain(*rows[1:]))
    )
    return RunChanges(folder, root, True, list(filter(None, found)), {})


def without_hidden(
    run: RunChanges, policy: Policy, closed: Sequence[str] = (), is_for_good: bool = False
) -> RunChanges:
    """A path may have come under a Read rule during the job, or since. `is_for_good` deletes its kept content."""
    rules, prefixes, visible = policy.restricted_paths("Read"), tuple(f"{path}/" for path in closed), []
    for change in run.changes:
        if not f"{change.path}/".startswith(prefixes) and not any(rule.covers(change.path) for rule in rules):
            visible.append(change)
        elif is_for_good:
            with suppress(OSError):
                os.unlink(run.copy_of(change))
    return dataclasses.replace(run, changes=visible)
