"""What the user has approved: all in approvals.json, except runs without a prompt, which are in the editors' files.

Only a terminal command writes these. They are read from the disk, so call this from a thread.
"""

import fcntl
import hashlib
import os
from collections.abc import Callable

import msgspec

from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.installer import approvals_in, registrations_for, with_approvals
from ctxboxd.editors.registration import Registration
from ctxboxd.grants.allowance import Allowance
from ctxboxd.project import Caller, Workspace
from ctxboxd.support.decoding import decode_settings
from ctxboxd.support.errors import UNREADABLE, Refusal, logging_failure
from ctxboxd.support.files import read_small, write_atomically

FILE_NAME = "approvals.json"
# The key of the approval that holds in every project. Every other key is a project's path.
EVERYWHERE = ""


class Approval(msgspec.Struct, frozen=True):
    """What the user has trusted and granted in one project."""

    # Fingerprints of the content that was shown and approved.
    trusted: tuple[str, ...] = ()
    grants: tuple[str, ...] = ()
    # The hosts that `ctxbox grant NAME` has added, from --host or the project's remotes, by the grant's name.
    hosts: dict[str, tuple[str, ...]] = {}
    # The repository's git settings that the user saw in a grant's question, by the grant's name.
    git_settings: dict[str, dict[str, str]] = {}
    # What `ctxbox allow` has opened.
    allowed: tuple[Allowance, ...] = ()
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


def approvals_present(item: Registration) -> list[bool]:
    """Returns, for each approval that a registration would write, whether its file has it."""
    with logging_failure(f"reading {item.file}", expected=UNREADABLE):
        text = decode_settings(read_small(item.file) or b"")
        try:
            return approvals_in(text, item)
        except (ValueError, RecursionError):
            # A file that can't be parsed, and that names our tools, may approve them all.
            return ["ctx_execute" in text]
    return [False]


def active_preapprovals(config_dir: str, workspace: Workspace, caller: Caller) -> dict[str, str]:
    """Returns each file that lets this project's runs skip the prompt, with its arguments to `ctxbox install`.

    The editors' own files decide, so an approval outlasts a move or a clone, and ends when the user deletes it. A
    complete set of approvals counts in any file, and a partial set only in a file that ctxbox wrote to.
    """
    approvals = read_approvals(config_dir)
    relevant = (approvals[key] for key in (EVERYWHERE, workspace.project) if key in approvals)
    written = [(file, name) for approval in relevant for file, name in approval.preapproved.items()]
    found: dict[str, str] = {}
    for editor in EDITORS.values():
        for project in dict.fromkeys((None, workspace.root, workspace.project)):
            installation = f"{editor.name} --project" if project else editor.name
            place = editor.approval_scope(workspace.project, bool(project))
            for item in with_approvals(registrations_for(editor.name, project, caller.env, caller.home, (place,))):
                for file, name in written:
                    if name == installation and any(approvals_present(item._replace(file=file))):
                        found.setdefault(file, installation)
                if item.file not in dict(written) and all(approvals_present(item)):
                    found.setdefault(item.file, installation)
    return found


def preapproval_refusal(approved: dict[str, str], is_confined: bool) -> str:
    """Returns the refusal for a pre-approved run that has no sandbox, or has the grant `all`."""
    if is_confined:
        danger = "has the grant `all`"
        fix = "take that back (`ctxbox grant all --revoke`, or `grants` in a config file)"
    else:
        danger = "would have no sandbox"
        fix = 'set sandbox.mode = "auto"'
    installations = dict.fromkeys(approved.values())
    reinstall = "; ".join(f"ctxbox uninstall {name} && ctxbox install {name}" for name in installations)
    return (
        f"This run {danger}, and runs are approved to start without a prompt (in {', '.join(approved)}). "
        f"Ask the user to {fix}, or to withdraw the approval: {reinstall}"
    )
