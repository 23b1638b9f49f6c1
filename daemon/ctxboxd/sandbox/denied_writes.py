"""The syscall handler that notes the writes which the sandbox denies, so that a hint can name the path.

It also fails two kinds of write that the sandbox itself would let through: creating a path that a rule names but that
doesn't exist yet, and a write to the private HOME that was surely meant for the user. A script that races the second
check still writes only the private folder.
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


class DeniedPaths(NamedTuple):
    """The paths outside the workspace that a job failed to write, with the latest last."""

    paths: tuple[str, ...] = ()
    # Whether the job wrote nothing and started no program after the last of them.
    was_last_action: bool = False
    # Those of `paths` that the job tried to make as folders.
    folders: tuple[str, ...] = ()
    # The first file that the job wrote in its private HOME while the user has one at that path.
    shadowing: str = ""


class DeniedWritesSettings(NamedTuple):
    writable: tuple[str, ...] = ()
    # What is hidden inside the writable folders, and what Edit rules cover there.
    hidden: tuple[str, ...] = ()
    uneditable: tuple[str, ...] = ()
    # The read-only entries of a /tmp that is the job's own, or /tmp itself where it isn't.
    read_only_tmp: tuple[str, ...] = ()
    # Whether the job can make files, though no folders, directly in such a /tmp.
    has_files_in_tmp: bool = False
    # What is closed to the job, and so may be missing for it alone.
    closed: tuple[str, ...] = ()
    # The path of the private HOME. A job can write its hidden entries, except for those that start like `not_private`.
    private_home: str = ""
    not_private: tuple[str, ...] = ()

    @property
    def stops(self) -> Stops:
        return Stops.WRITES

    def start(self, job: JobContext) -> Handler:
        return DeniedWrites(self, job.scratch)


class DeniedWrites(Handler):
    is_for_one_run = True

    def __init__(self, settings: DeniedWritesSettings, scratch: str) -> None:
        self._settings = settings
        self._writable = as_prefixes((*settings.writable, scratch, "/dev", "/proc"))
        self._closed = as_prefixes((*settings.hidden, *settings.uneditable))
        # Whether each path was to be a folder.
        self._denied: dict[str, bool] = {}
        self._was_last_action = False
        self._shadowing = ""

    def finish(self, paused: list[int] | None) -> DeniedPaths:
        denied, self._denied = self._denied, {}
        shadowing, self._shadowing = self._shadowing, ""
        folders = tuple(path for path, is_folder in denied.items() if is_folder)
        return DeniedPaths(tuple(denied), self._was_last_action and bool(denied), folders, shadowing)

    def execve(self, call: Syscall) -> None:
        self._was_last_action = False

    def check_write(self, call: Syscall, path: str, access: Access) -> None:
        self._was_last_action = False
        prefix = f"{path}/"
        if prefix.startswith(self._closed) and self._is_closed(prefix):
            if access.needs_free_name and state_of(path):
                raise os_error(errno.EEXIST)
            raise os_error(errno.EACCES if within_any(path, self._settings.hidden) else errno.EROFS)
        if not prefix.startswith(self._writable) and access not in (Access.LINK_FROM, Access.RENAME_TO):
            self._check_outside(call.pid, path, access)

    def rename(self, call: Syscall, rename: Rename) -> Result:
        if not f"{rename.new}/".startswith(self._writable):
            is_folder = stat.S_ISDIR(_mode_seen_by(call.pid, rename.old) or 0)
            self._check_outside(call.pid, rename.new, Access.CREATE_FOLDER if is_folder else Access.CREATE_OR_CHANGE)
        return None

    def _is_closed(self, prefix: str) -> bool:
        """The innermost folder decides, since an Edit rule may cover one above the job's scratch folder and cache."""
        return max(filter(prefix.startswith, self._closed + self._writable), key=len) in self._closed

    def _check_outside(self, pid: int, path: str, access: Access) -> None:
        settings, home = self._settings, self._settings.private_home
        if path[0] != "/":
            return
        if within_any(path, ("/tmp",)) and not within_any(path, settings.read_only_tmp):
            return
        if (
            settings.has_files_in_tmp
            and "/tmp" in (path, path.rpartition("/")[0])
            and access is not Access.CREATE_FOLDER
        ):
            return
        # A call that fails with ENOENT or EEXIST must go on doing so, as tools rely on that.
        if _mode_seen_by(pid, path) is None:
            needed = path if access is Access.CHANGE else path.rpartition("/")[0]
            if _mode_seen_by(pid, needed) is None:
                if within_any(needed, settings.closed) and os.path.exists(needed):
                    self._note(path, access is Access.CREATE_FOLDER)
                return
        elif access.needs_free_name:
            return
        if home and path.startswith(f"{home}/.") and not f"{path}/".startswith(settings.not_private):
            if not self._shadowing and not path.startswith(f"{home}/.cache/") and os.path.isfile(path):
                self._shadowing = path
            return
        self._note(path, access is Access.CREATE_FOLDER)
        if home and path.startswith(f"{home}/"):
            raise os_error(errno.EROFS)

    def _note(self, path: str, is_folder: bool) -> None:
        # Python tries to write its bytecode for each module that it imports, and goes on without.
        if "/__pycache__" not in path:
            self._denied.pop(path, None)
            self._denied[path], self._was_last_action = is_folder, True
            if len(self._denied) > _MAX_NOTED:
                del self._denied[next(iter(self._denied))]


def _mode_seen_by(pid: int, path: str) -> int | None:
    """Returns the mode of what the job sees at the path, or None if it sees nothing."""
    with logging_failure("looking at a job's path", errnos=UNREACHABLE):
        return os.lstat(f"/proc/{pid}/root{path}").st_mode
    return None
