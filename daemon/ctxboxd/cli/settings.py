"""`ctxbox config`. Changing a setting can widen the sandbox, so it asks the user on a terminal."""

import difflib
import json
import os
import stat
import sys
from argparse import Namespace
from typing import Any

import msgspec
import tomlkit
from msgspec.structs import fields, replace

from ctxbox.parser import parse
from ctxbox.paths import Paths
from ctxboxd.cli.terminal import confirm, exiting_on_error, this_process
from ctxboxd.config.approvals import Approval, fingerprint, read_approvals, update_approval
from ctxboxd.config.claude_rules import read_settings_file
from ctxboxd.config.schema import (
    ADDITIVE,
    USER_ONLY,
    BadConfigFile,
    SandboxSettings,
    Settings,
    decode_settings_text,
    leaves,
    parse_layer,
    to_settings,
)
from ctxboxd.config.store import PROJECT_FILE, ConfigStore
from ctxboxd.editors.events import Json
from ctxboxd.grants.allowance import SETTING_OF, Allowance
from ctxboxd.grants.presets import ALL
from ctxboxd.policy.decide import Policy
from ctxboxd.policy.rules import RuleList
from ctxboxd.project import Caller, Workspace, find_workspace
from ctxboxd.sandbox.backends.all_backends import NATIVE
from ctxboxd.sandbox.backends.unconfined import Unconfined
from ctxboxd.support.decoding import parse_toml
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import write_atomically
from ctxboxd.support.text import printable

# A setting's dotted name, split at the dots.
_KeyPath = tuple[str, ...]
_DEFAULTS = dict(leaves(msgspec.to_builtins(Settings())))
# The command may begin with a verb, as `git config` does. This is how many words may follow each, or no verb.
_WORD_COUNTS = {"get": (0, 1), "set": (2,), "unset": (1,), None: (0, 1, 2)}


def _as_toml(value: Any) -> str:
    return "(not set)" if value is None else json.dumps(value, ensure_ascii=False)


def _unknown(key: _KeyPath) -> Refusal:
    close = difflib.get_close_matches(".".join(key), [*map(".".join, _DEFAULTS)], 1)
    next_step = f"Did you mean {close[0]}?" if close else "`ctxbox config` lists them."
    return Refusal(f"There is no setting {'.'.join(key)[:80]!r}. {next_step}")


def _key_of(allowance: Allowance) -> str:
    return next(each.encode_name for each in fields(SandboxSettings) if each.name == SETTING_OF[allowance.kind])


def _show(store: ConfigStore, workspace: Workspace, caller: Caller, prefix: _KeyPath) -> tuple[str, list[Json]]:
    """Returns the settings whose keys begin with `prefix`, each with the files that set it, as text and as a list."""
    config = store.for_workspace(workspace, caller, workspace.root)
    files = (store.user_file, f"{workspace.root}/{PROJECT_FILE}")
    layers = {file: parse_layer(read_settings_file(file), file) for file in files}
    found, lines = [], []
    for key, value in leaves(msgspec.to_builtins(config.settings)):
        if key[: len(prefix)] != prefix:
            continue
        name = ".".join(key)
        obeyed = (store.user_file,) if name in config.ignored else files
        setters = [file for file in obeyed if key in layers[file]]
        if key not in ADDITIVE:
            setters = setters[-1:]
        if key[0] == "sandbox" and any(each.value in value for each in config.allowed if _key_of(each) == key[1]):
            setters.append("ctxbox allow")
        found.append({"key": name, "value": value, "files": setters})
        assignment = f"{name} = {_as_toml(value)}"
        lines.append(f"{assignment:<44}  # {', '.join(setters) or 'default'}")
    if not found:
        raise _unknown(prefix)
    return "\n".join([*lines, *(f"# {note}" for note in config.trust_notes)]), found


def _parse_value(key: _KeyPath, text: str) -> Any:
    """Parses a value as TOML, in which quotes around text and brackets around a list may be left out.

    A list without brackets is split at commas, except in `policy`, since a rule may contain one.
    """
    default = _DEFAULTS.get(key, ())
    is_list = isinstance(default, tuple | list)
    try:
        [value] = parse_toml(f"value = {text}").values()
    except ValueError:
        if is_list and text.lstrip().startswith("["):
            raise Refusal("""Write a list with each text in quotes, as in '["a", "b"]'.""") from None
        if is_list and "," in text and key[0] != "policy":
            return [item for part in text.split(",") if part.strip() for item in _parse_value(key, part.strip())]
        value = text
    if (default is None or isinstance(default, str)) and not isinstance(value, str):
        return text
    return [value] if is_list and not isinstance(value, list) else value


def _edited(content: bytes, file: str, key: _KeyPath, value: Any) -> bytes:
    """Returns a file's content with the key set, or removed if `value` is None. Comments and layout stay."""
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
    return tomlkit.dumps(document).encode()


