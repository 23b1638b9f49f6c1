"""What some path rules cover below one folder, kept up to date. Call this from a thread.

A folder is watched only on a file system that reports every change. Any other is looked at again on each call.
"""

import os
import re
import threading
import time
from functools import lru_cache
from typing import NamedTuple

from ctxboxd.policy.paths import PathRule
from ctxboxd.support.errors import Refusal
from ctxboxd.support.folder_events import FolderEvents
from ctxboxd.support.mounts import REPORT_EVERY_CHANGE, kind_at, mounted
from ctxboxd.support.real_paths import real_path

_MOST_FOLDERS = 2_000_000
# A change made within a timestamp's granularity of a listing doesn't alter the timestamp.
_SETTLE_NS = 2 * 10**9
_NEVER_ENTERED = ("/proc", "/sys", "/dev")

States = tuple[frozenset[int], ...]


class _Folder(NamedTuple):
    states: States
    is_watchable: bool
    # Its watch or 0, its inode, and when it last changed if that was long enough before it was listed.
    watch: int = 0
    inode: int = 0
    changed: int = 0
    below: tuple[str, ...] = ()


class Tree:
    """All its rules start from the same folder."""

    def __init__(self, rules: tuple[PathRule, ...], events: FolderEvents) -> None:
        self._rules, self._events, self._top = rules, events, rules[0].glob.start
        self.lock, self.last_used = threading.Lock(), time.monotonic()
        self._follows_links = not any("**" in rule.glob.segments for rule in rules)
        self._folders: dict[str, _Folder] = {}
        self._matches: dict[str, list[str]] = {}
        self._unwatched: set[str] = set()
        # What events have named since the last look.
        self._touched: set[str] = set()
        self._losses, self._mounts = events.losses, dict[str, str]()
        # Each watch holds this, so it is made once.
        self._listener = self._note
        self._steps = lru_cache(256)(self._steps_from)

    def __len__(self) -> int:
        return len(self._folders)

    def matches(self, is_exact: bool) -> list[str]:
        """Hold `lock`. Unless `is_exact`, the folders that aren't watched are taken as they last were."""
        self.last_used = time.monotonic()
        mounts = mounted() if not self._follows_links else {}
        if mounts is not self._mounts and self._own(mounts) != self._own(self._mounts):
            self.forget()
        self._mounts = mounts
        self._events.catch_up()
        with self._events.lock:
            touched, self._touched, losses = self._touched, set(), self._events.losses
        if not self._folders:
            is_watchable = kind_at(real_path(self._top), mounts) in REPORT_EVERY_CHANGE
            self._folders[self._top] = _Folder(
                tuple(rule.glob.entering() for rule in self._rules), is_watchable
            )
        # No event tells that a folder above the top has been replaced.
        doubtful = (
            self._folders if losses != self._losses else (*(self._unwatched if is_exact else ()), self._top)
        )
        try:
            self._visit(sorted(touched.union(filter(self._may_have_changed, doubtful)), reverse=True))
        except BaseException:
            self.forget()
            raise
        self._losses = losses
        return [path for found in self._matches.values() for path in found]

    def forget(self) -> None:
        self._drop(self._top)

    def _own(self, mounts: dict[str, str]) -> list[tuple[str, str]]:
        top = real_path(self._top).rstrip("/") + "/"
        return [(path, kind) for path, kind in mounts.items() if path.startswith(top) or top.startswith(path)]

    def _note(self, folder: str, name: str, is_folder: bool) -> None:
        if is_folder or not name:
            self._touched |= {folder, os.path.join(folder, name) if name else os.path.dirname(folder)}
        elif not (known := self._folders.get(folder)) or self._steps(known.states)[0].match(
            self._spelled(name)
        ):
            self._touched.add(folder)

    def _spelled(self, name: str) -> str:
        return self._rules[0].glob.spelled(name)

    def _steps_from(self, states: States) -> tuple[re.Pattern[str], States]:
        """Gives a pattern for the names that lead anywhere new, and the states that all other names lead to."""
        pairs = [*zip(self._rules, states, strict=True)]
        patterns = {pattern for rule, state in pairs for pattern in rule.glob.next_patterns(state)}
        usual = tuple(rule.glob.step(state, None) for rule, state in pairs)
        is_any_complete = any(
            len(rule.glob.segments) in state for rule, state in zip(self._rules, usual, strict=True)
        )
        return re.compile("" if is_any_complete else "|".join(patterns) or "(?!)"), usual

    def _may_have_changed(self, path: str) -> bool:
        known = self._folders[path]
        try:
            status = os.stat(path)
        except OSError:
            return True
        is_current = known.watch and path == self._top and self._losses == self._events.losses
        return status.st_ino != known.inode or not (is_current or status.st_ctime_ns == known.changed)

    def _visit(self, waiting: list[str]) -> None:
        """The last is taken first, so a folder must stand after those below it."""
        while waiting:
            if (known := self._folders.get(path := waiting.pop())) is None:
                continue
            # Watching comes before listing, so that no change falls between them.
            watch = self._events.watch(path, self._listener) if known.is_watchable else 0
            if known.watch:
                self._events.unwatch(known.watch, path, self._listener)
            try:
                status = os.stat(path)
                inode, changed = status.st_ino, status.st_ctime_ns
            except OSError:
                inode = changed = 0
            is_same = (inode, watch) == (known.inode, known.watch)
            matches, below = self._list(path, known.states)
            for inner in known.below:
                if not is_same or inner not in below:
                    self._drop(inner)
            # Subtracting the dictionaries' keys would go through every known folder each time.
            for inner in [inner for inner in below if inner not in self._folders]:
                kind = self._mounts.get(inner)
                self._folders[inner] = _Folder(
                    below[inner], kind in REPORT_EVERY_CHANGE if kind else known.is_watchable
                )
                waiting.append(inner)
            changed *= abs(time.time_ns() - changed) > _SETTLE_NS
            self._folders[path] = _Folder(
                known.states, known.is_watchable, watch, inode, changed or -1, tuple(below)
            )
            (self._unwatched.discard if watch else self._unwatched.add)(path)
            self._matches.pop(path, None)
            if matches:
                self._matches[path] = matches
            if len(self._folders) > _MOST_FOLDERS:
                raise Refusal(
                    f"To enforce {self._rules[0].rule}, over {_MOST_FOLDERS:,} folders would have to be searched. "
                    "Start the pattern from a smaller folder."
                )

    def _drop(self, top: str) -> None:
        waiting = [top]
        for path in waiting:
            if known := self._folders.pop(path, None):
                waiting += known.below
                self._matches.pop(path, None)
                self._unwatched.discard(path)
                if known.watch:
                    self._events.unwatch(known.watch, path, self._listener)

    def _list(self, folder: str, states: States) -> tuple[list[str], dict[str, States]]:
        try:
            entries = list(os.scandir(folder))
        except PermissionError:
            # What can be entered but not listed could hold anything.
            return [folder] if os.access(folder, os.X_OK) else [], {}
        except OSError:
            return [], {}
        matches, below, (leads_on, usual) = [], {}, self._steps(states)
        for entry in entries:
            reached, is_folder = usual, entry.is_dir(follow_symlinks=False)
            if leads_on.match(self._spelled(entry.name)):
                pairs = [
                    (rule, rule.glob.step(state, entry.name))
                    for rule, state in zip(self._rules, states, strict=True)
                ]
                reached = tuple(state for _, state in pairs)
                if any(
                    len(rule.glob.segments) in state and rule.covers(entry.path, is_folder)
                    for rule, state in pairs
                ):
                    matches.append(entry.path)
                    continue
            is_entered = is_folder or (self._follows_links and entry.is_symlink() and entry.is_dir())
            if (
                is_entered
                and any(reached)
                and entry.path not in _NEVER_ENTERED
                and not entry.path.endswith("/.git/objects")
            ):
                below[entry.path] = reached
        return matches, below
