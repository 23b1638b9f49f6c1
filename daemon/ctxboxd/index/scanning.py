"""Lists the files of a source on disk, less what git ignores and the rules deny. Call this from a thread."""

import math
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ctxboxd.git.ignore import IgnoredPaths, compile_patterns
from ctxboxd.git.repository import claimed_layout, find_checkout, read_layout
from ctxboxd.index.formats.base import BINARY
from ctxboxd.index.secrets import SECRETS, is_named_like_a_secret
from ctxboxd.index.sources import Permission, Source
from ctxboxd.index.writer import ScannedFile
from ctxboxd.support.caches import is_rebuildable
from ctxboxd.support.files import as_prefixes, is_within, outermost, stamp

_IGNORED = "ignored"
_EXCLUDED = "excluded"
# These are left out even if git tracks them. A committed node_modules is still other people's code.
_NEVER_INDEXED = frozenset((".git", ".hg", ".svn", "node_modules"))
# A source such as `.venv` is rebuildable as a whole, and was still asked for. In it, only these are left out too.
_CLUTTER = frozenset(("__pycache__", ".venv", ".DS_Store"))
# A change to one of these can change what is ignored anywhere below it.
_RULE_FILES = ("/.gitignore", "/.git")
# In a folder, files with these suffixes aren't even read, because they can be most of its bytes.
_BINARY_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in """png jpg jpeg gif webp ico bmp tiff psd mp3 mp4 mov wav ogg woff woff2 ttf otf eot zip gz tgz bz2 xz
    zst lz4 lzma 7z rar tar jar war whl class so dylib dll exe o a wasm pyc mo sqlite parquet onnx""".split()
)


def file_stamp(status: os.stat_result) -> str:
    """Returns a text that changes when the file does. The store keeps it."""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


class TooManyFiles(Exception):
    """A scan has stopped at its limit. The argument is the files that it had found."""


class Rescanned(NamedTuple):
    """The documents that a rescan has covered: those with these names, and all in these folders."""

    names: frozenset[str]
    # Each ends with a slash.
    folders: tuple[str, ...]

    def covers(self, name: str) -> bool:
        return name in self.names or name.startswith(self.folders)


def _identity(source: Source) -> object:
    """Returns a value that changes when a source's file does, or when another folder takes its folder's place."""
    found = stamp(source.location)
    return os.path.realpath(source.location), found and (found if source.kind == "file" else found[0])


