"""Installs ctxbox into an editor's settings, and removes it."""

import os
import sys
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.editing import presumed_receipt, with_ours, without_ours
from ctxboxd.editors.registration import QUICK_PROGRAM, Registration, Site
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import parents, read_small, write_atomically


class FileEdit(NamedTuple):
    file: str
    # None where there is no file.
    before: str | None
    after: str | None
    # What didn't exist before: containers and approvals in the file, "" for the file itself, and folders.
    made: list[str]


def planned(
    editor: str, project: str | None, env: dict[str, str], home: str, approved_in: tuple[str, ...] = ()
) -> list[Registration]:
    script = os.path.join(os.path.dirname(sys.executable), "ctxbox")
    program = [script] if os.access(script, os.X_OK) else list(QUICK_PROGRAM)
    return EDITORS[editor].registrations(Site(editor, project, env, home, program, approved_in))


def approving(items: list[Registration]) -> list[Registration]:
    return [item for item in items if item.allowed or item.is_approval]


def _receipts(data: str) -> dict[str, list[str]]:
    with suppress(msgspec.MsgspecError):
        return msgspec.json.decode(read_small(f"{data}/installed.json") or b"{}", type=dict[str, list[str]])
    return {}


def _installing(item: Registration, before: str | None, receipt: list[str] | None) -> FileEdit:
    after, made = with_ours(before or "", item)
    if before is None:
        made += ["", *(folder for folder in parents(item.file) if not os.path.exists(folder))]
    return FileEdit(item.file, before, after, list(dict.fromkeys([*(receipt or ()), *made])))


def _uninstalling(item: Registration, before: str | None, receipt: list[str] | None) -> FileEdit:
    after = without_ours(before or "", item, presumed_receipt(item) if receipt is None else receipt)
    is_ours_alone = item.script is not None or ("" in (receipt or ()) and after.strip() in ("", "{}"))
    return FileEdit(item.file, before, None if before is None or is_ours_alone else after, receipt or [])


def changes(items: list[Registration], data: str, installing: bool) -> list[FileEdit]:
    """Works out every file first, so that one that can't be read leaves them all untouched."""
    receipts, found = _receipts(data), []
    change = _installing if installing else _uninstalling
    for item in items:
        try:
            content = read_small(item.file, 1 << 28)
            found.append(change(item, None if content is None else content.decode(), receipts.get(item.file)))
        except (ValueError, RecursionError) as error:
            raise Refusal(
                f"Can't understand {item.file}: {error}. No file was changed; fix it and try again."
            ) from None
    return found


def apply(found: list[FileEdit], data: str, installing: bool) -> None:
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


def state(items: list[Registration], data: str) -> Literal["installed", "outdated", "absent"]:
    if all(change.before == change.after for change in changes(items, data, installing=True)):
        return "installed"
    with_hooks = (item.file for item in items if item.hooks or item.script)
    mentioned = any(b"ctxbox" in (read_small(file, 1 << 28) or b"") for file in with_hooks)
    return "outdated" if mentioned else "absent"
