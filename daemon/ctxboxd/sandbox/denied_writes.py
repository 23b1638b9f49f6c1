"""The syscall handler that notes the writes which the sandbox denies, so that a hint can name the path.

It also fails two kinds of write that the sandbox itself would let through: creating a path that a rule names but that
doesn't exist yet, and a write that the overlay of HOME would take and hide. For the second, the overlay is the
boundary. A script that races this check still writes only its private copy.
"""

import errno
import os
import stat
from typing import NamedTuple

from ctxboxd.supervisor.handler import Access, Handler, JobContext, Result, Stops
from ctxboxd.supervisor.syscall import Rename, Syscall
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import as_prefixes, within_any
from ctxboxd.support.kernel import os_error
from ctxboxd.support.safe_path import UNREACHABLE, state_of

_MAX_NOTED = 20


class StateZones(NamedTuple):
    """Where the overlays keep what a job writes. All paths are real and absolute."""

    home: str
    # Tools' folders that aren't hidden folders of HOME.
    folders: tuple[str, ...]
    # HOME, and the folders on the way to ctxbox's data. What is kept is mounted below these, so it must be a folder.
    only_folders_in: tuple[str, ...]
    # Hidden folders in which a write is a result or a setting, and must fail rather than vanish.
    closed: tuple[str, ...]

    def covers(self, path: str) -> bool:
        return within_any(path, (self.home, *self.folders))

    def keeps(self, path: str, is_folder: bool) -> bool:
        if within_any(path, self.closed) or (not is_folder and path.rpartition("/")[0] in self.only_folders_in):
            return False
        if path.startswith(f"{self.home}/.") or within_any(path, self.folders):
            return True
        is_on_the_way = any(folder.startswith(f"{path}/") for folder in self.folders)
        return is_folder and is_on_the_way and path.startswith(f"{self.home}/")


class DeniedPaths(NamedTuple):
    """The paths outside the workspace that a job failed to write, with the latest last."""

    paths: tuple[str, ...] = ()
    # Whether the job wrote nothing and started no program after the last of them.
    was_last_action: bool = False
    # The overlays whose own folders the job has removed.
    removed_overlays: tuple[str, ...] = ()


class DeniedWritesSettings(NamedTuple):
    writable: tuple[str, ...] = ()
    # What is hidden inside the writable folders, and what Edit rules cover there.
    hidden: tuple[str, ...] = ()
    uneditable: tuple[str, ...] = ()
    # The read-only entries of a /tmp that is the job's own, or /tmp itself where it isn't.
    read_only_tmp: tuple[str, ...] = ()
    zones: StateZones | None = None
    overlays: tuple[str, ...] = ()

    @property
    def stops(self) -> Stops:
        return Stops.WRITES | Stops.SET_TIMES if self.zones else Stops.WRITES

    def start(self, job: JobContext) -> Handler:
        return DeniedWrites(self, job.scratch)


class DeniedWrites(Handler):
    def __init__(self, settings: DeniedWritesSettings, scratch: str) -> None:
        self._settings = settings
        self._writable = as_prefixes((*settings.writable, scratch, "/dev", "/proc"))
        self._closed = as_prefixes((*settings.hidden, *settings.uneditable))
        # This is used as an ordered set.
        self._denied: dict[str, None] = {}
        self._was_last_action = False
        self._removed_overlays: set[str] = set()

    def job_started(self, pid: int) -> None:
        """Holds the job's mounts until after the reply, since unmounting an overlay syncs its whole file system."""
        if self._settings.zones:
            with logging_failure("holding a job's mounts", errnos=UNREACHABLE):
                os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)

    def finish(self, paused: list[int] | None) -> DeniedPaths:
        denied, self._denied = tuple(self._denied), {}
        return DeniedPaths(denied, self._was_last_action and bool(denied), tuple(self._removed_overlays))

    def execve(self, call: Syscall) -> None:
        self._was_last_action = False

    def check_write(self, call: Syscall, path: str, access: Access) -> None:
        self._was_last_action = False
        if self._is_closed(f"{path}/"):
            if access.needs_free_name and state_of(path):
                raise os_error(errno.EEXIST)
            raise os_error(errno.EACCES if within_any(path, self._settings.hidden) else errno.EROFS)
        if access not in (Access.LINK_FROM, Access.RENAME_TO):
            self._check_outside(call.pid, path, access)

    def set_times(self, call: Syscall, path: str) -> None:
        self._was_last_action = False
        self._check_outside(call.pid, path, Access.CHANGE)

    def rename(self, call: Syscall, rename: Rename) -> Result:
        if not f"{rename.new}/".startswith(self._writable):
            is_folder = stat.S_ISDIR(_mode_seen_by(call.pid, rename.old) or 0)
            self._check_outside(call.pid, rename.new, Access.CREATE_FOLDER if is_folder else Access.CREATE_OR_CHANGE)
        # An overlay is a mount point. On EXDEV `mv` and its like copy, whereas on the kernel's EBUSY they give up.
        is_overlay = rename.old in self._settings.overlays or rename.new in self._settings.overlays
        return -errno.EXDEV if is_overlay else None

    def remove(self, call: Syscall, path: str, is_folder: bool) -> Result:
        """An overlay's folder can't be removed, so an empty one only seems to be. Then `rm -r` works."""
        if not is_folder or path not in self._settings.overlays or os.listdir(f"/proc/{call.pid}/root{path}"):
            return None
        self._removed_overlays.add(path)
        return 0

    def mkdir(self, call: Syscall, path: str, mode: int, exists: bool | None) -> Result:
        if path not in self._removed_overlays:
            return None
        self._removed_overlays.remove(path)
        return 0

    def _is_closed(self, prefix: str) -> bool:
        """The innermost folder decides, since an Edit rule may cover one above the job's scratch folder and cache."""
        if not prefix.startswith(self._closed):
            return False
        return max(filter(prefix.startswith, self._closed + self._writable), key=len) in self._closed

    def _check_outside(self, pid: int, path: str, access: Access) -> None:
        zones = self._settings.zones
        if path[0] != "/" or f"{path}/".startswith(self._writable) or (zones and zones.keeps(path, is_folder=False)):
            return
        if within_any(path, ("/tmp",)) and not within_any(path, self._settings.read_only_tmp):
            return
        # A call that fails with ENOENT or EEXIST must go on doing so, as tools rely on that.
        if (mode := _mode_seen_by(pid, path)) is None:
            if access is Access.CHANGE or _mode_seen_by(pid, path.rpartition("/")[0]) is None:
                return
        elif access.needs_free_name:
            return
        if zones and zones.keeps(path, access is Access.CREATE_FOLDER or stat.S_ISDIR(mode or 0)):
            return
        self._note(path)
        if zones and zones.covers(path):
            raise os_error(errno.EROFS)

    def _note(self, path: str) -> None:
        # Python tries to write its bytecode for each module that it imports, and goes on without.
        if "/__pycache__" not in path:
            self._denied.pop(path, None)
            self._denied[path], self._was_last_action = None, True
            if len(self._denied) > _MAX_NOTED:
                del self._denied[next(iter(self._denied))]


def _mode_seen_by(pid: int, path: str) -> int | None:
    """Returns the mode of what the job sees at the path, or None if it sees nothing."""
    with logging_failure("looking at a job's path", errnos=UNREACHABLE):
        return os.lstat(f"/proc/{pid}/root{path}").st_mode
    return None
