"""The syscall handler that makes a job's changes in the folders above a denied path, where Landlock allows none.

Landlock gives rights only to whole trees. So a folder with a denied path below it gets no rule, and each of its other
entries gets its own. The kernel then refuses every change in that folder, and this handler makes them instead.

Rules can't be added later. So empty spare files and folders are given rules beforehand, and one is renamed into place
when the job creates an entry. Once they run out, new entries are opened here, but can't be executed.
"""

import errno
import os
import stat
from typing import NamedTuple

from ctxboxd.supervisor.handler import Handler, JobContext, Result, Stops
from ctxboxd.supervisor.syscall import RENAME_NOREPLACE, Rename, Syscall
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import as_prefixes
from ctxboxd.support.kernel import os_error
from ctxboxd.support.safe_path import UNREACHABLE, SafePath, state_of

_SPARE_FILES, _SPARE_FOLDERS = 48, 16
# The last few spare files are kept for programs, which can't run without a rule.
_SPARES_FOR_PROGRAMS = 16
_PASSED_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_TRUNC | os.O_SYNC


def _spare_paths(scratch: str) -> tuple[list[str], list[str]]:
    files = [f"{scratch}/spares/f{number}" for number in range(_SPARE_FILES)]
    return files, [f"{scratch}/spares/d{number}" for number in range(_SPARE_FOLDERS)]


def make_spares(scratch: str) -> list[str]:
    """Makes the spare files and folders, and returns their paths. The backend must give each a rule."""
    files, folders = _spare_paths(scratch)
    for path in (f"{scratch}/spares", *folders):
        os.mkdir(path, 0o700)
    for path in files:
        os.mknod(path, 0o600)
    return [*files, *folders]


class LandlockEmulationSettings(NamedTuple):
    # The folders that have no rule, because they are above a denied path.
    folders: tuple[str, ...]
    writable: tuple[str, ...]
    denied: tuple[str, ...]

    @property
    def stops(self) -> Stops:
        return Stops.WRITES | Stops.ALL_OPENS

    def start(self, job: JobContext) -> Handler:
        return LandlockEmulation(self, job)


