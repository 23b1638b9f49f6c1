"""What one checkout held when it was last looked at, and what has changed since. Use it from one thread at a time.

The list of files is in SQLite, so its size costs no memory and a restart reads no file again. Their content is in the
project's store. The first walk only lists the files, which is quick, and their copies follow in the background.
"""

import os
import re
import stat
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import apsw

from ctxboxd.history.backups import NoCopy
from ctxboxd.history.content import ContentStore, unhashed_key
from ctxboxd.history.file_kinds import FileKinds
from ctxboxd.history.steps import Change
from ctxboxd.history.versions import database_files, is_folder, is_regular, is_same
from ctxboxd.support.changed_paths import Watcher
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import ignores_case, outermost
from ctxboxd.support.safe_path import NOT_THERE, UNREACHABLE, FileState, SafePath
from ctxboxd.support.text import fold_case

MAX_ENTRIES = 1_000_000
SCHEMA = """CREATE TABLE IF NOT EXISTS files (
    folder BLOB, name BLOB, mode, size, modified, inode, detail BLOB, attributes, changed, no_copy,
    PRIMARY KEY (folder, name)
) WITHOUT ROWID"""
_COLUMNS = "mode, size, modified, inode, detail, attributes, changed, no_copy"
# git never changes these files, so a hard link keeps them.
_GIT_OBJECT = re.compile(
    r"\.git/(?:.+/)?objects/(?:(?:[0-9a-f]{2}/)+[0-9a-f]{38,64}|pack/pack-[0-9a-f]+\.(?:pack|idx|rev|bitmap))\Z"
)
# These are gone again in a moment, or belong to a running process. Bringing one back would only block git.
_GIT_TRANSIENT = re.compile(
    r"\.git/(?:.+\.lock|(?:.+/)?objects/(?:.+/)?(?:tmp_|\.tmp-).*|gc\.pid|fsmonitor--daemon.*)\Z"
)
# The first copies leave the rest of the store to the steps.
_SHARE_FOR_FIRST_COPIES = 0.75
_SECOND = 10**9
_S_IFMT = 0o170000
# Between steps, a file is copied once it has been left alone for this long, and a nanosecond more for each of these
# bytes. It is copied again only until these many bytes have gone to it, since a log may be written all day.
_QUIET_NS, _QUIET_NS_PER_BYTE = _SECOND // 10, 1000
_MAX_IDLE_BYTES, _MIN_IDLE_BYTES = 1 << 20, 1 << 16
_DATABASE_TRIES = 5
# Where a file that stays open brings no event, each step looks at this many of each: the databases and logs, and the
# other files that changed last.
_MAX_MAYBE_OPEN = 128
_KEPT_OPEN = (".db", ".sqlite", ".sqlite3", ".duckdb", "-wal", ".wal", ".log")


class Entry(NamedTuple):
    """One row of the list."""

    state: FileState
    # When its inode last changed. It is 0 if that was so lately that another write could leave the time the same.
    changed: int = 0
    no_copy: NoCopy = ""

    @staticmethod
    def of_row(row: Sequence[Any]) -> "Entry":
        mode, size, modified, inode, detail, attributes, changed, no_copy = row
        return Entry(
            FileState(mode, size, int(modified), int(inode), os.fsdecode(detail), attributes), changed, no_copy
        )

    def still_is(self, status: os.stat_result) -> bool:
        """Whether nothing but, perhaps, the time of the inode's last change differs."""
        return self.state[:4] == (status.st_mode, status.st_size, status.st_mtime_ns, status.st_ino)


class Finding(NamedTuple):
    change: Change
    # When it happened at the latest, in nanoseconds. For a deletion, this is when its folder last changed.
    when: int


def _key(path: str) -> tuple[bytes, bytes]:
    folder, _, name = os.fsencode(path).rpartition(b"/")
    return folder, name


def _trusted_ctime(status: os.stat_result) -> int:
    tick = 2 * _SECOND if status.st_ctime_ns % _SECOND == 0 else _SECOND // 50
    return status.st_ctime_ns if time.time_ns() - status.st_ctime_ns > tick else 0


