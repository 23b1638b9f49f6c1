"""The syscall handler that tells a run's change log of each write to the workspace, and lets the write go on.

It refuses only to destroy a file that can't be kept and that nothing else could bring back.
"""

import errno
import math
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from ctxboxd.history.backups import KNOWN_TO_GIT, REBUILDABLE
from ctxboxd.history.change_log import ChangeLog
from ctxboxd.history.concurrent_writes import ConcurrentWrites
from ctxboxd.history.versions import is_bulk
from ctxboxd.supervisor.handler import Handler, JobContext, Stops
from ctxboxd.supervisor.process_tree import open_descriptors, read_proc
from ctxboxd.supervisor.syscall import RENAME_EXCHANGE, Rename, Syscall
from ctxboxd.support.caches import is_rebuildable
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import as_prefixes
from ctxboxd.support.kernel import os_error
from ctxboxd.support.safe_path import UNREACHABLE, FileState, SafePath, state_of

_FLUSH_SECONDS = 0.25


class WhichGiveWay(NamedTuple):
    """Asks the daemon how much a backup of each of these paths is worth."""

    paths: list[str]


class RecorderReport(NamedTuple):
    # The files in the workspace that a paused session holds open for writing.
    open_files: tuple[str, ...] = ()
    # The files whose removal was refused, because no copy could be kept.
    refused: tuple[str, ...] = ()
    # The record, if it couldn't be stored.
    unsaved: str = ""
    # As in `ChangeLog`.
    overwritten: tuple[str, ...] = ()
    saves: tuple[tuple[str, str], ...] = ()


class RecorderSettings(NamedTuple):
    # The folders whose changes are recorded, with the workspace first, and the paths in them that jobs can't read.
    roots: tuple[str, ...]
    hidden: tuple[str, ...]

    @property
    def stops(self) -> Stops:
        return Stops.WRITES

    def start(self, job: JobContext) -> Handler:
        return Recorder(self, job)


