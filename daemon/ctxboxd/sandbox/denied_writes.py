"""Looks at a job's writes outside the workspace: which count as tools' state, and which are refused."""

import errno
import os
import stat
from typing import Literal, NamedTuple

_MOST_REFUSALS = 20
# What a call does at its path: it needs something there, takes either, or needs the name to be free.
Act = Literal["change", "write", "make", "make folder"]


def _is_in(path: str, folders: tuple[str, ...]) -> bool:
    return path.startswith(folders) and any(
        path.startswith(folder) and path[len(folder) : len(folder) + 1] in "/" for folder in folders
    )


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
        return _is_in(path, (self.home, *self.folders))

    def keeps(self, path: str, is_folder: bool) -> bool:
        if _is_in(path, self.closed) or (not is_folder and path.rpartition("/")[0] in self.only_folders_in):
            return False
        if path.startswith(f"{self.home}/.") or _is_in(path, self.folders):
            return True
        is_on_the_way = any(folder.startswith(f"{path}/") for folder in self.folders)
        return is_folder and is_on_the_way and path.startswith(f"{self.home}/")


class Outside:
    """Notes the writes that the sandbox turns down, and refuses those that an overlay would swallow.

    The overlay is the boundary. A script that races this check still writes only its private copy.
    """

    def __init__(
        self,
        writable: tuple[str, ...],
        shared: tuple[str, ...],
        zones: StateZones | None,
        overlays: tuple[str, ...],
    ) -> None:
        """`shared` is the read-only entries of a /tmp that is the job's own, or /tmp itself where it isn't."""
        self._writable, self._shared, self._zones = (*writable, "/dev", "/proc"), shared, zones
        # The latest comes last.
        self.refused: dict[str, None] = {}
        self.was_last_refused = False
        self._overlays, self.removed = overlays, set[str]()

    def check(self, pid: int, path: str, act: Act) -> None:
        self.was_last_refused, zones = False, self._zones
        if path[0] != "/" or _is_in(path, self._writable) or (zones and zones.keeps(path, is_folder=False)):
            return
        if _is_in(path, ("/tmp",)) and not _is_in(path, self._shared):
            return
        # These calls fail for a reason of their own, which tools rely on.
        if (mode := mode_for(pid, path)) is None:
            if act == "change" or mode_for(pid, path.rpartition("/")[0]) is None:
                return
        elif act in ("make", "make folder"):
            return
        if zones and zones.keeps(path, act == "make folder" or stat.S_ISDIR(mode or 0)):
            return
        self._note(path)
        if zones and zones.covers(path):
            raise OSError(errno.EROFS, "not a tool's state")

    def removes_mount(self, pid: int, path: str) -> bool:
        """A kept folder is a mount and can't go, so emptying it counts as that. Then `rm -r` works."""
        if path not in self._overlays or os.listdir(f"/proc/{pid}/root{path}"):
            return False
        self.removed.add(path)
        return True

    def check_rename(self, pid: int, old: str, new: str) -> None:
        self.check(pid, old, "change")
        self.check(pid, new, "make folder" if stat.S_ISDIR(mode_for(pid, old) or 0) else "write")
        # On this error `mv` and its like copy, where on the kernel's own they give up.
        if old in self._overlays or new in self._overlays:
            raise OSError(errno.EXDEV, "a mount")

    def remakes_mount(self, path: str) -> bool:
        was_removed = path in self.removed
        self.removed.discard(path)
        return was_removed

    def _note(self, path: str) -> None:
        # Python tries this for each module that it imports, and goes on without.
        if "/__pycache__" not in path:
            self.refused.pop(path, None)
            self.refused[path], self.was_last_refused = None, True
            if len(self.refused) > _MOST_REFUSALS:
                del self.refused[next(iter(self.refused))]


def mode_for(pid: int, path: str) -> int | None:
    """The mode of what the job sees at the path, or None if it sees nothing."""
    try:
        return os.lstat(f"/proc/{pid}/root{path}").st_mode
    except OSError:
        return None
