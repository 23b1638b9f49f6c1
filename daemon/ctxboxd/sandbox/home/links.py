"""Follows the links to what jobs need of HOME, and remembers them for the sandbox. Call these from a thread."""

import os

from ctxboxd.support import disk
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import parents, real_path, within_any
from ctxboxd.support.safe_path import UNREACHABLE

_MAX_LINKS = 40


def entries_in(folder: str) -> list[os.DirEntry[str]]:
    """Returns a folder's entries, or none if it can't be reached."""
    with logging_failure(f"listing {folder}", errnos=UNREACHABLE):
        return disk.entries(folder)
    return []


def links_in(folder: str) -> list[str]:
    return [entry.path for entry in entries_in(folder) if entry.is_symlink()]


class Links:
    def __init__(self, untrusted: tuple[str, ...], shared: tuple[str, ...]) -> None:
        # A script may have made the links in these folders, so none of them is followed.
        self.untrusted = untrusted
        # A sandbox has folders of its own at these paths, so a link there stands for a link from each of its entries.
        self.shared = shared
        # The links that `follow` has passed through, with their targets.
        self.passed: dict[str, str] = {}

    def follow(self, path: str) -> str | None:
        """Returns the real path, or None if nothing is there or a script could have redirected it."""
        path, passed = os.path.normpath(path), dict[str, str]()
        for _ in range(_MAX_LINKS):
            if within_any(path, self.untrusted) or not disk.exists(path):
                break
            if real_path(path) == path:
                self.passed |= passed
                return path
            steps = [*reversed([*parents(path)]), path]
            if (link := next(filter(disk.is_link, steps), None)) is None:
                break
            target = os.path.normpath(os.path.join(os.path.dirname(link), disk.read_link(link)))
            if own := next((step for step in steps if len(step) >= len(link) and step not in self.shared), None):
                passed[own] = target + own[len(link) :]
            path = target + path[len(link) :]
        if within_any(path, self.untrusted):
            self.passed |= passed
        return None
