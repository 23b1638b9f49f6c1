"""Works out which file a waiting call means, as the job sees the file system."""

import errno
import os
import stat
from contextlib import ExitStack

from ctxboxd.launcher.writes.calls import CWD, WaitingCall
from ctxboxd.support.real_paths import open_without_links

_MOST_LINKS = 40


def _start(call: WaitingCall, at: int) -> str:
    at = (at + 2**31) % 2**32 - 2**31  # The argument is a C int, in a wider register.
    return f"/proc/{call.pid}/cwd" if at == CWD else f"/proc/{call.pid}/fd/{at}"


class PathLookup:
    """Finds the paths of one job's calls, by a short way where that is safe."""

    def __init__(self, root: str) -> None:
        self._workspace = f"{root}/"
        self.has_changed_root = False
        # Whether the last path that was found exists, or None if that isn't known.
        self.exists: bool | None = None

    def find(self, call: WaitingCall, at: int, address: int, follows: bool, is_own_root: bool = False) -> str:
        given, self.exists = call.text(address), None
        quick = (
            None if self.has_changed_root or is_own_root else self._without_links(call, at, given, follows)
        )
        return quick or walked_path(call, at, given, follows, is_own_root)

    def _without_links(self, call: WaitingCall, at: int, given: str, follows: bool) -> str | None:
        """Gives the path if no link and no `..` is on the way, as is usual."""
        try:
            path = given if given[:1] == "/" else f"{os.readlink(_start(call, at))}/{given}"
        except OSError:
            return None
        if "/.." in path or path[0] != "/" or " (deleted)" in path:
            return None
        if "//" in path or "/./" in path or path.endswith(("/", "/.")):
            path = "/" + os.path.normpath(path).lstrip("/")
        flags = os.O_PATH if follows else os.O_PATH | os.O_NOFOLLOW
        if path.startswith(self._workspace):  # The job sees the same files there as the supervisor does.
            found = open_without_links(-1, path, flags)
        else:
            root = os.open(f"/proc/{call.pid}/root", os.O_PATH)
            found = open_without_links(root, path[1:] or ".", flags)
            os.close(root)
        if found >= 0:
            os.close(found)
        elif found != -errno.ENOENT:
            return None
        self.exists = found >= 0
        return path


def walked_path(call: WaitingCall, at: int, given: str, follows: bool, is_own_root: bool = False) -> str:
    """Follows the path a step at a time. It raises the error that the call itself would meet.

    The kernel can't do this for us, because it would take `/` and `/proc/self` to be the supervisor's.
    """
    with ExitStack() as opened:

        def enter(name: str, folder: int | None = None, flags: int = 0) -> int:
            descriptor = os.open(name, os.O_PATH | flags, dir_fd=folder)
            opened.callback(os.close, descriptor)
            return descriptor

        root = enter(_start(call, at) if is_own_root else f"/proc/{call.pid}/root")
        here = root if given[:1] == "/" else enter(_start(call, at))
        waiting, links = _steps(given), 0
        while waiting:
            name = waiting.pop()
            if name == "..":
                if _path_of(here).startswith("/proc/"):
                    raise OSError(errno.EACCES, "it can't be followed through /proc")
                here = here if os.path.sameopenfile(here, root) else enter(name, here)
                continue
            try:
                is_link = stat.S_ISLNK(os.lstat(name, dir_fd=here).st_mode)
            except FileNotFoundError:
                is_link = False
            if not waiting and not (is_link and follows):
                return f"{_path_of(here).rstrip('/')}/{name}"
            if not is_link:
                here = enter(name, here, os.O_NOFOLLOW)
            elif (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, "too many links")
            elif (folder := _path_of(here)) == "/proc" and name in ("self", "thread-self"):
                here = enter(f"/proc/{call.status('Tgid') if name == 'self' else call.pid}")
            elif folder.startswith("/proc/"):
                here = enter(name, here)  # Such a link leads straight to a process's open file.
            else:
                target = os.readlink(name, dir_fd=here)
                here, waiting = root if target[:1] == "/" else here, waiting + _steps(target)
        return _path_of(here)


def _steps(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _path_of(descriptor: int) -> str:
    """What lies too deep to have a path is given one outside every workspace."""
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        return "too deep"
