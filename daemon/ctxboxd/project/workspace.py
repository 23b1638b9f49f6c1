"""Choosing the workspace of a call, and the directory that its script runs in."""

import hashlib
import os
import re

from msgspec import Struct

from ctxboxd.git.layout import GitLayout, find_checkout, read_layout
from ctxboxd.project.caller import Caller
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import is_within
from ctxboxd.support.real_paths import real_path


class Workspace(Struct, frozen=True):
    """The folder that a call works in: one checkout of a project."""

    root: str
    # The main checkout. A repository's worktrees are one project, and share its runs and index.
    project: str
    git: GitLayout | None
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
        return key_of(self.project)


def key_of(project: str) -> str:
    """Names the project's folder among ctxbox's data."""
    name = re.sub(r"[^A-Za-z0-9_-]", "", os.path.basename(project))[:24]
    return f"{name}-{hashlib.sha256(os.fsencode(project)).hexdigest()[:16]}".lstrip("-")


def workspace_at(folder: str, home: str) -> Workspace:
    root = real_path(folder)
    if not os.path.isdir(root):
        raise Refusal(
            f"The project folder {folder} doesn't exist. Open the project again, or change directory."
        )
    home = real_path(home)
    checkout = find_checkout(root)
    # A dotfiles repository in HOME doesn't make every folder below it one project.
    git = read_layout(checkout) if checkout and not is_within(home, checkout) else None
    project = root
    if git and checkout == root and git.git_dir != git.common_dir:
        project = git.common_dir.removesuffix("/.git")
    return Workspace(root, project, git, writable=not is_within(home, root))


def find_workspace(caller: Caller) -> Workspace:
    if named := caller.named_project or next(iter(caller.roots), None):
        return workspace_at(os.path.join(caller.cwd, named), caller.home)
    checkout = find_checkout(real_path(caller.cwd))
    usable = checkout and not is_within(real_path(caller.home), checkout)
    return workspace_at(checkout if checkout and usable else caller.cwd, caller.home)


def worktree_holding(path: str, workspace: Workspace, home: str) -> Workspace:
    """The other worktree of the same repository that `path` is in, or else `workspace`."""
    checkout = find_checkout(real_path(path))
    layout = read_layout(checkout) if checkout else None
    if checkout and layout and workspace.git:
        is_sibling = layout.common_dir == workspace.git.common_dir and layout != workspace.git
        if is_sibling:
            return workspace_at(checkout, home)
    return workspace


class Directory(Struct, frozen=True):
    """A `workingDirectory` or `cwd`: a relative path below one of three places."""

    place: str
    relative: str


def parse_directory(text: str) -> Directory:
    place, relative = "workspace", text
    if scheme := re.match(r"([A-Za-z][A-Za-z0-9+.-]*):(?=[/\\]|$)", text):
        place, relative = scheme[1], text[scheme.end() :].lstrip("/")
    forms = "Use workspace:/…, tmp:/…, pluginData:/… or a path relative to the workspace."
    if place not in ("workspace", "tmp", "pluginData") or relative.startswith(("/", "~")) or "\0" in text:
        raise Refusal(f"The working directory {text!r} is not allowed. {forms}")
    relative = os.path.normpath(relative)
    if relative.split("/")[0] == "..":
        raise Refusal(f"The working directory {text!r} leads out of {place}:/. {forms}")
    return Directory(place, relative)


def resolve_below(base: str, relative: str, create: bool = False) -> str:
    path = real_path(os.path.join(base, relative))
    if not is_within(path, base):
        raise Refusal(f"The working directory {relative!r} is a link that leads out of {base}.")
    if create:
        os.makedirs(path, exist_ok=True)
    if not os.path.isdir(path):
        raise Refusal(f"The working directory {path} is not a folder. Create it, or choose another.")
    return path
