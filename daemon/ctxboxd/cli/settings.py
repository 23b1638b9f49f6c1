"""`ctxbox config`. Changing a setting can widen the sandbox, so it is no RPC method: it asks on a terminal."""

import difflib
import json
import os
import stat
import sys
from argparse import Namespace
from typing import Any, NamedTuple

import msgspec
import tomlkit
from msgspec.structs import replace

from ctxbox.parser import parse
from ctxbox.paths import Paths
from ctxboxd.cli.terminal import confirm
from ctxboxd.config.approvals import Approval, fingerprint, read_approvals, update_approval
from ctxboxd.config.inherited import read_settings_file
from ctxboxd.config.layers import ADDITIVE, USER_ONLY, decode_settings_text, leaves, parse_layer, to_settings
from ctxboxd.config.schema import Settings
from ctxboxd.config.store import PROJECT_FILE, ConfigStore
from ctxboxd.grants.presets import ALL
from ctxboxd.policy.decide import Policy
from ctxboxd.policy.rules import RuleList
from ctxboxd.project.caller import Caller
from ctxboxd.project.workspace import Workspace, find_workspace
from ctxboxd.sandbox.backends.all_backends import NATIVE
from ctxboxd.sandbox.backends.unconfined import Unconfined
from ctxboxd.support.decoding import parse_toml
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import write_atomically
from ctxboxd.support.text import printable

Key = tuple[str, ...]
_DEFAULTS = dict(leaves(msgspec.to_builtins(Settings())))


class Effective(NamedTuple):
    key: str
    value: Any
    # Where the value comes from. With none, it is the default.
    files: list[str]


def _as_toml(value: Any) -> str:
    return "(not set)" if value is None else json.dumps(value, ensure_ascii=False)


def _unknown(key: Key) -> Refusal:
    close = difflib.get_close_matches(".".join(key), [*map(".".join, _DEFAULTS)], 1)
    next_step = f"Did you mean {close[0]}?" if close else "`ctxbox config` lists them."
    return Refusal(f"There is no setting {'.'.join(key)[:80]!r}. {next_step}")


def _show(
    store: ConfigStore, workspace: Workspace, caller: Caller, prefix: Key
) -> tuple[str, list[Effective]]:
    config = store.for_workspace(workspace, caller, workspace.root)
    files = (store.user_file, f"{workspace.root}/{PROJECT_FILE}")
    layers = {file: parse_layer(read_settings_file(file), file) for file in files}
    found = []
    for key, value in leaves(msgspec.to_builtins(config.settings)):
        setters = [file for file in files if key in layers[file]]
        setters = [file for file in setters if file == store.user_file or ".".join(key) not in config.ignored]
        if key[: len(prefix)] == prefix:
            found.append(Effective(".".join(key), value, setters if key in ADDITIVE else setters[-1:]))
    if not found:
        raise _unknown(prefix)
    lines = [
        f"{f'{key} = {_as_toml(value)}':<44}  # {', '.join(files) or 'default'}"
        for key, value, files in found
    ]
    return "\n".join([*lines, *(f"# {note}" for note in config.trust_notes)]), found


def _value(key: Key, text: str) -> Any:
    """Quotes may be left out around text, and brackets around a list. Only a rule may have a comma of its own."""
    usual = _DEFAULTS.get(key, ())
    is_list = isinstance(usual, tuple | list)
    try:
        [value] = parse_toml(f"value = {text}").values()
    except ValueError:
        if is_list and text.lstrip().startswith("["):
            raise Refusal("""Write a list with each text in quotes, as in '["a", "b"]'.""") from None
        if is_list and "," in text and key[0] != "policy":
            return [item for part in text.split(",") if part.strip() for item in _value(key, part.strip())]
        value = text
    if (usual is None or isinstance(usual, str)) and not isinstance(value, str):
        return text
    return [value] if is_list and not isinstance(value, list) else value


