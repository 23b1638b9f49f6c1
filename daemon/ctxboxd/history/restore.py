"""Puts paths back as they were. It never follows a symlink, and never removes a folder that holds anything."""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from ctxboxd.history.backups import copy_content
from ctxboxd.history.change_log import Change
from ctxboxd.history.checksums import has_same_content, is_checksummed
from ctxboxd.history.store import RunChanges
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.safe_path import NOT_THERE, FileState, SafePath

_TEMPORARY = ".ctxbox-undo"


def is_folder(state: FileState | None) -> bool:
    return state is not None and stat.S_ISDIR(state.mode)


class Restoration(NamedTuple):
    """One path to put back."""

    change: Change
    now: FileState | None
    # Where the file is now, if it was only moved and has no backup.
    moved_to: str | None = None
    # Whether the run wrote a file that has other hard links, so that only a write in place restores them all.
    has_other_names: bool = False

    @property
    def path(self) -> str:
        return self.change.path

    @property
    def needs_backup(self) -> bool:
        before = self.change.before
        was_file = before and stat.S_ISREG(before.mode)
        return bool(was_file and not self.moved_to and not has_same_content(before, self.now))

    @property
    def is_in_the_way(self) -> bool:
        """Whether what is there now must be removed, because a rename over it wouldn't do."""
        before = self.change.before
        return bool(self.now) and (not before or is_folder(self.now) != is_folder(before))


class Restorer:
    """Restores paths in an order that works for any mix of files and folders, and collects the failures.

    It never follows a symlink, and never removes a folder that holds anything.
    """

    def __init__(self, run: RunChanges) -> None:
        self._run = run
        # The temporary file that already has each path's content.
        self._staged: dict[str, str] = {}
        self.failures: dict[str, OSError] = {}

    def stage(self, restorations: list[Restoration], folder: str) -> None:
        """Writes all of the content into `folder` first, so that a full disk can't stop `restore` half way."""
        try:
            for each in restorations:
                if each.needs_backup:
                    self._staged[each.path] = f"{folder}/{_TEMPORARY}-{each.change.number}"
                    self._write_new(each.change, self._staged[each.path])
        except OSError:
            self._discard_staged()
            raise

    def restore(self, restorations: list[Restoration]) -> None:
        ordered = sorted(restorations, key=lambda each: each.path)
        moving_back = {each.moved_to for each in ordered}
        in_the_way = [each for each in reversed(ordered) if each.is_in_the_way]
        self._try_each(self._remove, (each for each in in_the_way if each.path not in moving_back))
        self._try_each(self._make, (each for each in ordered if is_folder(each.change.before)))
        self._try_each(self._make, (each for each in ordered if each.moved_to))
        # A folder that held a moved file is empty only now.
        self._try_each(self._remove, (each for each in in_the_way if each.path in self.failures))
        files = (each for each in ordered if each.change.before and not is_folder(each.change.before))
        self._try_each(self._make, (each for each in files if not each.moved_to and each.path not in self.failures))
        self._discard_staged()

    def _try_each(self, action: Callable[[Restoration], None], restorations: Iterable[Restoration]) -> None:
        for each in restorations:
            try:
                action(each)
                self.failures.pop(each.path, None)
            except OSError as error:
                self.failures[each.path] = error

    def _remove(self, restoration: Restoration) -> None:
        with suppress(FileNotFoundError), SafePath(restoration.path) as entry:
            entry.remove(is_folder(restoration.now))

    def _make(self, restoration: Restoration) -> None:
        path, before = restoration.path, restoration.change.before
        assert before
        temporary = f"{os.path.dirname(path)}/{_TEMPORARY}"
        with SafePath(path, create_folders=True) as entry:
            if is_folder(before):
                if not is_folder(entry.state()):
                    # It gets its real mode once it has been filled.
                    os.mkdir(entry.name, 0o700, dir_fd=entry.folder)
            elif stat.S_ISLNK(before.mode):
                with suppress(FileNotFoundError):
                    os.unlink(_TEMPORARY, dir_fd=entry.folder)
                os.symlink(before.detail, _TEMPORARY, dir_fd=entry.folder)
                _move(temporary, entry)
            elif not restoration.needs_backup:
                if restoration.moved_to:
                    _move(restoration.moved_to, entry)
                entry.chmod(before.mode)
            elif path in self._staged:
                _move(self._staged[path], entry)
            elif restoration.has_other_names:
                self._write_in_place(restoration.change, entry)
            else:
                self._write_new(restoration.change, temporary)
                _move(temporary, entry)

    def _write_new(self, change: Change, path: str) -> None:
        with SafePath(path, create_folders=True) as entry, self._open_backup(change) as backup:
            with suppress(FileNotFoundError):
                entry.remove()
            try:
                with entry.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as target:
                    self._fill(target, backup, change)
            except OSError:
                entry.remove()
                raise

    def _write_in_place(self, change: Change, entry: SafePath) -> None:
        with self._open_backup(change) as backup, entry.open(os.O_WRONLY) as target:
            if not change.before or os.fstat(target.fileno()).st_ino != change.before.inode:
                raise OSError(errno.EBUSY, "it was replaced during the undo")
            target.truncate()
            self._fill(target, backup, change)

    def _fill(self, target: BinaryIO, backup: BinaryIO, change: Change) -> None:
        assert change.before
        copy_content(backup, target)
        os.fchmod(target.fileno(), stat.S_IMODE(change.before.mode))
        # Most files get the present time, so that build tools notice. One with no checksum is recognised by its time.
        if not is_checksummed(change.path, change.before, self._run.root):
            os.utime(target.fileno(), ns=(change.before.modified, change.before.modified))

    def _open_backup(self, change: Change) -> BinaryIO:
        if not os.access(backup := self._run.backup_of(change), os.R_OK):
            os.chmod(backup, 0o400)
        return open(backup, "rb")

    def _discard_staged(self) -> None:
        while self._staged:
            _, temporary = self._staged.popitem()
            with logging_failure(f"removing {temporary}", errnos=NOT_THERE), SafePath(temporary) as entry:
                entry.remove()


def _move(path: str, target: SafePath) -> None:
    with SafePath(path) as source:
        source.move_to(target)
