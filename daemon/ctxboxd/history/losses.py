"""Finds what a step destroyed that git couldn't bring back. That is all that the model is told. Use a thread."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Sequence

from ctxboxd.config.scope import Scope
from ctxboxd.git.command import ask_git
from ctxboxd.git.repository import missing_objects, read_git_file
from ctxboxd.history.attribution import ToolCall
from ctxboxd.history.content import StoredContent
from ctxboxd.history.ref_changes import GitChanges, git_changes
from ctxboxd.history.report import listed, moved_files, names_of, precious_losses, project_files, unrestorable
from ctxboxd.history.steps import Change
from ctxboxd.history.versions import HASH_LENGTH, has_same_content, is_regular
from ctxboxd.support.safe_path import FileState
from ctxboxd.support.text import counted

_MAX_READ_BYTES = 8 << 20
# For a few blobs, searching the index is quicker than starting git.
_MAX_SEARCHED_BLOBS = 8


def loss_line(
    changes: Sequence[Change], scope: Scope, content: StoredContent, call: ToolCall, written: Collection[str]
) -> str:
    """Returns words such as "deleted 2 files (.env, notes.txt)", or "" if git has all that the step destroyed.

    `written` has the keys of the versions that earlier steps wrote. Reworking those is the agent's everyday work.
    """
    root, moved = scope.workspace.root, moved_files(changes)
    # Content that is still in some file has only been moved.
    surviving = {change.after.detail for change in changes if change.after and len(change.after.detail) == HASH_LENGTH}
    files = [
        change
        for change in (*project_files(changes), *precious_losses(changes, root, content))
        if change.before
        and change.verb != "added"
        and change.path not in moved
        # The user's own server may write a database's log at any time.
        and (not change.path.endswith("-wal") or call.names(change.path.removesuffix("-wal"), root))
        and (change.before.size or change.no_copy)
        and change.before.detail not in surviving
        and not has_same_content(change.before, change.after)
    ]
    git = git_changes(changes, content, scope)
    in_git = _versions_in_git(files, git, scope, content)
    files = [change for change in files if change.before not in in_git]
    deleted = [change for change in files if change.verb == "deleted"]
    overwritten = [
        change
        for change in files
        if change.verb == "modified"
        and (change.after in in_git or not change.before or change.before.detail not in written)
        and _share_of_lines_lost(change, content) > (0.5 if call.kind == "edit" else 0)
    ]
    parts = [
        f"{verb} {counted(len(group), 'file')} ({names_of(group, root)})"
        for verb, group in (("deleted", deleted), ("overwrote", overwritten))
        if group
    ]
    # A branch whose commit has another name now was renamed, and a stash that changed files was applied.
    kept_commits = {ref.after for ref in git.refs}
    lost_refs = [ref for ref in git.refs if not ref.after and ref.before not in kept_commits]
    if lost_refs:
        parts.append(f"deleted {listed([ref.label for ref in lost_refs])}")
    if git.objects_deleted:
        parts.append(f"deleted {counted(git.objects_deleted, 'file')} of git's objects")
    if git.stashes_dropped and not project_files(changes):
        parts.append(f"dropped {counted(git.stashes_dropped, 'stash', 'stashes')}")
    if not parts:
        return ""
    line = f"{' and '.join(parts)}, which git can't bring back"
    told_of = {change.path for change in (*deleted, *overwritten)}
    if lost := [change for change in unrestorable(changes, content) if change.path in told_of]:
        line += f". Nor can ctxbox, for {len(lost):,} of them ({names_of(lost, root)})"
    return line


def _versions_in_git(files: list[Change], git: GitChanges, scope: Scope, content: StoredContent) -> set[FileState]:
    """Returns those versions, from before or after, that the checkout's repository can bring back."""
    if not (layout := scope.workspace.git):
        return set()
    objects, found = f"{layout.common_dir}/objects", set()
    candidates: dict[bytes, tuple[str, FileState]] = {}
    for path, state in ((each.path, state) for each in files for state in (each.before, each.after) if state):
        key = state.detail
        if len(key) == HASH_LENGTH and os.path.exists(f"{layout.common_dir}/lfs/objects/{key[:2]}/{key[2:4]}/{key}"):
            found.add(state)
        else:
            candidates |= dict.fromkeys(_blob_ids(state, content), (path, state))
    blobs = candidates.keys() - missing_objects(set(candidates), objects)
    # A loose blob may be one that nothing names any more, as after `git add` and `git reset --hard`.
    loose = {blob for blob in blobs if os.path.exists(f"{objects}/{blob.hex()[:2]}/{blob.hex()[2:]}")}
    if 0 < len(loose) <= _MAX_SEARCHED_BLOBS:
        index = read_git_file(f"{layout.git_dir}/index")
        loose = {blob for blob in loose if blob not in index}
    if loose:
        commits = [
            "HEAD",
            "refs/stash",
            "refs/stash^3",
            *(ref.before.removeprefix("ref: ") for ref in git.refs[:5] if not ref.where),
        ]
        names = {candidates[blob][0].removeprefix(f"{scope.workspace.root}/").replace("\n", "") for blob in loose}
        # With no commit before the colon, git looks in the index.
        asked = "".join(f"{commit}:{name}\n" for commit in {"", *commits} for name in names)
        arguments, writable = ["cat-file", "--batch-check=%(objectname)"], scope.workspace.writable_folders
        answer = ask_git(layout.git_dir, arguments, scope.caller.search_path, writable, os.fsencode(asked))
        named = set((answer or b"").splitlines())
        blobs -= {blob for blob in loose if answer is not None and blob.hex().encode() not in named}
    kept_states = {candidates[blob][1].detail for blob in blobs}
    return found | {
        state for each in files for state in (each.before, each.after) if state and state.detail in kept_states
    }


def _blob_ids(state: FileState, content: StoredContent) -> set[bytes]:
    """Returns the ids that git could have given the version. It may store a text with other line endings."""
    data = content.read(state, _MAX_READ_BYTES) if is_regular(state) else os.fsencode(state.detail)
    texts = {data, data.replace(b"\r\n", b"\n")} if data is not None else ()
    blobs = (b"blob %d\0%b" % (len(text), text) for text in texts)
    return {digest(blob).digest() for blob in blobs for digest in (hashlib.sha1, hashlib.sha256)}


def _share_of_lines_lost(change: Change, content: StoredContent) -> float:
    old, new = content.read(change.before, _MAX_READ_BYTES), content.read(change.after, _MAX_READ_BYTES)
    if not old or new is None:
        return 1
    lines = Counter(old.splitlines())
    return (lines - Counter(new.splitlines())).total() / lines.total()
