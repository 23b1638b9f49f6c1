"""Writes what one run changed into that run's `changes` folder. `record_import.py` makes a step of it.

`before.jsonl` lists each path as it was before its first write. At the end, `changes.json` replaces it with the paths
that really differ. A file's backup lies beside them, named after its number.
"""

import fcntl
import json
import os
import re
import stat
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from ctxboxd.history.backups import Backups, NoCopy, RankPaths, copy_file, has_disk_space, is_intact
from ctxboxd.history.concurrent_writes import ConcurrentWrites
from ctxboxd.history.versions import (
    MAX_CHECKSUMMED_BYTES,
    SQLITE_HEADER,
    Spellings,
    checksum,
    database_files,
    is_bulk,
    is_checksummed,
    is_regular,
    is_same,
    with_attributes,
)
from ctxboxd.history.writers import has_writers, is_being_written
from ctxboxd.support.caches import is_log
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import is_within, write_atomically
from ctxboxd.support.safe_path import NOT_THERE, UNREACHABLE, FileState, SafePath, attributes_of, state_of

FORMAT = 1
UNFINISHED, FINISHED = "before.jsonl", "changes.json"
# While the job runs, this lists the files that someone else has written since the job last did.
WRITTEN_BY_OTHERS = "others.json"
_MAX_SAVES = 20
# Matches a ref, HEAD or an index, and captures the git folder of the repository, submodule or worktree that has it.
GIT_STATE = re.compile(
    r"(.*\.git(?:/modules/.+?)?(?:/worktrees/[^/]+)?)/(?:index|HEAD|packed-refs|refs/.+|reftable/.+)"
)


class RecordedChange(NamedTuple):
    """One path, before and after a run."""

    path: str
    before: FileState | None
    after: FileState | None
    # The name of its backup, if one was kept.
    number: int
    # False if someone else changed the file during the run, or if the run's end wasn't recorded.
    is_certain: bool = True
    no_copy: NoCopy = ""


