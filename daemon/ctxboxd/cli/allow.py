"""`ctxbox allow`. It widens the sandbox, so it asks the user on a terminal."""

import os
import sys
import time
from argparse import Namespace

from msgspec.structs import replace

from ctxbox.parser import parse
from ctxbox.paths import Paths
from ctxbox.system import SYSTEM
from ctxboxd.cli import consent
from ctxboxd.cli.terminal import confirm, exiting_on_error, this_process, why_hosts_cannot_be_opened
from ctxboxd.config.allowances import checked, danger_of, make_missing, spelled_out
from ctxboxd.config.approvals import EVERYWHERE, Approval, read_approvals, update_approval
from ctxboxd.config.scope import Scope, ScopeResolver
from ctxboxd.grants.allowance import LOOPBACK, SETTING_OF, Allowance, command_line, quoted
from ctxboxd.runs import journal
from ctxboxd.sandbox.planner import gpu_devices
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import within_any
from ctxboxd.support.text import printable, shorten

_RECENT_SECONDS, _MAX_CHOICES = 7 * 86_400, 15
# What the user should know of each kind, even where nothing about it is dangerous.
_CAVEATS = {
    "host": "They can send it anything that they can read.",
    "write": "What they change there is not in the history, and can't be undone.",
    "socket": "They can do whatever its server lets you do.",
    "device": "They can then reach its driver.",
}


def _what_it_opens(allowance: Allowance, scope: Scope, project: str) -> str:
    lines = [f"Every script that an agent runs in {project or 'any project'} may {allowance.action}."]
    if allowance.kind == "command":
        lines = [f"An agent in {project or 'any project'} may {allowance.action}, in a line of only listed commands."]
    if allowance.kind == "write" and not os.path.exists(allowance.value):
        is_folder = allowance.value.endswith("/")
        lines.append(f"It is made now, as an empty {'folder' if is_folder else 'file. For a folder, end it in /'}.")
    if danger := danger_of(allowance, scope):
        lines.append(f"WARNING: {danger}")
    elif caveat := _CAVEATS.get(allowance.kind):
        lines.append(caveat)
    return "\n".join(lines)


def _check_it_can_work(allowance: Allowance, paths: Paths) -> None:
    if allowance.kind in ("read", "write", "socket") and within_any(allowance.value, paths.private_folders):
        raise Refusal(f"{allowance.value} is ctxbox's own, which scripts may never reach.")
    if allowance.kind == "device" and sys.platform == "linux" and not gpu_devices():
        raise Refusal("This machine has no GPU device in /dev. Check its driver, or the container's options.")
    if allowance == LOOPBACK and not SYSTEM.shares_loopback:
        raise Refusal(
            "Only macOS needs this, so nothing was changed. Linux can tell a script's own servers from this machine's, "
            "so they need no step; `ctxbox doctor` says if your kernel is an exception. To reach a service of this "
            "machine, run `ctxbox allow host localhost:PORT`."
        )
    if allowance.kind == "host" and (why := why_hosts_cannot_be_opened()):
        raise Refusal(f"{why}. The next best is `ctxbox allow command PATTERN`.")


def _log(scope: Scope, allowance: Allowance, detail: str) -> None:
    journal.append(scope.data, "granted", printable(" ".join(allowance).strip()), detail)


def _allow(paths: Paths, scope: Scope, options: Namespace, project: str) -> str:
    allowance = checked(options.kind, options.value, scope)
    _check_it_can_work(allowance, paths)
    confirm(_what_it_opens(allowance, scope, project), "Allow that?")
    allowance = make_missing(allowance)
    update_approval(
        paths.config_dir, project, lambda old: replace(old, allowed=tuple(dict.fromkeys((*old.allowed, allowance))))
    )
    _log(scope, allowance, "" if project else "for every project")
    return f"Allowed, from the next run on. To take it back: {_revoke_command(allowance, project)}"


def _revoke_command(allowance: Allowance, project: str) -> str:
    return command_line((*allowance.arguments, *(() if project else ("--user",)), "--revoke"))


def _stored(paths: Paths, scope: Scope) -> dict[str, tuple[Allowance, ...]]:
    approvals = read_approvals(paths.config_dir)
    return {key: approvals.get(key, Approval()).allowed for key in (scope.workspace.project, EVERYWHERE)}