def _edited(content: bytes, file: str, key: Key, value: Any) -> bytes:
    """None takes the key out. Comments and layout stay."""
    try:
        table: Any = tomlkit.parse(decode_settings_text(content))
        document = table
        for name in key[:-1]:
            table = table.setdefault(name, {}) if value is not None else table.get(name, {})
        if value is None:
            table.pop(key[-1], None)
        else:
            table[key[-1]] = value
    except (ValueError, TypeError, AttributeError, tomlkit.exceptions.TOMLKitError) as error:
        raise Refusal(f"{file} can't be read ({error}). Correct it in an editor.") from None
    edited = tomlkit.dumps(document).encode()
    if value is None:
        return edited  # Whatever else is wrong with the file, taking a key out is a way to mend it.
    try:
        layer = parse_layer(edited, file)
    except Refusal as refusal:
        raise Refusal(
            f"Nothing was changed. {str(refusal).removesuffix(' Nothing runs until the file is fixed.')}"
        ) from None
    if key == ("sandbox", "backend") and value not in ("auto", Unconfined.name, *NATIVE):
        raise Refusal(f"Nothing was changed. This system has only {' and '.join(NATIVE)}.")
    if key in (("policy", "deny"), ("policy", "allow")):
        for problem in Policy(
            [RuleList(file, "deny" if key[1] == "deny" else "allow", tuple(layer.get(key, ())))], ("/",), "/"
        ).problems:
            raise Refusal(f"Nothing was changed. {problem.removesuffix(' Nothing runs until it is fixed.')}")
    return edited


def _change(store: ConfigStore, workspace: Workspace, key: Key, text: str | None, in_project: bool) -> str:
    name, file = ".".join(key), f"{workspace.root}/{PROJECT_FILE}" if in_project else store.user_file
    if text is not None and key not in _DEFAULTS and not (key[0] == "grant" and len(key) == 3):
        raise _unknown(key)
    if in_project and key in USER_ONLY and text is not None:
        raise Refusal(f"{name} is for the whole daemon, so leave out --project.")
    # A project's link could lead anywhere, while people do keep their own settings in a folder of dotfiles.
    if in_project and os.path.islink(file):
        raise Refusal(f"{file} is a link. Change the file that it leads to in an editor.")
    before, value = read_settings_file(file), None if text is None else _value(key, text)
    if (after := _edited(before, file, key, value)) == before:
        if key not in _DEFAULTS and key[0] != "grant":
            raise _unknown(key)
        return f"{file} needs no change."
    if key == ("grants",) and value:
        known = {ALL, *store.for_user().known_grants, *to_settings(parse_layer(after, file)).known_grants}
        for unknown in set(value) - known:
            raise Refusal(f"There is no grant {unknown!r}. `ctxbox grant` lists them.")
    diff = difflib.unified_diff(decode_settings_text(before).splitlines(), after.decode().splitlines(), n=0)
    confirm(
        "\n".join([f"In {file}:", *(line for line in [*diff][2:] if line[0] != "@")]),
        "Change it?",
        "changes a setting",
    )
    real = os.path.realpath(file)
    os.makedirs(os.path.dirname(real), mode=0o700, exist_ok=True)
    write_atomically(
        real,
        after,
        stat.S_IMODE(os.stat(real).st_mode) if before else 0o644 if in_project else 0o600,
        sync=True,
    )
    done = (
        f"{name} is no longer set in {file}."
        if value is None
        else f"Set {name} = {_as_toml(value)} in {file}."
    )
    if not in_project:
        return done
    # The user has now seen all that the file holds, unless it held something that they hadn't trusted.
    if (
        before
        and fingerprint(before)
        not in read_approvals(store.config_dir).get(workspace.project, Approval()).trusted
    ):
        return f"{done} What it widens counts after `ctxbox trust`."
    update_approval(
        store.config_dir,
        workspace.project,
        lambda old: replace(old, trusted=(*old.trusted, fingerprint(after))),
    )
    return done


def _act(options: Namespace) -> tuple[str, list[Effective]]:
    verb, words = (
        (options.words[0], options.words[1:])
        if options.words[:1] in (["get"], ["set"], ["unset"])
        else ("", options.words)
    )
    words = words[0].split("=", 1) if len(words) == 1 else words
    is_unset = options.unset or verb == "unset"
    if len(words) not in ((1,) if is_unset else (2,) if verb == "set" else (0, 1) if verb else (0, 1, 2)):
        raise Refusal("Give a key to show it, a key and one value to set it, or a key with --unset.")
    store, caller = ConfigStore(Paths(os.environ)), Caller(cwd=os.getcwd(), env=dict(os.environ))
    workspace, key = find_workspace(caller), tuple(words[0].split(".")) if words else ()
    if is_unset or len(words) == 2:
        return _change(store, workspace, key, None if is_unset else words[1], options.project), []
    return _show(store, workspace, caller, key)


def main() -> None:
    options = parse(sys.argv[1:])
    try:
        text, found = _act(options)
    except (Refusal, OSError) as error:
        sys.exit(f"ctxbox: {printable(str(error))}")
    result = {"text": printable(text), "failed": False, "settings": [each._asdict() for each in found]}
    print(json.dumps(result) if options.json else result["text"])


if __name__ == "__main__":
    main()