class ChangeLog:
    """Is told of each write before it happens."""

    def __init__(self, folder: str, root: str, max_bytes: int, rank: RankPaths, writes: ConcurrentWrites) -> None:
        self.folder, self._root, self._writes = folder, root, writes
        self._backups = Backups(folder, root, max_bytes, rank)
        # Each path's state before its first write, and its number.
        self._before: dict[str, tuple[FileState | None, int]] = {}
        # The paths that the job has hard-linked from, by inode. A write under the new name changes them too.
        self._other_names: dict[int, list[str]] = {}
        # The path under which each file that got no backup was noted, by inode. A hard link may yet keep it.
        self._unkept: dict[int, str] = {}
        self._unflushed: list[tuple[str, FileState | None]] = []
        self._journal: int | None = None
        # After `finish`: the files that are as they were before, though someone else wrote them meanwhile.
        self.overwritten: list[str] = []
        # Each file that someone else saved between two of the job's writes to it, with the copy of their version.
        self.saves: list[tuple[str, str]] = []
        self._bytes_for_saves = max_bytes
        self._listed_as_others: set[str] = set()

    def before_create(self, path: str, opens: bool = False) -> None:
        """Notes a call that fails if the path exists."""
        with logging_failure("noting a write", errnos=UNREACHABLE):
            if state_of(path) is None:
                self.before_arrival(path, opens)

    def before_arrival(self, path: str, opens: bool = False) -> None:
        """Notes that a path is about to get a file, without looking at it. It must be absent, or noted already."""
        self._add(path, None)
        self.expect(path, opens, 1)

    def before_write(self, path: str, may_create: bool = False, opens: bool = False, is_open: bool = False) -> None:
        """Notes a change in place. `opens` says that the call opens it, and `is_open` that it is open already."""
        self.expect(path, closes=opens)
        self._keep_others_save(path)
        is_first = path not in self._before
        if not (is_first or may_create or self._other_names or self._backups.has_links):
            return
        if now := self._note(path):
            may_have_writers = is_first and not is_open and is_regular(now) and not is_bulk(path, self._root)
            if may_have_writers and is_being_written(path):
                self._writes.shared.add(path)
            for other in self._other_names.pop(now.inode, ()):
                self._note(other)
            with logging_failure("copying a backup"):
                self._backups.detach_from(now.inode)
        elif may_create:
            self.before_arrival(path)

    def before_link(self, path: str, inode: int, is_new_name_recorded: bool) -> None:
        """Notes that the file is about to get a second name."""
        if is_new_name_recorded:
            self._other_names.setdefault(inode, []).append(path)
        else:
            self.before_write(path)

    def before_removal(self, path: str, is_unlinked: bool = False) -> bool:
        """Notes that a file is about to lose its name. Returns False if that would destroy what has no other copy.

        `is_unlinked` says that the call removes the name, and doesn't give it to another file.
        """
        self.expect(path, removals=is_unlinked)
        if self._writes.unseen:
            self._keep_others_save(path)
        if (path in self._before and not self._unkept) or self._keep_removed(path):
            return True
        self.expect(path, removals=-is_unlinked)
        return False

    def before_move(self, old: str, new: str | None, is_top: bool) -> None:
        """Notes that a file is about to be moved, alone or with a folder. `new` is None outside the workspace."""
        if not is_bulk(old, self._root):
            self._writes.expect_move(old, new or old, is_top and new is not None)
            self.expect(old, removals=is_top and new is None)
        elif new and is_top:
            self.expect(new, arrivals=1)
        # A file that is only moved could be written later, so a hard link is not a safe backup of it.
        self._note(old, is_being_removed=is_bulk(old, self._root))

    def note_arrival(self, path: str) -> None:
        """Notes a path that a rename fills, where `before_move` has already told what to expect."""
        self._add(path, None)

    def expect(self, path: str, closes: int = 0, arrivals: int = 0, removals: int = 0) -> None:
        """Says which events the job's next call, or a handler on its behalf, may bring for the path."""
        if not is_bulk(path, self._root):
            self._writes.expect(path, closes, arrivals, removals)

    def move_to(self, root: str) -> None:
        """Follows the workspace to its new path."""

        def moved(path: str) -> str:
            return root + path.removeprefix(self._root) if is_within(path, self._root) else path

        self._before = {moved(path): noted for path, noted in self._before.items()}
        self._writes.shared = set(map(moved, self._writes.shared))
        self._root = root

    def flush(self) -> None:
        """Writes what has been noted to the journal, where it outlives this process."""
        if not self._unflushed:
            return
        with logging_failure("writing a run's journal of changes"):
            if self._journal is None:
                os.makedirs(self.folder, 0o700, exist_ok=True)
                self._journal = os.open(f"{self.folder}/{UNFINISHED}", os.O_WRONLY | os.O_CREAT, 0o600)
                fcntl.flock(self._journal, fcntl.LOCK_EX)  # Readers wait for this lock until the run has ended.
                os.write(self._journal, json.dumps({"format": FORMAT, "root": self._root}).encode())
            rows, self._unflushed = self._unflushed, []
            os.write(self._journal, f"\n{json.dumps(rows)}".encode())

    def list_others_writes(self) -> None:
        """Keeps WRITTEN_BY_OTHERS up to date."""
        if self._writes.unseen != self._listed_as_others and self._journal is not None:
            self._listed_as_others = set(self._writes.unseen)
            with logging_failure("listing others' writes"):
                write_atomically(f"{self.folder}/{WRITTEN_BY_OTHERS}", json.dumps([*self._writes.unseen]).encode())

    def finish(self, held_open: Collection[str]) -> str:
        """Stores the paths that really differ. If that fails, as on a full disk, it returns what it would have stored.

        `held_open` are the files that a paused session has open for writing.
        """
        if not self._before:
            return ""
        self.flush()
        self._writes.catch_up()
        changes = []
        spellings = Spellings(self._before)
        is_missing = cache(_is_missing)
        for path, (before, number) in self._before.items():
            if spellings.is_misspelt(path):
                changes += [RecordedChange(path, before, None, number)] if before else []
                continue
            if is_missing(path.rpartition("/")[0]):
                change = before and RecordedChange(path, before, None, number)
            else:
                change = change_since(self.folder, self._root, path, before, number, path not in held_open)
            if change:
                if path in self._writes.shared:
                    change = change._replace(is_certain=False)
                if number in self._backups.missing:
                    change = change._replace(no_copy=self._backups.missing[number])
                changes.append(change)
            else:
                if before:
                    self._backups.drop(number)
                if path in self._writes.shared and _was_rewritten(path, before):
                    self.overwritten.append(path)
        record = _final_record(self.folder, self._root, changes, self._writes.has_seen_all)
        with logging_failure("storing a run's changes"):
            with open(f"{self.folder}/{FINISHED}.tmp", "w") as file:
                file.write(record)
            os.rename(f"{self.folder}/{FINISHED}.tmp", f"{self.folder}/{FINISHED}")
            os.unlink(f"{self.folder}/{UNFINISHED}")
            record = ""
        with logging_failure("removing the list of others' writes", expected=(FileNotFoundError,)):
            os.unlink(f"{self.folder}/{WRITTEN_BY_OTHERS}")
        if self._journal is not None:
            os.close(self._journal)
        return record

    def _add(self, path: str, before: FileState | None) -> int:
        """Notes a path's earlier state, unless one is known already, and returns the path's number."""
        if path not in self._before:
            self._unflushed.append((path, before))
            self._before[path] = before, len(self._before)
        return self._before[path][1]

    def _keep_removed(self, path: str) -> bool:
        """Backs up a file that is about to be removed. Returns False if it must not go without a copy."""
        now = self._note(path, is_being_removed=True)
        if not now or not now.size or (noted := self._unkept.get(now.inode)) is None:
            return True
        before, number = self._before[noted]
        if not before or before[1:4] != now[1:4]:
            return True  # What it held before the job is lost already.
        with logging_failure("backing a file up", errnos=UNREACHABLE), SafePath(path) as entry:
            self._backups.keep(number, noted, entry, before, is_being_removed=True)
            has_other_names = os.lstat(entry.name, dir_fd=entry.folder).st_nlink > 1
            if number in self._backups.missing and not has_other_names and self._backups.is_irreplaceable(noted):
                return False
        del self._unkept[now.inode]
        return True

    def _keep_others_save(self, path: str) -> None:
        """The path's backup is older than what someone else has saved since, so that is copied beside the run."""
        if path not in self._writes.unseen or len(self.saves) >= _MAX_SAVES:
            return
        self._writes.unseen.remove(path)
        # A log only grows, and a database's file or one of git's is of no use alone.
        if is_log(path.removeprefix(self._root)) or "/.git/" in path or database_files(path)[0] != path:
            return
        copy = f"{os.path.dirname(self.folder)}/saved-{len(self.saves) + 1}-{os.path.basename(path)[:50]}"
        with logging_failure("copying what someone else saved", errnos=UNREACHABLE), SafePath(path) as entry:
            state = entry.state()
            if not state or not is_regular(state) or state.size > self._bytes_for_saves:
                return
            with entry.open() as file:
                if os.pread(file.fileno(), len(SQLITE_HEADER), 0) != SQLITE_HEADER and has_disk_space(
                    os.path.dirname(copy), state.size
                ):
                    copy_file(file, copy, state.modified)
                    self.saves.append((path, copy))
                    self._bytes_for_saves -= state.size

    def _note(self, path: str, is_being_removed: bool = False) -> FileState | None:
        """Backs the path up if this is its first write, and returns what is there now."""
        # If its folder is missing or closed, the job's call will fail too.
        with logging_failure("noting a write", errnos=UNREACHABLE), SafePath(path) as entry:
            if (now := entry.state()) and path not in self._before:
                number = self._add(path, now if is_bulk(path, self._root) else with_attributes(entry, now))
                if is_regular(now):
                    self.flush()
                    self._backups.keep(number, path, entry, now, is_being_removed)
                    if number in self._backups.missing:
                        self._unkept[now.inode] = path
            return now
        return None


