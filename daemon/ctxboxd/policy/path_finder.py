"""Finds the files and folders that path rules cover at this moment, so that a sandbox can hide them.

Walking a large project on every call would be slow, so the result of a walk is kept and updated from inotify
events. A folder that can't be watched is checked again on each call. All of this blocks: call it from a thread.
"""

import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ctxbox.system import SYSTEM
from ctxboxd.policy.paths import PathRule
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import real_path
from ctxboxd.support.mounts import WATCHABLE_FILE_SYSTEMS, file_system_at, mount_table
from ctxboxd.support.safe_path import NOT_THERE
from ctxboxd.support.survey import is_settled

if TYPE_CHECKING:
    from inotify_simple import INotify

_MAX_TREES, _MAX_TREES_PER_FOLDER = 64, 6
_IDLE_SECONDS = 4 * 3600
_MAX_FOLDERS = 2_000_000

# For each rule of a tree, the states of its `Glob`.
_States = tuple[frozenset[int], ...]
# It is called with a folder, a name in it (or "" for the folder itself), and whether that name is a folder.
_Listener = Callable[[str, str, bool], None]


class PathFinder:
    """Finds what rules cover, and keeps a `_Tree` for each set of rules that was asked about lately."""

    def __init__(self) -> None:
        self._trees: dict[tuple[PathRule, ...], _Tree] = {}
        self._events = _FolderEvents()
        self._lock = threading.Lock()

    def find(self, rules: Iterable[PathRule], recheck_unwatched: bool = True) -> list[str]:
        """Returns the real paths that the rules cover. A folder stands for all that is in it.

        Without `recheck_unwatched`, the folders that can't be watched are assumed not to have changed.
        """
        found = []
        by_start: dict[str, list[PathRule]] = {}
        for rule in rules:
            if rule.glob.segments:
                by_start.setdefault(rule.glob.start, []).append(rule)
            elif rule.covers(rule.glob.start, bool(rule.exceptions) and os.path.isdir(rule.glob.start)):
                found.append(rule.glob.start)
        for group in map(tuple, by_start.values()):
            tree = self._tree_for(group)
            with tree.lock:
                found += tree.matches(recheck_unwatched)
                if self._trees.get(group) is not tree:  # Another thread evicted it before we had its lock.
                    tree.forget()
        return [real_path(path) for path in found if os.path.exists(path)]

    def forget_idle(self) -> None:
        with self._lock:
            cutoff = time.monotonic() - _IDLE_SECONDS
            self._evict([key for key, tree in self._trees.items() if tree.last_used < cutoff])

    def _tree_for(self, rules: tuple[PathRule, ...]) -> "_Tree":
        with self._lock:
            if rules not in self._trees:
                self._make_room(rules[0].glob.start)
                self._trees[rules] = _Tree(rules, self._events)
            return self._trees[rules]

    def _make_room(self, start: str) -> None:
        """Evicts the oldest trees that start from this folder, then the smallest, which are the quickest to rebuild."""
        same_start = [key for key in self._trees if key[0].glob.start == start]
        self._evict(sorted(same_start, key=lambda key: self._trees[key].last_used)[:-_MAX_TREES_PER_FOLDER])
        self._evict(sorted(self._trees, key=lambda key: len(self._trees[key]))[:-_MAX_TREES])

    def _evict(self, keys: list[tuple[PathRule, ...]]) -> None:
        """Drops these trees, except any that is in use."""
        for key in keys:
            if (tree := self._trees[key]).lock.acquire(blocking=False):
                del self._trees[key]
                tree.forget()
                tree.lock.release()


class _Folder(NamedTuple):
    """What a tree knows of one folder, as of its last listing."""

    states: _States
    is_watchable: bool
    # The inotify watch descriptor, or 0.
    watch: int = 0
    inode: int = 0
    # None if the folder changed so shortly before the listing that its ctime proves nothing.
    ctime_ns: int | None = None
    subfolders: tuple[str, ...] = ()


