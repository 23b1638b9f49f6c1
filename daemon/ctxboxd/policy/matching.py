"""Finds the files and folders that path rules cover at this moment. Call this from a thread."""

import os
import threading
import time
from collections.abc import Iterable

from ctxboxd.policy.paths import PathRule
from ctxboxd.policy.tree import Tree
from ctxboxd.support.folder_events import FolderEvents
from ctxboxd.support.real_paths import real_path

_MOST_TREES, _MOST_FROM_ONE_FOLDER, _IDLE_SECONDS = 64, 6, 4 * 3600


class PathFinder:
    """Keeps a tree for each set of rules that has been asked about lately."""

    def __init__(self) -> None:
        self._trees: dict[tuple[PathRule, ...], Tree] = {}
        self._events, self._lock = FolderEvents(), threading.Lock()

    def find(self, rules: Iterable[PathRule], is_exact: bool = True) -> list[str]:
        """Returns real paths. A folder stands for all that is in it, and a link for its target.

        Unless `is_exact`, it doesn't look again where file events can't tell of a change.
        """
        found = []
        by_start: dict[str, list[PathRule]] = {}
        for rule in rules:
            if rule.glob.segments:
                by_start.setdefault(rule.glob.start, []).append(rule)
            elif rule.covers(rule.glob.start, bool(rule.exceptions) and os.path.isdir(rule.glob.start)):
                found.append(rule.glob.start)
        for group in map(tuple, by_start.values()):
            with (tree := self._tree_for(group)).lock:
                found += tree.matches(is_exact)
                if self._trees.get(group) is not tree:
                    tree.forget()
        return [real_path(path) for path in found if os.path.exists(path)]

    def forget_idle(self) -> None:
        with self._lock:
            self._evict(
                [
                    key
                    for key, tree in self._trees.items()
                    if time.monotonic() - tree.last_used > _IDLE_SECONDS
                ]
            )

    def _tree_for(self, rules: tuple[PathRule, ...]) -> Tree:
        with self._lock:
            if (tree := self._trees.get(rules)) is None:
                # One folder's earlier rules go by age. Among projects the smallest goes, as it is soon made again.
                alike = (key for key in self._trees if key[0].glob.start == rules[0].glob.start)
                self._evict(
                    sorted(alike, key=lambda key: self._trees[key].last_used)[:-_MOST_FROM_ONE_FOLDER]
                )
                self._evict(sorted(self._trees, key=lambda key: len(self._trees[key]))[:-_MOST_TREES])
                tree = self._trees[rules] = Tree(rules, self._events)
            return tree

    def _evict(self, keys: list[tuple[PathRule, ...]]) -> None:
        for key in keys:
            if (tree := self._trees[key]).lock.acquire(blocking=False):
                del self._trees[key]
                tree.forget()
                tree.lock.release()