def _is_missing(folder: str) -> bool:
    """One look at a removed folder spares one for each file that it had."""
    with logging_failure("looking at a folder", errnos=UNREACHABLE):
        return bool(folder) and state_of(folder) is None
    return False


def _was_rewritten(path: str, before: FileState | None) -> bool:
    """Whether a path that seems unchanged was written, and not only opened."""
    with logging_failure("looking at a file that someone else wrote", errnos=UNREACHABLE):
        now = state_of(path)
        return not before or not now or (now.inode, now.modified) != (before.inode, before.modified)
    return True


def change_since(
    folder: str, root: str, path: str, before: FileState | None, number: int, doubts_writers: bool = False
) -> RecordedChange | None:
    """Compares a path with what it was. Returns None if it is the same again.

    With `doubts_writers`, the change is uncertain if some process still has the file open for writing.
    """
    try:
        after, is_written = _look_at(path, root, doubts_writers)
    except OSError:  # What can't be looked at counts as changed in an unknown way.
        return RecordedChange(
            path, before, FileState(before.mode if before else stat.S_IFREG), number, is_certain=False
        )
    # A removed file has nothing to be compared with, and its backup is hashed when it is imported.
    if before and after and is_checksummed(path, before, root) and is_intact(f"{folder}/{number}", before):
        with (
            logging_failure("checksumming a backup", errnos=UNREACHABLE),
            open(f"{folder}/{number}", "rb", 0) as backup,
        ):
            before = before.with_detail(checksum(backup))
    return None if is_same(before, after) else RecordedChange(path, before, after, number, not is_written)


