"""`ctxbox grant` and `ctxbox trust`. They widen the sandbox, so they are no RPC methods: they ask on a terminal."""

import os
import sys

from msgspec.structs import replace

from ctxbox.parser import build_parser
from ctxbox.paths import Paths
from ctxboxd.commands.terminal import confirm
from ctxboxd.config.approvals import Approval, fingerprint, update_approval
from ctxboxd.config.inherited import load_editor_settings, read_settings_file
from ctxboxd.config.layers import decode_settings_text, parse_layer
from ctxboxd.config.schema import Settings
from ctxboxd.config.store import PROJECT_FILE, ConfigStore
from ctxboxd.editors.claude_code import PROJECT_SETTINGS
from ctxboxd.grants.table import ALL
from ctxboxd.project.caller import Caller
from ctxboxd.project.workspace import Workspace, find_workspace
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import printable


def _set_grant(store: ConfigStore, workspace: Workspace, name: str, granted: bool) -> None:
    def change(old: Approval) -> Approval:
        others = tuple(other for other in old.grants if other != name)
        return replace(old, grants=(*others, name) if granted else others)

    update_approval(store.config_dir, workspace.project, change)


def _what_it_opens(name: str, settings: Settings) -> str:
    if name == ALL:
        return "  your whole environment, every credential file, and the whole network"
    grant = settings.known_grants[name]
    hosts = ("those that your own settings name",) if grant.named_hosts and not grant.hosts else grant.hosts
    parts = {"variables": grant.env, "files": grant.files, "hosts": hosts}
    return "\n".join(f"  {title}: {', '.join(items) or 'none'}" for title, items in parts.items())


def _grant(store: ConfigStore, caller: Caller, workspace: Workspace, name: str | None, revoke: bool) -> str:
    if name and revoke:
        _set_grant(store, workspace, name, granted=False)
    config = store.for_workspace(workspace, caller, workspace.root)
    known = config.settings.known_grants
    if name is None:
        return "\n".join(f"{key:<10}{'granted' if key in config.grants else '-'}" for key in (*known, ALL))
    if revoke and name in config.grants:
        return f"{name} is still granted by `grants` in a config file."
    if revoke:
        return f"Revoked {name}."
    if name != ALL and name not in known:
        raise Refusal(
            f"There is no grant {name!r}. Choose from {', '.join(known)} and all, or define [grant.{name}]."
        )
    opens = _what_it_opens(name, config.settings)
    confirm(f"Every script that an agent runs in {workspace.project} will get:\n{opens}", f"Grant {name}?")
    _set_grant(store, workspace, name, granted=True)
    return f"Granted {name}. To undo: ctxbox grant {name} --revoke"


def _trust(store: ConfigStore, workspace: Workspace, revoke: bool) -> str:
    if revoke:
        update_approval(store.config_dir, workspace.project, lambda old: replace(old, trusted=()))
        return f"{workspace.project} is no longer trusted."
    shown: dict[str, str] = {}
    file = f"{workspace.root}/{PROJECT_FILE}"
    if content := read_settings_file(file):
        parse_layer(content, file)
        text = decode_settings_text(content).replace("\r\n", "\n").strip()
        shown[fingerprint(content)] = f"{file}:\n{text}"
    checkouts = dict.fromkeys((workspace.root, workspace.project))
    for file in (f"{checkout}/{name}" for checkout in checkouts for name in PROJECT_SETTINGS):
        if (settings := load_editor_settings(file)).allow:
            shown[settings.allow_fingerprint] = "\n  ".join([f"{file} allows:", *settings.allow])
    if not shown:
        return f"{workspace.root} has no {PROJECT_FILE} and no allow rules, so there is nothing to trust."
    confirm("\n\n".join(shown.values()) + "\n", "Let these settings count, until they change?")
    update_approval(store.config_dir, workspace.project, lambda old: replace(old, trusted=tuple(shown)))
    return "Trusted. To undo: ctxbox trust --revoke"


def main() -> None:
    options = build_parser().parse_args()
    store, caller = ConfigStore(Paths(os.environ)), Caller(cwd=os.getcwd(), env=dict(os.environ))
    try:
        workspace = find_workspace(caller)
        if options.command == "grant":
            print(printable(_grant(store, caller, workspace, options.name, options.revoke)))
        else:
            print(printable(_trust(store, workspace, options.revoke)))
    except (Refusal, OSError) as error:
        sys.exit(f"ctxbox: {printable(str(error))}")


if __name__ == "__main__":
    main()
