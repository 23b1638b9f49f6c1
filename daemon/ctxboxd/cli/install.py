"""`ctxbox install`, `ctxbox uninstall` and `ctxbox service`."""

import difflib
import json
import os
import sys
from argparse import Namespace
from collections.abc import Collection
from functools import partial

from msgspec.structs import replace

from ctxbox.connection import call, daemon_status, stop_daemon
from ctxbox.parser import parse
from ctxbox.paths import Paths
from ctxbox.startup import ClientError
from ctxbox.system import SYSTEM
from ctxboxd.cli.service import install_service, service_files, uninstall_service
from ctxboxd.cli.terminal import confirm, exiting_on_error, this_process
from ctxboxd.config.approvals import (
    EVERYWHERE,
    Approval,
    active_preapprovals,
    approvals_present,
    read_approvals,
    update_approval,
)
from ctxboxd.config.store import ConfigStore
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import EditorInstance
from ctxboxd.editors.installer import (
    FileEdit,
    apply_edits,
    configured_shell,
    installation_state,
    plan_edits,
    registrations_for,
    shell_registrations_for,
    with_approvals,
)
from ctxboxd.editors.registration import APPROVED_TOOLS, Registration
from ctxboxd.editors.shell_call import is_stand_in
from ctxboxd.project import Caller, Workspace, find_workspace
from ctxboxd.sandbox.backends.all_backends import NATIVE
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import is_within
from ctxboxd.support.text import printable

_DRY_RUN = "Dry run: nothing was changed."
# The files that a command changed, or in a dry run would change, and the lines to print.
_Report = tuple[list[str], list[str]]


def _confirm_approval(editor: Editor, where: str, caller: Caller, workspace: Workspace, paths: Paths) -> None:
    """Tells the user what `--approve` allows and which of their rules it bypasses, and asks."""
    settings = ConfigStore(paths).for_workspace(workspace, caller, workspace.root).settings
    instance = EditorInstance(caller.env, caller.home, workspace.root, paths.data)
    network = "the whole network" if settings.sandbox.network == "allow" else "the hosts that you allow or grant"
    lines = [
        f"{editor.name} will call these without asking, in {'every project' if where == EVERYWHERE else where}:",
        f"  {', '.join(APPROVED_TOOLS)}",
        f"They run any script that ctxbox's rules allow, in its sandbox. It can change the project, read most of "
        f"your files and reach {network}.",
        "This doesn't approve fetching or undo. A run with no sandbox, or with the grant `all`, will be refused.",
        f"These rules of {editor.name} won't apply to them:",
        "  its prompt before each command or edit",
        *(f"  {rule}" for rule in editor.bypassed_rules(instance, settings.policy.inherit)),
        f"To deny a command or a path to scripts, add it to policy.deny in {paths.config_file}.",
    ]
    confirm("\n".join(lines), "Approve them?", "lets an agent run scripts without asking")


def _projects_with_approvals(config_dir: str) -> list[str]:
    return [project for project, approval in read_approvals(config_dir).items() if approval.preapproved]


def _forget_approvals(config_dir: str, projects: Collection[str], items: list[Registration]) -> None:
    files = {item.file for item in with_approvals(items)}

    def without_files(old: Approval) -> Approval:
        return replace(old, preapproved={file: name for file, name in old.preapproved.items() if file not in files})

    for project in set(projects) & set(_projects_with_approvals(config_dir)):
        update_approval(config_dir, project, without_files)


def _diff(edit: FileEdit) -> list[str]:
    old, new = (edit.before or "").splitlines(), (edit.after or "").splitlines()
    return list(difflib.unified_diff(old, new, edit.file, edit.file, n=0, lineterm=""))


def _apply(edits: list[FileEdit], options: Namespace, paths: Paths) -> _Report:
    """Makes the edits, or in a dry run shows them."""
    changed = [edit for edit in edits if edit.before != edit.after]
    outcomes = {edit.file: "removed" if edit.after is None else "wrote" for edit in changed}
    files = list(outcomes)
    if options.dry_run:
        return files, [*(line for edit in changed for line in _diff(edit)), _DRY_RUN]
    apply_edits(edits, paths.data, installing=options.command == "install")
    return files, [f"{outcome} {file}" for file, outcome in outcomes.items()]


def _sandbox_warnings() -> list[str]:
    try:
        checks = call("doctor", {"runtimes": False})["checks"]
    except ClientError as error:
        return [f"warning: {error}"]
    problems = {check["name"]: check["detail"] for check in checks if check["status"] != "ok"}
    # The sandbox's own lines refer to those of the backends that don't work.
    return [f"{name}: {problems[name]}" for name in (*NATIVE, "sandbox") if name in problems and "sandbox" in problems]


def _check_stand_in(editor: Editor, items: list[Registration], instance: EditorInstance) -> None:
    """Raises Refusal if `--shell` can't work in this editor, or with its present settings."""
    if not items:
        raise Refusal(
            f"{editor.name} has no setting for its shell, so ctxbox can't stand in for that. No file was changed. "
            f"Install without --shell, and to confine the shell use its own sandbox: {editor.own_sandbox}."
        )
    if conflict := editor.shell_conflict(instance):
        raise Refusal(f"{conflict}. No file was changed.")


