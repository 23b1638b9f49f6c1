"""What the user has approved: trust and grants in approvals.json, and runs without a prompt in the editors' files.

Only a terminal command writes these. They are read from the disk, so call this from a thread.
"""

import fcntl
import hashlib
import os
from collections.abc import Callable

import msgspec

from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import read_small, write_atomically

FILE_NAME = "approvals.json"
# The key of the approval that holds in every project. Every other key is a project's path.
EVERYWHERE = ""


class Approval(msgspec.Struct, frozen=True):
    """What the user has trusted and granted in one project."""

    # Fingerprints of the content that was shown and approved.
    trusted: tuple[str, ...] = ()
    grants: tuple[str, ...] = ()
    # The hosts that `ctxbox grant NAME --host` has added, by the grant's name.
    hosts: dict[str, tuple[str, ...]] = {}
    # The editors' files that `ctxbox install --approve` wrote to, each with its arguments: "claude-code --project".
    preapproved: dict[str, str] = {}


def fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_approvals(folder: str) -> dict[str, Approval]:
    path = f"{folder}/{FILE_NAME}"
    try:
        return msgspec.json.decode(read_small(path) or b"{}", type=dict[str, Approval])
    except (msgspec.MsgspecError, OSError) as error:
        raise Refusal(f"Can't read {path}: {error}. Remove it, then trust and grant again.") from None


def update_approval(folder: str, project: str, change: Callable[[Approval], Approval]) -> None:
    """Replaces a project's approval with `change(approval)`, under a lock against other commands."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        approvals = read_approvals(folder)
        approvals[project] = change(approvals.get(project, Approval()))
        content = msgspec.json.format(msgspec.json.encode(approvals)) + b"\n"
        write_atomically(f"{folder}/{FILE_NAME}", content, sync=True)
    finally:
        os.close(lock)
