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
from ctxboxd.commands import service
from ctxboxd.editors import installer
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


def _editor(options: Namespace, caller: Caller, paths: Paths) -> Done:
    editor, installing = options.editor, options.command == "install"
    project = find_workspace(caller).root if options.project else None
    planned = installer.planned(editor, project, caller.env, caller.home)
    found = installer.changes(planned, paths.data, installing)
    changed = [change for change in found if change.before != change.after]
    files = [change.file for change in changed]
    if options.dry_run:
        return (files, [*(line for change in changed for line in _diff(change)), _DRY_RUN])
    installer.apply(found, paths.data, installing)
    lines = [f"{'removed' if change.after is None else 'wrote'} {change.file}" for change in changed]
    if installing:
        lines += [*_sandbox_warnings(), f"ctxbox is installed in {editor}. {EDITORS[editor].next_step}"]
    return (files, lines or [f"ctxbox was not installed in {editor}."])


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