def _look_at(path: str, root: str, looks_for_writers: bool = False) -> tuple[FileState | None, bool]:
    """Returns what is at the path now, with its checksum if it gets one, and whether it was found to have writers."""
    try:
        with SafePath(path) as entry:
            if (state := entry.state()) is None or is_bulk(path, root):
                return state, False
            if stat.S_ISREG(state.mode):
                with suppress(PermissionError), entry.open(buffering=0) as file:
                    detail = checksum(file) if state.size <= MAX_CHECKSUMMED_BYTES else ""
                    state = FileState(*state[:4], detail, attributes_of(file.fileno()))
                    return state, looks_for_writers and has_writers(file)
            return with_attributes(entry, state), False
    except OSError as error:
        if error.errno not in NOT_THERE:
            raise
        return None, False


def _final_record(folder: str, root: str, changes: list[RecordedChange], is_exact: bool) -> str:
    """Returns the text of `changes.json`, with what undo needs to tell whether git has moved on since."""
    git_dirs = set()
    for change in changes:
        if ".git" in change.path and (found := GIT_STATE.fullmatch(change.path)):
            git_dirs.add(found[1])
            # git rewrites an index even to refresh it, so only its entries can tell whether it has changed since.
            if change.after and change.path.endswith("/index"):
                with logging_failure("copying git's index"), SafePath(change.path) as entry, entry.open() as index:
                    copy_file(index, f"{folder}/{change.number}.after", 0)
    heads = {path: _look_at(path, root)[0] for git_dir in git_dirs for path in head_files(git_dir)}
    return json.dumps({"format": FORMAT, "root": root, "isExact": is_exact, "changes": changes, "heads": heads})


def head_files(git_dir: str) -> list[str]:
    """Returns the files that say which commit is checked out: HEAD, and the branch that it names."""
    head = f"{git_dir}/HEAD"
    with logging_failure("reading git's HEAD", errnos=UNREACHABLE), SafePath(head) as entry, entry.open() as file:
        branch = re.fullmatch(r"ref: (refs/[^\0]+)\n", os.fsdecode(file.read(4096)))
        if not branch or ".." in branch[1]:
            return [head]
        common_dir = re.sub(r"/worktrees/[^/]+$", "", git_dir)
        return [head, f"{common_dir}/{branch[1]}"]
    return []
