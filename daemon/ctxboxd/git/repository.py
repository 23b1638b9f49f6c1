"""Reads a repository's folders, HEADs, index and objects. Running git would obey its config. Call from a thread."""

import errno
import glob
import mmap
import os
import re

from msgspec import Struct

from ctxboxd.git import index_file
from ctxboxd.git.config import config_entries
from ctxboxd.support import disk
from ctxboxd.support.errors import UNREADABLE, logging_failure
from ctxboxd.support.files import open_regular, parents, read_text_or_empty, real_path
from ctxboxd.support.safe_path import UNREACHABLE, SafePath


class GitLayout(Struct, frozen=True):
    # The folder of this checkout's own metadata, and the one that all the repository's worktrees share.
    git_dir: str
    common_dir: str


def find_checkout(start: str) -> str | None:
    """Returns the nearest folder at or above `start` that has a `.git`."""
    return next((folder for folder in (start, *parents(start)) if disk.lexists(f"{folder}/.git")), None)


def _path_in(file: str, prefix: str = "") -> str | None:
    """Returns the real path that a file such as `.git` or `commondir` holds after `prefix`."""
    text = read_text_or_empty(file).strip()
    if not text or not text.startswith(prefix) or "\0" in text:
        return None
    return real_path(os.path.join(os.path.dirname(file), text.removeprefix(prefix).strip()))


def read_layout(checkout: str) -> GitLayout | None:
    """Returns a checkout's git folders, or None if they can't be trusted.

    A `.git` file counts only if its target points back. Otherwise a repository could claim any folder.
    """
    dot_git = f"{checkout}/.git"
    if disk.is_link(dot_git):
        return None
    if disk.is_dir(dot_git):
        return GitLayout(dot_git, dot_git)
    git_dir = _path_in(dot_git, "gitdir:")
    if git_dir is None:
        return None
    if _path_in(f"{git_dir}/gitdir") == dot_git:
        common = os.path.dirname(os.path.dirname(git_dir))
        return GitLayout(git_dir, common) if _path_in(f"{git_dir}/commondir") == common else None
    return GitLayout(git_dir, git_dir) if configured_worktree(git_dir) == checkout else None


def claimed_layout(checkout: str) -> GitLayout | None:
    """Returns the folders that git itself would use, unchecked. Never grant access on the strength of these."""
    dot_git = f"{checkout}/.git"
    if not disk.lexists(dot_git):
        return None
    git_dir = dot_git if disk.is_dir(dot_git) else _path_in(dot_git, "gitdir:")
    if git_dir is None or not disk.lexists(f"{git_dir}/HEAD"):
        return None
    return GitLayout(git_dir, _path_in(f"{git_dir}/commondir") or git_dir)


def configured_worktree(git_dir: str) -> str | None:
    """Returns the folder where a submodule's config says that it is checked out."""
    worktree = dict(config_entries(read_text_or_empty(f"{git_dir}/config"))).get("core.worktree")
    return real_path(os.path.join(git_dir, worktree)) if worktree and "\0" not in worktree else None


def worktrees_of(common_dir: str) -> list[str]:
    """Returns the roots of a repository's linked worktrees, whether they still exist or not."""
    pointers = disk.glob(f"{glob.escape(common_dir)}/worktrees/*/gitdir")
    return [os.path.dirname(dot_git) for dot_git in map(_path_in, pointers) if dot_git]


# An object's id at the start of a ref or of a line of packed-refs, or after the first id of a reflog's line.
_OBJECT_ID = re.compile(rb"(?m)(?:^\^?|(?<=[0-9a-f]{40}) )([0-9a-f]{64}|[0-9a-f]{40})\b")
_SUBMODULE_MODE = (0o160000).to_bytes(4)
_MAX_ALTERNATE_DEPTH = 5


def checked_out_branches(git_dir: str) -> dict[str, str]:
    """Maps each worktree's HEAD file to the file of the branch that it names."""
    heads = [f"{git_dir}/HEAD", *disk.glob(f"{glob.escape(git_dir)}/worktrees/*/HEAD")]
    return {head: f"{git_dir}/{os.fsdecode(read_git_file(head)).removeprefix('ref:').strip()}" for head in heads}


def stage_the_same(one: bytes | None, other: bytes | None, git_dir: str) -> bool:
    """Whether two indexes differ in nothing but what git remembers of the files' status."""

    def staged(index: bytes) -> list[object] | None:
        whole = index_file.whole_entries(index, lambda name: read_git_file(f"{git_dir}/{name}"))
        return None if whole is None else [(entry.path, entry.staged, entry.marks) for entry in whole]

    return bool(one and other and (found := staged(one)) is not None and found == staged(other))


def objects_in_index(index: bytes) -> set[bytes]:
    """Returns the ids of the staged files. A submodule's commit is in another repository, and is left out."""
    staged = (entry.staged for entry in index_file.entries(index))
    return {each[4:-1] for each in staged if not each.startswith(_SUBMODULE_MODE)}


def objects_in_refs(content: bytes) -> set[bytes]:
    """Returns the ids that a ref, a reflog or packed-refs names."""
    return {bytes.fromhex(name.decode()) for name in _OBJECT_ID.findall(content) if name.strip(b"0")}


def missing_objects(ids: set[bytes], objects_dir: str, depth: int = 0) -> set[bytes]:
    """Returns those ids that are neither loose, nor packed, nor in an alternate store."""
    ids = {each for each in ids if not disk.exists(f"{objects_dir}/{each.hex()[:2]}/{each.hex()[2:]}")}
    for pack_index in disk.glob(f"{glob.escape(objects_dir)}/pack/*.idx"):
        if ids and disk.exists(f"{pack_index.removesuffix('.idx')}.pack"):
            with (
                logging_failure(f"reading {pack_index}", (*UNREADABLE, ValueError)),
                open_regular(pack_index) as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                ids = {each for each in ids if not _is_in_pack(each, content)}
    if ids and depth < _MAX_ALTERNATE_DEPTH:
        for alternate in read_text_or_empty(f"{objects_dir}/info/alternates").splitlines():
            ids = missing_objects(ids, os.path.join(objects_dir, alternate), depth + 1)
    return ids


def _is_in_pack(object_id: bytes, pack_index: mmap.mmap) -> bool:
    """After an 8-byte header, a pack's index counts the ids up to each first byte, and then lists them in order."""

    def count_below(first_byte: int) -> int:
        return int.from_bytes(pack_index[4 + 4 * first_byte : 8 + 4 * first_byte]) if first_byte else 0

    start, size = 8 + 4 * 256, len(object_id)
    low, high = count_below(object_id[0]), count_below(object_id[0] + 1)
    return pack_index.find(object_id, start + low * size, start + high * size) >= 0


def read_git_file(path: str) -> bytes:
    """Returns b"" unless a regular file is there."""
    with (
        logging_failure(f"reading {path}", errnos=(*UNREACHABLE, errno.EINVAL)),
        SafePath(path) as entry,
        entry.open() as file,
    ):
        return file.read()
    return b""