def _revoke(paths: Paths, scope: Scope, options: Namespace, project: str) -> str:
    allowance = spelled_out(options.kind, options.value.rstrip("/") or options.value[:1], scope)
    was_there = allowance in _stored(paths, scope)[project]
    update_approval(
        paths.config_dir,
        project,
        lambda old: replace(old, allowed=tuple(each for each in old.allowed if each != allowance)),
    )
    remaining = [other for other, allowed in _stored(paths, scope).items() if allowance in allowed]
    if was_there:
        _log(scope, allowance, "revoked")
    if remaining:
        which = "this" if remaining[0] else "every"
        return f"It is still allowed in {which} project. To take that back: {_revoke_command(allowance, remaining[0])}"
    if not was_there:
        raise Refusal("`ctxbox allow` hasn't allowed that here. See `ctxbox allow --list`.")
    return "Revoked. A job that is running keeps it until it ends."


def _listing(paths: Paths, scope: Scope) -> str:
    stored = _stored(paths, scope)
    rows = [(each, "this project" if key else "every project") for key, allowed in stored.items() for each in allowed]
    for kind, setting in SETTING_OF.items():
        in_force = (Allowance(kind, value) for value in getattr(scope.settings.sandbox, setting))
        rows += ((each, "a config file") for each in in_force if each not in scope.config.allowed)
    lines = [f"{kind:<9}{quoted(value)[1:-1]:<48} {source}" for (kind, value), source in rows]
    return "\n".join(lines) or "Nothing has been allowed here. `ctxbox grant` lists the grants."


def _recent_blocks(scope: Scope) -> list[journal.LogEntry]:
    """Returns the last entry for each thing that was blocked lately and still is, newest first."""
    done = {each.arguments for each in scope.config.allowed} | {("grant", name) for name in scope.config.grants}
    if scope.config.allows_loopback:
        done.add(LOOPBACK.arguments)
    latest: dict[tuple[str, ...], journal.LogEntry] = {}
    for event in reversed(journal.events(scope.data)):
        arguments = (*event.remedy[:-1], *(last.rstrip("/") for last in event.remedy[-1:]))
        if arguments and arguments not in done and event.time > time.time() - _RECENT_SECONDS:
            latest.setdefault(arguments, event)
    return list(latest.values())[:_MAX_CHOICES]


def _pick(paths: Paths, scope: Scope, options: Namespace) -> str:
    if not (blocks := _recent_blocks(scope)):
        return "Nothing that can be allowed was blocked here lately. See `ctxbox allow --help`."
    for number, event in enumerate(blocks, 1):
        print(printable(f"{number:>2}  {command_line(event.remedy)}"))
        when = time.strftime("%a %H:%M", time.localtime(event.time))
        print(printable(f"    {when}  {event.id}  {shorten(event.subject, 80)}"))
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return "To allow one, the user runs its command in a terminal."
    try:
        answer = input("Allow which? Give its number, or nothing to stop: ").strip()
    except (EOFError, KeyboardInterrupt):
        answer = ""
    if not answer:
        return "Nothing was changed."
    if not answer.isdecimal() or not 1 <= int(answer) <= len(blocks):
        raise Refusal(f"Give a number from 1 to {len(blocks)}. Nothing was changed.")
    chosen = parse([*blocks[int(answer) - 1].remedy, *(["--user"] if options.user else [])])
    return consent.run(chosen) if chosen.command == "grant" else _run(paths, scope, chosen)


def _run(paths: Paths, scope: Scope, options: Namespace) -> str:
    if options.list:
        return _listing(paths, scope)
    if options.kind is None and not options.revoke:
        return _pick(paths, scope, options)
    if options.kind == LOOPBACK.kind:
        options.value = options.value or ""
    if options.kind is None or options.value is None:
        raise Refusal("Give a kind and a value, as in `ctxbox allow host example.org`. See `ctxbox allow --help`.")
    change = _revoke if options.revoke else _allow
    return change(paths, scope, options, EVERYWHERE if options.user else scope.workspace.project)


def main() -> None:
    options = parse(sys.argv[1:])
    with exiting_on_error():
        paths = Paths(os.environ)
        # The data of a renamed project is the daemon's to move, so this process counts it as busy.
        scopes = ScopeResolver(paths, on_new_workspace=lambda _: None, is_busy=lambda _: True)
        print(printable(_run(paths, scopes.resolve(this_process()), options)))


if __name__ == "__main__":
    main()
