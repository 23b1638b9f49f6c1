"""Works out who is calling, in which workspace of which project, and in which directory. Call this from a thread."""

import ctypes
import hashlib
import os
import pwd
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.settings import editor_pid
from ctxboxd.git.repository import GitLayout, find_checkout, read_layout
from ctxboxd.support.errors import UNREADABLE, Refusal, logging_failure
from ctxboxd.support.files import is_within, real_path


class Caller(Struct, kw_only=True):
    """A client's directory and environment. Every request brings its own, and the daemon's never reach a job."""

    cwd: str
    env: dict[str, str] = {}
    # The folders that an MCP client has open.
    roots: list[str] = []
    # The pid of the process that started the client: it ties an editor's hooks to its MCP server.
    parent: int = 0
    # Whether replies should suggest calls of tools, or commands to type.
    reader: Literal["tool", "command"] = "tool"

    def __post_init__(self) -> None:
        if not self.cwd.startswith("/") or "\0" in self.cwd:
            raise ValueError("`cwd` must be an absolute path")
        if "\0" in "".join([*self.env, *self.env.values(), *self.roots]):
            raise ValueError("`env` and `roots` can't hold a NUL character")

    @property
    def home(self) -> str:
        home = self.env.get("HOME", "")
        if not home.startswith("/"):
            return pwd.getpwuid(os.getuid()).pw_dir
        return home.rstrip("/") or "/"

    @property
    def search_path(self) -> str:
        return self.env.get("PATH", os.defpath)

    @property
    def named_project(self) -> str | None:
        """The project's folder, where the editor names it in a variable."""
        variables = (editor.project_variable for editor in EDITORS.values() if editor.project_variable)
        return next(filter(None, map(self.env.get, variables)), None)


_MAX_EDITORS = 200


class Workspace(Struct, frozen=True):
    """The folder that a call works in: one checkout of a project."""

    root: str
    # The main checkout. A repository's worktrees are one project, and share its runs and index.
    project: str
    git: GitLayout | None
    # False if the workspace is HOME or a folder above it.
    writable: bool

    @property
    def writable_folders(self) -> list[str]:
        return [self.root] if self.writable else []

    @property
    def repository(self) -> str | None:
        """The top of the main checkout, even for a workspace that is a subfolder."""
        if self.git and self.git.git_dir != self.git.common_dir:
            return self.git.common_dir.removesuffix("/.git")
        return find_checkout(self.root) if self.git else None

    @property
    def key(self) -> str:
        return project_key(self.project)


def project_key(project: str) -> str:
    """Returns the name of the folder in which ctxbox keeps a project's data."""
    name = re.sub(r"[^A-Za-z0-9_-]", "", os.path.basename(project))[:24]
    return f"{name}-{hashlib.sha256(os.fsencode(project)).hexdigest()[:16]}".lstrip("-")


def _workspace_at(folder: str, home: str) -> Workspace:
    root = real_path(folder)
    if not os.path.isdir(root):
        raise Refusal(f"The project folder {folder} doesn't exist. Open the project again, or change directory.")
    home = real_path(home)
    checkout = find_checkout(root)
    # A dotfiles repository in HOME doesn't make every folder below it one project.
    git = read_layout(checkout) if checkout and not is_within(home, checkout) else None
    project = root
    if git and checkout == root and git.git_dir != git.common_dir:
        project = git.common_dir.removesuffix("/.git")
    return Workspace(root, project, git, writable=not is_within(home, root))


def find_workspace(caller: Caller) -> Workspace:
    """Returns the first of: the folder that the editor names, the caller's git checkout, the caller's directory."""
    if named := caller.named_project or next(iter(caller.roots), None):
        return _workspace_at(os.path.join(caller.cwd, named), caller.home)
    checkout = find_checkout(real_path(caller.cwd))
    if checkout and not is_within(real_path(caller.home), checkout):
        return _workspace_at(checkout, caller.home)
    return _workspace_at(caller.cwd, caller.home)


def worktree_containing(path: str, workspace: Workspace, home: str) -> Workspace:
    """Returns the other worktree of the same repository that `path` is in, or else `workspace`."""
    checkout = find_checkout(real_path(path))
    layout = read_layout(checkout) if checkout else None
    own = workspace.git
    if checkout and layout and own and layout != own and layout.common_dir == own.common_dir:
        return _workspace_at(checkout, home)
    return workspace


class WorkingDirectory(Struct, frozen=True):
    """A parsed `workingDirectory` or `cwd`: a relative path below "workspace", "tmp" or "pluginData"."""

    base: str
    relative: str