def _install(options: Namespace, caller: Caller, paths: Paths) -> _Report:
    editor = EDITORS[options.editor]
    workspace = find_workspace(caller)
    if options.approve and not editor.can_approve:
        raise Refusal(
            f"ctxbox can't approve its tools in {editor.name}. Install it without --approve, and allow them there."
        )
    installation = f"{editor.name} --project" if options.project else editor.name
    project = workspace.root if options.project else None
    where = editor.approval_scope(workspace.project, options.project)
    items = registrations_for(editor.name, project, caller.env, caller.home, (where,) if options.approve else ())
    for_shell = shell_registrations_for(editor.name, project, caller.env, caller.home)
    if options.shell:
        _check_stand_in(editor, for_shell, EditorInstance(caller.env, caller.home, workspace.root, paths.data))
    if has_stand_in := options.shell or is_stand_in(configured_shell(for_shell)):
        items += for_shell
    if options.approve and not options.dry_run:
        plan_edits(items, paths.data, installing=True)  # A bad file is refused before the user is asked.
        _confirm_approval(editor, where, caller, workspace, paths)
        # The record tells the daemon in which files to look for the approval.
        added = {item.file: installation for item in with_approvals(items)}
        update_approval(paths.config_dir, where, lambda old: replace(old, preapproved=old.preapproved | added))
    files, lines = _apply(plan_edits(items, paths.data, installing=True), options, paths)
    if options.dry_run:
        return files, lines

    lines += [*_sandbox_warnings(), f"ctxbox is installed in {editor.name}."]
    if has_stand_in:
        lines.append("Its own shell runs in the sandbox. When that blocks something, `ctxbox allow` offers to open it.")
    elif for_shell:
        lines.append(f"To run its own shell in the sandbox too: ctxbox install {installation} --shell")
    if options.approve:
        lines.append("Running, reading and searching are approved, unless a rule of your own names those tools.")
    elif editor.can_approve and installation not in active_preapprovals(paths.config_dir, workspace, caller).values():
        lines.append(f"To spare the prompt before each sandboxed run: ctxbox install {installation} --approve")
    return files, [*lines, f"Next: {editor.next_step}"]


def _uninstall(options: Namespace, caller: Caller, paths: Paths) -> _Report:
    editor = EDITORS[options.editor]
    workspace = find_workspace(caller)
    project = workspace.root if options.project else None
    approved_in = [editor.approval_scope(workspace.project, options.project)]
    if not options.project:
        approved_in += _projects_with_approvals(paths.config_dir)
    registrations = partial(registrations_for, editor.name, project, caller.env, caller.home)
    items = registrations(tuple(dict.fromkeys(approved_in)))
    if project and installation_state(registrations(), paths.data) == "absent":
        # Nothing is installed in this project, so an approval in the user's files is another installation's.
        items = [item for item in items if is_within(item.file, project)]
    for_shell = shell_registrations_for(editor.name, project, caller.env, caller.home)
    items = [*reversed(for_shell), *([] if options.shell else items)]
    was_approved = any(any(approvals_present(item)) for item in with_approvals(items))
    edits = plan_edits(items, paths.data, installing=False)
    files, lines = _apply(edits, options, paths)
    if options.dry_run:
        return files, lines

    _forget_approvals(paths.config_dir, approved_in, items)
    if was_approved and files:
        lines.append(f"The approval is withdrawn. Restart {editor.name}, as an open session may still hold it.")
    if any(item.script and item.file in files for item in for_shell):
        lines.append(f"Restart {editor.name}: the shell of an open session is gone.")
    if options.shell:
        return files, lines or [f"The shell of {editor.name} was not in the sandbox."]
    changed_hook_files = {item.file for item in items if item.hooks and item.file in files}
    has_other_hooks = any(edit.after for edit in edits if edit.file in changed_hook_files)
    if editor.step_after_uninstall and has_other_hooks:
        lines.append(f"Next: {editor.step_after_uninstall}")
    return files, lines or [f"ctxbox was not installed in {editor.name}."]


def _service(options: Namespace, caller: Caller, paths: Paths) -> _Report:
    units = service_files(paths, caller.env, caller.home)
    if options.action == "uninstall":
        units = {path: content for path, content in units.items() if os.path.exists(path)}
        if not units:
            return [], ["The service was not installed."]
    if options.dry_run:
        return list(units), [*(f"# {path}\n{content}" for path, content in units.items()), _DRY_RUN]
    if options.action == "uninstall":
        problem = uninstall_service(units)
        lines = [f"removed {path}" for path in units]
    elif daemon_status(paths).get("jobs"):
        raise Refusal("The daemon has jobs running, and must stop to hand over its socket. Try again when they end.")
    else:
        stop_daemon(paths)
        problem = install_service(units, paths)
        lines = [f"wrote {path}" for path in units]
        if SYSTEM.if_not_permitted:
            lines.append(f"note: {SYSTEM.if_not_permitted}")
    if problem:
        lines.append(f"warning: {problem}. ctxbox still starts on demand.")
    return list(units), lines


def main() -> None:
    options = parse(sys.argv[1:])
    command = {"install": _install, "uninstall": _uninstall, "service": _service}[options.command]
    with exiting_on_error():
        files, lines = command(options, this_process(), Paths(os.environ))
    text = printable("\n".join(lines))
    print(json.dumps({"text": text, "failed": False, "files": files}) if options.json else text)


if __name__ == "__main__":
    main()
