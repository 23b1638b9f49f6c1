"""Writes what one run changed into that run's `changes` folder. `store.py` reads it back.

`before.jsonl` lists each path as it was before its first write. At the end, `changes.json` replaces it with the paths
that really differ. A file's backup lies beside them, named after its number.
"""

import errno
import fcntl
import json
import math
import os
import re
import stat
import time
from collections.abc import Callable
from typing import NamedTuple

from ctxboxd.history.backups import Backups, FindIgnored, copy_file, is_intact
from ctxboxd.history.checksums import checksum, current_state, is_bulk, is_checksummed, is_same
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.kernel import has_writers
from ctxboxd.support.safe_path import UNREACHABLE, FileState, SafePath

FORMAT = 1
UNFINISHED, FINISHED = "before.jsonl", "changes.json"
# Matches a ref, HEAD or an index, and captures the git folder of the repository, submodule or worktree that has it.
GIT_STATE = re.compile(r"(.*\.git(?:/modules/.+?)?(?:/worktrees/[^/]+)?)/(?:index|HEAD|packed-refs|refs/.+)")
_SHORTEST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.05, 1.0


class Change(NamedTuple):
    """One path, before and after a run."""

    path: str
    before: FileState | None
    after: FileState | None
    # The name of its backup, if one was kept.
    number: int
    # False if someone else changed the file during the run, or if the run's end wasn't recorded.
    is_certain: bool = True


class ChangeLog:
    """Is told of each write before it happens. It never fails the write: what it can't back up just can't be undone."""

    def __init__(self, folder: str, root: str, max_bytes: int, find_ignored: FindIgnored) -> None:
        self.folder, self._root = folder, root
        self.concurrent_edits = ConcurrentEdits(root)
        self._backups = Backups(folder, root, max_bytes, find_ignored)
        # Each path's state before its first write, and its number.
        self._before: dict[str, tuple[FileState | None, int]] = {}
        # The paths that the job has hard-linked from, by inode. A write under the new name changes them too.
        self._other_names: dict[int, list[str]] = {}
        self._unflushed: list[tuple[str, FileState | None]] = []
        self._journal: int | None = None

    def before_create(self, path: str) -> None:
        """Notes a call that fails if the path exists."""
        self._note(path, only_if_absent=True)

    def before_write(self, path: str, may_create: bool = False) -> None:
        """Notes a change in place."""
        if now := self._note(path, only_if_present=not may_create):
            for other in self._other_names.pop(now.inode, ()):
                self._note(other, only_if_present=True)
            with logging_failure("copying a backup"):
                self._backups.detach_from(now.inode)

    def before_link(self, path: str, inode: int, is_new_name_recorded: bool) -> None:
        """Notes that the file is about to get a second name."""
        if is_new_name_recorded:
            self._other_names.setdefault(inode, []).append(path)
        else:
            self.before_write(path)

    def before_replace(self, path: str, replacement: FileState | None, is_being_removed: bool = True) -> None:
        """Notes a removal or a rename. Without `is_being_removed`, the present file may still be written later."""
        now = self._note(path, only_if_present=replacement is None, is_being_removed=is_being_removed)
        if now or replacement:
            self.concurrent_edits.expect_replacement(path, now, replacement)

    def before_arrival(self, path: str) -> None:
        """Notes that a path is about to get a file, without looking at it. It must be absent, or noted already."""
        self.add(path, None)
        self.concurrent_edits.expect_write(path, None)

    def before_restore(self, path: str, is_being_removed: bool) -> None:
        """Notes a path that an undo may do anything to."""
        self._note(path, is_being_removed=is_being_removed)
        self.before_arrival(path)

    def add(self, path: str, before: FileState | None) -> int:
        """Notes a path's earlier state, unless one is known already, and returns the path's number."""
        if path not in self._before:
            self._unflushed.append((path, before))
            self._before[path] = before, len(self._before)
        return self._before[path][1]

    def has_backup(self, path: str) -> bool:
        """Whether the path's earlier state can be restored. Only a regular file needs a backup for that."""
        before, number = self._before.get(path, (None, 0))
        return not before or not stat.S_ISREG(before.mode) or is_intact(f"{self.folder}/{number}", before)

    def flush(self) -> None:
        """Writes what has been noted to the journal, where it outlives this process."""
        if not self._unflushed:
            return
        with logging_failure("writing a run's journal of changes"):
            if self._journal is None:
                os.mkdir(self.folder, 0o700)
                self._journal = os.open(f"{self.folder}/{UNFINISHED}", os.O_WRONLY | os.O_CREAT, 0o600)
                fcntl.flock(self._journal, fcntl.LOCK_EX)  # Readers wait for this lock until the run has ended.
                os.write(self._journal, json.dumps({"format": FORMAT, "root": self._root}).encode())
            rows, self._unflushed = self._unflushed, []
            os.write(self._journal, f"\n{json.dumps(rows)}".encode())

    def finish(self, is_exact: bool = True) -> None:
        """Stores the paths that really differ. `is_exact` is False if it is unknown who wrote them."""
        self.flush()
        if self._journal is None:
            return
        changes = []
        for path, (before, number) in self._before.items():
            if change := change_since(self.folder, self._root, path, before, number):
                is_jobs_version = self.concurrent_edits.is_jobs_version(path, change.after)
                changes.append(change if is_jobs_version else change._replace(is_certain=False))
            elif before:
                self._backups.drop(number)
        with logging_failure("storing a run's changes"):
            save(self.folder, self._root, changes, is_exact)
        os.close(self._journal)

    def _note(
        self, path: str, only_if_absent: bool = False, only_if_present: bool = False, is_being_removed: bool = False
    ) -> FileState | None:
        """Backs the path up if this is its first write, and returns what is there now."""
        # If its folder is missing or closed, the job's call will fail too.
        with logging_failure("noting a write", errnos=UNREACHABLE), SafePath(path) as entry:
            now = entry.state()
            if (now and only_if_absent) or (not now and only_if_present):
                return None
            self.concurrent_edits.expect_write(path, now)
            if path not in self._before:
                number = self.add(path, now)
                if now and stat.S_ISREG(now.mode):
                    self.flush()
                    with logging_failure("backing a file up", errnos=UNREACHABLE):
                        self._backups.keep(number, path, entry, now, is_being_removed)
            return now
        return None


