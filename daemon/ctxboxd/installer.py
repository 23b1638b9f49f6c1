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
from ctxboxd.digest.text import printable
from ctxboxd.errors import Refusal
from ctxboxd.hosts import install, service
from ctxboxd.project.caller import Caller
from ctxboxd.project.workspace import find_workspace

_NEXT_STEPS = {
    "codex": "Start Codex, and trust the new hooks under /hooks.",
    "claude-code": "Start a new session. A project's .mcp.json needs your approval there.",
}


def _editor(options: Namespace, caller: Caller, paths: Paths) -> tuple[list[str], list[str]]:
    installing = options.command == "install"
    project = find_workspace(caller).root if options.project else None
    found = install.changes(
        install.planned(options.host, project, caller.env, caller.home), paths.data, installing
    )
    changed = [change for change in found if change.before != change.after]
    files = [change.file for change in changed]
    if options.dry_run:
        sides = (
            (change.file, (change.before or "").splitlines(), (change.after or "").splitlines())
            for change in changed
        )
        diffs = (difflib.unified_diff(old, new, file, file, n=0, lineterm="") for file, old, new in sides)
        return files, [*(line for diff in diffs for line in diff), "Dry run: nothing was changed."]
    install.apply(found, paths.data, installing)
    lines = [f"{'removed' if change.after is None else 'wrote'} {change.file}" for change in changed]
    if not installing:
        return files, lines or [f"ctxbox was not installed in {options.host}."]
    try:
        checks = call("doctor", {"runtimes": False})["checks"]
        lines += [
            check["detail"] for check in checks if check["name"] == "sandbox" and check["status"] != "ok"
        ]
    except ClientError as error:
        lines.append(f"warning: {error}")
    return files, [
        *lines,
        f"ctxbox is installed in {options.host}. {_NEXT_STEPS.get(options.host, 'Restart it.')}",
    ]


def _service(options: Namespace, caller: Caller, paths: Paths) -> tuple[list[str], list[str]]:
    units = service.service_files(paths, caller.env, caller.home)
    if options.dry_run:
        return list(units), [
            *(f"# {path}\n{content}" for path, content in units.items()),
            "Dry run: nothing was changed.",
        ]
    if options.action == "uninstall":
        problem, lines = service.uninstall_service(units), [f"removed {path}" for path in units]
    else:
        if lifecycle.status(paths).get("jobs"):
            raise Refusal(
                "The daemon has jobs running, and must stop to hand over its socket. Try again when they end."
            )
        lifecycle.stop(paths)
        problem, lines = service.install_service(units, paths), [f"wrote {path}" for path in units]
    return list(units), [
        *lines,
        *([f"warning: {problem}. ctxbox still starts on demand."] if problem else []),
    ]


def main() -> None:
    options = build_parser().parse_args()
    caller = Caller(cwd=os.getcwd(), env=dict(os.environ))
    try:
        files, lines = (_service if options.command == "service" else _editor)(
            options, caller, Paths(os.environ)
        )
    except (Refusal, ClientError, OSError) as error:
        sys.exit(f"ctxbox: {printable(str(error))}")
    text = printable("\n".join(lines))
    print(json.dumps({"text": text, "failed": False, "files": files}) if options.json else text)


if __name__ == "__main__":
    main()
