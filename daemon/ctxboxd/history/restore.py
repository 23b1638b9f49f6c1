"""Writes what an undo has planned. It never follows a symlink, and never removes a folder that holds anything."""

import errno
import os
import stat
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, NamedTuple

from ctxboxd.git.repository import read_git_file
from ctxboxd.history.backups import copy_content
from ctxboxd.history.content import StoredContent
from ctxboxd.history.git_state import is_index
from ctxboxd.history.ref_changes import TABLE_LIST
from ctxboxd.history.steps import Change
from ctxboxd.history.versions import HASH_LENGTH, has_same_content, is_folder, is_regular
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import is_within, parents
from ctxboxd.support.safe_path import NOT_THERE, UNREACHABLE, FileState, SafePath
from ctxboxd.support.text import fold_case

_OUR_LOCK = b"ctxbox undo\n"


class Restoration(NamedTuple):
    """One path to write."""

    # Its `before` is what is there now, and its `after` is what is wanted.
    change: Change
    # Paths that share a group are written together or not at all.
    group: str = ""
    # Where the wanted file is now, if it was only moved and has no copy.
    source: str = ""
    # Whether the file has other hard links, so that only a write in place restores them all.
    in_place: bool = False
    # The time of its last change to give it, in nanoseconds.
    time: int = 0

    @property
    def path(self) -> str:
        return self.change.path

    @property
    def needs_copy(self) -> bool:
        _, now, wanted, *_ = self.change
        return is_regular(wanted) and not self.source and not has_same_content(wanted, now)

    @property
    def is_in_the_way(self) -> bool:
        """Whether what is there now must be removed, because a rename over it wouldn't do."""
        _, now, wanted, *_ = self.change
        return bool(now) and (not wanted or is_folder(now) != is_folder(wanted))


class OpenedFolders:
    """A step may have made a folder read-only, or closed it. This opens it, and sets each mode again at the end."""

    def __init__(self) -> None:
        # The mode that each folder is to end with.
        self.modes: dict[str, int] = {}

    def __enter__(self) -> "OpenedFolders":
        return self

    def open(self, path: str) -> None:
        with (
            logging_failure(f"opening {path} for an undo", errnos=(*UNREACHABLE, errno.EPERM)),
            SafePath(path) as entry,
        ):
            if (state := entry.state()) and is_folder(state) and ~state.mode & 0o700:
                entry.chmod(state.mode | 0o700)
                self.modes.setdefault(path, state.mode)

    def __exit__(self, *_: object) -> None:
        for path, mode in sorted(self.modes.items(), reverse=True):
            with logging_failure(f"setting the mode of {path}", errnos=NOT_THERE), SafePath(path) as entry:
                if (state := entry.state()) and is_folder(state) and state.mode != mode:
                    entry.chmod(mode)


