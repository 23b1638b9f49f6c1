"""What one project's jobs have written to tools' folders. Call these from a thread.

The layer is a lower folder of each job's overlays, so no job can write it. A job writes upper folders of its own,
which are merged into the layer when its processes are gone. A deletion is a whiteout, as overlayfs has it.
"""

import errno
import fcntl
import os
import stat
import threading
from collections.abc import Callable, Iterable
from itertools import count, islice

import msgspec

from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import parents, read_small, real_path, write_atomically
from ctxboxd.support.safe_path import UNREACHABLE, remove_tree, tree_of

# It marks a folder that a job made in place of one that it had deleted.
_OPAQUE = "user.overlay.opaque"
# It marks a folder that a job has removed, but that must stay since other jobs may be about to mount it.
_REMOVED = "user.ctxbox.removed"
FS_IOC_GETVERSION = 0x80087601
# Of a folder that a job has deleted, so many entries are watched for the user's changes, its folders first.
_MAX_WATCHED_BELOW, _MAX_LISTED_BELOW = 200, 5000
# An inode and the time of its last change, which no program can set. Then a folder's generation, or 0.
Mark = tuple[int, int, int]
# Says whether a path is to be kept, given whether it is a folder.
Keeps = Callable[[str, bool], bool]
_versions = count(1)


def _status(path: str) -> os.stat_result | None:
    with logging_failure("looking at a tool's file", errnos=UNREACHABLE):
        return os.lstat(path)
    return None


def _is_as_marked(status: os.stat_result | None, mark: Mark | None) -> bool:
    return bool(status and mark and mark[:2] == (status.st_ino, status.st_ctime_ns))


def _generation(folder: str) -> int:
    """A folder that is removed and made again often gets the same inode, but never the same generation."""
    with logging_failure("reading a folder's generation", errnos=(*UNREACHABLE, errno.ENOTTY, errno.EOPNOTSUPP)):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return int.from_bytes(fcntl.ioctl(descriptor, FS_IOC_GETVERSION, bytes(8)), "little")
        finally:
            os.close(descriptor)
    return 0


