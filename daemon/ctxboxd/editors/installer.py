"""Adds ctxbox to an editor's settings files, removes it again, and says how an installation stands.

Uninstalling must leave each file as it was. So each file has a receipt in `installed.json`, which lists what
installing created: the dotted path of a JSON container, the name of an approval, "" for the file itself, and the
absolute path of a folder. It also has the shell that a stand-in has replaced, after "shell ".
"""

import errno
import json
import os
import re
import shutil
import sys
from collections.abc import Collection, MutableMapping
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from ctxbox.paths import LOCATING_VARIABLES
from ctxboxd.editors import jsonc
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.events import Json, as_dict, as_list, value_at
from ctxboxd.editors.registration import (
    EDITOR_FLAG,
    QUICK_PROGRAM,
    SERVER_NAME,
    AllowEntries,
    InstallTarget,
    Registration,
    is_our_hook,
)
from ctxboxd.editors.settings import parse_settings, read_settings
from ctxboxd.editors.shell_call import SHELL_NAMES, is_stand_in, shell_behind
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import parents, read_small, write_atomically

# Claude Code's state file can be very large.
_MAX_FILE_BYTES = 1 << 28
# A receipt's entry for the file itself.
_THE_FILE = ""
_FORMER_SHELL = "shell "
_TOML_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|(#.*)""", re.DOTALL)


class FileEdit(NamedTuple):
    """A change to one file. `before` or `after` is None where there is no file."""

    item: Registration
    before: str | None
    after: str | None
    receipt: list[str]

    @property
    def file(self) -> str:
        return self.item.file


class _AllowEntry(NamedTuple):
    # What a receipt calls the entry.
    name: str
    # None for an item of a list.
    key: str | None
    value: object

    def is_in(self, container: Any) -> bool:
        return bool(value_at(container, self.key) == self.value) if self.key else self.value in as_list(container)


# Editing the text of one file. Each function raises ValueError for text that it can't understand.


def _containers(item: Registration) -> dict[tuple[str, ...], object]:
    """Returns the path and initial value of everything that must exist to hold our entries, outermost first."""
    found: dict[tuple[str, ...], object] = {(key,): value for key, value in (item.required or {}).items()}
    if item.server:
        found[(item.section,)] = {}
    if item.hooks:
        found[("hooks",)] = {}
        found |= {("hooks", event): [] for event in item.hooks}
    for path, entries in item.allowed:
        found |= {path[:depth]: {} for depth in range(1, len(path))}
        found[path] = type(entries)()
    if item.shell:
        found |= {item.shell.key[:depth]: {} for depth in range(1, len(item.shell.key))}
    return found


def _allow_entries(allowed: AllowEntries) -> list[_AllowEntry]:
    path, entries = allowed
    if isinstance(entries, dict):
        return [_AllowEntry(json.dumps([*path, key]), key, value) for key, value in entries.items()]
    return [_AllowEntry(json.dumps([*path, value]), None, value) for value in entries]


def approvals_in(text: str, item: Registration) -> list[bool]:
    """Returns, for each of the item's approvals, whether the text holds it."""
    if SERVER_NAME not in text:
        return [False]
    if item.is_approval:
        return [True]
    content = parse_settings(item.file, text)
    return [
        entry.is_in(value_at(content, *allowed.path)) for allowed in item.allowed for entry in _allow_entries(allowed)
    ]


def _names_its_editor(server: Json) -> bool:
    return EDITOR_FLAG in [*as_list(server.get("command")), *as_list(server.get("args"))]


def _merged_server(old: Json, item: Registration) -> Json:
    """Updates how a server's entry starts ctxbox, and keeps everything else that the user has set there."""
    ours = item.server or {}
    if not _names_its_editor(old):
        old = {key: value for key, value in old.items() if (key, value) not in item.former_server.items()}
    entry = old | {key: value for key, value in ours.items() if key not in old or key in ("command", "args")}
    for key in ("env", "environment"):
        variables = as_dict(old.get(key))
        users = {name: value for name, value in variables.items() if name not in LOCATING_VARIABLES}
        if users or key in ours:
            entry[key] = users | ours.get(key, {})
        elif variables:
            del entry[key]
    return entry


def _our_hooks(text: str, event: str) -> list[jsonc.Path]:
    """Returns the paths of our hooks in an event's list: whole groups, unless one also holds the user's hooks."""
    found: list[jsonc.Path] = []
    for index, entry in enumerate(as_list(jsonc.get(text, ["hooks", event]))):
        handlers = as_list(value_at(entry, "hooks"))
        if is_our_hook(entry) or (handlers and all(map(is_our_hook, handlers))):
            found.append([index])
        else:
            found += ([index, "hooks", at] for at, handler in enumerate(handlers) if is_our_hook(handler))
    return found


def _add_hook(text: str, event: str, entry: Json) -> str:
    """Adds a hook, or updates it where it stands, since Codex trusts each hook by its position."""
    if not (existing := _our_hooks(text, event)):
        return jsonc.add(text, ["hooks", event], None, entry)
    first, *duplicates = existing
    for duplicate in reversed(duplicates):
        text = jsonc.remove(text, ["hooks", event, *duplicate])
    is_in_users_group = len(first) > 1
    if is_in_users_group and "hooks" in entry:
        [entry] = entry["hooks"]
    return jsonc.put(text, ["hooks", event, *first], entry)


def _add_to_json(text: str, item: Registration) -> tuple[str, list[str]]:
    """Returns the text with our entries, and a receipt for the containers and approvals that are new."""
    if not text.strip():
        text = "{}\n"
    created = []
    for path, initial in _containers(item).items():
        if jsonc.get(text, path) is None:
            text = jsonc.add(text, path[:-1], path[-1], initial)
            created.append(".".join(path))
    if item.server:
        if (old := jsonc.get(text, [item.section, SERVER_NAME])) is None:
            text = jsonc.add(text, [item.section], SERVER_NAME, item.server)
        else:
            text = jsonc.put(text, [item.section, SERVER_NAME], _merged_server(as_dict(old), item))
    for event, hook in (item.hooks or {}).items():
        text = _add_hook(text, event, hook)
    for allowed in item.allowed:
        if not isinstance(jsonc.get(text, allowed.path), type(allowed.entries)):
            kind = "a list" if isinstance(allowed.entries, list) else "an object"
            raise ValueError(f"`{'.'.join(allowed.path)}` is not {kind}")
        for entry in _allow_entries(allowed):
            # What the user has already decided about a tool stays.
            if (entry.key or entry.value) not in jsonc.get(text, allowed.path):
                text = jsonc.add(text, allowed.path, entry.key, entry.value)
                created.append(entry.name)
    if item.shell:
        key, stand_in = item.shell
        if (former := jsonc.get(text, key)) is None:
            text = jsonc.add(text, key[:-1], key[-1], stand_in)
        else:
            text = jsonc.put(text, key, stand_in)
            created += [] if is_stand_in(former) else [f"{_FORMER_SHELL}{former}"]
    return text, created


def _remove_approvals(text: str, allowed: AllowEntries, receipt: Collection[str]) -> str:
    """Removes the approvals that the receipt lists, and leaves the user's own."""
    entries = _allow_entries(allowed)
    ours = [entry for entry in entries if entry.name in receipt]
    container = jsonc.get(text, allowed.path)
    # A complete set with no receipt is ours too, in a file that has been moved or copied.
    if not ours and all(entry.is_in(container) for entry in entries):
        ours = entries
    for entry in reversed(ours):
        if entry.is_in(container := jsonc.get(text, allowed.path)):
            text = jsonc.remove(text, [*allowed.path, entry.key or container.index(entry.value)])
    return text


def _remove_from_json(text: str, item: Registration, receipt: Collection[str] | None) -> str:
    if receipt is None:
        # The receipt is lost, so any container that is left empty is taken to be ours.
        receipt = [".".join(path) for path in _containers(item._replace(required=None))]
    original = text
    if item.server:
        text = jsonc.remove(text, [item.section, SERVER_NAME])
    for event in item.hooks or ():
        for hook in reversed(_our_hooks(text, event)):
            text = jsonc.remove(text, ["hooks", event, *hook])
    for allowed in item.allowed:
        text = _remove_approvals(text, allowed, receipt)
    if item.shell and is_stand_in(jsonc.get(text, item.shell.key)):
        former = [entry.removeprefix(_FORMER_SHELL) for entry in receipt if entry.startswith(_FORMER_SHELL)]
        text = jsonc.put(text, item.shell.key, former[-1]) if former else jsonc.remove(text, item.shell.key)
    if text == original:
        return text
    for path in reversed(_containers(item)):
        is_required_key = path[0] in (item.required or ())
        if ".".join(path) in receipt and (is_required_key or jsonc.is_empty(text, path)):
            text = jsonc.remove(text, path)
    return text


def _toml_comment(line: str) -> str:
    return next((match[1] for match in _TOML_STRING_OR_COMMENT.finditer(line) if match[1]), "")


def _with_comments_kept(before: str, after: str) -> str:
    """Puts back the comments that went with a table. tomlkit counts all up to the next table as a part of it."""
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    lines = []
    for kind, start, end, new_start, new_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        written = new[new_start:new_end]
        if kind != "equal":
            lost = (line if not line.strip() else _toml_comment(line) for line in old[start:end])
            kept = [line for line in lost if line.isspace() or line not in "".join(written)]
            lines += kept if "".join(kept).strip() else []
        lines += written
    return "".join(lines)


def _edit_toml(text: str, item: Registration, installing: bool) -> str:
    """Adds or removes the server's entry, which in TOML holds the approvals too."""
    import tomlkit

    assert item.server
    section = item.section
    document = tomlkit.parse(text)
    servers = document.get(section, {})
    if not isinstance(servers, MutableMapping):
        raise ValueError(f"`{section}` is not a table")
    old = value_at(document.unwrap(), section, SERVER_NAME)
    entry = _merged_server(as_dict(old), item)
    for (*_, key), approvals in item.allowed:
        if isinstance(approvals, dict) and isinstance(entry.get(key, {}), dict):
            entry[key] = approvals | entry.get(key, {})
    if old == (entry if installing else None):
        return text

    def block(entry: Json) -> str:
        return "\n" + tomlkit.dumps({section: {SERVER_NAME: entry}})

    # The entry is appended as text, so that removing it gives back the very same file.
    if old is not None and f"\n{text}".endswith(block(old)):
        text = text[: -len(block(old))]
    elif old is not None:
        del servers[SERVER_NAME]
        text = _with_comments_kept(text, tomlkit.dumps(document))
    if installing:
        text += block(entry) if text else block(entry).lstrip()
    tomlkit.parse(text)  # This raises if the result isn't valid.
    return text


# Installing and uninstalling.


def registrations_for(
    editor: str, project: str | None, env: dict[str, str], home: str, approved_in: tuple[str, ...] = ()
) -> list[Registration]:
    """Returns what `ctxbox install` adds to an editor's settings: a project's, or without one the user's."""
    script = os.path.join(os.path.dirname(sys.executable), "ctxbox")
    program = [script] if os.access(script, os.X_OK) else list(QUICK_PROGRAM)
    return EDITORS[editor].registrations(InstallTarget(editor, project, env, home, program, approved_in))


def shell_registrations_for(editor: str, project: str | None, env: dict[str, str], home: str) -> list[Registration]:
    """Returns what `--shell` adds, for the shell that the editor has now. It is empty if the editor allows none."""
    target = InstallTarget(editor, project, env, home, list(QUICK_PROGRAM))
    named = configured_shell(EDITORS[editor].shell_registrations(target))
    if is_stand_in(named):
        named = shell_behind(named) or os.path.basename(named)
    wanted = (name for name in (named, env.get("SHELL", ""), *SHELL_NAMES) if name.endswith(SHELL_NAMES))
    found = (shutil.which(name, path=env.get("PATH")) for name in wanted if not is_stand_in(name))
    return EDITORS[editor].shell_registrations(target._replace(shell=next(filter(None, found), "/bin/bash")))


def configured_shell(items: list[Registration]) -> str:
    """Returns the shell that the file of these items' shell setting names now, or ""."""
    named = (value_at(read_settings([item.file]).get(item.file), *item.shell.key) for item in items if item.shell)
    return next((value for value in named if isinstance(value, str)), "")


def with_approvals(items: list[Registration]) -> list[Registration]:
    return [item for item in items if item.allowed or item.is_approval]


def _read_receipts(data: str) -> dict[str, list[str]]:
    try:
        return msgspec.json.decode(read_small(f"{data}/installed.json") or b"{}", type=dict[str, list[str]])
    except msgspec.MsgspecError:
        return {}  # Uninstalling copes without receipts.


def _install_edit(item: Registration, before: str | None, receipt: list[str] | None) -> FileEdit:
    created: list[str] = []
    if item.script is not None:
        after = item.script
    elif item.file.endswith(".toml"):
        after = _edit_toml(before or "", item, installing=True)
    else:
        after, created = _add_to_json(before or "", item)
    if before is None:
        created += [_THE_FILE, *(folder for folder in parents(item.file) if not os.path.exists(folder))]
    return FileEdit(item, before, after, list(dict.fromkeys([*(receipt or ()), *created])))


def _uninstall_edit(item: Registration, before: str | None, receipt: list[str] | None) -> FileEdit:
    if before is None or item.script is not None:
        return FileEdit(item, before, None, receipt or [])
    if not before.strip():
        after = before
    elif item.file.endswith(".toml"):
        after = _edit_toml(before, item, installing=False)
    else:
        after = _remove_from_json(before, item, receipt)
    is_ours_and_empty = _THE_FILE in (receipt or ()) and after.strip() in ("", "{}")
    return FileEdit(item, before, None if is_ours_and_empty else after, receipt or [])


def plan_edits(items: list[Registration], data: str, installing: bool) -> list[FileEdit]:
    """Works out every file's new text and writes nothing, so that one bad file leaves them all untouched."""
    receipts = _read_receipts(data)
    edit_for = _install_edit if installing else _uninstall_edit
    edits, texts = [], dict[str, str | None]()
    for item in items:
        try:
            if item.file not in texts:
                content = read_small(item.file, _MAX_FILE_BYTES)
                texts[item.file] = None if content is None else content.decode()
            edits.append(edit := edit_for(item, texts[item.file], receipts.get(item.receipt_name)))
            texts[item.file] = edit.after
        except (ValueError, RecursionError) as error:
            raise Refusal(
                f"Can't understand {item.file}: {error}. No file was changed; fix it and try again."
            ) from None
    return edits


def apply_edits(edits: list[FileEdit], data: str, installing: bool) -> None:
    """Writes the files and their receipts, and removes the folders that we created if they are now empty."""
    receipts = _read_receipts(data)
    for edit in edits:
        target = os.path.realpath(edit.file)  # Dotfile managers use links.
        receipts.pop(edit.item.receipt_name, None)
        if installing:
            receipts[edit.item.receipt_name] = edit.receipt
        if edit.after == edit.before:
            continue
        if edit.after is None:
            os.unlink(target)
        else:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            mode = 0o600 if edit.before is None else os.stat(target).st_mode & 0o777
            mode |= 0o100 if edit.item.is_for_shell and edit.item.script else 0
            write_atomically(target, edit.after.encode(), mode, sync=True)
            os.chmod(target, mode)
    os.makedirs(data, mode=0o700, exist_ok=True)
    write_atomically(f"{data}/installed.json", msgspec.json.encode(receipts))
    folders = {entry for edit in edits for entry in edit.receipt if entry.startswith("/")}
    for folder in sorted(folders, reverse=True):
        with logging_failure(f"removing {folder}", errnos=(errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY, errno.EEXIST)):
            os.rmdir(folder)


# How an installation stands, for `ctxbox doctor`.


def installation_state(items: list[Registration], data: str) -> Literal["installed", "outdated", "absent"]:
    """Returns whether the files hold what this version would install, some other hook of ours, or neither."""
    if all(edit.before == edit.after for edit in plan_edits(items, data, installing=True)):
        return "installed"
    hook_files = (item.file for item in items if item.hooks or item.script)
    is_mentioned = any(b"ctxbox" in (read_small(file, _MAX_FILE_BYTES) or b"") for file in hook_files)
    return "outdated" if is_mentioned else "absent"


def note_hook_run(data: str, editor: str) -> None:
    with logging_failure("noting that a hook ran"):
        os.makedirs(f"{data}/fired", mode=0o700, exist_ok=True)
        Path(data, "fired", editor).touch(0o600)


def last_hook_run(data: str, editor: str) -> float | None:
    """Returns when an editor last ran ctxbox's hook, or None if it never has."""
    with logging_failure("reading when a hook last ran", expected=(FileNotFoundError,)):
        return os.path.getmtime(f"{data}/fired/{editor}")
    return None