class Restorer:
    """Restores paths in an order that works for any mix of files and folders, and collects the failures."""

    def __init__(self, content: StoredContent, folders: OpenedFolders) -> None:
        self._content, self._folders = content, folders
        # The temporary file that already has each path's content.
        self._staged: dict[str, str] = {}
        # How many of the paths need each copy.
        self._uses = Counter[str]()
        # The copies that have been linked into place, by path.
        self._lent: dict[str, str] = {}
        self._written_in_place: set[tuple[int, str]] = set()
        self.failures: dict[str, OSError] = {}

    def restore(self, restorations: Sequence[Restoration]) -> None:
        for folder in sorted({os.path.dirname(each.path) for each in restorations}):
            self._folders.open(folder)
        restorations = self._respell(restorations)
        self._uses.update(each.change.after.detail for each in restorations if each.change.after)
        groups: dict[str, list[Restoration]] = {}
        for each in restorations:
            if each.group and each.change.kind != "rebuildable":
                groups.setdefault(each.group, []).append(each)
        with ExitStack() as clean_up:
            clean_up.callback(self._discard_staged)
            for group in groups.values():
                self._prepare(group, clean_up)
            self._write(sorted((each for each in restorations if each.path not in self.failures), key=_order))
        for path, stored in self._lent.items():
            if path not in self.failures:
                os.unlink(stored)

    def _respell(self, restorations: Sequence[Restoration]) -> list[Restoration]:
        """Takes back the renames that changed only case, and returns what is then left to do.

        On a disk that ignores case both names are one file, so removing one and making the other could leave neither.
        """
        leaving = {fold_case(each.path): each for each in restorations if not each.change.after}
        remaining = {each.path: each for each in restorations}
        for each in sorted(restorations, key=lambda each: each.path):
            if not each.change.before and (twin := leaving.get(fold_case(each.path))) and os.path.lexists(each.path):
                with logging_failure("changing the case of a name"), SafePath(each.path) as entry:
                    _move(f"{os.path.dirname(each.path)}/{os.path.basename(twin.path)}", entry)
                    now, was = entry.state(), twin.change.before
                    now = now and was and was._replace(inode=now.inode)
                    remaining[each.path] = each._replace(change=each.change._replace(before=now), source="")
                    del remaining[twin.path]
        return list(remaining.values())

    def _prepare(self, group: list[Restoration], clean_up: ExitStack) -> None:
        """Writes all of a group's content under temporary names, so that a full disk can't stop it half way."""
        try:
            for each in group:
                if (is_index(each.path) or each.path.endswith(TABLE_LIST)) and each.change.before and each.change.after:
                    clean_up.enter_context(_git_lock(each.path))
                if each.change.before and not is_folder(each.change.before):
                    with SafePath(each.path) as entry:
                        _check_unchanged(entry, each.change.before)
                if each.needs_copy and not each.in_place:
                    # The group's own folders may be about to go.
                    folder = next(filter(os.path.isdir, parents(each.path)))
                    self._staged[each.path] = _temporary(folder, each.path)
                    self._write_new(each, self._staged[each.path])
        except OSError as error:
            self.failures |= dict.fromkeys((each.path for each in group), error)

    def _write(self, ordered: list[Restoration]) -> None:
        sources = {each.source for each in ordered}
        in_the_way = [each for each in reversed(ordered) if each.is_in_the_way]
        # Files go before the folders that hold them, and a repository's refs before its objects.
        self._try_each(self._remove, (each for each in in_the_way if each.path not in sources))
        self._try_each(self._make, (each for each in ordered if is_folder(each.change.after) and not each.source))
        moves = [each for each in ordered if each.source]
        while ready := [each for each in moves if each.path not in sources]:
            self._try_each(self._make, ready)
            sources -= {each.source for each in ready if each.path not in self.failures}
            moves = [each for each in moves if each not in ready] if len(ready) < len(moves) else []
        blocked = OSError(errno.EBUSY, "a file that has no copy is in its place")
        self.failures |= {each.path: blocked for each in ordered if each.path in sources or each in moves}
        # A folder that held a moved file is empty only now.
        emptied = (each for each in in_the_way if each.path in self.failures and is_folder(each.change.before))
        self._try_each(self._remove, emptied)
        files = (each for each in ordered if each.change.after and not is_folder(each.change.after))
        self._try_each(self._make, (each for each in files if not each.source and each.path not in self.failures))

    def _try_each(self, action: Callable[[Restoration], None], restorations: Iterable[Restoration]) -> None:
        for each in restorations:
            try:
                action(each)
                self.failures.pop(each.path, None)
            except OSError as error:
                self.failures[each.path] = error

    def _remove(self, restoration: Restoration) -> None:
        with suppress(FileNotFoundError), SafePath(restoration.path) as entry:
            _check_unchanged(entry, restoration.change.before)
            entry.remove(is_folder(restoration.change.before))

    def _make(self, restoration: Restoration) -> None:
        path, now, wanted, *_ = restoration.change
        assert wanted
        temporary = self._staged.get(path) or _temporary(os.path.dirname(path), path)
        with SafePath(path, create_folders=True) as entry:
            if is_folder(wanted) and not restoration.source:
                if not is_folder(entry.state()):
                    os.mkdir(entry.name, 0o700, dir_fd=entry.folder)
                entry.set_attributes(wanted.attributes)
                # It gets its real mode once it has been filled.
                self._folders.modes[path] = wanted.mode
            elif restoration.source:
                _check_unchanged(entry, now)
                _move(restoration.source, entry)
                _set_mode(entry, wanted)
            elif is_regular(wanted) and not restoration.needs_copy:
                _set_mode(entry, wanted)
            elif restoration.in_place:
                self._write_in_place(restoration, entry, wanted)
            else:
                if path not in self._staged:
                    self._staged[path] = temporary
                    self._write_new(restoration, temporary)
                _check_unchanged(entry, now)
                _move(temporary, entry)
                del self._staged[path]

    def _write_in_place(self, restoration: Restoration, entry: SafePath, wanted: FileState) -> None:
        if (wanted.inode, wanted.detail) in self._written_in_place:
            return  # Another of its names came first.
        _check_unchanged(entry, restoration.change.before)
        with open(self._content.path_of(wanted.detail), "rb") as copy, entry.open(os.O_WRONLY) as target:
            target.truncate()
            _fill(target, copy, restoration)
        _set_mode(entry, wanted)
        self._written_in_place.add((wanted.inode, wanted.detail))

    def _write_new(self, restoration: Restoration, path: str) -> None:
        wanted = restoration.change.after
        assert wanted
        with SafePath(path) as entry:
            with suppress(FileNotFoundError):
                entry.remove()
            if stat.S_ISLNK(wanted.mode):
                os.symlink(wanted.detail, entry.name, dir_fd=entry.folder)
            elif not is_regular(wanted):
                os.mknod(entry.name, wanted.mode, dir_fd=entry.folder)
                entry.chmod(wanted.mode)
            elif not self._link_git_object(restoration.change, entry):
                self._copy(restoration, entry, self._content.path_of(wanted.detail))
                _set_mode(entry, wanted)

    def _copy(self, restoration: Restoration, entry: SafePath, stored: str) -> None:
        try:
            with open(stored, "rb") as copy, entry.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as target:
                _fill(target, copy, restoration)
        except OSError as error:
            wanted = restoration.change.after
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not wanted or self._uses[wanted.detail] > 1:
                raise
            # On a full disk, the copy itself can become the file. It leaves the store once it has its new name.
            with suppress(FileNotFoundError):
                entry.remove()
            try:
                os.link(stored, entry.name, dst_dir_fd=entry.folder)
            except OSError:
                raise error from None
            os.utime(stored, ns=(restoration.time, restoration.time))
            self._lent[restoration.path] = stored

    def _link_git_object(self, change: Change, entry: SafePath) -> bool:
        """Git's objects never change, so the repository and the store can share them."""
        wanted = change.after
        if wanted and change.kind == "git" and "/objects/" in change.path and len(wanted.detail) != HASH_LENGTH:
            copy = self._content.path_of(wanted.detail)
            if os.lstat(copy).st_mode == wanted.mode and not wanted.mode & 0o222:
                with suppress(OSError):  # The store may be on another file system.
                    os.link(copy, entry.name, dst_dir_fd=entry.folder)
                    return True
        return False

    def _discard_staged(self) -> None:
        while self._staged:
            _, temporary = self._staged.popitem()
            with logging_failure(f"removing {temporary}", errnos=NOT_THERE), SafePath(temporary) as entry:
                entry.remove()


