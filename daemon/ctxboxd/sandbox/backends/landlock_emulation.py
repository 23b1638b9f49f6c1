"""Makes a job's changes in the folders that Landlock must keep closed, because a hidden or read-only path lies below.

Landlock gives rights to whole trees, so there each entry has a rule of its own and the folder has none. The kernel then
refuses every change in it, and only this module makes any. Rules can't be added to a running job, so a new entry is one
of the spares, which were given theirs at the start. What has no rule is opened here too, but can't be executed.
"""

import errno
import os
import stat
from contextlib import suppress

from ctxboxd.protected.path_rules import Watch
from ctxboxd.supervisor.syscall import Syscall
from ctxboxd.support.safe_path import SafePath, state_of

SPARE_FILES, SPARE_FOLDERS, _KEPT_FOR_PROGRAMS = 48, 16, 16
_NO_REPLACE = 1
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_TRUNC | os.O_SYNC


def spare_paths(folder: str, are_folders: bool) -> list[str]:
    return [
        f"{folder}/{'fd'[are_folders]}{at}" for at in range(SPARE_FOLDERS if are_folders else SPARE_FILES)
    ]


def _fail(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Steward:
    """Each method gives its call's result, or None for a call that isn't its business."""

    def __init__(self, watch: Watch) -> None:
        self._folders = frozenset(watch.stewarded)
        self._tops, self._with_rules = tuple(f"{path}/" for path in watch.stewarded), set(watch.with_rules)
        self._writable = tuple(f"{path}/" for path in watch.writable)
        # On some disks, other capitals name the same file.
        self._guarded = tuple(f"{path.lower()}/" for path in (*watch.hidden, *watch.uneditable))
        self._fixed = {path.lower() for path in watch.stewarded}
        self._spares = {kind: spare_paths(watch.spares, kind) for kind in (False, True)}

    def _has_no_rule(self, path: str) -> bool:
        """Whether it is, or is in, an entry that came after the job's start and is no spare."""
        while path.startswith(self._tops) and path not in self._folders:
            if (above := path.rpartition("/")[0]) in self._folders:
                return not os.path.lexists(path) or os.lstat(path).st_ino not in self._with_rules
            path = above
        return False

    def _is_guarded(self, path: str) -> bool:
        return f"{path.lower()}/".startswith(self._guarded)

    def _is_mine(self, *paths: str) -> bool:
        """It raises the error for a change that no job may make."""
        if not any(path.rpartition("/")[0] in self._folders or self._has_no_rule(path) for path in paths):
            return False
        for path in paths:
            if self._is_guarded(path):
                raise _fail(errno.EACCES)
            if not path.startswith(self._writable):
                raise _fail(errno.EXDEV)
        return True

    def may_concern(self, given: str) -> bool:
        """A quick test of a path as the job spells it, which spares most reads a lookup."""
        return given[:1] != "/" or given.startswith(self._tops)

    def open_to_read(self, call: Syscall, path: str, flags: int) -> int | None:
        return (
            self.open(call, path, flags, 0)
            if self._has_no_rule(path) and not self._is_guarded(path)
            else None
        )

    def open(self, call: Syscall, path: str, flags: int, mode: int) -> int | None:
        if flags & os.O_PATH or flags & os.O_DIRECTORY or not self._is_mine(path):
            return None
        with SafePath(path) as place:
            if (present := place.state()) is None and flags & os.O_CREAT:
                place.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL).close()
                if mode & stat.S_IXUSR or len(self._spares[False]) > _KEPT_FOR_PROGRAMS:
                    self.equip(path)
            elif present is None or flags & os.O_EXCL or not stat.S_ISREG(present.mode):
                return None
            with place.open(flags & _KEPT_FLAGS) as file:
                if present is None:
                    os.fchmod(file.fileno(), mode & 0o777 & ~int(call.status("Umask"), 8))
                os.set_blocking(file.fileno(), not flags & os.O_NONBLOCK)
                return call.hand_over(file.fileno(), flags, is_followed=False)

    def make_folder(self, call: Syscall, path: str, mode: int) -> int | None:
        if state_of(path) or not self._is_mine(path):
            return None
        with SafePath(path) as place:
            os.mkdir(place.name, mode & 0o777 & ~int(call.status("Umask"), 8), dir_fd=place.folder)
        self.equip(path)
        return 0

    def equip(self, path: str) -> None:
        """Puts a spare in place of a new, empty entry."""
        if path.rpartition("/")[0] not in self._folders:
            return
        with suppress(OSError, IndexError), SafePath(path) as place:
            made = place.state()
            if not made or made.size:
                return
            with SafePath(self._spares[stat.S_ISDIR(made.mode)].pop()) as spare:
                # The job can reach the spares, so one may no longer be empty.
                if (found := spare.state()) and not (
                    spare.names() if stat.S_ISDIR(made.mode) else found.size
                ):
                    spare.move_to(place)
                    self._with_rules.add(os.lstat(path).st_ino)
                    place.chmod(made.mode)
                    os.utime(place.name, dir_fd=place.folder, follow_symlinks=False)

    def symlink(self, target: str, path: str) -> int | None:
        if not self._is_mine(path):
            return None
        with SafePath(path) as place:
            os.symlink(target, place.name, dir_fd=place.folder)
        return 0

    def remove(self, path: str, is_folder: bool) -> int | None:
        if not self._is_mine(path):
            return None
        with SafePath(path) as place:
            place.remove(is_folder)
        return 0

    def link(self, old: str, new: str) -> int | None:
        if not self._is_mine(old, new):
            return None
        with SafePath(old) as source, SafePath(new) as target:
            os.link(
                source.name,
                target.name,
                src_dir_fd=source.folder,
                dst_dir_fd=target.folder,
                follow_symlinks=False,
            )
        return 0

    def rename(self, old: str, new: str, flags: int) -> int | None:
        if not self._is_mine(old, new):
            return None
        if self._fixed & {old.lower(), new.lower()}:
            raise _fail(errno.EBUSY)
        if flags & ~_NO_REPLACE or (flags and state_of(new)):
            raise _fail(errno.EEXIST if flags == _NO_REPLACE else errno.EINVAL)
        with SafePath(old) as source, SafePath(new) as target:
            source.move_to(target)
        return 0