def copy_of(path: str, at: SafePath, state: FileState, content: ContentStore, share: float = 1) -> Entry:
    """Keeps a regular file's content, and returns its entry without a time."""
    if found := _GIT_OBJECT.search(path):
        linked = state._replace(detail=unhashed_key(found[0].rpartition("objects/")[2], state.inode, state.size))
        if content.link(at, linked):
            return Entry(linked)
    with logging_failure("copying a file for a checkpoint", errnos=UNREACHABLE), at.open() as file:
        state, no_copy = content.add(file, state._replace(attributes=at.attributes()), share)
        return Entry(state, no_copy=no_copy)
    return Entry(state, no_copy="unreadable")


def first_copy(path: str, entry: Entry, content: ContentStore) -> Entry | None:
    """Copies a file that was only listed. Returns None if it has changed since. Any thread may call this."""
    with logging_failure("copying a file for a checkpoint", errnos=UNREACHABLE), SafePath(path) as at:
        if entry.still_is(os.lstat(at.name, dir_fd=at.folder)):
            copied = copy_of(path, at, entry.state._replace(detail=""), content, _SHARE_FOR_FIRST_COPIES)
            if entry.still_is(os.lstat(at.name, dir_fd=at.folder)):
                return copied._replace(changed=entry.changed)
    return None


