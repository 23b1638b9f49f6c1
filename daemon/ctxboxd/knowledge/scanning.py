"""Lists the files of a source on disk, honouring .gitignore and the rules. Call this from a thread."""

import os
import stat
from itertools import takewhile

from ctxboxd.config.gate import ReadGate
from ctxboxd.knowledge.formats.base import BINARY
from ctxboxd.knowledge.secrets import SECRETS, is_named_like_a_secret
from ctxboxd.knowledge.store import Source
from ctxboxd.knowledge.writer import File
from ctxboxd.project.git import find_checkout, read_layout
from ctxboxd.project.ignores import Ignores, ignore_spec, is_ignored, with_ignore_file
from ctxboxd.support.files import is_within, parents
from ctxboxd.support.mounts import reports_every_change

_NEVER = frozenset((".git", ".hg", ".svn", "node_modules", "__pycache__", ".venv", ".DS_Store"))
# In a folder these aren't even read, as they can be most of its bytes.
_BINARY = tuple(
    f".{suffix}"
    for suffix in """png jpg jpeg gif webp ico bmp tiff psd mp3 mp4 mov wav ogg woff woff2 ttf otf eot zip gz tgz bz2 xz
    zst lz4 lzma 7z rar tar jar war whl class so dylib dll exe o a wasm pyc mo sqlite parquet onnx""".split()
)


class Scan:
    """What one listing of a source found: the files to index, the folders to watch, and what was left out."""

    def __init__(self) -> None:
        self.files: list[File] = []
        self.folders: set[str] = set()
        # If the source is a single file or is absent, this holds the paths to look out for.
        self.only: set[str] | None = None
        # Whether file events tell of every change to it.
        self.is_watchable = True
        # The reason for each path that was left out.
        self.skipped: dict[str, str] = {}

    def is_affected_by(self, path: str) -> bool:
        if self.skipped.get(path) in ("ignored", "excluded") and not path.endswith("/.gitignore"):
            return False
        inside = os.path.dirname(path) in self.folders if self.only is None else path in self.only
        return inside or path in self.folders


def file_stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _inherited(root: str) -> Ignores:
    """A folder that git ignores was asked for by name, so the patterns above it don't count."""
    if (checkout := find_checkout(root)) is None:
        return ()
    ignores = with_ignore_file((), checkout, ".git/info/exclude")
    for folder in reversed([folder for folder in parents(root) if is_within(folder, checkout)]):
        ignores = with_ignore_file(ignores, folder)
    return () if root != checkout and is_ignored(ignores, root, True) else ignores


def _watch_for(found: Scan, paths: list[str]) -> None:
    """Another branch may lack the folders above them too, so the nearest that exists is watched."""
    found.only = {step for path in paths for step in (path, *takewhile(_is_absent, parents(path)))}
    found.folders = {next(filter(os.path.isdir, parents(path)), "/") for path in paths}


def _is_absent(folder: str) -> bool:
    return not os.path.isdir(folder)


def _is_worktree(folder: str, entries: list[os.DirEntry[str]]) -> bool:
    layout = read_layout(folder) if any(entry.name == ".git" for entry in entries) else None
    return bool(layout and layout.git_dir != layout.common_dir)


def scan(source: Source, gate: ReadGate, most_bytes: int) -> Scan:
    found, root = Scan(), source.location
    found.is_watchable = reports_every_change(root)
    if source.kind == "file":
        _watch_for(found, [root, os.path.realpath(root)])
        _consider(found, source.name, root, os.path.realpath(root), gate, most_bytes)
        return found
    if not os.path.isdir(root):
        _watch_for(found, [root])
        return found
    prefix, real_root = "" if source.name == "." else f"{source.name.rstrip('/')}/", os.path.realpath(root)
    waiting = [(root, _inherited(root))]
    for folder, inherited in waiting:
        entries = _entries(found, folder)
        if folder != root and _is_worktree(folder, entries):
            found.skipped[folder] = "another worktree"
            continue
        found.folders.add(folder)
        has_own = any(entry.name == ".gitignore" for entry in entries)
        ignores = with_ignore_file(inherited, folder) if has_own else inherited
        for entry in entries:
            relative, is_folder = entry.path[len(root.rstrip("/")) + 1 :], entry.is_dir(follow_symlinks=False)
            real = os.path.realpath(entry.path) if entry.is_symlink() else f"{real_root}/{relative}"
            if entry.name in _NEVER or is_ignored(ignores, entry.path, is_folder):
                found.skipped[entry.path] = "ignored"
            elif reason := _why_left_out(source, relative, is_folder):
                found.skipped[entry.path] = reason
            elif is_folder:
                waiting.append((entry.path, ignores))
            else:
                # The folder that was named counts too, since `.kube` is what makes its `config` a secret.
                named = f"{os.path.basename(root)}/{relative}" if source.name != "." else relative
                is_secret = is_named_like_a_secret(named) or (
                    entry.is_symlink() and is_named_like_a_secret(real)
                )
                _consider(found, prefix + relative, entry.path, real, gate, most_bytes, is_secret)
    return found


def _why_left_out(source: Source, relative: str, is_folder: bool) -> str | None:
    is_included = is_folder or not source.include or ignore_spec(source.include).match_file(relative)
    if not is_included or ignore_spec(source.exclude).match_file(f"{relative}/" if is_folder else relative):
        return "excluded"
    if relative.encode(errors="replace").decode() != relative:
        return "a name that is not UTF-8"
    return None


def _entries(found: Scan, folder: str) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        found.skipped[folder] = error.strerror or "unreadable"
        return []


def _consider(
    found: Scan, name: str, path: str, real: str, gate: ReadGate, most_bytes: int, is_secret: bool = False
) -> None:
    decision = gate.decide(path, real)
    try:
        status = os.stat(path)
    except OSError as error:
        found.skipped[path] = error.strerror or "unreadable"
        return
    if decision.effect != "allow":
        found.skipped[path] = f"denied by {decision.rule.text}" if decision.rule else "closed to scripts"
    elif is_secret:
        found.skipped[path] = SECRETS
    elif not stat.S_ISREG(status.st_mode):
        found.skipped[path] = "a link to a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
    elif found.only is None and name.lower().endswith(_BINARY):
        found.skipped[path] = BINARY
    elif status.st_size > most_bytes:
        found.skipped[path] = f"over limits.indexedFileBytes ({most_bytes:,})"
    else:
        found.files.append(File(name, path, file_stamp(status), status.st_size))