class ConcurrentEdits:
    """Tells whether a path ends as the job left it, or someone else changed it while the job ran on.

    The job stops before a write and not after it. So each file is checksummed a little later, once it has been closed.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        # The inodes that a path can have if nobody else replaces it. 0 stands for no file.
        self._expected_inodes: dict[str, tuple[int, int]] = {}
        # The files that are still to be checksummed, each as it was when the job last stopped at it.
        self._pending: dict[str, FileState | None] = {}
        self._as_left: dict[str, FileState] = {}
        self._delay = _SHORTEST_DELAY_SECONDS
        self.next_check = math.inf

    def expect_write(self, path: str, now: FileState | None) -> None:
        if now:
            self.expect_replacement(path, now, now)
        else:
            self._expected_inodes.pop(path, None)
            self._check_later(path, None)

    def expect_replacement(self, path: str, now: FileState | None, replacement: FileState | None) -> None:
        # The call may fail, so the path can end as either.
        self._expected_inodes[path] = _inode(now), _inode(replacement)
        self._check_later(path, now)
        if replacement is None:
            self._pending.pop(path, None)

    def checksum_closed_files(self, is_job_waiting: Callable[[], object]) -> None:
        for path in list(self._pending):
            if is_job_waiting():
                break
            earlier = self._pending.pop(path)
            # EINVAL means that it is no regular file by now, or that its file system grants no leases.
            with logging_failure("checksumming a written file", errnos=(*UNREACHABLE, errno.EINVAL)):
                if not self._checksum_if_closed(path, earlier):
                    self._pending[path] = earlier
        self._delay = min(self._delay * 2, _LONGEST_DELAY_SECONDS)
        self.next_check = time.monotonic() + self._delay if self._pending else math.inf

    def is_jobs_version(self, path: str, final: FileState | None) -> bool:
        if path in self._as_left and not is_same(self._as_left[path], final):
            return False
        return path not in self._expected_inodes or _inode(final) in self._expected_inodes[path]

    def _check_later(self, path: str, now: FileState | None) -> None:
        if "/.git/" in path or is_bulk(path, self._root):
            return
        if self.next_check == math.inf or self._delay > _SHORTEST_DELAY_SECONDS:
            self._delay = _SHORTEST_DELAY_SECONDS
            self.next_check = time.monotonic() + self._delay
        self._as_left.pop(path, None)
        self._pending[path] = now

    def _checksum_if_closed(self, path: str, earlier: FileState | None) -> bool:
        """Returns False if the job may not have finished with the file yet."""
        with SafePath(path) as entry:
            if (now := entry.state()) == earlier:
                return False
            if now and is_checksummed(path, now, self._root):
                with entry.open() as file:
                    if has_writers(file.fileno()) or entry.state() != now:
                        return False
                    self._as_left[path] = now._replace(detail=checksum(file))
        return True


def _inode(state: FileState | None) -> int:
    return state.inode if state else 0


def change_since(folder: str, root: str, path: str, before: FileState | None, number: int) -> Change | None:
    """Compares a path with what it was. Returns None if it is the same again."""
    try:
        after = current_state(path, root)
    except OSError:  # What can't be looked at counts as changed in an unknown way.
        return Change(path, before, FileState(before.mode if before else stat.S_IFREG), number, is_certain=False)
    if before and is_checksummed(path, before, root) and is_intact(f"{folder}/{number}", before):
        with logging_failure("checksumming a backup", errnos=UNREACHABLE), open(f"{folder}/{number}", "rb") as backup:
            before = before._replace(detail=checksum(backup))
    return None if is_same(before, after) else Change(path, before, after, number)


def save(folder: str, root: str, changes: list[Change], is_exact: bool) -> None:
    """Writes `changes.json`, with what undo needs to tell whether git has moved on since, and removes the journal."""
    git_dirs = set()
    for change in changes:
        if ".git" in change.path and (found := GIT_STATE.fullmatch(change.path)):
            git_dirs.add(found[1])
            # git rewrites an index even to refresh it, so only its entries can tell whether it has changed since.
            if change.after and change.path.endswith("/index"):
                with logging_failure("copying git's index"), SafePath(change.path) as entry, entry.open() as index:
                    copy_file(index, f"{folder}/{change.number}.after", 0)
    heads = {path: current_state(path, root) for git_dir in git_dirs for path in _head_files(git_dir)}
    summary = {"format": FORMAT, "root": root, "isExact": is_exact, "changes": changes, "heads": heads}
    with open(f"{folder}/{FINISHED}.tmp", "w") as file:
        file.write(json.dumps(summary))
    os.rename(f"{folder}/{FINISHED}.tmp", f"{folder}/{FINISHED}")
    os.unlink(f"{folder}/{UNFINISHED}")


def _head_files(git_dir: str) -> list[str]:
    """Returns the files that say which commit is checked out: HEAD, and the branch that it names."""
    head = f"{git_dir}/HEAD"
    with logging_failure("reading git's HEAD", errnos=UNREACHABLE), SafePath(head) as entry, entry.open() as file:
        branch = re.fullmatch(r"ref: (refs/[^\0]+)\n", os.fsdecode(file.read(4096)))
        if not branch or ".." in branch[1]:
            return [head]
        common_dir = re.sub(r"/worktrees/[^/]+$", "", git_dir)
        return [head, f"{common_dir}/{branch[1]}"]
    return []
