"""Decides which paths git ignores, by reading the files that git reads. Call these from a thread."""

import os
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import NamedTuple

from ctxboxd.git import index_file
from ctxboxd.git.config import GitConfig
from ctxboxd.git.patterns import IgnorePatterns, fold_case
from ctxboxd.git.repository import GitLayout, claimed_layout, find_checkout
from ctxboxd.support.caches import is_rebuildable
from ctxboxd.support.errors import UNREADABLE, logging_failure
from ctxboxd.support.files import Stamp, as_prefixes, parents, read_small, stamp

_MAX_INDEX_BYTES = 1 << 28

# The ignore files that apply in a folder, outermost first, each with the folder that its patterns start from.
IgnoreFiles = tuple[tuple[str, IgnorePatterns], ...]


@lru_cache(256)
def compile_patterns(lines: tuple[str, ...], ignore_case: bool = False) -> IgnorePatterns:
    return IgnorePatterns(lines, ignore_case)


def innermost_verdict(files: IgnoreFiles, path: str, is_folder: bool) -> bool | None:
    """Returns the verdict of the innermost file that has a pattern for this very path, or None if none has."""
    for folder, patterns in reversed(files):
        relative = _below(folder, path)
        if not relative.isascii():
            relative = os.fsencode(relative).decode("latin-1")  # git matches bytes, not characters.
        if (verdict := patterns.verdict(relative, is_folder)) is not None:
            return verdict
    return None


def _below(folder: str, path: str) -> str:
    return path[len(folder.rstrip("/")) + 1 :]


def _read(path: str, limit: int = 1 << 22) -> bytes:
    with logging_failure(f"reading {path}", expected=UNREADABLE):
        return read_small(path, limit) or b""
    return b""


@lru_cache(8)
def _tracked_files(top: str, git_dir: str, _index_stamp: Stamp) -> frozenset[str]:
    names = index_file.tracked_paths(lambda name: _read(f"{git_dir}/{name}", _MAX_INDEX_BYTES))
    return frozenset(f"{top}/{os.fsdecode(name)}" for name in names)


@lru_cache(8)
def _folders_holding(files: frozenset[str]) -> frozenset[str]:
    folders = {path.rpartition("/")[0] for path in files}
    return frozenset(folders).union(*map(parents, folders))


@lru_cache(8)
def _case_folded(paths: frozenset[str]) -> frozenset[str]:
    return frozenset(map(fold_case, paths))


class _Checkout:
    """The top checkout, a submodule or a nested repository. Without `git`, it is a plain folder."""

    def __init__(self, top: str, git: GitLayout | None = None, ignore_case: bool = False) -> None:
        self.top = top
        self.git = git
        self.ignore_case = ignore_case
        # The stamp that git's index had when it was read.
        self.index_stamp: Stamp = None

    @cached_property
    def tracked(self) -> frozenset[str]:
        if self.git is None:
            return frozenset()
        self.index_stamp = stamp(f"{self.git.git_dir}/index")
        return _tracked_files(self.top, self.git.git_dir, self.index_stamp)

    def tracks(self, path: str) -> bool:
        """Whether the path is a tracked file or a submodule."""
        return self._is_among(path, self.tracked)

    def tracks_inside(self, folder: str) -> bool:
        return self._is_among(folder, _folders_holding(self.tracked))

    def _is_among(self, path: str, paths: frozenset[str]) -> bool:
        return fold_case(path) in _case_folded(paths) if self.ignore_case else path in paths


class _FolderRules(NamedTuple):
    checkout: _Checkout
    files: IgnoreFiles
    # The outermost ignored folder that this one is, or is inside.
    ignored_part: str | None = None


