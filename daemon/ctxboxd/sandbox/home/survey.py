"""Looks at the disk on behalf of a cached result, and remembers what it looked at. Call these from a thread."""

import os

from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import Stamp, parents, real_path, stamp, within_any
from ctxboxd.support.safe_path import UNREACHABLE

_MAX_LINKS = 40


class Survey:
    def __init__(self) -> None:
        self._stamps: dict[str, Stamp] = {}
        # A script may have made the links in these folders, so none of them is followed.
        self.untrusted: tuple[str, ...] = ()
        # A sandbox has folders of its own at these paths, so a link there stands for a link from each of its entries.
        self.shared: tuple[str, ...] = ()
        # The links that `follow` has passed through, with their targets.
        self.links: dict[str, str] = {}

    def is_current(self) -> bool:
        return all(stamp(path) == seen for path, seen in self._stamps.items())

    def note(self, *paths: str) -> None:
        """Makes the result depend on these files or folders. Call it before reading them."""
        for path in paths:
            if path not in self._stamps:
                self._stamps[path] = stamp(path)

    def exists(self, path: str) -> bool:
        self.note(next(folder for folder in parents(path) if os.path.isdir(folder)) if path != "/" else path)
        return os.path.exists(path)

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        self.note(folder)
        with logging_failure(f"listing {folder}", errnos=UNREACHABLE), os.scandir(folder) as entries:
            return list(entries)
        return []

    def links_in(self, folder: str) -> list[str]:
        return [entry.path for entry in self.entries(folder) if entry.is_symlink()]

    def follow(self, path: str) -> str | None:
        """Returns the real path, or None if nothing is there or a script could have redirected it."""
        path, passed = os.path.normpath(path), dict[str, str]()
        for _ in range(_MAX_LINKS):
            # The stamp of a folder that jobs write would seldom last.
            if within_any(path, self.untrusted) or not self.exists(path):
                break
            if real_path(path) == path:
                self.links |= passed
                return path
            steps = [*reversed([*parents(path)]), path]
            if (link := next(filter(os.path.islink, steps), None)) is None:
                break
            self.note(os.path.dirname(link))
            target = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
            if own := next((step for step in steps if len(step) >= len(link) and step not in self.shared), None):
                passed[own] = target + own[len(link) :]
            path = target + path[len(link) :]
        if within_any(path, self.untrusted):
            self.links |= passed
        return None
