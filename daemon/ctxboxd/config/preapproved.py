"""Finds out whether an editor lets runs start without a prompt, as after `ctxbox install --approve`."""

from ctxboxd.config.approvals import EVERYWHERE, read_approvals
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.installer import approvals_in, registrations_for, with_approvals
from ctxboxd.editors.registration import Registration
from ctxboxd.project.caller import Caller
from ctxboxd.project.workspace import Workspace
from ctxboxd.support.decoding import decode_settings
from ctxboxd.support.errors import UNREADABLE, logging_failure
from ctxboxd.support.files import read_small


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
