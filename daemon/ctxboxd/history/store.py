"""Reads a run's changes back from the folder that `change_log.py` wrote. Call these from a thread."""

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
from ctxboxd.history.checksums import checksum, has_same_content
from ctxboxd.policy.decide import Policy
from ctxboxd.support.errors import UNREADABLE, Refusal, logging_failure
from ctxboxd.support.files import as_prefixes, read_small
from ctxboxd.support.safe_path import FileState
from ctxboxd.support.text import printable

# The name of the folder inside a run's.
FOLDER = "changes"
_WAIT_FOR_SUPERVISOR_SECONDS = 20


@dataclass(frozen=True)
class RunChanges:
    """Every path that one run changed, including ignored ones and git's own."""

    folder: str
    # The workspace in which it ran.
    root: str
    # False where the files were only compared, so that some changes may be the user's.
    is_exact: bool
    changes: list[Change]
    # HEAD and its branch as the run left them, in each repository whose refs or index it changed.
    heads: dict[str, FileState | None]

    def backup_of(self, change: Change) -> str:
        return f"{self.folder}/{change.number}"

    def index_after(self, change: Change) -> str:
        """Returns the copy of a git index as the run left it."""
        return f"{self.backup_of(change)}.after"

    def has_backup(self, change: Change) -> bool:
        """Whether the path's earlier state was kept. Only a regular file needs a backup for that."""
        before = change.before
        if not before or not stat.S_ISREG(before.mode) or is_intact(self.backup_of(change), before):
            return True
        # Copying ctxbox's data to another disk may have changed the files' times.
        with logging_failure("reading a backup", UNREADABLE), open(self.backup_of(change), "rb") as backup:
            return bool(before.detail) and checksum(backup) == before.detail
        return False

    def moved_to(self, change: Change) -> Change | None:
        """Returns the change at the file's new path, if the run only moved it."""
        other = self._by_final_inode.get(change.before.inode) if change.before else None
        is_move = other and other.path != change.path and has_same_content(change.before, other.after)
        return other if is_move else None

    def is_restorable(self, change: Change) -> bool:
        """A file with no backup can still come back if the run only moved it or changed its mode."""
        return self.has_backup(change) or has_same_content(change.before, change.after) or bool(self.moved_to(change))

    def name(self, path: str) -> str:
        """Returns the path as a reply shows it."""
        return printable(path.removeprefix(f"{self.root}/")).replace("\n", "?")

    @cached_property
    def _by_final_inode(self) -> dict[int, Change]:
        return {change.after.inode: change for change in self.changes if change.after}


def load_changes(run_folder: str, has_just_ended: bool = False, is_running: bool = False) -> RunChanges | None:
    """Returns None for a run that wrote nothing. If its end wasn't recorded, the files as they are now stand in."""
    folder = f"{run_folder}/{FOLDER}"
    if not os.path.isdir(folder):
        return None
    with suppress(FileNotFoundError), open(f"{folder}/{change_log.UNFINISHED}", "rb") as journal:
        is_abandoned = not is_running and _wait_for_writer(journal)
        is_finished = os.path.exists(f"{folder}/{change_log.FINISHED}")
        if not is_finished and (run := _from_journal(folder, journal.read())):
            if not (is_abandoned and has_just_ended):
                return dataclasses.replace(run, changes=[each._replace(is_certain=False) for each in run.changes])
            # The supervisor was killed a moment ago, so the files are still as the job left them.
            with logging_failure("storing a run's changes"):
                change_log.save(folder, run.root, run.changes, is_exact=True)
            return run
    try:
        stored = _checked_format(json.loads(read_small(f"{folder}/{change_log.FINISHED}", 1 << 30) or b""))
    except ValueError:
        return None  # A power cut or a full disk can leave the file empty.
    changes = [Change(path, _state(old), _state(new), *rest) for path, old, new, *rest in stored["changes"]]
    heads = {path: _state(state) for path, state in stored["heads"].items()}
    return RunChanges(folder, stored["root"], stored["isExact"], changes, heads)


def without_hidden(
    run: RunChanges, policy: Policy, closed: Sequence[str] = (), delete_backups: bool = False
) -> RunChanges:
    """Leaves out the paths that a Read rule or `closed` covers. The rule may be newer than the job."""
    rules, prefixes, visible = policy.restricted_paths("Read"), as_prefixes(closed), []
    for change in run.changes:
        if not f"{change.path}/".startswith(prefixes) and not any(rule.covers(change.path) for rule in rules):
            visible.append(change)
        elif delete_backups:
            with logging_failure("deleting a hidden file's backup", (FileNotFoundError,)):
                os.unlink(run.backup_of(change))
    return dataclasses.replace(run, changes=visible)


def _wait_for_writer(journal: BinaryIO) -> bool:
    """Returns whether the journal's writer has gone. A supervisor outlives a killed daemon, and finishes its record."""
    deadline = time.monotonic() + _WAIT_FOR_SUPERVISOR_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(journal, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
        time.sleep(0.02)
    return False


def _from_journal(folder: str, content: bytes) -> RunChanges | None:
    lines = []
    with suppress(ValueError):  # The last line may have been cut short.
        for line in content.splitlines():
            lines.append(json.loads(line))
    if not lines:
        return None
    header, *batches = lines
    root = _checked_format(header)["root"]
    found = (
        change_log.change_since(folder, root, path, _state(old), number)
        for number, (path, old) in enumerate(chain(*batches))
    )
    return RunChanges(folder, root, True, list(filter(None, found)), {})


def _checked_format(header: dict[str, Any]) -> dict[str, Any]:
    if header["format"] > change_log.FORMAT:
        raise Refusal("This run's changes were kept by a newer ctxbox. Upgrade to read or undo them.")
    return header


def _state(fields: list[Any] | None) -> FileState | None:
    return FileState(*fields) if fields else None
