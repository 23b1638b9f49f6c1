"""The syscall handler that tells a run's change log of each write to the workspace, and lets the write go on."""

import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ctxboxd.history.change_log import ChangeLog
from ctxboxd.history.checksums import is_bulk
from ctxboxd.supervisor.handler import Access, Handler, JobContext, Stops
from ctxboxd.supervisor.process_tree import open_descriptors, read_proc
from ctxboxd.supervisor.syscall import RENAME_EXCHANGE, Rename, Syscall
from ctxboxd.support.files import as_prefixes
from ctxboxd.support.safe_path import FileState, state_of

_FLUSH_SECONDS = 0.25


class WhichAreIgnored(NamedTuple):
    """Asks the daemon for the ignored files and folders among or above these paths. Their backups are dropped first."""

    paths: list[str]


class OpenFiles(NamedTuple):
    """The files in the workspace that a paused session holds open for writing."""

    paths: tuple[str, ...] = ()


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
    def __init__(self, settings: RecorderSettings, job: JobContext) -> None:
        self._workspace, self._ask = settings.roots[0], job.ask
        self._roots = as_prefixes(settings.roots)
        self._hidden = as_prefixes(settings.hidden)
        self._paused: list[int] = []
        self._log = self._new_log("", 0)
        self._next_flush = 0.0

    def begin(self, changes_folder: str, max_backup_bytes: int) -> None:
        self._log = self._new_log(changes_folder, max_backup_bytes)
        self._next_flush = time.monotonic() + _FLUSH_SECONDS
        # A session can write these without opening them again, and so without stopping.
        for path in self._open_files():
            self._log.before_write(path)

    def finish(self, paused: list[int] | None) -> OpenFiles:
        self._log.finish()
        self._log, self._paused = self._new_log("", 0), paused or []
        return OpenFiles(self._open_files())

    def between_syscalls(self, now: float, is_job_waiting: Callable[[], object]) -> float:
        # A running job's supervisor wakes several times a second, so the flush needs no wake-up of its own.
        if now >= self._next_flush:
            self._log.flush()
            self._next_flush = now + _FLUSH_SECONDS
        edits = self._log.concurrent_edits
        if now >= edits.next_check:
            edits.checksum_closed_files(is_job_waiting)
        return edits.next_check

    def open_to_write(self, call: Syscall, path: str, flags: int, mode: int, exists: bool | None) -> None:
        if not self._is_recorded(path):
            return
        if exists is False and flags & os.O_CREAT:
            self._log.before_arrival(path)
        elif Access.of_open(flags) is Access.CREATE:
            self._log.before_create(path)
        else:
            self._log.before_write(path, may_create=bool(flags & os.O_CREAT))

    def truncate(self, call: Syscall, path: str, size: int) -> None:
        if self._is_recorded(path):
            self._log.before_write(path)

    def chmod(self, call: Syscall, path: str, mode: int) -> None:
        if self._is_recorded(path):
            self._log.before_write(path)

    def remove(self, call: Syscall, path: str, is_folder: bool) -> None:
        if self._is_recorded(path):
            self._log.before_replace(path, None)

    def mkdir(self, call: Syscall, path: str, mode: int, exists: bool | None) -> None:
        if exists or not self._is_recorded(path):
            return
        if exists is False:
            self._log.before_arrival(path)
        else:
            self._log.before_create(path)

    def mknod(self, call: Syscall, path: str) -> None:
        if self._is_recorded(path):
            self._log.before_create(path)

    def symlink(self, call: Syscall, target: str, path: str) -> None:
        if self._is_recorded(path):
            self._log.before_create(path)

    def link(self, call: Syscall, old: str, new: str) -> None:
        if self._is_recorded(old) and (source := state_of(old)):
            self._log.before_link(old, source.inode, self._is_recorded(new))
        if self._is_recorded(new):
            self._log.before_create(new)

    def rename(self, call: Syscall, rename: Rename) -> None:
        if (self._is_recorded(rename.old) or self._is_recorded(rename.new)) and rename.result_without_moving is None:
            self._note_rename(rename, is_target_removed=not rename.flags & RENAME_EXCHANGE)

    def will_write(self, path: str) -> None:
        self._log.before_write(path, may_create=True)

    def will_replace(self, path: str, replacement: FileState | None) -> None:
        self._log.before_replace(path, replacement)

    def will_rename(self, rename: Rename, may_copy: bool) -> None:
        self._note_rename(rename, is_target_removed=not may_copy)

    def _note_rename(self, rename: Rename, is_target_removed: bool) -> None:
        # In an exchange, each tree arrives where the other was, so both must be backed up first.
        for move in rename.moves:
            for path in (move.source + suffix for suffix, _ in move.tree):
                if self._is_recorded(path) and not f"{path}/".startswith(self._hidden):
                    # A file that is only moved could be written later, so a hard link is not a safe backup of it.
                    self._log.before_replace(path, None, is_being_removed=is_bulk(path, self._workspace))
        for move in rename.moves:
            if self._is_recorded(move.target):
                (_, top), *below = move.tree
                self._log.before_replace(move.target, top, is_target_removed)
                for suffix, _ in below:
                    self._log.before_arrival(move.target + suffix)

    def _is_recorded(self, path: str) -> bool:
        return f"{path}/".startswith(self._roots)

    def _new_log(self, folder: str, max_bytes: int) -> ChangeLog:
        return ChangeLog(folder, self._workspace, max_bytes, lambda paths: self._ask(WhichAreIgnored(paths)) or [])

    def _open_files(self) -> tuple[str, ...]:
        return tuple({path for pid in self._paused for path in _open_for_writing(pid) if self._is_recorded(path)})


def _open_for_writing(pid: int) -> Iterator[str]:
    yield from (path for path, is_writable in open_descriptors(pid) if is_writable)
    for mapping in read_proc(f"/proc/{pid}/maps").split(b"\n"):
        if b" rw-s " in mapping and len(fields := mapping.split(None, 5)) > 5:
            yield os.fsdecode(fields[5])