def _check_new_value(edited: bytes, file: str, key: _KeyPath, value: Any) -> None:
    """Raises Refusal if runs would be refused once the file had this content."""
    try:
        layer = parse_layer(edited, file)
    except BadConfigFile as error:
        raise Refusal(f"Nothing was changed. {error.problem}") from None
    if key == ("sandbox", "backend") and value not in ("auto", Unconfined.name, *NATIVE):
        raise Refusal(f"Nothing was changed. This system has only {' and '.join(NATIVE)}.")
    if key in (("policy", "deny"), ("policy", "allow")):
        rules = RuleList(file, "deny" if key[1] == "deny" else "allow", tuple(layer.get(key, ())))
        if problems := Policy([rules], ("/",), "/").problems:
            raise Refusal(f"Nothing was changed. {problems[0]}")


def _extend_trust(config_dir: str, project: str, before: bytes, after: bytes) -> bool:
    """Trusts a project's edited file if the user has now seen all of it, and returns whether they have."""
    if before and fingerprint(before) not in read_approvals(config_dir).get(project, Approval()).trusted:
        return False
    update_approval(config_dir, project, lambda old: replace(old, trusted=(*old.trusted, fingerprint(after))))
    return True


def _change(store: ConfigStore, workspace: Workspace, key: _KeyPath, text: str | None, in_project: bool) -> str:
    """Sets a key, or unsets it if `text` is None, once the user has confirmed. Returns what to print."""
    name = ".".join(key)
    file = f"{workspace.root}/{PROJECT_FILE}" if in_project else store.user_file
    if text is not None and key not in _DEFAULTS and not (key[0] == "grant" and len(key) == 3):
        raise _unknown(key)
    if in_project and key in USER_ONLY and text is not None:
        raise Refusal(f"{name} is for the whole daemon, so leave out --project.")
    # A link in a project could lead anywhere. The user's own file may be a link, as dotfile managers make them.
    if in_project and os.path.islink(file):
        raise Refusal(f"{file} is a link. Change the file that it leads to in an editor.")
    before = read_settings_file(file)
    value = None if text is None else _parse_value(key, text)
    after = _edited(before, file, key, value)
    # Unsetting isn't checked, since it is a way to mend a file that has other mistakes too.
    if value is not None:
        _check_new_value(after, file, key, value)
    if after == before:
        if key not in _DEFAULTS and key[0] != "grant":
            raise _unknown(key)
        return f"{file} needs no change."
    if key == ("grants",) and value:
        known = {ALL, *store.for_user().known_grants, *to_settings(parse_layer(after, file)).known_grants}
        if unknown := [grant for grant in value if grant not in known]:
            raise Refusal(f"There is no grant {unknown[0]!r}. `ctxbox grant` lists them.")

    diff = difflib.unified_diff(decode_settings_text(before).splitlines(), after.decode().splitlines(), n=0)
    changed_lines = [line for line in list(diff)[2:] if not line.startswith("@")]
    confirm("\n".join([f"In {file}:", *changed_lines]), "Change it?", "changes a setting")
    real = os.path.realpath(file)
    os.makedirs(os.path.dirname(real), mode=0o700, exist_ok=True)
    new_mode = 0o644 if in_project else 0o600
    write_atomically(real, after, stat.S_IMODE(os.stat(real).st_mode) if before else new_mode, sync=True)
    done = f"{name} is no longer set in {file}." if value is None else f"Set {name} = {_as_toml(value)} in {file}."
    if in_project and not _extend_trust(store.config_dir, workspace.project, before, after):
        return f"{done} What it widens counts after `ctxbox trust`."
    return done


def _run(options: Namespace) -> tuple[str, list[Json]]:
    """Returns the text to print, and the settings that it shows."""
    words = list(options.words)
    verb = words.pop(0) if words and words[0] in _WORD_COUNTS else None
    if options.unset:
        verb = "unset"
    if len(words) == 1:
        words = words[0].split("=", 1)
    if len(words) not in _WORD_COUNTS[verb]:
        raise Refusal("Give a key to show it, a key and one value to set it, or a key with --unset.")
    store = ConfigStore(Paths(os.environ))
    caller = this_process()
    workspace = find_workspace(caller)
    key = tuple(words[0].split(".")) if words else ()
    if verb == "unset":
        return _change(store, workspace, key, None, options.project), []
    if len(words) == 2:
        return _change(store, workspace, key, words[1], options.project), []
    return _show(store, workspace, caller, key)


def main() -> None:
    options = parse(sys.argv[1:])
    with exiting_on_error():
        text, found = _run(options)
    result = {"text": printable(text), "failed": False, "settings": found}
    print(json.dumps(result) if options.json else result["text"])


if __name__ == "__main__":
    main()
