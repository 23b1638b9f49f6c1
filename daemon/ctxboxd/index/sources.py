"""Describes a source, which is anything indexed under one name, and what a caller may read of one."""

import os
from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from ctxboxd.git.repository import worktrees_of
from ctxboxd.policy.decide import Decision
from ctxboxd.policy.read_gate import ReadGate
from ctxboxd.project import Workspace
from ctxboxd.support.errors import BadArguments, Refusal
from ctxboxd.support.files import is_within
from ctxboxd.support.text import printable

# Raise this when files are read or chunked differently. Each file is then read again.
_CHUNKING_VERSION = 4
# How the store names the main checkout, and all checkouts at once. It names a linked worktree by its path.
MAIN_CHECKOUT = ""
ALL_CHECKOUTS = "*"


class Source(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A text, a file, a folder or a page that was indexed under one name. It is stored as JSON."""

    name: str
    kind: Literal["text", "file", "folder", "url"]
    # The path, or the URL that was asked for.
    location: str = ""
    # The path relative to its checkout, if it is in one. The source then stands for that path in every checkout.
    within: str = ""
    encoding: str = ""
    chunk_size: int = 500
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    # The time when it was last indexed completely, or 0 if that has never finished.
    indexed: float = 0
    final_url: str = ""
    etag: str = ""
    last_modified: str = ""

    @property
    def is_on_disk(self) -> bool:
        return self.kind in ("file", "folder")

    @property
    def recipe(self) -> str:
        """Everything but its content that decides a file's chunks."""
        return f"{_CHUNKING_VERSION}:{self.chunk_size}:{self.encoding}:"

    def at(self, root: str) -> "Source":
        """Returns the source as it is located in the checkout at `root`."""
        return replace(self, location=os.path.normpath(f"{root}/{self.within}")) if self.within else self

    def is_called(self, name: str, root: str) -> bool:
        """Whether a user in the checkout at `root` means this source by that name or path."""
        spellings = {name, name.removeprefix("./").rstrip("/")} - {""}
        return not spellings.isdisjoint({self.name, self.name.rstrip("/"), self.at(root).location})


def is_outdated(recipe: str | None) -> bool:
    """Whether a file was chunked by an earlier version, which may have left secrets in it."""
    return not (recipe or "").startswith(f"{_CHUNKING_VERSION}:")


def check_source_name(name: str) -> str:
    """Returns the name, or raises BadArguments if a source can't have it."""
    if name.startswith("run:") or printable(name) != name or "\n" in name:
        raise BadArguments(
            f"The source name {name[:60]!r} begins with `run:` or holds a control character. Choose another."
        )
    return name


def source_on_disk(path: str, root: str, name: str | None) -> Source:
    """Returns the source for a file or folder, as seen from the workspace at `root`. Call this from a thread."""
    if not os.path.exists(path):
        raise Refusal(f"Can't index {path}: there is no such file or folder.")
    # The workspace is known by its real path, and the caller may have come to it through a link.
    real = os.path.realpath(path)
    if is_within(real, root) and not is_within(path, root):
        path = real
    within = os.path.relpath(path, root) if is_within(path, root) else ""
    return Source(
        name=check_source_name(name or within or path),
        kind="folder" if os.path.isdir(path) else "file",
        location=path,
        within=within,
    )


class Permission(NamedTuple):
    """One caller of an index: what its rules allow at this moment, and the checkout whose files it sees."""

    gate: ReadGate
    max_file_bytes: int
    workspace: Workspace
    # The caller's home folder and variables, which say where git's global config is.
    home: str
    git_env: dict[str, str]
    # Reads the caller's rules again, for work that goes on after the call. Call it from a thread.
    renewed: Callable[[], "Permission"]

    @property
    def root(self) -> str:
        return self.workspace.root

    @property
    def checkout(self) -> str:
        """The store's name for the caller's checkout. The main one isn't named by its path, so it can be moved."""
        return MAIN_CHECKOUT if self.root == self.workspace.project else self.root

    def checkout_of(self, source: Source) -> str:
        """Returns the checkout under which this caller's files of the source are stored."""
        return self.checkout if source.within else ALL_CHECKOUTS

    def all_checkouts(self) -> dict[str, str]:
        """Maps the root of each of the project's checkouts to the store's name for it. Call this from a thread."""
        git, project = self.workspace.git, self.workspace.project
        worktrees = worktrees_of(git.common_dir) if git else []
        return {root: root for root in worktrees if not project.startswith(f"{root}/")} | {project: MAIN_CHECKOUT}

    def lists_same_files(self, other: "Permission") -> bool:
        """Whether a scan for one of these callers also serves the other."""
        return (self.gate, self.home, self.git_env) == (other.gate, other.home, other.git_env)

    def denial_of(self, path: str) -> Decision | None:
        """Returns the decision that forbids indexing a file or folder, if there is one. Call this from a thread."""
        real = os.path.realpath(path)
        decision = self.gate.decide(path, real)
        # An allowlist names files, not the folders that hold them.
        is_unlisted_folder = not decision.rule and os.path.isdir(path) and not self.gate.closes(real)
        return None if decision.effect == "allow" or is_unlisted_folder else decision
