"""Works out who is calling, in which workspace of which project, and in which directory. Call this from a thread."""

import hashlib
import os
import pwd
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.restrictions import Restriction
from ctxboxd.git.repository import GitLayout, find_checkout, read_layout
from ctxboxd.support import disk
from ctxboxd.support.errors import UNREADABLE, Refusal, logging_failure
from ctxboxd.support.files import is_within, outermost, read_text_or_empty, real_path
from ctxboxd.support.kernel import birth_time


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
    # For an MCP call, a folder in the checkout of the agent that made it.
    checkout: str = ""
    # For an MCP call, the editor's id of the conversation, if its hooks have told that.
    conversation: str = ""
    # For an MCP call, what its editor's own rules forbid, or why they refuse it outright.
    restrictions: tuple[Restriction, ...] = ()
    refusal: str = ""

    def __post_init__(self) -> None:
        if not self.cwd.startswith("/") or "\0" in self.cwd:
            raise ValueError("`cwd` must be an absolute path")
        if "\0" in "".join([*self.env, *self.env.values(), *self.roots, self.checkout]):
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


class Workspace(Struct, frozen=True):
    """The folder that a call works in: one checkout of a project."""

    root: str
    # The main checkout. A repository's worktrees are one project, and share its runs and index.
    project: str
    git: GitLayout | None
    # False if the workspace is HOME or a folder above it.
    writable: bool
    # The subfolder in which an editor was opened, if that editor's shell has the whole checkout.
    editors_folder: str = ""

    @property
    def writable_folders(self) -> list[str]:
        return [self.root] if self.writable else []

    @property
    def tops(self) -> tuple[str, ...]:
        """The workspace, and git's folder if that is outside. A worktree inside its bare repository is part of that."""
        return outermost([self.root, *([self.git.common_dir] if self.git else [])])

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


def workspace_at(folder: str, home: str) -> Workspace:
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
        return workspace_at(os.path.join(caller.cwd, named), caller.home)
    checkout = find_checkout(real_path(caller.cwd))
    if checkout and not is_within(real_path(caller.home), checkout):
        return workspace_at(checkout, caller.home)
    return workspace_at(caller.cwd, caller.home)


def _worktree_above(path: str, own: GitLayout | None) -> tuple[str, GitLayout] | None:
    """Returns the nearest checkout of the same repository at or above `path`, looking past any submodule."""
    while own and (checkout := find_checkout(path)):
        if (layout := read_layout(checkout)) and layout.common_dir == own.common_dir:
            return checkout, layout
        if checkout == "/":
            break
        path = os.path.dirname(checkout)
    return None


def worktree_containing(path: str, workspace: Workspace, home: str) -> Workspace:
    """Returns the other worktree of the same repository that `path` is in, or else `workspace`."""
    found = _worktree_above(real_path(path), workspace.git)
    return workspace_at(found[0], home) if found and found[1] != workspace.git else workspace


def reaches(workspace: Workspace, folder: str) -> bool:
    """Returns whether a folder is in the workspace, above it, or in one of its repository's checkouts."""
    is_nested = is_within(folder, workspace.root) or is_within(workspace.root, folder)
    return is_nested or _worktree_above(folder, workspace.git) is not None


def call_folder(caller: Caller, cwd: str | None) -> str | None:
    """Returns the folder that decides a call's workspace: its `cwd`, taken from the checkout that the caller is in."""
    own = caller.cwd if caller.reader == "command" and caller.named_project else caller.checkout
    if not own:
        return cwd
    workspace = worktree_containing(own, find_workspace(caller), caller.home)
    if cwd and "\0" not in cwd:
        workspace = worktree_containing(os.path.join(workspace.root, cwd), workspace, caller.home)
    return workspace.root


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
    if create and not disk.is_dir(path):
        os.makedirs(path, exist_ok=True)
    if not disk.is_dir(path):
        raise Refusal(f"The working directory {path} is not a folder. Create it, or choose another.")
    return path


def _identity(folder: str) -> str | None:
    """Returns a name for a folder that survives a rename, or None if the disk keeps no birth times.

    The inode alone won't do, because a new folder often gets the inode of one that was deleted.
    """
    status = os.stat(folder)
    if born := getattr(status, "st_birthtime", None):
        return f"{status.st_ino}-{born}"
    birth = birth_time(folder)
    return f"{status.st_ino}-{birth[0]}.{birth[1]}" if birth else None


def last_seen(projects_dir: str) -> Iterator[tuple[str, str]]:
    """Yields each link in `seen/`, which is named after a project's `_identity`, and the project's last path."""
    with suppress(FileNotFoundError), os.scandir(f"{os.path.dirname(projects_dir)}/seen") as links:
        yield from [(link.path, os.readlink(link.path)) for link in links if link.is_symlink()]


def former_paths(data: str) -> list[str]:
    """Returns where the project with that data folder was before each of its renames."""
    return read_text_or_empty(f"{data}/former-paths").split("\0")[:-1]


def follow_rename(project: str, projects_dir: str, is_busy: Callable[[str], bool]) -> str:
    """Records where a project is, and returns its data folder. If it was last seen elsewhere, that is renamed to match.

    A folder for which `is_busy` holds keeps its name for now, since running jobs know it by that.
    """
    data = f"{projects_dir}/{project_key(project)}"
    with logging_failure(f"recording where {project} is", expected=UNREADABLE):
        if (identity := _identity(project)) is None:
            return data
        link = f"{os.path.dirname(projects_dir)}/seen/{identity}"
        old_path = os.readlink(link) if os.path.islink(link) else None
        if old_path == project:
            return data
        if old_path:
            old_data = f"{projects_dir}/{project_key(old_path)}"
            # If another folder has taken the old path, it may have used the data since, and keeps it.
            if not os.path.lexists(old_path) and not os.path.lexists(data) and os.path.isdir(old_data):
                if old_path not in former_paths(old_data):
                    with open(f"{old_data}/former-paths", "ab") as file:
                        file.write(os.fsencode(old_path) + b"\0")
                if is_busy(old_data):
                    return old_data
                os.rename(old_data, data)
            os.unlink(link)
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(link), 0o700)
        os.symlink(project, link)
    return data