class Recorder(Handler):
    is_for_one_run = True

    def __init__(self, settings: RecorderSettings, job: JobContext) -> None:
        self._workspace, self._ask = settings.roots[0], job.ask
        self._roots = as_prefixes(settings.roots)
        self._hidden = as_prefixes(settings.hidden)
        self._paused: list[int] = []
        self._writes = ConcurrentWrites()
        self._log = self._new_log("", 0)
        self._refused: list[str] = []
        self._next_flush = 0.0

    def begin(self, changes_folder: str, max_backup_bytes: int) -> None:
        self._writes.reset()
        self._log, self._refused = self._new_log(changes_folder, max_backup_bytes), []
        self._next_flush = time.monotonic() + _FLUSH_SECONDS
        for path in {path for pid in self._paused for path in _mapped_for_writing(pid) if self._is_recorded(path)}:
            _write_back(path)
        # A session can write these without opening them again, and so without stopping.
        for path in self._open_files():
            self._log.before_write(path, opens=True, is_open=True)

    def workspace_moved(self, root: str) -> None:
        self._log.move_to(root)

    def finish(self, paused: list[int] | None) -> RecorderReport:
        self._paused = paused or []
        open_files = tuple(set(self._open_files()))
        log, self._log = self._log, self._new_log("", 0)
        unsaved = log.finish(open_files)
        return RecorderReport(
            open_files, tuple(dict.fromkeys(self._refused)), unsaved, tuple(log.overwritten), tuple(log.saves)
        )

    @property
    def event_queue(self) -> int | None:
        return self._writes.queue

    def between_syscalls(self, now: float) -> float:
        # A running job's supervisor wakes several times a second, so the flush needs no wake-up of its own.
        if now >= self._next_flush:
            self._log.flush()
            self._next_flush = now + _FLUSH_SECONDS
        # inotify merges an event with an unread one like it, so the job's and someone else's must not both wait.
        self._writes.catch_up()
        self._log.list_others_writes()
        return math.inf

    def open_to_write(self, call: Syscall, path: str, flags: int, mode: int, exists: bool | None) -> None:
        if not self._is_recorded(path):
            return
        opens = bool(flags & (os.O_WRONLY | os.O_RDWR))
        if exists is False:
            if flags & os.O_CREAT:
                self._log.before_arrival(path, opens)
        elif flags & os.O_CREAT and flags & os.O_EXCL:
            self._log.before_create(path, opens)
        else:
            self._log.before_write(path, bool(flags & os.O_CREAT), opens)

    def truncate(self, call: Syscall, path: str, size: int) -> None:
        if self._is_recorded(path):
            self._log.before_write(path)

    def chmod(self, call: Syscall, path: str, mode: int) -> None:
        if self._is_recorded(path):
            self._log.before_write(path)

    def set_attribute(self, call: Syscall, path: str) -> None:
        if self._is_recorded(path):
            self._log.before_write(path)

    def remove(self, call: Syscall, path: str, is_folder: bool) -> None:
        if self._is_recorded(path):
            self._before_removal(path, is_unlinked=not is_folder and os.access(path, os.F_OK, follow_symlinks=False))

    def mkdir(self, call: Syscall, path: str, mode: int, exists: bool | None) -> None:
        if not exists and self._is_recorded(path) and (exists is False or not os.path.lexists(path)):
            self._log.note_arrival(path)
            self._writes.forget_folders()

    def mknod(self, call: Syscall, path: str) -> None:
        if self._is_recorded(path):
            self._log.before_create(path)

    def bind(self, call: Syscall, path: str) -> None:
        self.mknod(call, path)

    def symlink(self, call: Syscall, target: str, path: str) -> None:
        self.mknod(call, path)

    def link(self, call: Syscall, old: str, new: str) -> None:
        if self._is_recorded(old) and (source := state_of(old)):
            self._log.before_link(old, source.inode, self._is_recorded(new))
        self.mknod(call, new)

    def rename(self, call: Syscall, rename: Rename) -> None:
        if (self._is_recorded(rename.old) or self._is_recorded(rename.new)) and rename.result_without_moving is None:
            self._note_rename(rename, is_target_removed=not rename.flags & RENAME_EXCHANGE)

    # A handler may make a change in more than one way, so these expect an event of each kind.

    def will_write(self, path: str) -> None:
        self._log.before_write(path, may_create=True, opens=True)

    def will_replace(self, path: str, replacement: FileState | None) -> None:
        self._log.before_removal(path)
        self._log.expect(path, removals=1)
        if replacement:
            self._log.before_arrival(path, opens=True)

    def will_rename(self, rename: Rename, may_copy: bool) -> None:
        for move in rename.moves:
            for suffix, _ in move.tree:
                self._log.expect(move.source + suffix, removals=1)
            self._log.expect(move.target, closes=1, arrivals=1, removals=1)
        self._note_rename(rename, is_target_removed=not may_copy)

    def _before_removal(self, path: str, is_unlinked: bool = False) -> None:
        if not self._log.before_removal(path, is_unlinked):
            self._refused.append(path)
            raise os_error(errno.EPERM)

    def _note_rename(self, rename: Rename, is_target_removed: bool) -> None:
        # In an exchange, each tree arrives where the other was, so both must be backed up first.
        if self._is_recorded(rename.new) and not rename.only_respells and len(rename.moves) == 1:
            if is_target_removed:
                self._before_removal(rename.new)
            else:
                self._log.before_write(rename.new)
        for source, target, tree in rename.moves:
            stays = self._is_recorded(target)
            for suffix, _ in tree:
                if self._is_recorded(path := source + suffix) and not f"{path}/".startswith(self._hidden):
                    self._log.before_move(path, target + suffix if stays else None, is_top=not suffix)
                    # A file that leaves the workspace is as good as deleted. Most often it goes to $TMPDIR.
                    if not stays:
                        self._before_removal(path)
            if stays and not self._is_recorded(source):
                self._log.expect(target, closes=1, arrivals=1)
        for _, target, tree in rename.moves:
            if self._is_recorded(target):
                for suffix, _ in tree:
                    self._log.note_arrival(target + suffix)
        self._writes.forget_folders()

    def _is_recorded(self, path: str) -> bool:
        return f"{path}/".startswith(self._roots)

    def _new_log(self, folder: str, max_bytes: int) -> ChangeLog:
        return ChangeLog(folder, self._workspace, max_bytes, self._rank, self._writes)

    def _rank(self, paths: list[str]) -> list[int]:
        """Bulk is ranked by its name, since asking about each of its files would be slow."""
        asked = [path for path in paths if not is_bulk(path, self._workspace)]
        ranks = dict(zip(asked, (self._ask(WhichGiveWay(asked)) if asked else None) or (), strict=False))
        return [
            ranks.get(path, REBUILDABLE if is_rebuildable(path.removeprefix(self._workspace)) else KNOWN_TO_GIT)
            for path in paths
        ]

    def _open_files(self) -> list[str]:
        """Returns a path for each descriptor or mapping through which a paused session can write."""
        return [path for pid in self._paused for path in _open_for_writing(pid) if self._is_recorded(path)]


def _open_for_writing(pid: int) -> Iterator[str]:
    yield from (path for path, is_writable in open_descriptors(pid) if is_writable)
    yield from _mapped_for_writing(pid)


def _write_back(path: str) -> None:
    """A write through a memory map changes the file's time only if its page has been written to disk before."""
    with (
        logging_failure("syncing a mapped file", errnos=(*UNREACHABLE, errno.EINVAL)),
        SafePath(path) as entry,
        entry.open() as file,
    ):
        os.fsync(file.fileno())


def _mapped_for_writing(pid: int) -> Iterator[str]:
    for mapping in read_proc(f"/proc/{pid}/maps").split(b"\n"):
        if b" rw-s " in mapping and len(fields := mapping.split(None, 5)) > 5:
            yield os.fsdecode(fields[5])