def parse_directory(text: str) -> WorkingDirectory:
    """Parses a directory such as `tmp:/a` or `src`. Raises Refusal if it is absolute or leads out of its base."""
    base, relative = "workspace", text
    if scheme := re.match(r"([A-Za-z][A-Za-z0-9+.-]*):(?=[/\\]|$)", text):
        base, relative = scheme[1], text[scheme.end() :].lstrip("/")
    forms = "Use workspace:/…, tmp:/…, pluginData:/… or a path relative to the workspace."
    if base not in ("workspace", "tmp", "pluginData") or relative.startswith(("/", "~")) or "\0" in text:
        raise Refusal(f"The working directory {text!r} is not allowed. {forms}")
    relative = os.path.normpath(relative)
    if relative.split("/")[0] == "..":
        raise Refusal(f"The working directory {text!r} leads out of {base}:/. {forms}")
    return WorkingDirectory(base, relative)


def resolve_below(base: str, relative: str, create: bool = False) -> str:
    """Returns the real path of a working directory. Raises Refusal unless it is a folder inside `base`."""
    path = real_path(os.path.join(base, relative))
    if not is_within(path, base):
        raise Refusal(f"The working directory {relative!r} is a link that leads out of {base}.")
    if create:
        os.makedirs(path, exist_ok=True)
    if not os.path.isdir(path):
        raise Refusal(f"The working directory {path} is not a folder. Create it, or choose another.")
    return path


class EditorWorktrees:
    """Remembers which worktree each editor's hooks last reported, so that its MCP calls follow it there."""

    def __init__(self) -> None:
        # The worktree's root, by the project and the editor's pid.
        self._roots: dict[tuple[str, int], str] = {}

    def _knows(self, project: str) -> bool:
        return any(known == project for known, _ in self._roots)

    def report(self, parent: int, workspace: Workspace) -> None:
        """Records the workspace that a hook ran in. `parent` is the pid of the hook's parent."""
        if workspace.root != workspace.project or self._knows(workspace.project):
            reported = self._roots | {(workspace.project, editor_pid(parent)): workspace.root}
            self._roots = dict(list(reported.items())[-_MAX_EDITORS:])

    def root_for(self, parent: int, project: str) -> str | None:
        """Returns the worktree that was last reported by the editor behind the process `parent`."""
        if not parent or not self._knows(project):
            return None
        return self._roots.get((project, editor_pid(parent)))


_AT_FDCWD, _STATX_BTIME = -100, 0x800
# The size of `struct statx`, and the offset of its stx_btime.
_STATX_BYTES, _STX_BTIME_OFFSET = 256, 80
_statx = getattr(ctypes.CDLL(None), "statx", None)


def _identity(folder: str) -> str | None:
    """Returns a name for a folder that survives a rename, or None if the disk keeps no birth times.

    The inode alone won't do, because a new folder often gets the inode of one that was deleted.
    """
    status = os.stat(folder)
    if born := getattr(status, "st_birthtime", None):
        return f"{status.st_ino}-{born}"
    buffer = ctypes.create_string_buffer(_STATX_BYTES)
    if not _statx or _statx(_AT_FDCWD, os.fsencode(folder), 0, _STATX_BTIME, buffer):
        return None
    [stx_mask] = struct.unpack_from("=I", buffer)
    seconds, nanoseconds = struct.unpack_from("=qI", buffer, _STX_BTIME_OFFSET)
    if not stx_mask & _STATX_BTIME or not seconds:
        return None
    return f"{status.st_ino}-{seconds}.{nanoseconds}"


def last_seen(projects_dir: str) -> Iterator[tuple[str, str]]:
    """Yields each link in `seen/`, which is named after a project's `_identity`, and the project's last path."""
    with suppress(FileNotFoundError), os.scandir(f"{os.path.dirname(projects_dir)}/seen") as links:
        yield from [(link.path, os.readlink(link.path)) for link in links if link.is_symlink()]


def follow_rename(project: str, projects_dir: str) -> None:
    """Records where a project is. If it was last seen elsewhere, its data folder is renamed to match."""
    with logging_failure(f"recording where {project} is", expected=UNREADABLE):
        if (identity := _identity(project)) is None:
            return
        link = f"{os.path.dirname(projects_dir)}/seen/{identity}"
        old_path = os.readlink(link) if os.path.islink(link) else None
        if old_path == project:
            return
        if old_path:
            data = f"{projects_dir}/{project_key(project)}"
            # If another folder has taken the old path, it may have used the data since, and keeps it.
            if not os.path.lexists(old_path) and not os.path.lexists(data):
                with suppress(FileNotFoundError):
                    os.rename(f"{projects_dir}/{project_key(old_path)}", data)
            os.unlink(link)
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(link), 0o700)
        os.symlink(project, link)
