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
from ctxbox.system import SYSTEM
from ctxboxd.cli import preapproval, service
from ctxboxd.config.preapproved import given_by, standing_approvals
from ctxboxd.editors import installer
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.project.caller import Caller
from ctxboxd.project.workspace import find_workspace
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import is_within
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


def _applied(found: list[installer.FileEdit], options: Namespace, paths: Paths) -> Done:
    changed = [change for change in found if change.before != change.after]
    files = [change.file for change in changed]
    if options.dry_run:
        return (files, [*(line for change in changed for line in _diff(change)), _DRY_RUN])
    installer.apply(found, paths.data, options.command == "install")
    return (files, [f"{'removed' if change.after is None else 'wrote'} {change.file}" for change in changed])


def _install(options: Namespace, caller: Caller, paths: Paths) -> Done:
    editor, workspace = EDITORS[options.editor], find_workspace(caller)
    if options.approve and not editor.can_approve:
        raise Refusal(
            f"ctxbox can't approve its tools in {editor.name}. Install it without --approve, and allow them there."
        )
    installation = f"{editor.name} --project" if options.project else editor.name
    place = editor.approval_place(workspace.project, options.project)
    project, places = workspace.root if options.project else None, (place,) if options.approve else ()
    planned = installer.planned(editor.name, project, caller.env, caller.home, places)
    if options.approve and not options.dry_run:
        installer.changes(planned, paths.data, installing=True)  # Nobody should be asked in vain.
        preapproval.ask(editor, place, caller, workspace, paths)
        preapproval.record(paths.config_dir, place, planned, installation)
    files, lines = _applied(installer.changes(planned, paths.data, installing=True), options, paths)
    if options.dry_run:
        return (files, lines)
    lines += [*_sandbox_warnings(), f"ctxbox is installed in {editor.name}."]
    if options.approve:
        lines.append(
            "Running, reading and searching are approved, unless a rule of your own names those tools."
        )
    elif (
        editor.can_approve
        and installation not in standing_approvals(paths.config_dir, workspace, caller).values()
    ):
        lines.append(
            f"To spare the prompt before each sandboxed run: ctxbox install {installation} --approve"
        )
    return (files, [*lines, f"Next: {editor.next_step}"])


def _uninstall(options: Namespace, caller: Caller, paths: Paths) -> Done:
    editor, workspace = EDITORS[options.editor], find_workspace(caller)
    site = editor.name, workspace.root if options.project else None, caller.env, caller.home
    others = () if options.project else preapproval.recorded_places(paths.config_dir)
    places = tuple(dict.fromkeys([editor.approval_place(workspace.project, options.project), *others]))
    planned = installer.planned(*site, places)
    if options.project and installer.state(installer.planned(*site), paths.data) == "absent":
        # An approval in the user's own files is then some other installation's.
        planned = [item for item in planned if is_within(item.file, workspace.root)]
    was_approved = any(any(given_by(item)) for item in installer.approving(planned))
    found = installer.changes(planned, paths.data, installing=False)
    files, lines = _applied(found, options, paths)
    if options.dry_run:
        return (files, lines)
    preapproval.forget(paths.config_dir, places, planned)
    if was_approved and files:
        lines.append(
            f"The approval is withdrawn. Restart {editor.name}, as an open session may still hold it."
        )
    hook_files = {item.file for item in planned if item.hooks}
    if editor.step_after_uninstall and any(
        change.after for change in found if change.file in hook_files & {*files}
    ):
        lines.append(f"Next: {editor.step_after_uninstall}")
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
        lines += [f"note: {SYSTEM.if_not_permitted}"] if SYSTEM.if_not_permitted else []
    if problem:
        lines.append(f"warning: {problem}. ctxbox still starts on demand.")
    return (list(units), lines)


def main() -> None:
    options = build_parser().parse_args()
    act = {"install": _install, "uninstall": _uninstall, "service": _service}[options.command]
    try:
        files, lines = act(options, Caller(cwd=os.getcwd(), env=dict(os.environ)), Paths(os.environ))
    except (Refusal, ClientError, OSError) as error:
        sys.exit(f"ctxbox: {printable(str(error))}")
    text = printable("\n".join(lines))
    print(json.dumps({"text": text, "failed": False, "files": files}) if options.json else text)


if __name__ == "__main__":
    main()