class _Tree:
    """The paths that some rules cover, kept up to date. All the rules start from the same folder."""

    def __init__(self, rules: tuple[PathRule, ...], events: "_FolderEvents") -> None:
        self.lock = threading.Lock()
        self.last_used = time.monotonic()
        self._rules = rules
        self._events = events
        self._top = rules[0].glob.start
        self._comparable = rules[0].glob.comparable
        # Without `**` the depth is bounded, so a link can't lead the walk in a circle.
        self._follows_links = not any("**" in rule.glob.segments for rule in rules)
        self._folders: dict[str, _Folder] = {}
        self._matches: dict[str, list[str]] = {}
        self._unwatched: set[str] = set()
        # The folders that events have named since the last call.
        self._dirty: set[str] = set()
        self._overflows = events.overflows
        self._mounts: dict[str, str] = {}
        # Each watch holds the listener, so one bound method is shared to save memory.
        self._listener = self._on_event
        self._transitions = lru_cache(256)(self._transitions_uncached)

    def __len__(self) -> int:
        return len(self._folders)

    def matches(self, recheck_unwatched: bool) -> list[str]:
        """Lists again the folders that may have changed, and returns every match. The caller holds `lock`."""
        self.last_used = time.monotonic()
        mounts = {} if self._follows_links else mount_table()
        if mounts is not self._mounts and self._relevant(mounts) != self._relevant(self._mounts):
            self.forget()
        self._mounts = mounts
        self._events.catch_up()
        with self._events.lock:
            dirty, self._dirty = self._dirty, set()
            overflows = self._events.overflows
        if not self._folders:
            states = tuple(rule.glob.initial_states() for rule in self._rules)
            is_watchable = file_system_at(real_path(self._top), mounts) in WATCHABLE_FILE_SYSTEMS
            self._folders[self._top] = _Folder(states, is_watchable)

        # The top is always checked, because no event reports that a folder above it was replaced.
        to_check = [self._top]
        if overflows != self._overflows:
            to_check = list(self._folders)
        elif recheck_unwatched:
            to_check += self._unwatched
        try:
            dirty.update(filter(self._may_have_changed, to_check))
            self._refresh(sorted(dirty, reverse=True))
        except BaseException:
            self.forget()
            raise
        self._overflows = overflows
        return [path for found in self._matches.values() for path in found]

    def forget(self) -> None:
        self._drop(self._top)

    def _relevant(self, mounts: dict[str, str]) -> list[tuple[str, str]]:
        """Returns the mounts that lie above or below the top."""
        top = real_path(self._top).rstrip("/") + "/"
        return [(path, kind) for path, kind in mounts.items() if path.startswith(top) or top.startswith(path)]

    def _on_event(self, folder: str, name: str, is_folder: bool) -> None:
        if not name:
            self._dirty |= {folder, os.path.dirname(folder)}
        elif is_folder:
            self._dirty |= {folder, os.path.join(folder, name)}
        elif known := self._folders.get(folder):
            significant, _ = self._transitions(known.states)
            if significant.match(self._comparable(name)):
                self._dirty.add(folder)
        else:
            self._dirty.add(folder)

    def _transitions_uncached(self, states: _States) -> tuple[re.Pattern[str], _States]:
        """Returns a pattern for the names that could advance or complete a rule, and the states after any other."""
        pairs = list(zip(self._rules, states, strict=True))
        default_states = tuple(rule.glob.step(state, None) for rule, state in pairs)
        if self._completed(default_states):
            return re.compile(""), default_states
        patterns = {pattern for rule, state in pairs for pattern in rule.glob.next_patterns(state)}
        return re.compile("|".join(patterns) or "(?!)"), default_states

    def _completed(self, states: _States) -> list[PathRule]:
        """Returns the rules whose whole pattern has matched."""
        return [rule for rule, state in zip(self._rules, states, strict=True) if len(rule.glob.segments) in state]

    def _may_have_changed(self, path: str) -> bool:
        known = self._folders[path]
        try:
            status = os.stat(path)
        except OSError:
            return True
        if status.st_ino != known.inode:
            return True
        events_suffice = known.watch and path == self._top and self._overflows == self._events.overflows
        return not events_suffice and status.st_ctime_ns != known.ctime_ns

    def _refresh(self, stack: list[str]) -> None:
        """Lists these folders, and any new ones below them. A folder must come after its subfolders in `stack`."""
        while stack:
            path = stack.pop()
            if path in self._folders:
                stack += self._refresh_folder(path)
            if len(self._folders) > _MAX_FOLDERS:
                raise Refusal(
                    f"To enforce {self._rules[0].rule}, over {_MAX_FOLDERS:,} folders would have to be searched. "
                    "Start the pattern from a smaller folder."
                )

    def _refresh_folder(self, path: str) -> list[str]:
        """Watches and lists one folder, and returns the subfolders that are new to the tree."""
        known = self._folders[path]
        # Watching comes before listing, so that no change falls between them.
        watch = self._events.watch(path, self._listener) if known.is_watchable else 0
        if known.watch:
            self._events.unwatch(known.watch, path, self._listener)
        inode, ctime_ns = _inode_and_settled_ctime(path)
        matches, subfolders = self._list(path, known.states)

        was_replaced = (inode, watch) != (known.inode, known.watch)
        for subfolder in known.subfolders:
            if was_replaced or subfolder not in subfolders:
                self._drop(subfolder)
        # Subtracting the dictionaries' keys would go through every known folder each time.
        added = [subfolder for subfolder in subfolders if subfolder not in self._folders]
        for subfolder in added:
            file_system = self._mounts.get(subfolder)
            is_watchable = file_system in WATCHABLE_FILE_SYSTEMS if file_system else known.is_watchable
            self._folders[subfolder] = _Folder(subfolders[subfolder], is_watchable)

        self._folders[path] = _Folder(known.states, known.is_watchable, watch, inode, ctime_ns, (*subfolders,))
        if watch:
            self._unwatched.discard(path)
        else:
            self._unwatched.add(path)
        self._matches.pop(path, None)
        if matches:
            self._matches[path] = matches
        return added

    def _drop(self, top: str) -> None:
        """Forgets a folder and all below it."""
        queue = [top]
        for path in queue:
            if known := self._folders.pop(path, None):
                queue += known.subfolders
                self._matches.pop(path, None)
                self._unwatched.discard(path)
                if known.watch:
                    self._events.unwatch(known.watch, path, self._listener)

    def _list(self, folder: str, states: _States) -> tuple[list[str], dict[str, _States]]:
        """Returns a folder's entries that the rules cover, and the subfolders that may hold more."""
        try:
            entries = list(os.scandir(folder))
        except PermissionError:
            # A folder that can be entered but not listed could hold anything, so it counts as covered.
            return ([folder] if os.access(folder, os.X_OK) else []), {}
        except OSError as error:
            # A script can make a path that is too long, and must not be able to stop all later runs with that.
            if error.errno in (*NOT_THERE, errno.ENAMETOOLONG):
                return [], {}
            raise Refusal(
                f"{self._rules[0].rule} can't be enforced, because {folder} can't be listed ({error.strerror}). "
                "Try again, or start the pattern from a smaller folder."
            ) from None
        matches = []
        subfolders = {}
        significant, default_states = self._transitions(states)
        for entry in entries:
            reached = default_states
            is_folder = entry.is_dir(follow_symlinks=False)
            if significant.match(self._comparable(entry.name)):
                pairs = zip(self._rules, states, strict=True)
                reached = tuple(rule.glob.step(state, entry.name) for rule, state in pairs)
                if any(rule.covers(entry.path, is_folder) for rule in self._completed(reached)):
                    matches.append(entry.path)
                    continue
            can_enter = is_folder or (self._follows_links and entry.is_symlink() and os.path.isdir(entry.path))
            if can_enter and any(reached) and not _is_never_entered(entry.path):
                subfolders[entry.path] = reached
        return matches, subfolders