def _is_folder(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


def _is_whiteout(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISCHR(status.st_mode)


def _names(folder: str) -> list[str]:
    with logging_failure("listing a tool's folder", errnos=UNREACHABLE):
        return os.listdir(folder)
    return []


def _unlock(path: str, status: os.stat_result) -> None:
    """Go makes its modules' folders read-only, and such a folder can be neither moved nor added to."""
    if _is_folder(status) and status.st_mode & 0o700 != 0o700:
        os.chmod(path, stat.S_IMODE(status.st_mode) | 0o700)


def _has_flag(folder: str, flag: str) -> bool:
    with logging_failure("reading an overlay's flag", errnos=(*UNREACHABLE, errno.ENODATA, errno.EOPNOTSUPP)):
        return os.getxattr(folder, flag) == b"y"
    return False


class Layer:
    """The file that a job saw at an absolute path is kept at that path below `files`. Hold `lock` to use it."""

    def __init__(self, folder: str) -> None:
        self.files, self.pending, self._index = f"{folder}/files", f"{folder}/pending", f"{folder}/seen.json"
        self.lock = threading.Lock()
        # It changes with what a job would see, so that an overlay which was mounted earlier isn't used.
        self.version = next(_versions)
        # The user's entry, as it last was, at each path that the layer has too. Only these need be looked at again.
        self._seen: dict[str, Mark] = {}
        with logging_failure(f"reading {self._index}", (msgspec.DecodeError,)):
            pairs = msgspec.json.decode(read_small(self._index, 1 << 28) or b"", type=list[tuple[bytes, Mark]])
            self._seen = {os.fsdecode(path): mark for path, mark in pairs}
        # A crash may have come between a merge and the saving of the index.
        if _names(self.pending) or not self._seen:
            self._reconcile([*self._seen, "/"])
        with logging_failure(f"removing {self.pending}"):
            remove_tree(self.pending)

    def refresh(self) -> None:
        """Lets the user's files win where they have changed since a job wrote them."""
        self._reconcile([path for path, mark in self._seen.items() if not _is_as_marked(_status(path), mark)])

    def folders_in(self, path: str) -> list[str]:
        """The real folders that the layer has in one of its folders."""
        if real_path(self.files + path) != self.files + path:
            return []
        found = (f"{path.rstrip('/')}/{name}" for name in _names(self.files + path))
        return [inner for inner in found if _is_folder(_status(self.files + inner))]

    def is_removed(self, folder: str) -> bool:
        return _has_flag(self.files + folder, _REMOVED) and not _names(self.files + folder)

    def note_removed(self, folder: str) -> None:
        if folder in self.folders_in(os.path.dirname(folder)):
            os.setxattr(self.files + folder, _REMOVED, b"y")
            self.version = next(_versions)

    def uncover(self, paths: Iterable[str]) -> None:
        """Removes what stands in the way of the user's own paths. A link could lead a mount for one astray."""
        for path in paths:
            for step in [*reversed([*parents(path)]), path]:
                if step not in self._seen:
                    break
                if not _is_folder(_status(self.files + step)) or not _is_folder(_status(step)):
                    self._drop(step)
                    break

    def clear(self) -> None:
        remove_tree(self.files)
        self._seen, self.version = {}, next(_versions)
        self._save()

    def merge(self, upper: str, root: str, keeps: Keeps, started: int) -> list[str]:
        """Takes in the upper folder of the overlay on `root`, and gives the files and whole folders that it took.

        `started` is when the overlay was made, in nanoseconds.
        """
        if not _names(upper):
            return []
        version, taken = self.version, list[str]()
        made = [path for path in [*reversed([*parents(root)]), root] if self._make_folder(path, 0o700)]
        waiting = [(upper, root, False)]
        for source, folder, is_replaced in waiting:
            names = _names(source)
            if is_replaced:
                for name in {*_names(folder), *_names(self.files + folder)} - {*names}:
                    self._delete(f"{folder}/{name}", keeps, started)
            for name in names:
                path, written = f"{folder}/{name}", os.lstat(f"{source}/{name}")
                theirs, kept = _status(path), _status(self.files + path)
                _unlock(f"{source}/{name}", written)
                if _is_whiteout(written):
                    self._delete(path, keeps, written.st_ctime_ns)
                elif not keeps(path, _is_folder(written)):
                    continue
                elif _is_folder(written) and (_is_folder(theirs) or _is_folder(kept)):
                    was_deleted = kept is not None and not _is_folder(kept)
                    if self._make_folder(path, stat.S_IMODE(written.st_mode) | 0o700):
                        made.append(path)
                    hides = is_replaced or was_deleted or _has_flag(f"{source}/{name}", _OPAQUE)
                    waiting.append((f"{source}/{name}", path, hides))
                elif not theirs or theirs.st_ctime_ns <= written.st_ctime_ns:
                    if _is_folder(kept) or _is_folder(written):
                        self._drop(path)
                    os.rename(f"{source}/{name}", self.files + path)
                    self._seen.pop(path, None)
                    self.version = next(_versions)
                    taken.append(path)
        # A folder that was only passed through would cost each later job a mount and a look.
        for path in reversed(made):
            if _is_folder(_status(path)):
                with logging_failure("removing an unused folder", errnos=(errno.ENOTEMPTY, errno.ENOENT)):
                    os.rmdir(self.files + path)
        if version != self.version or any(_status(self.files + path) for path in made):
            self.version = next(_versions)
            self._reconcile([*(folder for _, folder, _ in reversed(waiting)), *parents(root)], has_changed=True)
        return taken

    def _make_folder(self, path: str, mode: int) -> bool:
        """Says whether it had to be made."""
        if (kept := _status(self.files + path)) and _is_folder(kept):
            _unlock(self.files + path, kept)
            if was_removed := _has_flag(self.files + path, _REMOVED):
                os.removexattr(self.files + path, _REMOVED)
            return was_removed
        self._drop(path)
        os.mkdir(self.files + path, mode)
        return True

    def _delete(self, path: str, keeps: Keeps, when: int) -> None:
        """What the user has changed since `when` stays in view."""
        theirs = _status(path)
        if not keeps(path, _is_folder(theirs or _status(self.files + path))):
            return
        if not keeps(path, False):
            # Other jobs may be about to mount this folder, so it is only emptied.
            self._make_folder(path, 0o700)
            for name in {*_names(path), *_names(self.files + path)}:
                self._delete(f"{path}/{name}", keeps, when)
            return
        self._drop(path)
        if theirs and theirs.st_ctime_ns <= when:
            os.mknod(self.files + path, stat.S_IFCHR, 0)
            self.version = next(_versions)
            below = sorted(islice(tree_of(path), _MAX_LISTED_BELOW), key=lambda each: not stat.S_ISDIR(each[1].mode))
            for inner in (path + ending for ending, _ in below[:_MAX_WATCHED_BELOW]):
                if status := _status(inner):
                    self._seen[inner] = status.st_ino, status.st_ctime_ns, 0

    def _drop(self, path: str) -> None:
        self._seen.pop(path, None)
        if kept := _status(self.files + path):
            (remove_tree if _is_folder(kept) else os.unlink)(self.files + path)
            self.version = next(_versions)

    def _reconcile(self, waiting: list[str], has_changed: bool = False) -> None:
        """Compares these paths with the user's, and then what is newly shared below them."""
        if not waiting:
            return
        version, paths = self.version, set(self._seen)
        while waiting:
            waiting += self._compare(waiting.pop())
        if paths != self._seen.keys():
            self.version = next(_versions)
        if has_changed or version != self.version:
            self._save()

    def _compare(self, path: str) -> list[str]:
        """Returns the paths below it that must be compared too."""
        before, theirs = self._seen.pop(path, None), _status(path)
        # Only a folder may be passed through, as a job could have put a link in the place of one.
        for above in reversed([*parents(path)]):
            if not _is_folder(step := _status(self.files + above)):
                if _is_whiteout(step) and (theirs or before) and not _is_as_marked(theirs, before):
                    self._drop(above)
                elif _is_whiteout(step) and before:
                    self._seen[path] = before
                return []
        if (kept := _status(self.files + path)) is None:
            return []
        if theirs is None:
            if before or _is_whiteout(kept):
                self._drop(path)
            return []
        are_folders = _is_folder(theirs) and _is_folder(kept)
        mark = theirs.st_ino, theirs.st_ctime_ns, _generation(path) if are_folders else 0
        if are_folders:
            is_outdated = before is not None and (before[0] != mark[0] or before[2] not in (0, mark[2]))
        else:
            is_outdated = not _is_as_marked(theirs, before) if before else theirs.st_ctime_ns > kept.st_ctime_ns
        if is_outdated:
            self._drop(path)
            return []
        self._seen[path] = mark
        if not are_folders:
            return []
        _unlock(self.files + path, kept)
        try:
            os.removexattr(self.files + path, _OPAQUE)
        except OSError as error:
            if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
                raise
        below = (f"{path.rstrip('/')}/{name}" for name in _names(self.files + path))
        return [inner for inner in below if inner not in self._seen and os.path.lexists(inner)]

    def _save(self) -> None:
        # On a full disk, the next start compares by time alone.
        with logging_failure(f"writing {self._index}"):
            pairs = [(os.fsencode(path), mark) for path, mark in self._seen.items()]
            write_atomically(self._index, msgspec.json.encode(pairs))