class IgnoredPaths:
    """Answers for any path below `root`. It reads each ignore file once.

    Inside a submodule or a nested repository, that repository's own rules apply. Where there is no repository,
    what a tool can rebuild counts as ignored too, unless `ignores_rebuildable` is false.
    """

    def __init__(
        self,
        root: str,
        git: GitLayout | None,
        home: str,
        env: Mapping[str, str],
        removed: dict[str, str] | None = None,
        ignores_rebuildable: bool = True,
    ) -> None:
        """`home` and `env` are the caller's. `removed` maps each deleted .gitignore to a copy of it."""
        self._root = root
        self._home = home
        self._env = env
        self._removed = removed or {}
        self._ignores_rebuildable = ignores_rebuildable and git is None
        # For `has_changed`: the stamps of the files that were read, and the answers of `is_tracked`.
        self._stamps: dict[str, Stamp] = {}
        self._tracked_answers: dict[_Checkout, dict[str, bool]] = {}
        self._top = (find_checkout(root) if git else None) or root
        self._folders = {self._top: self._enter_checkout(self._top, git)}
        if self._folder(root).ignored_part:
            # The user chose a folder that git ignores, so the patterns above it don't count.
            self._top = root
            self._folders = {root: self._enter_checkout(root, None)}

    @property
    def tracked(self) -> frozenset[str]:
        """The files that the top checkout tracks. git never ignores those, whatever the patterns say."""
        return self._folders[self._top].checkout.tracked

    def ignored_part(self, path: str, is_folder: bool = False) -> str | None:
        """Returns the outermost folder above the path that the patterns ignore, or else the path if they ignore it.

        It goes by the patterns alone, which spares reading git's index.
        """
        if path == self._top or not path.startswith(f"{self._top.rstrip('/')}/"):
            return None
        return self._ignored_part_in(self._folder(path.rpartition("/")[0] or "/"), path, is_folder)

    def ignores(self, path: str, is_folder: bool = False) -> bool:
        """Whether git leaves out a path below `root`: the patterns ignore it, and nothing of it is tracked."""
        return bool(self.ignored_part(path, is_folder)) and not self.is_tracked(path)

    def is_tracked(self, path: str) -> bool:
        """Whether git tracks a path below `root`, or anything inside it."""
        checkout = self._folder(os.path.dirname(path)).checkout
        answer = checkout.tracks(path) or checkout.tracks_inside(path)
        self._tracked_answers.setdefault(checkout, {})[path] = answer
        return answer

    def forget(self, folders: Iterable[str]) -> None:
        """Has the rules in these folders, which are below `root`, and in those below them read again."""
        prefixes = as_prefixes(folders)
        self._folders = {path: rules for path, rules in self._folders.items() if not f"{path}/".startswith(prefixes)}

    def has_changed(self) -> bool:
        """Whether an answer may be out of date, because of a file that a watcher of `root` doesn't see.

        Those are git's config and index, the exclude files, and the .gitignore files above `root`.
        """
        # Another thread may be adding to these dictionaries, so each is copied first.
        if any(stamp(path) != known for path, known in self._stamps.copy().items()):
            return True
        # Even `git status` rewrites the index, so only a different answer counts.
        for old, answers in self._tracked_answers.copy().items():
            if old.git and stamp(f"{old.git.git_dir}/index") != old.index_stamp:
                new = _Checkout(old.top, old.git, old.ignore_case)
                for path, answer in answers.copy().items():
                    if (new.tracks(path) or new.tracks_inside(path)) != answer:
                        return True
                old.tracked, old.index_stamp = new.tracked, new.index_stamp
        return False

    def _ignored_part_in(self, parent: _FolderRules, path: str, is_folder: bool) -> str | None:
        if parent.ignored_part:
            return parent.ignored_part
        verdict = innermost_verdict(parent.files, path, is_folder)
        if verdict is None and self._ignores_rebuildable:
            relative = _below(self._top, path)
            # A rebuildable parent that isn't ignored was kept by a `!` pattern.
            verdict = is_rebuildable(relative) and not is_rebuildable(os.path.dirname(relative))
        return path if verdict else None

    def _folder(self, path: str) -> _FolderRules:
        if path not in self._folders:
            unknown = list(takewhile(lambda folder: folder not in self._folders, (path, *parents(path))))
            for folder in reversed(unknown):
                self._folders[folder] = self._enter(self._folders[os.path.dirname(folder)], folder)
        return self._folders[path]

    def _enter(self, parent: _FolderRules, folder: str) -> _FolderRules:
        checkout = parent.checkout
        ignored_part = self._ignored_part_in(parent, folder, is_folder=True)
        if git := claimed_layout(folder):
            # git takes a folder whose files it already tracks for a plain one, even if that has a `.git`.
            is_nested = not ignored_part and not checkout.tracks_inside(folder)
            if is_nested or checkout.tracks(folder):
                return self._enter_checkout(folder, git)
        if ignored_part:
            return _FolderRules(checkout, (), ignored_part)
        return _FolderRules(checkout, parent.files + self._gitignore(checkout, folder))

    def _enter_checkout(self, top: str, git: GitLayout | None) -> _FolderRules:
        if git is None:
            checkout = _Checkout(top)
            return _FolderRules(checkout, self._gitignore(checkout, top))
        config = GitConfig(git.git_dir, git.common_dir, self._home, self._env)
        self._stamps |= config.stamps
        checkout = _Checkout(top, git, config.flag("core.ignorecase"))
        files: IgnoreFiles = ()
        global_excludes = config.path("core.excludesfile", f"{config.user_folder}/ignore")
        for name in filter(None, (global_excludes, f"{git.common_dir}/info/exclude")):
            path = os.path.join(top, name)
            self._stamps[path] = stamp(path)
            files += _load(path, top, checkout.ignore_case)
        return _FolderRules(checkout, files + self._gitignore(checkout, top))

    def _gitignore(self, checkout: _Checkout, folder: str) -> IgnoreFiles:
        path = f"{folder}/.gitignore"
        if len(folder) < len(self._root):
            self._stamps[path] = stamp(path)
        path = self._removed.get(path, path)
        # git doesn't follow a .gitignore that is a link.
        if not os.path.isfile(path) or os.path.islink(path):
            return ()
        return _load(path, folder, checkout.ignore_case)


def _load(file: str, folder: str, ignore_case: bool) -> IgnoreFiles:
    if file == os.devnull or not (content := _read(file).removeprefix(BOM_UTF8)):
        return ()
    return ((folder, compile_patterns(tuple(content.decode("latin-1").split("\n")), ignore_case)),)
