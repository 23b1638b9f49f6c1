"""Lists the files of a source on disk, honouring .gitignore and the rules. Call this from a thread."""

import os
import stat
from itertools import takewhile

from ctxboxd.config.gate import ReadGate
from ctxboxd.git.ignore import Ignores, ignore_spec, is_ignored, with_ignore_file
from ctxboxd.git.layout import find_checkout, read_layout
from ctxboxd.index.formats.base import BINARY
from ctxboxd.index.secrets import SECRETS, is_named_like_a_secret
from ctxboxd.index.store import Source
from ctxboxd.index.writer import File
from ctxboxd.support.files import is_within, parents
from ctxboxd.support.mounts import reports_every_change

_NEVER = frozenset((".git", ".hg", ".svn", "node_modules", "__pycache__", ".venv", ".DS_Store"))
# In a folder these aren't even read, as they can be most of its bytes.
_BINARY = tuple(
    f".{suffix}"
    for suffix in """png jpg jpeg gif webp ico bmp tiff psd mp3 mp4 mov wav ogg woff woff2 ttf otf eot zip gz tgz bz2 xz
    zst lz4 lzma 7z rar tar jar war whl class so dylib dll exe o a wasm pyc mo sqlite parquet onnx""".split()
)


def file_stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


class Scan:
    """One listing of a source: the files to index, the folders to watch, and what was left out."""

    def __init__(self, source: Source, gate: ReadGate, most_bytes: int) -> None:
        self.source, self.gate, self._most_bytes = source, gate, most_bytes
        self._root, self._real_root = source.location, os.path.realpath(source.location)
        self.files: list[File] = []
        # Each folder, with the patterns that git ignores in it.
        self.folders: dict[str, Ignores] = {}
        # If the source is a single file or is absent, this holds the paths to look out for.
        self.only: set[str] | None = None
        # Whether file events tell of every change to it.
        self.is_watchable = reports_every_change(self._root)
        # The reason for each path that was left out.
        self.skipped: dict[str, str] = {}
        if source.kind == "file":
            self._watch_for(self._root, self._real_root)
            self._consider(source.name, self._root, self._real_root)
        elif os.path.isdir(self._root):
            self._walk()
        else:
            self._watch_for(self._root)

    def is_affected_by(self, path: str) -> bool:
        if self.skipped.get(path) in ("ignored", "excluded") and not path.endswith("/.gitignore"):
            return False
        inside = os.path.dirname(path) in self.folders if self.only is None else path in self.only
        return inside or path in self.folders

    def look_again_at(self, paths: set[str]) -> list[str] | None:
        """Leaves only these in `files`, and gives their names. None means that the source must be listed anew."""
        if self.only is not None or any(
            path in self.folders or path.endswith(("/.gitignore", "/.git")) for path in paths
        ):
            return None
        self.files = []
        for path in paths:
            self.skipped.pop(path, None)
            is_link, ignores = os.path.islink(path), self.folders.get(os.path.dirname(path), ())
            if os.path.lexists(path) and self._take(
                path, os.path.isdir(path) and not is_link, is_link, ignores
            ):
                return None
        return [name for name in map(self._name_of, paths) if _is_utf8(name)]

    def _watch_for(self, *paths: str) -> None:
        """Another branch may lack the folders above them too, so the nearest that exists is watched."""
        self.only = {step for path in paths for step in (path, *takewhile(_is_absent, parents(path)))}
        self.folders = {next(filter(os.path.isdir, parents(path)), "/"): () for path in paths}

    def _walk(self) -> None:
        waiting = [(self._root, _inherited(self._root))]
        for folder, inherited in waiting:
            try:
                entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            except OSError as error:
                self.skipped[folder], entries = error.strerror or "unreadable", []
            if folder != self._root and _is_worktree(folder, entries):
                self.skipped[folder] = "another worktree"
                continue
            has_own = any(entry.name == ".gitignore" for entry in entries)
            ignores = self.folders[folder] = with_ignore_file(inherited, folder) if has_own else inherited
            for entry in entries:
                if self._take(entry.path, entry.is_dir(follow_symlinks=False), entry.is_symlink(), ignores):
                    waiting.append((entry.path, ignores))

    def _relative(self, path: str) -> str:
        return path[len(self._root.rstrip("/")) + 1 :]

    def _name_of(self, path: str) -> str:
        return ("" if self.source.name == "." else f"{self.source.name.rstrip('/')}/") + self._relative(path)

    def _take(self, path: str, is_folder: bool, is_link: bool, ignores: Ignores) -> bool:
        """Gives True for a folder that is to be entered."""
        relative = self._relative(path)
        if path.rpartition("/")[2] in _NEVER or is_ignored(ignores, path, is_folder):
            self.skipped[path] = "ignored"
        elif reason := _why_left_out(self.source, relative, is_folder):
            self.skipped[path] = reason
        elif is_folder:
            return True
        else:
            real = os.path.realpath(path) if is_link else f"{self._real_root}/{relative}"
            # The folder that was named counts too, since `.kube` is what makes its `config` a secret.
            named = relative if self.source.name == "." else f"{os.path.basename(self._root)}/{relative}"
            is_secret = is_named_like_a_secret(named) or (is_link and is_named_like_a_secret(real))
            self._consider(self._name_of(path), path, real, is_secret)
        return False

    def _consider(self, name: str, path: str, real: str, is_secret: bool = False) -> None:
        decision = self.gate.decide(path, real)
        try:
            status = os.stat(path)
        except OSError as error:
            self.skipped[path] = error.strerror or "unreadable"
            return
        if decision.effect != "allow":
            self.skipped[path] = f"denied by {decision.rule.text}" if decision.rule else "closed to scripts"
        elif is_secret:
            self.skipped[path] = SECRETS
        elif not stat.S_ISREG(status.st_mode):
            self.skipped[path] = (
                "a link to a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            )
        elif self.only is None and name.lower().endswith(_BINARY):
            self.skipped[path] = BINARY
        elif status.st_size > self._most_bytes:
            self.skipped[path] = f"over limits.indexedFileBytes ({self._most_bytes:,})"
        else:
            self.files.append(File(name, path, file_stamp(status), status.st_size))


def _inherited(root: str) -> Ignores:
    """A folder that git ignores was asked for by name, so the patterns above it don't count."""
    if (checkout := find_checkout(root)) is None:
        return ()
    ignores = with_ignore_file((), checkout, ".git/info/exclude")
    for folder in reversed([folder for folder in parents(root) if is_within(folder, checkout)]):
        ignores = with_ignore_file(ignores, folder)
    return () if root != checkout and is_ignored(ignores, root, True) else ignores


def _is_absent(folder: str) -> bool:
    return not os.path.isdir(folder)


def _is_worktree(folder: str, entries: list[os.DirEntry[str]]) -> bool:
    layout = read_layout(folder) if any(entry.name == ".git" for entry in entries) else None
    return bool(layout and layout.git_dir != layout.common_dir)


def _is_utf8(name: str) -> bool:
    return name.encode(errors="replace").decode() == name


def _why_left_out(source: Source, relative: str, is_folder: bool) -> str | None:
    is_included = is_folder or not source.include or ignore_spec(source.include).match_file(relative)
    if not is_included or ignore_spec(source.exclude).match_file(f"{relative}/" if is_folder else relative):
        return "excluded"
    return None if _is_utf8(relative) else "a name that is not UTF-8"