class LandlockEmulation(Handler):
    def __init__(self, settings: LandlockEmulationSettings, job: JobContext) -> None:
        self._handlers = job.at_work
        self._folders = frozenset(settings.folders)
        self._folder_prefixes = as_prefixes(settings.folders)
        self._writable = as_prefixes(settings.writable)
        # These two are in lower case, because on some disks other capitals name the same file.
        self._denied = tuple(f"{path.lower()}/" for path in settings.denied)
        self._immovable = {path.lower() for path in settings.folders}
        self._spare_files, self._spare_folders = _spare_paths(job.scratch)
        self._inodes_with_rules: set[int] = set()
        for path in filter(self._is_entry, job.landlock_paths):
            with logging_failure("looking at a path with a Landlock rule", errnos=UNREACHABLE):
                self._inodes_with_rules.add(os.lstat(path).st_ino)

    def may_answer_read(self, spelling: str) -> bool:
        return spelling[:1] != "/" or spelling.startswith(self._folder_prefixes)

    def open_to_read(self, call: Syscall, path: str, flags: int) -> Result:
        # After a failure here, the kernel gives the job its own error.
        with logging_failure("opening a file for a job", errnos=(*UNREACHABLE, errno.EXDEV, errno.EINVAL)):
            if self._has_no_rule(path) and not self._is_denied(path):
                return self.open_to_write(call, path, flags, 0, None)
        return None

    def open_to_write(self, call: Syscall, path: str, flags: int, mode: int, exists: bool | None) -> Result:
        if flags & (os.O_PATH | os.O_DIRECTORY) or not self._takes_over(path):
            return None
        with SafePath(path) as entry:
            if (present := entry.state()) is None and flags & os.O_CREAT:
                for handler in self._handlers:
                    handler.will_write(path)
                entry.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL).close()
                if mode & stat.S_IXUSR or len(self._spare_files) > _SPARES_FOR_PROGRAMS:
                    self._swap_in_spare(path, self._spare_files)
            elif present is None or flags & os.O_EXCL or not stat.S_ISREG(present.mode):
                return None
            with entry.open(flags & _PASSED_FLAGS) as file:
                if present is None:
                    os.fchmod(file.fileno(), call.with_umask(mode))
                os.set_blocking(file.fileno(), not flags & os.O_NONBLOCK)
                return call.add_descriptor(file.fileno(), flags)

    def mkdir(self, call: Syscall, path: str, mode: int, exists: bool | None) -> Result:
        if state_of(path) or not self._takes_over(path):
            return None
        with SafePath(path) as entry:
            os.mkdir(entry.name, call.with_umask(mode), dir_fd=entry.folder)
        self.made_folder(path)
        return 0

    def made_folder(self, path: str) -> None:
        self._swap_in_spare(path, self._spare_folders)

    def symlink(self, call: Syscall, target: str, path: str) -> Result:
        if not self._takes_over(path):
            return None
        with SafePath(path) as entry:
            os.symlink(target, entry.name, dir_fd=entry.folder)
        return 0

    def remove(self, call: Syscall, path: str, is_folder: bool) -> Result:
        if not self._takes_over(path):
            return None
        with SafePath(path) as entry:
            entry.remove(is_folder)
        return 0

    def link(self, call: Syscall, old: str, new: str) -> Result:
        if not self._takes_over(old, new):
            return None
        with SafePath(old) as source, SafePath(new) as target:
            os.link(source.name, target.name, src_dir_fd=source.folder, dst_dir_fd=target.folder, follow_symlinks=False)
        return 0

    def rename(self, call: Syscall, rename: Rename) -> Result:
        old, new = rename.old, rename.new
        if not self._takes_over(old, new):
            return None
        if self._immovable & {old.lower(), new.lower()}:
            return -errno.EBUSY
        if rename.flags & ~RENAME_NOREPLACE:
            return -errno.EINVAL
        if rename.flags and state_of(new):
            return -errno.EEXIST
        with SafePath(old) as source, SafePath(new) as target:
            source.move_to(target)
        return 0

    def _takes_over(self, *paths: str) -> bool:
        """Whether only this handler can make a call on these paths. Raises the error for one that no job may make."""
        if not any(self._is_entry(path) or self._has_no_rule(path) for path in paths):
            return False
        for path in paths:
            if self._is_denied(path):
                raise os_error(errno.EACCES)
            if not path.startswith(self._writable):
                raise os_error(errno.EXDEV)
        return True

    def _is_entry(self, path: str) -> bool:
        return path.rpartition("/")[0] in self._folders

    def _has_no_rule(self, path: str) -> bool:
        """Whether the path is, or is in, an entry that came after the job's start and is no spare."""
        while path.startswith(self._folder_prefixes) and path not in self._folders:
            if self._is_entry(path):
                return not os.path.lexists(path) or os.lstat(path).st_ino not in self._inodes_with_rules
            path = path.rpartition("/")[0]
        return False

    def _is_denied(self, path: str) -> bool:
        return f"{path.lower()}/".startswith(self._denied)

    def _swap_in_spare(self, path: str, spares: list[str]) -> None:
        """Replaces a new, empty entry by a spare, if one is left."""
        if not spares or not self._is_entry(path):
            return
        # The scratch folder may be on another file system, which gives EXDEV.
        with logging_failure("using a spare file", errnos=(*UNREACHABLE, errno.EXDEV)), SafePath(path) as entry:
            made = entry.state()
            if not made or made.size:
                return
            with SafePath(spares.pop()) as spare:
                # The job can reach the spares, so one may no longer be empty.
                found = spare.state()
                if found and not (spare.names() if stat.S_ISDIR(made.mode) else found.size):
                    spare.move_to(entry)
                    self._inodes_with_rules.add(os.lstat(path).st_ino)
                    entry.chmod(made.mode)
                    os.utime(entry.name, dir_fd=entry.folder, follow_symlinks=False)