def _is_never_entered(path: str) -> bool:
    return path in ("/proc", "/sys", "/dev") or path.endswith("/.git/objects")


def _inode_and_settled_ctime(path: str) -> tuple[int, int | None]:
    try:
        status = os.stat(path)
    except OSError:  # The listing that follows fails too, and deals with the cause.
        return 0, None
    return status.st_ino, status.st_ctime_ns if is_settled(status) else None


# From <sys/inotify.h>. The library that names these is imported only when a folder is first watched.
_IN_MOVE, _IN_CREATE, _IN_DELETE, _IN_DELETE_SELF, _IN_MOVE_SELF = 0xC0, 0x100, 0x200, 0x400, 0x800
_IN_ONLYDIR, _IN_DONT_FOLLOW = 0x0100_0000, 0x0200_0000
_IN_Q_OVERFLOW, _IN_IGNORED, _IN_ISDIR = 0x4000, 0x8000, 0x4000_0000
_WATCH_MASK = _IN_MOVE | _IN_CREATE | _IN_DELETE | _IN_DELETE_SELF | _IN_MOVE_SELF | _IN_ONLYDIR | _IN_DONT_FOLLOW


class _FolderEvents:
    """Reports the names that appear in folders or leave them. All listeners share one inotify queue.

    The kernel queues an event before the syscall that caused it returns, so an empty queue means that every change
    is known. watchfiles can't promise that, because it gathers events in a thread of its own.
    """

    def __init__(self) -> None:
        # Listeners are called with this held.
        self.lock = threading.Lock()
        # How many times the queue has overflowed and lost events.
        self.overflows = 0
        self._queue: INotify | None = None
        self._max_watches: int | None = None
        self._listeners: dict[int, tuple[tuple[_Listener, str], ...]] = {}

    def _open(self) -> int:
        """Opens the queue, and returns how many watches to use. Half are left for the user's other programs."""
        if SYSTEM.has_proc:
            from inotify_simple import INotify

            with logging_failure("starting inotify"), suppress(ValueError):
                self._queue = INotify(nonblocking=True)
                with open("/proc/sys/fs/inotify/max_user_watches") as limit:
                    return int(limit.read()) // 2
        return 0

    def watch(self, folder: str, listener: _Listener) -> int:
        """Returns the watch descriptor, or 0 if the folder can't be watched."""
        with self.lock:
            if self._max_watches is None:
                self._max_watches = self._open()
            if self._queue is None or len(self._listeners) >= self._max_watches:
                return 0
            try:
                watch: int = self._queue.add_watch(folder, _WATCH_MASK)
            except OSError:  # Whatever the cause, the caller then checks the folder on each call.
                return 0
            self._listeners[watch] = (*self._listeners.get(watch, ()), (listener, folder))
            return watch

    def unwatch(self, watch: int, folder: str, listener: _Listener) -> None:
        with self.lock:
            others = list(self._listeners.pop(watch, ()))
            if (listener, folder) in others:
                others.remove((listener, folder))
            if others:
                self._listeners[watch] = tuple(others)
            elif self._queue:
                # EINVAL means that the watch has already ended with its folder.
                with logging_failure(f"removing the watch on {folder}", errnos=(errno.EINVAL,)):
                    self._queue.rm_watch(watch)

    def catch_up(self) -> None:
        """Passes every queued event to its listeners."""
        with self.lock:
            if not self._queue:
                return
            for event in self._queue.read(timeout=0):
                if event.mask & _IN_Q_OVERFLOW:
                    self.overflows += 1
                for listener, folder in self._listeners.get(event.wd, ()):
                    listener(folder, event.name, bool(event.mask & _IN_ISDIR))
                if event.mask & _IN_IGNORED:
                    self._listeners.pop(event.wd, None)
