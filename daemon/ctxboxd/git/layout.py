"""A checkout's git layout, read from its files. Running git would obey the repository's config."""

import glob
import os
import re

from msgspec import Struct

from ctxboxd.support.files import parents, read_text_or_empty

_SECTION = re.compile(r'\s*\[\s*([\w.-]+)(?:\s+"((?:[^"\\]|\\.)*)")?\s*\]')
_VALUE = re.compile(r'(?:"(?:[^"\\]|\\.)*"|\\.|[^"#;\\])*')


class GitLayout(Struct, frozen=True):
    # This checkout's own metadata, and what it shares with the repository's other worktrees.
    git_dir: str
    common_dir: str


def find_checkout(start: str) -> str | None:
    return next((folder for folder in (start, *parents(start)) if os.path.lexists(f"{folder}/.git")), None)


def config_entries(text: str) -> list[tuple[str, str]]:
    """(name, value) for each line of a git config. A line that isn't understood keeps its text as name."""
    entries, section = [], ""
    for line in text.removeprefix("\ufeff").split("\n"):
        while header := _SECTION.match(line):
            section = ".".join(filter(None, (header[1].lower(), header[2])))
            line = line[header.end() :]
        if (line := line.strip()) and line[0] not in "#;":
            name, _, rest = line.partition("=")
            value = match[0] if (match := _VALUE.match(rest)) else rest
            entries.append((f"{section}.{name.strip().lower()}", value.strip().replace('"', "")))
    return entries


def _pointer(file: str, prefix: str = "") -> str | None:
    text = read_text_or_empty(file).strip()
    if not text or not text.startswith(prefix) or "\0" in text:
        return None
    return os.path.realpath(os.path.join(os.path.dirname(file), text.removeprefix(prefix).strip()))


def read_layout(checkout: str) -> GitLayout | None:
    """A `.git` file counts only if its target points back: else a repository could claim any folder."""
    dot_git = f"{checkout}/.git"
    if os.path.islink(dot_git):
        return None
    if os.path.isdir(dot_git):
        return GitLayout(dot_git, dot_git)
    git_dir = _pointer(dot_git, "gitdir:")
    if git_dir is None:
        return None
    if _pointer(f"{git_dir}/gitdir") == dot_git:
        common = os.path.dirname(os.path.dirname(git_dir))
        return GitLayout(git_dir, common) if _pointer(f"{git_dir}/commondir") == common else None
    return GitLayout(git_dir, git_dir) if configured_worktree(git_dir) == checkout else None


def configured_worktree(git_dir: str) -> str | None:
    """Where a submodule's metadata says that it is checked out."""
    worktree = dict(config_entries(read_text_or_empty(f"{git_dir}/config"))).get("core.worktree")
    return os.path.realpath(os.path.join(git_dir, worktree)) if worktree and "\0" not in worktree else None


def worktrees_of(common_dir: str) -> list[str]:
    """The roots of a repository's linked worktrees, whether they still exist or not."""
    pointers = glob.glob(f"{glob.escape(common_dir)}/worktrees/*/gitdir")
    return [os.path.dirname(dot_git) for dot_git in map(_pointer, pointers) if dot_git]
