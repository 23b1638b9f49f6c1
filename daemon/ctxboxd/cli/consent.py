"""`ctxbox grant` and `ctxbox trust`. They widen the sandbox, so they ask the user on a terminal."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator

from msgspec.structs import replace

from ctxbox.parser import parse
from ctxbox.paths import Paths
from ctxboxd.cli.terminal import confirm, exiting_on_error, this_process, why_hosts_cannot_be_opened
from ctxboxd.config.approvals import EVERYWHERE, Approval, fingerprint, read_approvals, update_approval
from ctxboxd.config.claude_rules import load_editor_settings, project_settings, read_settings_file
from ctxboxd.config.schema import decode_settings_text, parse_layer
from ctxboxd.config.store import PROJECT_FILE, Config, ConfigStore
from ctxboxd.git_relay.question import Question, relay_question
from ctxboxd.git_relay.settings import UserSettings
from ctxboxd.grants.grant import Grant
from ctxboxd.grants.presets import ALL
from ctxboxd.grants.resolver import GrantResolver
from ctxboxd.grants.settings import redacted_settings, with_wildcards
from ctxboxd.network.addresses import HOST_PATTERN
from ctxboxd.project import Caller, Workspace, find_workspace
from ctxboxd.runs import journal
from ctxboxd.sandbox.planner import absolute_paths, writable_roots
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable
from ctxboxd.support.variables import expand_paths


def _without_grant(approval: Approval, name: str) -> Approval:
    grants = tuple(other for other in approval.grants if other != name)
    hosts = {other: added for other, added in approval.hosts.items() if other != name}
    git_settings = {other: seen for other, seen in approval.git_settings.items() if other != name}
    return replace(approval, grants=grants, hosts=hosts, git_settings=git_settings)


def _with_grant(approval: Approval, name: str, question: Question) -> Approval:
    others = _without_grant(approval, name)
    added = tuple(dict.fromkeys([*approval.hosts.get(name, ()), *question.hosts]))
    hosts = others.hosts | {name: added} if added else others.hosts
    git_settings = others.git_settings | ({name: question.git_settings} if question.git_settings else {})
    return replace(others, grants=(*others.grants, name), hosts=hosts, git_settings=git_settings)


def _writable(config: Config, caller: Caller, workspace: Workspace) -> list[str]:
    return writable_roots(workspace, absolute_paths(config.settings.sandbox.write, workspace, caller.home))


def _what_it_opens(name: str, config: Config, caller: Caller, workspace: Workspace, new_hosts: list[str]) -> str:
    """Describes the variables, files and hosts that a grant gives to scripts."""
    if name == ALL:
        return "  your whole environment, every credential file, and the whole network"
    grant = config.settings.known_grants[name]
    writable = _writable(config, caller, workspace)
    hosts = [*GrantResolver().hosts(grant, caller, writable), *config.added_hosts.get(name, ()), *new_hosts]
    files = [*filter(os.path.exists, expand_paths(grant.files, caller.env, caller.home))]
    settings = with_wildcards(expand_paths(grant.settings, caller.env, caller.home))
    with_secrets = redacted_settings(caller)
    files += (path for path in settings if os.path.realpath(path) in with_secrets)
    parts = {"variables": (*grant.env, *grant.tokens), "files": files, "hosts": hosts}
    lines = [f"  {title}: {', '.join(dict.fromkeys(items)) or 'none'}" for title, items in parts.items()]
    return "\n".join([*lines, *_who_holds_tokens(grant, config, caller, writable)])


def _who_holds_tokens(grant: Grant, config: Config, caller: Caller, writable: list[str]) -> Iterator[str]:
    sandbox = config.settings.sandbox
    if not grant.with_stand_ins and not grant.tokens:
        return
    if sandbox.mode == "none" or ALL in config.grants or sandbox.network == "allow":
        reason = "with the network open, their requests don't pass through ctxbox"
    elif why_hosts_cannot_be_opened():
        reason = "the sandbox has no proxy here, so this grant works only with the network open"
    elif allowed := [name for name in grant.tokens if name in sandbox.env]:
        reason = f"you have allowed {allowed[0]}"
    else:
        reason = (
            GrantResolver().reason_to_hold_tokens(grant, caller, writable, sandbox.env) if grant.with_stand_ins else ""
        )
    if reason:
        yield f"Scripts will hold the token itself: {reason}."
    else:
        which = "tokens" if grant.with_stand_ins else ", ".join(grant.tokens)
        yield f"Scripts get stand-ins for {which}, and ctxbox puts the real values into their requests to those hosts."


def _listing(config: Config) -> str:
    def state(name: str) -> str:
        if name not in config.grants:
            return "-"
        added = config.added_hosts.get(name)
        return f"granted, with {', '.join(added)}" if added else "granted"

    return "\n".join(f"{name:<10}{state(name)}" for name in (*config.settings.known_grants, ALL))


def _log_grant(workspace: Workspace, subject: str, detail: str) -> None:
    journal.append(f"{Paths(os.environ).projects}/{workspace.key}", "granted", printable(subject), detail)


def _revoke(store: ConfigStore, caller: Caller, workspace: Workspace, name: str, project: str) -> str:
    """Takes a grant back for one project or for all, and says if something else still gives it."""
    update_approval(store.config_dir, project, lambda old: _without_grant(old, name))
    _log_grant(workspace, name, "revoked")
    if name not in store.for_workspace(workspace, caller, workspace.root).grants:
        return f"Revoked {name}."
    approvals = read_approvals(store.config_dir)
    for other, which, flag in ((EVERYWHERE, "every", " --user"), (workspace.project, "this", "")):
        if name in approvals.get(other, Approval()).grants:
            return f"{name} is still granted to {which} project. To take that back: ctxbox grant {name}{flag} --revoke"
    return f"{name} is still granted by `grants` in a config file."


def _grant(store: ConfigStore, caller: Caller, workspace: Workspace, options: Namespace) -> str:
    name = options.name
    hosts = options.hosts or []
    project = EVERYWHERE if options.user else workspace.project
    if hosts and (name in (None, ALL) or options.revoke):
        raise Refusal("--host adds a host to one grant, as in `ctxbox grant pip --host files.example.org`.")
    if name and options.revoke:
        return _revoke(store, caller, workspace, name, project)
    config = store.for_workspace(workspace, caller, workspace.root)
    if name is None:
        return _listing(config)
    # With --user, a grant that only this project defines would be unknown elsewhere, and stop all runs there.
    known = (store.for_user() if options.user else config.settings).known_grants
    if name != ALL and name not in known:
        raise Refusal(f"There is no grant {name!r}. Choose from {', '.join(known)} and all, or define [grant.{name}].")
    if name != ALL and known[name].is_relayed:
        user = UserSettings(caller, workspace, _writable(config, caller, workspace))
        question = relay_question(name, config, user, hosts, options.user)
    elif wrong := [host for host in hosts if not re.fullmatch(HOST_PATTERN, host)]:
        raise Refusal(f"{wrong[0]!r} is not a host. Give a name, perhaps with a port, such as files.example.org.")
    else:
        question = Question(_what_it_opens(name, config, caller, workspace, hosts), hosts)
    opening = f"Every script that an agent runs in {project or 'any project'} will get:"
    confirm(f"{opening}\n{question.text}", f"Grant {name}?")
    update_approval(store.config_dir, project, lambda old: _with_grant(old, name, question))
    _log_grant(workspace, f"{name}, for every project" if options.user else name, ", ".join(question.hosts))
    return f"Granted {name}. To undo: ctxbox grant {name}{' --user' if options.user else ''} --revoke"


def _trust(store: ConfigStore, workspace: Workspace, revoke: bool) -> str:
    if revoke:
        update_approval(store.config_dir, workspace.project, lambda old: replace(old, trusted=()))
        return f"{workspace.project} is no longer trusted."
    # The fingerprint of each thing to be trusted, with the text that the user is shown for it.
    shown: dict[str, str] = {}
    file = f"{workspace.root}/{PROJECT_FILE}"
    if content := read_settings_file(file):
        parse_layer(content, file)  # This refuses a file with mistakes.
        text = decode_settings_text(content).replace("\r\n", "\n").strip()
        shown[fingerprint(content)] = f"{file}:\n{text}"
    for file in project_settings((workspace.root, workspace.project), workspace.repository):
        if (settings := load_editor_settings(file)).allow:
            shown[settings.allow_fingerprint] = "\n  ".join([f"{file} allows:", *settings.allow])
    if not shown:
        return f"{workspace.root} has no {PROJECT_FILE} and no allow rules, so there is nothing to trust."
    confirm("\n\n".join(shown.values()) + "\n", "Let these settings count, until they change?")
    update_approval(store.config_dir, workspace.project, lambda old: replace(old, trusted=tuple(shown)))
    _log_grant(workspace, "trust in the project's own settings", "")
    return "Trusted. To undo: ctxbox trust --revoke"


def run(options: Namespace) -> str:
    store = ConfigStore(Paths(os.environ))
    caller = this_process()
    workspace = find_workspace(caller)
    if options.command == "grant":
        return _grant(store, caller, workspace, options)
    return _trust(store, workspace, options.revoke)


def main() -> None:
    options = parse(sys.argv[1:])
    with exiting_on_error():
        print(printable(run(options)))


if __name__ == "__main__":
    main()