class Checkpoint:
    """The caller makes each call part of a transaction."""

    def __init__(
        self, db: apsw.Connection, tops: Sequence[str], closed: Sequence[str], content: ContentStore, watcher: Watcher
    ) -> None:
        """`tops` are the checkout and any git folder outside it. The `closed` folders are never entered."""
        self._db, self._tops, self._closed, self._content, self._watcher = db, tops, set(closed), content, watcher
        self._ignores_case = ignores_case(tops[0])
        self._entries: int = db.execute("SELECT count(*) FROM files").get
        self._needs_walk = True
        # A power cut can lose copies that the list counts on, so the first walk looks for each.
        self._checks_copies = True
        # The paths that were still being written when they were last looked at between steps.
        self._deferred: set[str] = set()
        self._idle_bytes = Counter[str]()
        # The databases and logs, and the other files, that a process may be writing unseen. The newest are last.
        self._maybe_open: tuple[dict[str, None], ...] = ({}, {})
        # Whether a later try may give some file the copy that it lacks.
        self.lacks_copies = True

    @property
    def is_listed(self) -> bool:
        return self.entry(self._tops[0]) is not None

    def entry(self, path: str) -> Entry | None:
        row = self._db.execute(f"SELECT {_COLUMNS} FROM files WHERE folder = ? AND name = ?", _key(path)).get
        return Entry.of_row(row) if row else None

    def catch_up(self, kinds: FileKinds, is_exact: bool = True) -> list[Finding]:
        """Brings the list up to date, and returns what has changed. Without `is_exact`, it may leave some for later."""
        paths = self._watcher.changed_paths(is_exact)
        if is_exact:
            self._idle_bytes.clear()
        if is_exact and not self._needs_walk and paths is not None:
            # No event says that a folder above a top was replaced, or that a top which had gone is back.
            paths.update(top for top in self._tops if self._has_moved(top))
            paths.update(path for group in self._maybe_open for path in group if self._has_changed(path))
        if self._needs_walk or paths is None:
            self._needs_walk = True
            if not is_exact:
                return []
            paths = set(self._tops)
        paths, self._deferred = paths | self._deferred, set()
        if not paths:
            return []
        findings = _Pass(self, kinds, is_exact).run(paths)
        if self._watcher.misses_open_files:
            changed = (each.change.path for each in findings if is_regular(each.change.after))
            self._note_maybe_open(self._files_by_age() if self._checks_copies else changed)
        self._needs_walk = self._checks_copies = False
        return findings

    def note_rollback(self) -> None:
        """The events that the failed transaction took are lost, so the next catch-up must look at everything."""
        self._needs_walk = True

    def move(self, old: str, new: str) -> None:
        """Follows the checkout to its new path."""
        was, now = os.fsencode(old), os.fsencode(new)
        self._db.execute(
            "UPDATE files SET folder = ?, name = ? WHERE folder = ? AND name = ?", (*_key(new), *_key(old))
        )
        self._db.execute(
            """UPDATE files SET folder = CAST(? || substr(folder, ?) AS BLOB)
            WHERE folder = ? OR (folder >= ? AND folder < ?)""",
            (now, len(was) + 1, was, was + b"/", was + b"0"),
        )

    def paths_without_copies(self) -> list[bytes]:
        """Lists the files still to be copied: first those that git is least likely to have, and large ones last."""
        self.lacks_copies = False
        rows = self._db.execute(
            """SELECT folder, name FROM files WHERE no_copy IN ('not yet', 'store full', 'disk full')
            ORDER BY size > 8000000, NOT (instr(folder, x'2f2e') OR substr(name, 1, 1) = x'2e'),
                CAST(modified AS INTEGER) / 60000000000 DESC, folder, name"""
        )
        return [folder + b"/" + name for folder, name in rows]

    def note_copy(self, path: str, listed: Entry, copied: Entry) -> None:
        if self.entry(path) == listed:
            self._put(path, copied)

    def left_out(self) -> list[tuple[str, NoCopy]]:
        """Returns what has no copy, with the reason, other than what can be rebuilt."""
        rows = self._db.execute("SELECT folder, name, no_copy FROM files WHERE no_copy NOT IN ('', 'skipped')")
        return [(os.fsdecode(folder + b"/" + name), no_copy) for folder, name, no_copy in rows]

    def _has_moved(self, top: str) -> bool:
        listed = self.entry(top)
        try:
            return not listed or listed.state.inode != os.lstat(top).st_ino
        except OSError:
            return bool(listed)

    def _has_changed(self, path: str) -> bool:
        with suppress(OSError):  # A file that has gone has an event.
            return bool((listed := self.entry(path)) and not listed.still_is(os.lstat(path)))
        return False

    def _files_by_age(self) -> Iterator[str]:
        query = "SELECT folder, name FROM files WHERE mode & ? = ? ORDER BY CAST(modified AS INTEGER)"
        for folder, name in self._db.execute(query, (_S_IFMT, stat.S_IFREG)):
            yield os.fsdecode(folder + b"/" + name)

    def _note_maybe_open(self, paths: Iterable[str]) -> None:
        for path in (path for path in paths if "/.git/" not in path):
            group = self._maybe_open[0 if path.endswith(_KEPT_OPEN) else 1]
            group.pop(path, None)
            group[path] = None
            if len(group) > _MAX_MAYBE_OPEN:
                del group[next(iter(group))]

    def _put(self, path: str, entry: Entry) -> None:
        mode, size, modified, inode, detail, attributes = entry.state
        # An inode or a time may not fit SQLite's integers.
        row = mode, size, str(modified), str(inode), os.fsencode(detail), attributes, entry.changed, entry.no_copy
        self._db.execute("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (*_key(path), *row))
        self.lacks_copies |= entry.no_copy in ("not yet", "store full", "disk full")


class _Pass:
    """One catch-up of a checkpoint."""

    def __init__(self, checkpoint: Checkpoint, kinds: FileKinds, is_exact: bool) -> None:
        self._checkpoint, self._db, self._kinds, self._is_exact = checkpoint, checkpoint._db, kinds, is_exact
        self._found: dict[str, Finding] = {}
        # The folders that are to be listed with all below them, and those that have been queued for that.
        self._queue: deque[str] = deque()
        self._walked: set[str] = set()
        self._gone_folders: list[str] = []
        self._shared_inodes: set[int] = set()
        # A top that is new to the list has nothing to be compared with.
        self._new_tops: tuple[str, ...] = ()

    def run(self, paths: set[str]) -> list[Finding]:
        self._look_at(paths)
        if self._shared_inodes:
            # A write through one name of a file brings no event for its others.
            rows = self._db.execute("SELECT folder, name, inode FROM files")
            self._look_at(
                os.fsdecode(folder + b"/" + name) for folder, name, inode in rows if int(inode) in self._shared_inodes
            )
        for folder in self._gone_folders:
            if folder not in self._walked:
                self._checkpoint._watcher.remove(folder)
        return [each for each in self._found.values() if not is_same(each.change.before, each.change.after)]

    def _look_at(self, paths: Iterable[str]) -> None:
        by_folder: dict[str, set[str]] = {}
        covered: dict[str, bool] = {}
        for path in outermost(paths):
            if found := self._nearest_covered(path, covered):
                folder, _, name = found.rpartition("/")
                by_folder.setdefault(folder, set()).add(name)
        for folder, names in sorted(by_folder.items()):
            # Where case is ignored, only a listing shows how a name is spelt now.
            may_be_misspelt = self._checkpoint._ignores_case or len(set(map(fold_case, names))) < len(names)
            is_above_a_top = any(f"{folder}/{name}" in self._checkpoint._tops for name in names)
            self._scan(folder, names, is_listed=may_be_misspelt and not is_above_a_top)
            while self._queue:
                self._checkpoint._watcher.add(folder := self._queue.popleft())
                self._scan(folder, None, is_listed=True)

    def _nearest_covered(self, path: str, covered: dict[str, bool]) -> str | None:
        """Returns the path, or else the folder above it whose parent is listed. Returns None inside a skipped one."""
        while path and path not in self._checkpoint._tops:
            parent = path.rpartition("/")[0]
            if parent not in covered and (entry := self._checkpoint.entry(parent)):
                covered[parent] = is_folder(entry.state) and not entry.no_copy
                if not is_folder(entry.state):
                    return parent
            if parent in covered:
                return path if covered[parent] else None
            path = parent
        return path or None

    def _scan(self, folder: str, names: set[str] | None, is_listed: bool) -> None:
        """Compares the named entries of a folder, or all. With `is_listed`, it also finds those that came and went."""
        try:
            with SafePath(f"{folder}/") as at:
                if is_listed:
                    rows = self._db.execute(
                        f"SELECT name, {_COLUMNS} FROM files WHERE folder = ?", _key(f"{folder}/")[:1]
                    )
                    known = {os.fsdecode(row[0]): Entry.of_row(row[1:]) for row in rows}
                    with SafePath(folder) as itself:
                        present = set(itself.names())
                    chosen = present | known.keys()
                    if names is not None:
                        folded = set(map(fold_case, names))
                        chosen = {name for name in chosen if fold_case(name) in folded}
                else:
                    present = chosen = names or set()
                    known = {name: entry for name in chosen if (entry := self._checkpoint.entry(f"{folder}/{name}"))}
                for at.name in sorted(chosen):
                    self._compare(f"{folder}/{at.name}", at, known.get(at.name), at.name in present)
                for database in {database_files(name)[0] for name in chosen if f"{folder}/{name}" in self._found}:
                    self._settle_database(folder, at, database)
        except OSError as error:
            # If the folder has gone, its parent has an event. If it is closed, its files stay listed as they were.
            if error.errno not in UNREACHABLE:
                raise

    def _compare(self, path: str, at: SafePath, old: Entry | None, may_exist: bool = True) -> None:
        checkpoint = self._checkpoint
        if path in checkpoint._closed or (".git/" in path and _GIT_TRANSIENT.search(path)):
            return
        try:
            status = os.lstat(at.name, dir_fd=at.folder) if may_exist else None
            if old and checkpoint._checks_copies and not old.no_copy and not checkpoint._content.has(old.state):
                checkpoint._put(path, old := old._replace(no_copy="not yet"))
            if old and status and old.changed == status.st_ctime_ns and old.still_is(status):
                return
            state = status and FileState.of(status, partial(os.readlink, at.name, dir_fd=at.folder))
        except OSError as error:
            if error.errno not in NOT_THERE:
                return
            status = state = None
        if old and is_folder(old.state) and not is_folder(state):
            self._remove_below(path, os.fstat(at.folder).st_ctime_ns)
        if not status or not state:
            if old:
                self._record(path, old, None, os.fstat(at.folder).st_ctime_ns)
        elif is_folder(state):
            self._compare_folder(path, old, state._replace(inode=status.st_ino, attributes=at.attributes()), status)
        elif self._kinds.is_rebuildable(path, is_folder=False):
            if old:
                self._record(path, old, None, when=None)
        elif is_regular(state):
            self._compare_file(path, at, old, state, status)
        else:
            self._record(path, old, Entry(state, _trusted_ctime(status)), status.st_ctime_ns)

    def _compare_folder(self, path: str, old: Entry | None, state: FileState, status: os.stat_result) -> None:
        checkpoint = self._checkpoint
        was_covered = bool(old and is_folder(old.state) and not old.no_copy)
        no_copy: NoCopy = ""
        if path in checkpoint._tops:
            if not old:
                self._new_tops += (f"{path}/",)
        elif self._kinds.is_rebuildable(path, is_folder=True):
            no_copy = "skipped"
        elif checkpoint._entries >= MAX_ENTRIES and not was_covered:
            no_copy = "too many"
        if no_copy and was_covered:
            self._remove_below(path, when=None)
        elif not no_copy and old and old.no_copy and is_folder(old.state):
            self._new_tops += (f"{path}/",)
        if not no_copy and path not in self._walked:
            self._walked.add(path)
            self._queue.append(path)
        if (new := Entry(state, no_copy=no_copy)) != old:
            self._record(path, old, new, status.st_ctime_ns)

    def _compare_file(
        self, path: str, at: SafePath, old: Entry | None, state: FileState, status: os.stat_result
    ) -> None:
        checkpoint = self._checkpoint
        is_object = ".git/" in path and bool(_GIT_OBJECT.search(path))
        if is_object and old and (old.state.inode, old.state.size) == (state.inode, state.size):
            return  # git renews an object's time when it would have written it again.
        if path.startswith(self._new_tops) or (old and old.no_copy == "not yet" and old.still_is(status)):
            new = Entry(state, no_copy="not yet")
        elif not self._is_exact and self._may_still_be_written(path, status):
            checkpoint._deferred.add(path)
            return
        else:
            new = copy_of(path, at, state, checkpoint._content)
            if status.st_nlink > 1 and not is_object:
                self._shared_inodes.add(state.inode)
        self._record(path, old, new._replace(changed=_trusted_ctime(status)), status.st_ctime_ns)

    def _may_still_be_written(self, path: str, status: os.stat_result) -> bool:
        spent = self._checkpoint._idle_bytes
        quiet_ns = time.time_ns() - status.st_ctime_ns
        if quiet_ns < _QUIET_NS + status.st_size * _QUIET_NS_PER_BYTE or spent[path] >= _MAX_IDLE_BYTES:
            return True
        spent[path] += max(status.st_size, _MIN_IDLE_BYTES)
        return False

    def _settle_database(self, folder: str, at: SafePath, database: str) -> None:
        """Copies a database and its journals again until all are from one moment. Any other mix may be corrupt."""
        _, wal, _, journal = database_files(database)
        if not any(os.access(name, os.F_OK, dir_fd=at.folder) for name in (wal, journal)):
            return
        was_exact, self._is_exact = self._is_exact, True
        for _ in range(_DATABASE_TRIES):
            entries = {name: self._checkpoint.entry(f"{folder}/{name}") for name in (database, wal, journal)}
            if all(self._is_current(at, name, entry) for name, entry in entries.items()):
                break
            for at.name, entry in entries.items():
                self._compare(f"{folder}/{at.name}", at, entry)
        else:
            for path in (f"{folder}/{name}" for name in entries):
                if entry := self._checkpoint.entry(path):
                    self._record(
                        path, entry, Entry(entry.state._replace(detail=""), 0, "being written"), time.time_ns()
                    )
                    self._checkpoint._deferred.add(path)
        self._is_exact = was_exact

    @staticmethod
    def _is_current(at: SafePath, name: str, entry: Entry | None) -> bool:
        with suppress(FileNotFoundError):
            status = os.lstat(name, dir_fd=at.folder)
            return bool(entry and (entry.still_is(status) or not is_regular(entry.state)))
        return entry is None

    def _remove_below(self, folder: str, when: int | None) -> None:
        self._gone_folders.append(folder)
        top = os.fsencode(folder)
        # "0" is the character after "/".
        query = f"SELECT folder, name, {_COLUMNS} FROM files WHERE folder = ? OR (folder >= ? AND folder < ?)"
        for parent, name, *row in list(self._db.execute(query, (top, top + b"/", top + b"0"))):
            path, entry = os.fsdecode(parent + b"/" + name), Entry.of_row(row)
            self._record(path, entry, None, when)
            if is_folder(entry.state):
                self._gone_folders.append(path)

    def _record(self, path: str, old: Entry | None, new: Entry | None, when: int | None) -> None:
        """Updates the list. With no time, the path only stops being covered, which is no change."""
        checkpoint = self._checkpoint
        if new:
            checkpoint._put(path, new)
        else:
            self._db.execute("DELETE FROM files WHERE folder = ? AND name = ?", _key(path))
        checkpoint._entries += bool(new) - bool(old)
        if when is None or (not old and f"{path}/".startswith(self._new_tops)):
            return
        change = Change(path, old.state if old else None, None, no_copy=old.no_copy if old else "")
        if earlier := self._found.get(path):
            change = earlier.change
        if new and new.no_copy == "skipped":
            change = change._replace(no_copy="skipped")
        self._found[path] = Finding(change._replace(after=new.state if new else None), when)
