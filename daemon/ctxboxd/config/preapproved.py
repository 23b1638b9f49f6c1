"""Whether `ctxbox install --approve` stands in some editor. Call these from a thread.

The editors' files decide, so an approval counts after its project was moved or cloned, and ends when the user
deletes it. A whole set of approvals is taken for ours anywhere, and a part only in a file that we wrote it to.
"""

from collections.abc import Iterator

from ctxboxd.config.approvals import EVERYWHERE, read_approvals
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.editing import approvals_in
from ctxboxd.editors.installer import approving, planned
from ctxboxd.editors.registration import Registration
from ctxboxd.project.caller import Caller
from ctxboxd.project.workspace import Workspace
from ctxboxd.support.decoding import decode_settings
from ctxboxd.support.files import read_small


def given_by(item: Registration) -> list[bool]:
    """A file that names our tools and can't be parsed may give them all."""
    try:
        text = decode_settings(read_small(item.file) or b"")
    except OSError:
        return [False]
    try:
        return approvals_in(text, item)
    except (ValueError, RecursionError):
        return ["ctx_execute" in text]


def _standing(config_dir: str, workspace: Workspace, caller: Caller) -> Iterator[tuple[str, str]]:
    approvals = read_approvals(config_dir)
    places = (approvals[place] for place in (EVERYWHERE, workspace.project) if place in approvals)
    written = [(file, name) for approval in places for file, name in approval.preapproved.items()]
    for editor in EDITORS.values():
        for project in dict.fromkeys((None, workspace.root, workspace.project)):
            installation = f"{editor.name} --project" if project else editor.name
            place = editor.approval_place(workspace.project, bool(project))
            for item in approving(planned(editor.name, project, caller.env, caller.home, (place,))):
                for file, name in written:
                    if name == installation and any(given_by(item._replace(file=file))):
                        yield file, installation
                if item.file not in dict(written) and all(given_by(item)):
                    yield item.file, installation


def standing_approvals(config_dir: str, workspace: Workspace, caller: Caller) -> dict[str, str]:
    """Each file that spares this project's runs the prompt, with what follows `ctxbox install` for it."""
    found: dict[str, str] = {}
    for file, installation in _standing(config_dir, workspace, caller):
        found.setdefault(file, installation)
    return found


def unprompted_danger(standing: dict[str, str], is_confined: bool) -> str:
    """Why a run that has no sandbox, or has the grant `all`, is refused."""
    danger, mend = (
        ("has the grant `all`", "take that back (`ctxbox grant all --revoke`, or `grants` in a config file)")
        if is_confined
        else ("would have no sandbox", 'set sandbox.mode = "auto"')
    )
    again = "; ".join(
        f"ctxbox uninstall {name} && ctxbox install {name}" for name in dict.fromkeys(standing.values())
    )
    return (
        f"This run {danger}, and runs are approved to start without a prompt (in {', '.join(standing)}). "
        f"Ask the user to {mend}, or to withdraw the approval: {again}"
    )
