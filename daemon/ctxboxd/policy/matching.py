"""Finds the files and folders that path rules cover at this moment. Call this from a thread."""

import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from ctxboxd.policy.paths import PathRule
from ctxboxd.support.errors import Refusal

_MOST_FOLDERS = 150_000
# A change made within a timestamp's granularity of a listing doesn't alter the timestamp.
_SETTLE_NS = 2 * 10**9
_NEVER_ENTERED = ("/proc", "/sys", "/dev")

States = tuple[frozenset[int], ...]


class _Listing(NamedTuple):
    version: tuple[int, int] | None
    matches: list[str]
    below: list[tuple[str, States]]


class PathFinder:
    """Finds what rules cover. It looks at every folder each time, but lists only those that have changed."""

    def __init__(self) -> None:
        self._listings: dict[tuple[PathRule, ...], dict[str, _Listing]] = {}

    def find(self, rules: Iterable[PathRule]) -> list[str]:
        """Returns real paths. A folder stands for all that is in it, and a link for its target."""
        found = []
        by_start: dict[str, list[PathRule]] = {}
        for rule in rules:
            if rule.glob.segments:
                by_start.setdefault(rule.glob.start, []).append(rule)
            elif rule.covers(rule.glob.start, os.path.isdir(rule.glob.start)):
                found.append(rule.glob.start)
        for start, group in by_start.items():
            found += self._walk(start, tuple(group))
        return [os.path.realpath(path) for path in found if os.path.exists(path)]

    def _walk(self, start: str, rules: tuple[PathRule, ...]) -> list[str]:
        earlier, current, found = self._listings.get(rules, {}), {}, []
        waiting = [(start, tuple(rule.glob.entering() for rule in rules))]
        for folder, states in waiting:
            try:
                status = os.stat(folder)
            except OSError:
                continue
            listing, version = earlier.get(folder), (status.st_ino, status.st_ctime_ns)
            if listing is None or listing.version != version:
                settled = abs(time.time_ns() - status.st_ctime_ns) > _SETTLE_NS
                listing = _Listing(version if settled else None, *_list(folder, states, rules))
            current[folder] = listing
            found += listing.matches
            waiting += listing.below
            if len(waiting) > _MOST_FOLDERS:
                raise Refusal(
                    f"To enforce {rules[0].rule}, over {_MOST_FOLDERS:,} folders would have to be searched "
                    "before each run. Start the pattern from a smaller folder."
                )
        if len(self._listings) > 32:
            self._listings.clear()
        self._listings[rules] = current
        return found


def _list(
    folder: str, states: States, rules: tuple[PathRule, ...]
) -> tuple[list[str], list[tuple[str, States]]]:
    matches, below = [], []
    try:
        entries = list(os.scandir(folder))
    except PermissionError:
        # What can be entered but not listed could hold anything.
        return [folder] if os.access(folder, os.X_OK) else [], []
    except OSError:
        return [], []
    follows_links = not any("**" in rule.glob.segments for rule in rules)
    for entry in entries:
        reached = tuple(rule.glob.step(state, entry.name) for rule, state in zip(rules, states, strict=True))
        complete = [
            rule for rule, state in zip(rules, reached, strict=True) if len(rule.glob.segments) in state
        ]
        is_folder = entry.is_dir(follow_symlinks=False)
        if any(rule.covers(entry.path, is_folder) for rule in complete):
            matches.append(entry.path)
        elif any(reached) and entry.path not in _NEVER_ENTERED and not entry.path.endswith("/.git/objects"):
            is_entered = is_folder or (follows_links and entry.is_symlink() and entry.is_dir())
            below += [(entry.path, reached)] if is_entered else []
    return matches, below
