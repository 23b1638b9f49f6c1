"""`ctxbox install`, `uninstall` and `service`. They run as the user's own process, not in the daemon."""

import difflib
import json
import os
import sys
from argparse import Namespace

from ctxbox import lifecycle
from ctxbox.connection import call
from ctxbox.parser import build_parser
from ctxbox.paths import Paths
from ctxbox.startup import ClientError
from ctxboxd.commands import preapproval, service
from ctxboxd.config.approvals import EVERYWHERE, standing_preapprovals
from ctxboxd.editors import installer
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.table import EDITORS
from ctxboxd.project.caller import Caller
from ctxboxd.project.workspace import find_workspace
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable

_DRY_RUN = "Dry run: nothing was changed."
# What a command returns: the files that it concerns, and the lines to print.
Done = tuple[list[str], list[str]]


def _diff(change: installer.FileEdit) -> list[str]:
    old, new = (change.before or "").splitlines(), (change.after or "").splitlines()
    return list(difflib.unified_diff(old, new, change.file, change.file, n=0, lineterm=""))


def _sandbox_warnings() -> list[str]:
    try:
        checks = call("doctor", {"runtimes": False})["checks"]
    except ClientError as error:
        return [f"warning: {error}"]
    return [check["detail"] for check in checks if check["name"] == "sandbox" and check["status"] != "ok"]


def _steps_left(editor: Editor, approved_in: tuple[str, ...], installation: str) -> list[str]:
    lines = [f"ctxbox is installed in {editor.name}."]
    if approved_in:
        places = "every project" if EVERYWHERE in approved_in else ", ".join(approved_in)
        lines.append(f"Running, reading and searching need no prompt in {places}.")
    elif editor.can_approve:
        lines.append(
            f"To spare the prompt before each sandboxed run: ctxbox install {installation} --approve"
        )
    return [*lines, f"Next: {editor.next_step}"]


def _editor(options: Namespace, caller: Caller, paths: Paths) -> Done:
    editor, installing = EDITORS[options.editor], options.command == "install"
    workspace, approves = find_workspace(caller), installing and options.approve
    if approves and not editor.can_approve:
        raise Refusal(
            f"ctxbox can't approve its tools in {editor.name}. Install it without --approve, and allow them there."
        )
    site = editor.name, workspace.root if options.project else None, caller.env, caller.home
    installation = f"{editor.name} --project" if options.project else editor.name
    place = editor.approval_place(workspace.project, options.project)
    recorded = standing_preapprovals(
        paths.config_dir, installation, workspace.project if options.project else None
    )
    standing = installer.approved_places(*site, recorded)
    approved_in = tuple(dict.fromkeys([*standing, place])) if approves else standing
    planned = installer.planned(*site, approved_in)
    found = installer.changes(planned, paths.data, installing)
    changed = [change for change in found if change.before != change.after]
    files = [change.file for change in changed]
    if options.dry_run:
        return (files, [*(line for change in changed for line in _diff(change)), _DRY_RUN])
    # The daemon must know of an approval from before it is given until after it is gone.
    if approves:
        preapproval.ask(editor, place, caller, workspace, paths)
        preapproval.record(paths.config_dir, place, installer.approving_files(planned), installation)
        found = installer.changes(planned, paths.data, installing)  # The editor may have written meanwhile.
    installer.apply(found, paths.data, installing)
    lines = [f"{'removed' if change.after is None else 'wrote'} {change.file}" for change in changed]
    if installing:
        lines += [*_sandbox_warnings(), *_steps_left(editor, approved_in, installation)]
    elif standing:
        preapproval.forget(paths.config_dir, standing, installer.approving_files(planned))
        lines.append(
            f"The approval is withdrawn. Restart {editor.name}, as an open session may still hold it."
        )
    return (files, lines or [f"ctxbox was not installed in {editor.name}."])


def _service(options: Namespace, caller: Caller, paths: Paths) -> Done:
    units = service.service_files(paths, caller.env, caller.home)
    if options.dry_run:
        return (list(units), [*(f"# {path}\n{content}" for path, content in units.items()), _DRY_RUN])
    if options.action == "uninstall":
        problem, lines = service.uninstall_service(units), [f"removed {path}" for path in units]
    elif lifecycle.status(paths).get("jobs"):
        raise Refusal(
            "The daemon has jobs running, and must stop to hand over its socket. Try again when they end."
        )
    else:
        lifecycle.stop(paths)
        problem, lines = service.install_service(units, paths), [f"wrote {path}" for path in units]
    if problem:
        lines.append(f"warning: {problem}. ctxbox still starts on demand.")
    return (list(units), lines)


def main() -> None:
    options = build_parser().parse_args()
    act = _service if options.command == "service" else _editor
    try:
        files, lines = act(options, Caller(cwd=os.getcwd(), env=dict(os.environ)), Paths(os.environ))
    except (Refusal, ClientError, OSError) as error:
        sys.exit(f"ctxbox: {printable(str(error))}")
    text = printable("\n".join(lines))
    print(json.dumps({"text": text, "failed": False, "files": files}) if options.json else text)


if __name__ == "__main__":
    main()
