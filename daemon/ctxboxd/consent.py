"""`ctxbox grant` and `ctxbox trust`. They widen the sandbox, so they are no RPC methods: they ask on a terminal."""

import os
import sys

from msgspec.structs import replace

from ctxbox.parser import build_parser
from ctxbox.paths import Paths
from ctxboxd.config.approvals import fingerprint, update_approval
from ctxboxd.config.editor import PROJECT_SETTINGS, parse_editor_settings, read_settings_file
from ctxboxd.config.layers import decode_settings_text, parse_layer
from ctxboxd.config.store import PROJECT_FILE, ConfigStore
from ctxboxd.digest.text import printable
from ctxboxd.errors import Refusal
from ctxboxd.policy.grants import ALL, PRESETS, Preset
from ctxboxd.project.caller import Caller
from ctxboxd.project.workspace import Workspace, find_workspace


def _confirm(description: str, question: str) -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Refusal(
            "This widens the sandbox, so it needs the user's confirmation. Run it yourself, in a terminal."
        )
    print(printable(description))
    try:
        answer = input(f"{question} [y/N] ")
    except (EOFError, KeyboardInterrupt):
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        raise Refusal("Nothing was changed.")


def _grant(store: ConfigStore, caller: Caller, workspace: Workspace, name: str | None, revoke: bool) -> str:
    if name and revoke:
        update_approval(
            store.config_dir,
            workspace.project,
            lambda old: replace(old, grants=tuple(g for g in old.grants if g != name)),
        )
    config = store.for_workspace(workspace, caller, workspace.root)
    known = PRESETS | {
        key: Preset(own.env, own.files, own.hosts) for key, own in config.settings.grant.items()
    }
    if name is None:
        return "\n".join(f"{key:<10}{'granted' if key in config.grants else '-'}" for key in (*known, ALL))
    if revoke:
        return (
            f"{name} is still granted by `grants` in a config file."
            if name in config.grants
            else f"Revoked {name}."
        )
    if name != ALL and name not in known:
        raise Refusal(
            f"There is no grant {name!r}. Choose from {', '.join(known)} and all, or define [grant.{name}]."
        )
    opens = "  your whole environment, every credential file, and the whole network"
    if name != ALL:
        preset = known[name]
        hosts = preset.hosts or (
            () if name in config.settings.grant else ("those that your own settings name",)
        )
        parts = {"variables": preset.env, "files": preset.files, "hosts": hosts}
        opens = "\n".join(f"  {title}: {', '.join(items) or 'none'}" for title, items in parts.items())
    _confirm(f"Every script that an agent runs in {workspace.project} will get:\n{opens}", f"Grant {name}?")
    update_approval(
        store.config_dir,
        workspace.project,
        lambda old: replace(old, grants=tuple(dict.fromkeys((*old.grants, name)))),
    )
    return f"Granted {name}. To undo: ctxbox grant {name} --revoke"


def _trust(store: ConfigStore, workspace: Workspace, revoke: bool) -> str:
    if revoke:
        update_approval(store.config_dir, workspace.project, lambda old: replace(old, trusted=()))
        return f"{workspace.project} is no longer trusted."
    shown: dict[str, str] = {}
    file = f"{workspace.root}/{PROJECT_FILE}"
    if content := read_settings_file(file):
        parse_layer(content, file)
        shown[fingerprint(content)] = (
            f"{file}:\n" + decode_settings_text(content).replace("\r\n", "\n").strip()
        )
    for file in dict.fromkeys(
        f"{folder}/{name}" for folder in (workspace.root, workspace.project) for name in PROJECT_SETTINGS
    ):
        if (settings := parse_editor_settings(read_settings_file(file), file)).allow:
            shown[settings.allow_fingerprint] = "\n  ".join([f"{file} allows:", *settings.allow])
    if not shown:
        return f"{workspace.root} has no {PROJECT_FILE} and no allow rules, so there is nothing to trust."
    _confirm("\n\n".join(shown.values()) + "\n", "Let these settings count, until they change?")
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
