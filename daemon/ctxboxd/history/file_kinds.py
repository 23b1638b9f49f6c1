"""Decides what kind of file a path in a checkout is, which says how hard the history tries to keep it."""

import os
from collections.abc import Collection
from functools import cached_property
from typing import Literal

from ctxboxd.git.ignore import IgnoredPaths
from ctxboxd.git.repository import claimed_layout, find_checkout
from ctxboxd.history.backups import BUILD_OUTPUT, IRREPLACEABLE, KNOWN_TO_GIT, REBUILDABLE
from ctxboxd.project import Caller
from ctxboxd.support.caches import is_cache, is_rebuildable, looks_like_build_output
from ctxboxd.support.files import is_within

# "project" is what git tracks or would offer to, and "git" is a repository's own files. Any other file is "precious",
# unless it is known to be "rebuildable".
FileKind = Literal["project", "precious", "rebuildable", "git"]
# A folder that holds one of these is a cache or a virtual environment.
_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg")
# A folder called `target` beside one of these is a build's.
_BUILD_FILES = ("Cargo.toml", "pom.xml", "build.sbt", "project.clj")


class FileKinds:
    """Answers for one moment, as it remembers what it has read. Call it from a thread."""

    def __init__(
        self, root: str, caller: Caller, deleted: Collection[str] = (), old_ignore_files: dict[str, str] | None = None
    ) -> None:
        """To judge a step by the tree before it, give the paths that it deleted, and copies of its .gitignore files."""
        self._root, self._caller, self._deleted, self._old_ignore_files = root, caller, deleted, old_ignore_files
        self._rebuildable_tops: dict[str, str | None] = {root: None}
        # Whether git ignores such a folder and tracks nothing in it. It then needn't be asked about each file there.
        self._is_ignored_whole: dict[str, bool] = {}

    def kind(self, path: str, is_folder: bool = False) -> FileKind:
        if self._is_gits(path):
            return "git"
        if self._is_rebuilt(path, is_folder):
            return "rebuildable"
        return "precious" if self._ignored.ignores(path, is_folder) else "project"

    def rank(self, path: str) -> int:
        """Returns how much a copy of the file is worth. When space runs out, the lowest gives way first."""
        kind = self.kind(path)
        if kind == "precious":
            return BUILD_OUTPUT if looks_like_build_output(path.removeprefix(self._root)) else IRREPLACEABLE
        if kind == "rebuildable":
            return REBUILDABLE
        return KNOWN_TO_GIT if kind == "git" or self._ignored.is_tracked(path) else IRREPLACEABLE

    def is_rebuildable(self, path: str, is_folder: bool) -> bool:
        return not self._is_gits(path) and self._is_rebuilt(path, is_folder)

    def _is_rebuilt(self, path: str, is_folder: bool) -> bool:
        if not (top := self.rebuildable_top(path, is_folder)):
            return False
        # Reading git's index is slow in a large repository, so a cache is no reason to.
        if self._is_ignored_whole.get(top) or is_cache(path.removeprefix(self._root)):
            return True
        if top != path and top not in self._is_ignored_whole:
            self._is_ignored_whole[top] = self._ignored.ignores(top, is_folder=True)
        return not self._ignored.is_tracked(path)

    def rebuildable_top(self, path: str, is_folder: bool) -> str | None:
        """Returns the outermost folder, or else the file, whose name or marker says that a tool made the path."""
        if path in self._rebuildable_tops:
            return self._rebuildable_tops[path]
        top = None
        if is_within(path, self._root):
            top = self.rebuildable_top(path.rpartition("/")[0] or "/", is_folder=True)
            if not top and self._is_a_tools(path, is_folder):
                top = path
        if is_folder:
            self._rebuildable_tops[path] = top
        return top

    def _is_gits(self, path: str) -> bool:
        # The only paths outside a checkout that its history covers are in its repository's folder.
        return not is_within(path, self._root) or "/.git/" in f"{path.removeprefix(self._root)}/"

    def _is_a_tools(self, path: str, is_folder: bool) -> bool:
        parent, _, name = path.rpartition("/")
        if is_folder and any(self._exists(f"{path}/{marker}") for marker in _MARKERS):
            return True
        # People use these two names for their own folders too.
        if name == "target" and any(self._exists(f"{parent}/{file}") for file in _BUILD_FILES):
            return is_folder
        if name in ("target", ".cache"):
            return is_folder and self._ignored.ignored_part(path, is_folder=True) == path
        return is_rebuildable(f"target/{name}" if parent.endswith("/target") and parent != self._root else name)

    def _exists(self, path: str) -> bool:
        return path in self._deleted or os.access(path, os.F_OK, follow_symlinks=False)

    @cached_property
    def _ignored(self) -> IgnoredPaths:
        caller, checkout = self._caller, find_checkout(self._root)
        git = claimed_layout(checkout) if checkout and not is_within(caller.home, checkout) else None
        return IgnoredPaths(self._root, git, caller.home, caller.env, self._old_ignore_files)
