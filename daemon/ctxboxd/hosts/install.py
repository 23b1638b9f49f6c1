"""Installs ctxbox into an editor's settings, and removes it. It blocks."""

import os
import sys
from contextlib import suppress
from typing import NamedTuple

import msgspec

import ctxbox
from ctxboxd.errors import Refusal
from ctxboxd.files import parents, read_small, write_atomically
from ctxboxd.hosts.editing import containers, with_ours, without_ours
from ctxboxd.hosts.registrations import Registration, registrations


class Change(NamedTuple):
    file: str
    # None where there is no file.
    before: str | None
    after: str | None
    # What didn't exist before: containers in the file, "" for the file itself, and folders.
    made: list[str]


def _commands() -> tuple[list[str], list[str]]:
    script = os.path.join(os.path.dirname(sys.executable), "ctxbox")
    quick = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(ctxbox.__file__), "__main__.py")]
    return [script] if os.access(script, os.X_OK) else quick, quick


def planned(host: str, project: str | None, env: dict[str, str], home: str) -> list[Registration]:
    with open(os.path.join(os.path.dirname(__file__), "opencode_plugin.js")) as plugin:
        items = registrations(host, project, env, home, *_commands(), plugin.read())
    # opencode also reads its settings from a .jsonc file.
    return [
        item._replace(file=f"{item.file}c")
        if host == "opencode" and os.path.exists(f"{item.file}c")
        else item
        for item in items
    ]


def _receipts(data: str) -> dict[str, list[str]]:
    with suppress(msgspec.MsgspecError):
        return msgspec.json.decode(read_small(f"{data}/installed.json") or b"{}", type=dict[str, list[str]])
    return {}


def changes(items: list[Registration], data: str, installing: bool) -> list[Change]:
    """Works out every file first, so that one that can't be read leaves them all untouched."""
    receipts, found = _receipts(data), []
    for item in items:
        try:
            content = read_small(item.file, 1 << 28)
            before = None if content is None else content.decode()
            after: str | None
            if installing:
                after, made = with_ours(before or "", item)
                made += [""] * (before is None) + [
                    folder for folder in parents(item.file) if not os.path.exists(folder)
                ]
                made = list(dict.fromkeys([*receipts.get(item.file, ()), *made]))
            else:
                made = receipts.get(item.file, [])
                after = without_ours(
                    before or "",
                    item,
                    receipts.get(
                        item.file, [".".join(path) for path in containers(item._replace(required=None))]
                    ),
                )
                if before is None or item.script is not None or ("" in made and after.strip() in ("", "{}")):
                    after = None
        except (ValueError, RecursionError) as error:
            raise Refusal(
                f"Can't understand {item.file}: {error}. No file was changed; fix it and try again."
            ) from None
        found.append(Change(item.file, before, after, made))
    return found


def apply(found: list[Change], data: str, installing: bool) -> None:
    receipts = _receipts(data)
    for change in found:
        target = os.path.realpath(change.file)  # Dotfile managers use links.
        receipts.pop(change.file, None)
        receipts |= {change.file: change.made} if installing else {}
        if change.after is None and change.before is not None:
            os.unlink(target)
        elif change.after is not None and change.after != change.before:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            mode = 0o600 if change.before is None else os.stat(target).st_mode & 0o777
            write_atomically(target, change.after.encode(), mode, sync=True)
            os.chmod(target, mode)
    os.makedirs(data, mode=0o700, exist_ok=True)
    write_atomically(f"{data}/installed.json", msgspec.json.encode(receipts))
    for folder in sorted((path for change in found for path in change.made if path[:1] == "/"), reverse=True):
        with suppress(OSError):
            os.rmdir(folder)  # Only if it is empty.


def state(host: str, project: str | None, env: dict[str, str], home: str, data: str) -> str:
    items = planned(host, project, env, home)
    if all(change.before == change.after for change in changes(items, data, installing=True)):
        return "installed"
    mentioned = any(
        b"ctxbox" in (read_small(item.file, 1 << 28) or b"") for item in items if item.hooks or item.script
    )
    return "outdated" if mentioned else "absent"