def _order(restoration: Restoration) -> tuple[bool, str]:
    """Parents come before their content, and git's objects before the refs that name them."""
    is_late = not is_folder(restoration.change.before) and "/objects/" not in restoration.path
    return is_late and not is_folder(restoration.change.after), restoration.path


def _temporary(folder: str, path: str) -> str:
    """The name is always the same for a path, so that the next try finds what a kill left behind."""
    return f"{folder}/.ctxbox-undo-{zlib.crc32(os.fsencode(path)):08x}"


def clear_leftovers(paths: Iterable[str], root: str) -> None:
    """Removes the temporary files and the locks that a killed undo of these paths may have left."""
    for path in paths:
        leftovers = [
            _temporary(folder, path) for folder in parents(path) if not is_within(os.path.dirname(root), folder)
        ]
        if is_index(path) or path.endswith(TABLE_LIST):
            leftovers.append(_temporary(os.path.dirname(path), f"{path}.lock"))
            leftovers += [f"{path}.lock"] if read_git_file(f"{path}.lock") == _OUR_LOCK else []
        for leftover in filter(os.path.lexists, leftovers):
            with logging_failure(f"removing {leftover}", errnos=NOT_THERE), SafePath(leftover) as entry:
                entry.remove()


def _check_unchanged(entry: SafePath, expected: FileState | None) -> None:
    """What is there now has been kept, but a save since then has not."""
    now = entry.state()
    if now and not is_folder(now) and (not expected or now[:4] != expected[:4]):
        raise OSError(errno.EBUSY, "it changed during the undo")


def _fill(target: BinaryIO, copy: BinaryIO, restoration: Restoration) -> None:
    copy_content(copy, target)
    os.utime(target.fileno(), ns=(restoration.time, restoration.time))


def _set_mode(entry: SafePath, wanted: FileState) -> None:
    entry.set_attributes(wanted.attributes)
    if (now := entry.state()) and now.mode != wanted.mode:
        entry.chmod(wanted.mode)


def _move(path: str, target: SafePath) -> None:
    with SafePath(path) as source:
        source.move_to(target)


def is_locked_by_git(index: str) -> bool:
    return os.path.lexists(f"{index}.lock") and read_git_file(f"{index}.lock") != _OUR_LOCK


@contextmanager
def _git_lock(index: str) -> Iterator[None]:
    """Takes git's own lock on an index or a list of reftables, or takes over one that an interrupted undo left."""
    with SafePath(f"{index}.lock") as entry:
        if read_git_file(f"{index}.lock") != _OUR_LOCK:
            # The lock appears with its content, so that a kill can't leave one that looks like git's.
            with SafePath(_temporary(os.path.dirname(index), f"{index}.lock")) as draft:
                try:
                    with draft.open(os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as lock:
                        lock.write(_OUR_LOCK)
                    os.link(draft.name, entry.name, src_dir_fd=draft.folder, dst_dir_fd=entry.folder)
                finally:
                    draft.remove()
        try:
            yield
        finally:
            entry.remove()
