"""The syscall handler that lets a job keep files in /tmp under Landlock, where no mount can give it a /tmp of its own.

Nothing is written to the machine's /tmp, since programs outside the sandbox trust what they find there. A file that the
job makes directly in /tmp is kept in a folder of ctxbox's, and each call on its name is answered from there. The job
may write that folder anyway, so this handler opens nothing new.

Folders aren't offered: only the kernel can change a process's directory or start a program, and it would find nothing.
"""

import errno
import os
import re
import stat
from typing import NamedTuple

from ctxboxd.supervisor.handler import Handler, JobContext, Result, Stops
from ctxboxd.supervisor.lookups import answer_lookup
from ctxboxd.supervisor.metadata import MetadataChange
from ctxboxd.supervisor.syscall import RENAME_NOREPLACE, Rename, Syscall
from ctxboxd.support.kernel import WithoutCapabilities, open_without_links, os_error
from ctxboxd.support.safe_path import SafePath, state_of

# A path that may mean /tmp or a file in it: the part before the name if it is absolute, and the name.
_MAY_BE_IN_TMP = re.compile(r"(/+tmp(?:/+|\Z))?(?:\./+)*([^/]*)")
_PASSED_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_TRUNC | os.O_SYNC | os.O_CREAT | os.O_EXCL


class LandlockTmpSettings(NamedTuple):
    # Where the files are kept.
    folder: str
    # The entries of the machine's /tmp that the job may write, such as a project there.
    writable: tuple[str, ...]

    @property
    def stops(self) -> Stops:
        return Stops.WRITES | Stops.LOOKUPS

    def start(self, job: JobContext) -> Handler:
        return LandlockTmp(self)


class LandlockTmp(Handler):
    def __init__(self, settings: LandlockTmpSettings) -> None:
        self._folder, self._writable = settings
        self._without_capabilities = WithoutCapabilities()

    def look_up(self, call: Syscall, spelling: str) -> Result:
        match = _MAY_BE_IN_TMP.fullmatch(spelling)
        if not match or not (kept := self._present(f"/tmp/{match[2]}")):
            return None
        if not match[1] and os.readlink(f"/proc/{call.pid}/cwd") != "/tmp":
            return None
        file = _hold(kept)
        try:
            return answer_lookup(call, file)
        finally:
            os.close(file)

    def may_answer_read(self, spelling: str) -> bool:
        match = _MAY_BE_IN_TMP.fullmatch(spelling)
        return bool(match and (match[2] in ("", ".") or self._present(f"/tmp/{match[2]}")))

    def open_to_read(self, call: Syscall, path: str, flags: int) -> Result:
        if path == "/tmp":
            # A listing then shows the job's files, and the kernel itself finds those that are named relative to it.
            file = _hold(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        elif kept := self._present(path):
            return -errno.ENOTDIR if flags & os.O_DIRECTORY else self._open(call, kept, flags & ~_PASSED_FLAGS, 0)
        else:
            return None
        try:
            return call.add_descriptor(file, flags)
        finally:
            os.close(file)

    def open_to_write(self, call: Syscall, path: str, flags: int, mode: int, exists: bool | None) -> Result:
        kept = self._present(path)
        if not kept and flags & os.O_CREAT:
            # A file of the user's is left to Landlock, which refuses, unless the job wants nothing of its content.
            theirs = state_of(path)
            replaces = flags & (os.O_TRUNC | os.O_EXCL) == os.O_TRUNC and theirs and stat.S_ISREG(theirs.mode)
            kept = self._place_of(path) if replaces or not theirs else None
        return self._open(call, kept, flags, call.with_umask(mode)) if kept else None

    def truncate(self, call: Syscall, path: str, size: int) -> Result:
        if not (kept := self._present(path)):
            return None
        with self._without_capabilities, SafePath(kept) as entry, entry.open(os.O_WRONLY) as file:
            file.truncate(size & (1 << 63) - 1)
        return 0

    def change_metadata(self, call: Syscall, change: MetadataChange, path: str, held: int | None) -> Result:
        if held is not None or not (kept := self._present(path)):
            return None
        file = _hold(kept)
        try:
            with self._without_capabilities:
                change.make(file)
        finally:
            os.close(file)
        return 0

    def remove(self, call: Syscall, path: str, is_folder: bool) -> Result:
        if not (kept := self._present(path)):
            return None
        with SafePath(kept) as entry:
            entry.remove(is_folder)
        return 0

    def rename(self, call: Syscall, rename: Rename) -> Result:
        if self._is_in_folder(rename.new) and os.path.isdir(rename.old):
            return -errno.EACCES
        old, new = self._present(rename.old), self._place_of(rename.new)
        if old and new and not rename.flags & ~RENAME_NOREPLACE:
            if rename.flags and os.path.lexists(new):
                return -errno.EEXIST
            with SafePath(old) as source, SafePath(new) as target:
                source.move_to(target)
            return 0
        # As between two disks, `mv` then copies the file and removes the old one.
        is_file_moved_in = new and not os.path.isdir(rename.new) and os.path.isfile(rename.old)
        return -errno.EXDEV if old or is_file_moved_in else None

    def link(self, call: Syscall, old: str, new: str) -> Result:
        return -errno.EXDEV if self._present(old) else None

    def mkdir(self, call: Syscall, path: str, mode: int, exists: bool | None) -> Result:
        return -errno.EACCES if self._is_in_folder(path) and not os.path.lexists(path) else None

    def symlink(self, call: Syscall, target: str, path: str) -> Result:
        return -errno.EACCES if self._is_in_folder(path) else None

    def _is_in_folder(self, path: str) -> bool:
        """A job that has opened /tmp reaches the folder itself. Anything but a file there would be lost to it."""
        return path.rpartition("/")[0] == self._folder

    def _place_of(self, path: str) -> str | None:
        """Returns where the job's file of that path is kept, or would be."""
        folder, _, name = path.rpartition("/")
        return f"{self._folder}/{name}" if folder == "/tmp" and name and path not in self._writable else None

    def _present(self, path: str) -> str | None:
        place = self._place_of(path)
        return place if place and os.path.isfile(place) and not os.path.islink(place) else None

    def _open(self, call: Syscall, kept: str, flags: int, mode: int) -> int:
        with self._without_capabilities, SafePath(kept) as entry:
            is_new = entry.state() is None
            with entry.open(flags & _PASSED_FLAGS) as file:
                if is_new:
                    os.fchmod(file.fileno(), mode)
                os.set_blocking(file.fileno(), not flags & os.O_NONBLOCK)
                return call.add_descriptor(file.fileno(), flags)


def _hold(path: str, flags: int = os.O_PATH | os.O_NOFOLLOW) -> int:
    if (file := open_without_links(-1, path, flags)) < 0:
        raise os_error(-file)
    return file
