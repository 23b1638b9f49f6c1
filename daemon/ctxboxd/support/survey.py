"""Keeps a result that was worked out from the disk, for as long as all that it looked at stays the same.

While the work runs, `support/disk.py` and `support/files.py` note each path that they are asked about. Most of those
don't exist, and a name can't appear in a folder without changing its times. So one `stat` of each folder checks them
all, on any system, and a change that came before a call is always seen by it. Call all of this from a thread.
"""

import math
import os
import stat
import time
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# Timestamps can be coarse, so a file that changed this recently could change again and keep its times.
_SETTLE_NS = 2 * 10**9
_MAX_LINKS = 40


class _Status(NamedTuple):
    # The inode, device, mode and owner, or () if the path can't be reached.
    identity: tuple[int, ...]
    # The size and times, or None if they are too fresh to prove anything.
    version: tuple[int, ...] | None


# The kind of file that a name stands for, and a link's target. It is None if the name isn't there.
_Entry = tuple[int, str] | None


def is_settled(status: os.stat_result) -> bool:
    """Whether a file's times are old enough that any further change must show in them."""
    return bool(status.st_ctime_ns) and abs(time.time_ns() - status.st_ctime_ns) > _SETTLE_NS


def _status_of(path: str) -> _Status:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return _Status((), None)
    version = (found.st_size, found.st_mtime_ns, found.st_ctime_ns) if is_settled(found) else None
    return _Status((found.st_ino, found.st_dev, found.st_mode, found.st_uid), version)


def _entry_at(path: str) -> _Entry:
    try:
        kind = stat.S_IFMT(os.lstat(path).st_mode)
        return kind, os.readlink(path) if kind == stat.S_IFLNK else ""
    except (OSError, ValueError):
        return None


def _listing_of(folder: str) -> set[tuple[str, bool, bool]]:
    try:
        with os.scandir(folder) as entries:
            return {(entry.name, entry.is_symlink(), entry.is_dir(follow_symlinks=False)) for entry in entries}
    except OSError:
        return set()


class _Seen:
    """One file or folder, with what was learnt from it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.status = _status_of(path)
        # By their paths, the names that were looked up in it.
        self.entries: dict[str, _Entry] = {}
        self.listing: set[tuple[str, bool, bool]] | None = None
        # Whether its content or its times were used, so that any change counts.
        self.was_read = False

    def is_same(self, now: _Status) -> bool:
        if now.identity != self.status.identity:
            return False
        if now.version and now.version == self.status.version:
            return True
        if self.was_read or any(_entry_at(path) != entry for path, entry in self.entries.items()):
            return False
        if self.listing is not None and _listing_of(self.path) != self.listing:
            return False
        # Only other names have come or gone, as when an editor saves a file.
        self.status = now
        return True


class Survey:
    """All that one piece of work has looked at. Each path must be noted before the look."""

    def __init__(self, seconds: float) -> None:
        self.expires = time.monotonic() + seconds
        # The surveys of the kept results that the work has used.
        self.parts: set[Survey] = set()
        self._seen: dict[str, _Seen] = {}
        self._real_paths: dict[str, str | None] = {}

    def is_current(self, statuses: dict[str, _Status]) -> bool:
        """`statuses` spares looking twice at what several surveys share."""
        if time.monotonic() >= self.expires:
            return False
        for path, seen in self._seen.items():
            if path not in statuses:
                statuses[path] = _status_of(path)
            if not seen.is_same(statuses[path]):
                return False
        return all(part.is_current(statuses) for part in self.parts)

    def note_way_to(self, path: str) -> str | None:
        """Notes each name and link on the way to a path. Returns its real path, if it exists."""
        if path not in self._real_paths:
            self._real_paths[path] = self._walk(path if path.startswith("/") else f"{os.getcwd()}/{path}")
        return self._real_paths[path]

    def note_status(self, path: str) -> _Seen | None:
        """Also notes the inode, mode and owner of what is there."""
        return None if (real := self.note_way_to(path)) is None else self._at(real or "/")

    def _at(self, real: str) -> _Seen:
        if real not in self._seen:
            self._seen[real] = _Seen(real)
        return self._seen[real]

    def _walk(self, path: str) -> str | None:
        """Resolves a path as the kernel does. The root is "" here."""
        real, names, links = "", path.split("/")[::-1], 0
        while names:
            if (name := names.pop()) == "..":
                real = real.rpartition("/")[0]
            elif name not in ("", "."):
                entries, step = self._at(real or "/").entries, f"{real}/{name}"
                if step not in entries:
                    entries[step] = _entry_at(step)
                entry = entries[step]
                # os.path.realpath goes on past a missing name, and `..` can lead it back.
                if (entry is None and ".." not in names) or links > _MAX_LINKS:
                    return None
                if entry and entry[1]:
                    real, links = "" if entry[1].startswith("/") else real, links + 1
                    names += entry[1].split("/")[::-1]
                else:
                    real = step
        return real


_active = ContextVar[Survey | None]("survey", default=None)


def is_active() -> bool:
    return _active.get() is not None


def note_path(path: str) -> None:
    """Makes the work in progress depend on where a path leads, and on the kind of file that is there."""
    if survey := _active.get():
        survey.note_way_to(path)


def note_status(path: str) -> None:
    """Like `note_path`, with the file's inode, mode and owner."""
    if survey := _active.get():
        survey.note_status(path)


def note_content(path: str) -> None:
    """Like `note_status`, with the file's content and times."""
    if (survey := _active.get()) and (seen := survey.note_status(path)):
        seen.was_read = True


def note_listing(folder: str) -> None:
    """Like `note_status`, with the name and kind of each of the folder's entries."""
    seen = survey.note_status(folder) if (survey := _active.get()) else None
    if seen and seen.listing is None and not seen.was_read:
        seen.listing = _listing_of(seen.path)


def expire_at(moment: float) -> None:
    """Says that the work in progress holds only until a time of `time.monotonic`. With 0, it is never reused."""
    if survey := _active.get():
        survey.expires = min(survey.expires, moment)


class Kept(Generic[T]):
    """The last few results of one kind of work. They are shared, so nobody may change one."""

    def __init__(self, size: int, seconds: float = math.inf) -> None:
        self._size, self._seconds = size, seconds
        # The newest is last. Several threads use it, so it is replaced rather than changed.
        self._results: dict[Hashable, tuple[object, Survey, T]] = {}

    def get(self, key: Hashable, work: Callable[[], T], inputs: object = None) -> T:
        """Returns the result that is kept under `key` if its `inputs` and the disk are the same, or else a new one."""
        known = self._results.get(key)
        if not (known and known[0] == inputs and known[1].is_current({})):
            token = _active.set(survey := Survey(self._seconds))
            try:
                known = inputs, survey, work()
            finally:
                _active.reset(token)
            now = time.monotonic()
            others = [item for item in self._results.items() if item[0] != key and now < item[1][1].expires]
            self._results = dict([*others, (key, known)][-self._size :])
        if outer := _active.get():
            outer.parts.add(known[1])
        return known[2]

    def forget(self) -> None:
        self._results = {}