class Scan:
    """One listing of a source: the files to index, the folders that hold them, and what was left out."""

    def __init__(
        self, source: Source, allowed: Permission, before_listing: Callable[[str], None], max_entries: float
    ) -> None:
        """`before_listing` is called with the real path of each folder. `max_entries` bounds files and folders each."""
        self.source = source
        self.allowed = allowed
        self._before_listing, self._max_entries = before_listing, max_entries
        self._identity = _identity(source)
        self._root = source.location
        self._real_root = os.path.realpath(source.location)
        self.files: list[ScannedFile] = []
        self.folders: set[str] = set()
        # The reason for each path that was left out.
        self.skipped: dict[str, str] = {}
        # For a folder that exists, git's rules.
        self._ignored: IgnoredPaths | None = None
        self._is_rebuildable = is_rebuildable(source.within or source.location)
        if source.kind == "file":
            self._add_file(source.name, self._root, self._real_root)
        elif os.path.isdir(self._root):
            checkout = find_checkout(self._root)
            git = claimed_layout(checkout) if checkout else None
            self._ignored = IgnoredPaths(self._root, git, allowed.home, allowed.git_env, ignores_rebuildable=False)
            self._walk(self._ignored, self._root)
        self._max_entries = math.inf

    def is_outdated(self) -> bool:
        """Whether the source must be listed again, for a reason that no event in its folders reports."""
        return _identity(self.source) != self._identity or bool(self._ignored and self._ignored.has_changed())

    def affected_among(self, real_paths: set[str]) -> set[str]:
        """Returns the changed paths that may matter to the source, spelt as its own."""
        inside = (path for path in real_paths if is_within(path, self._real_root))
        paths = {self._root + path[len(self._real_root) :] for path in inside}
        return {
            path
            for path in paths
            if (path in self.folders or os.path.dirname(path) in self.folders)
            and (self.skipped.get(path) not in (_IGNORED, _EXCLUDED) or path.endswith("/.gitignore"))
        }

    def rescan(self, paths: set[str]) -> Rescanned | None:
        """Looks at these paths and all below them again, and leaves only those in `files`.

        Returns None if that isn't enough, and the whole source must be listed again.
        """
        tops = outermost(os.path.dirname(path) if path.endswith(_RULE_FILES) else path for path in paths)
        if self._ignored is None or self._root in tops:
            return None
        folders = [path for path in tops if path in self.folders or os.path.isdir(path)]
        if prefixes := as_prefixes(folders):
            self.folders = {path for path in self.folders if not f"{path}/".startswith(prefixes)}
            self.skipped = {path: why for path, why in self.skipped.items() if not path.startswith(prefixes)}
            self._ignored.forget(folders)
        self.files = []
        for path in tops:
            self.skipped.pop(path, None)
            if self._exists(path):
                is_link = os.path.islink(path)
                if self._visit(self._ignored, path, os.path.isdir(path) and not is_link, is_link):
                    self._walk(self._ignored, path)
        names = frozenset(filter(_is_utf8, map(self._name_of, tops)))
        return Rescanned(names, tuple(f"{name}/" for name in map(self._name_of, folders) if name in names))

    def _exists(self, path: str) -> bool:
        """Where case is ignored, only a listing shows whether a name is still spelt like this."""
        folder, name = os.path.split(path)
        if not self.allowed.gate.policy.ignores_case:
            return os.path.lexists(path)
        with suppress(OSError):
            return name in os.listdir(folder)
        return False

    def _walk(self, ignored: IgnoredPaths, top: str) -> None:
        waiting = [top]
        for folder in waiting:
            if max(len(self.files), len(waiting)) > self._max_entries:
                raise TooManyFiles(self.files)
            self._before_listing(self.real_path_of(folder))
            self.folders.add(folder)
            try:
                entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            except OSError as error:
                self.skipped[folder] = error.strerror or "unreadable"
                continue
            if folder != self._root and _is_worktree(folder, entries):
                self.skipped[folder] = "another worktree"
                self.folders.remove(folder)
                continue
            for entry in entries:
                if self._visit(ignored, entry.path, entry.is_dir(follow_symlinks=False), entry.is_symlink()):
                    waiting.append(entry.path)

    def real_path_of(self, folder: str) -> str:
        return self._real_root + folder[len(self._root) :]

    def _relative(self, path: str) -> str:
        return path[len(self._root.rstrip("/")) + 1 :]

    def _name_of(self, path: str) -> str:
        prefix = "" if self.source.name == "." else f"{self.source.name.rstrip('/')}/"
        return prefix + self._relative(path)

    def _visit(self, ignored: IgnoredPaths, path: str, is_folder: bool, is_link: bool) -> bool:
        """Adds the path to `files` or to `skipped`, or returns True for a folder that is to be entered."""
        relative = self._relative(path)
        name = path.rpartition("/")[2]
        is_clutter = name in _CLUTTER if self._is_rebuildable else is_rebuildable(relative)
        if name in _NEVER_INDEXED or ignored.ignores(path, is_folder) or (is_clutter and not ignored.is_tracked(path)):
            self.skipped[path] = _IGNORED
        elif reason := _why_excluded(self.source, relative, is_folder):
            self.skipped[path] = reason
        elif is_folder:
            return True
        else:
            real = os.path.realpath(path) if is_link else f"{self._real_root}/{relative}"
            # The folder that was named counts too, since `.kube` is what makes its `config` a secret.
            named = relative if self.source.name == "." else f"{os.path.basename(self._root)}/{relative}"
            is_secret = is_named_like_a_secret(named) or (is_link and is_named_like_a_secret(real))
            self._add_file(self._name_of(path), path, real, is_secret)
        return False

    def _add_file(self, name: str, path: str, real: str, is_secret: bool = False) -> None:
        """Adds the file to `files`, or else the reason why it can't be indexed to `skipped`."""
        decision = self.allowed.gate.decide(path, real)
        try:
            status = os.stat(path)
        except OSError as error:
            self.skipped[path] = error.strerror or "unreadable"
            return
        if decision.effect != "allow":
            self.skipped[path] = f"denied by {decision.rule.text}" if decision.rule else "closed to scripts"
        elif is_secret:
            self.skipped[path] = SECRETS
        elif stat.S_ISDIR(status.st_mode):
            self.skipped[path] = "a link to a folder"
        elif not stat.S_ISREG(status.st_mode):
            self.skipped[path] = "not a regular file"
        elif self.source.kind == "folder" and name.lower().endswith(_BINARY_SUFFIXES):
            self.skipped[path] = BINARY
        elif status.st_size > self.allowed.max_file_bytes:
            self.skipped[path] = f"over limits.indexedFileBytes ({self.allowed.max_file_bytes:,})"
        else:
            self.files.append(ScannedFile(name, path, file_stamp(status), status.st_size))


def _is_worktree(folder: str, entries: list[os.DirEntry[str]]) -> bool:
    layout = read_layout(folder) if any(entry.name == ".git" for entry in entries) else None
    return bool(layout and layout.git_dir != layout.common_dir)


def _is_utf8(name: str) -> bool:
    return name.encode(errors="replace").decode() == name


def _why_excluded(source: Source, relative: str, is_folder: bool) -> str | None:
    is_included = is_folder or not source.include or compile_patterns(source.include).covers(relative)
    if not is_included or compile_patterns(source.exclude).covers(relative, is_folder):
        return _EXCLUDED
    return None if _is_utf8(relative) else "a name that is not UTF-8"
