"""Finds and opens the file that ctx_read is asked for. Call these from a thread or a worker."""

import os
from collections.abc import Callable
from typing import NamedTuple

from ctxboxd.config.schema import Limits
from ctxboxd.config.scope import Scope
from ctxboxd.policy.read_gate import ReadGate
from ctxboxd.project import worktree_containing
from ctxboxd.runs.pictures import Picture, check_picture_size, picture_kind, picture_reply
from ctxboxd.sandbox.home.private import stored_home
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import expand_home, within_any
from ctxboxd.support.text import printable


class WorkspaceFile(NamedTuple):
    path: str
    # The root of the checkout whose rules apply to it.
    root: str
    is_folder: bool = False


def locate(scope: Scope, name: str, gate: ReadGate) -> WorkspaceFile | None:
    """Returns the file or folder that the name means, if any. Whether it may be read isn't checked here."""
    if "\0" in name or not name:
        return None
    bases = [scope.workspace.root]
    if scope.caller.reader == "command":
        bases.insert(0, scope.caller.cwd)
    paths = [os.path.normpath(os.path.join(base, expand_home(name, scope.caller.home))) for base in bases]
    home = scope.caller.home
    for path in paths:
        root = worktree_containing(path, scope.workspace, home).root
        if path.startswith(f"{home}/") and (gate.is_in_closed_home(path) or not os.path.lexists(path)):
            private = (stored_home(home, scope.private_home).stored_at(path), scope.old_overlay + path)
            # An empty file there may be only a mount point.
            path = next((each for each in private if os.path.isfile(each) and os.path.getsize(each)), path)
        if os.path.lexists(path):
            return WorkspaceFile(path, root, os.path.isdir(path))
    return None


def explain_absence(name: str, scratch_root: str) -> None:
    """Raises a Refusal if a file that wasn't found is likely to have gone with its run."""
    if name.startswith("/") and within_any(name, ("/tmp", scratch_root)):
        raise Refusal(
            f"There is no file {name[:200]}: /tmp and $TMPDIR go with each run. "
            "Have scripts save in the project what you want to read."
        )


def read_file(
    name: str, path: str, gate: ReadGate, limits: Limits, page_of: Callable[[bytes], str]
) -> tuple[str, Picture | None]:
    """Returns the reply's text, and the picture if the file is one. `page_of` makes the text for any other."""
    with gate.open(path) as file:
        start = file.read(16)
        size = os.fstat(file.fileno()).st_size
        if kind := picture_kind(start):
            check_picture_size(name, size, limits)
        if size > limits.indexed_file_bytes:
            raise Refusal(
                f"{name} is over limits.indexedFileBytes ({limits.indexed_file_bytes:,}). Run a script on it."
            )
        content = start + file.read(max(size - len(start), 0))
    if kind:
        return picture_reply(printable(name), kind, content)
    return page_of(content), None
