"""Collects the notes and pictures that a session's interpreter left during a call. Call this from a thread.

They are the files NUMBER.note and NUMBER.picture of the outbox, which the script can write too. So no link is followed.
"""

import os

from ctxboxd.config.scope import Scope
from ctxboxd.runs.pictures import Picture, check_picture_size, picture_kind, picture_reply
from ctxboxd.runs.record import Note
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import write_atomically
from ctxboxd.support.safe_path import SafePath, remove_tree
from ctxboxd.support.text import printable

_MAX_PICTURES = 8
_MAX_NOTES, _MAX_NOTE_BYTES = 12, 600


def _read(path: str, limit: int) -> tuple[bytes, int]:
    """Returns the start of a file, and its size."""
    with SafePath(path) as entry, entry.open() as file:
        return file.read(limit), os.fstat(file.fileno()).st_size


def _keep_picture(path: str, number: int, run_folder: str, scope: Scope) -> tuple[str, Picture]:
    name, limits = f"picture {number}", scope.settings.limits
    content, size = _read(path, limits.image_bytes)
    check_picture_size(name, size, limits)
    if (kind := picture_kind(content)) is None:
        raise Refusal(f"{name} is not a PNG, JPEG, GIF or WebP picture.")
    text, picture = picture_reply(name, kind, content)
    write_atomically(kept := f"{run_folder}/picture-{number}.{kind}", content)
    return f"{text} · {kept}" if scope.caller.reader == "command" else text, picture


def empty_outbox(outbox: str, run_folder: str, scope: Scope) -> tuple[list[Note], list[Picture]]:
    """Returns a call's notes, with a line for each picture, and the pictures. Those are kept in the run's folder."""
    if not os.path.lexists(outbox):
        return [], []
    notes, pictures = [], []
    try:
        with SafePath(outbox) as folder:
            paths = [f"{outbox}/{name}" for name in sorted(folder.names())]
        for path in [path for path in paths if path.endswith(".note")][:_MAX_NOTES]:
            text = _read(path, _MAX_NOTE_BYTES)[0].decode(errors="replace")
            notes.append(Note("note", printable(text), is_aside=True))
        drawn = [path for path in paths if path.endswith(".picture")]
        for number, path in enumerate(drawn[:_MAX_PICTURES], 1):
            try:
                line, picture = _keep_picture(path, number, run_folder, scope)
            except Refusal as refusal:
                notes.append(Note("note", str(refusal)))
            else:
                notes.append(Note("plain", printable(line)))
                pictures.append(picture)
        if more := len(drawn[_MAX_PICTURES:]):
            notes.append(Note("note", f"a reply has up to {_MAX_PICTURES} pictures, so it leaves out {more} more"))
    except OSError as error:
        notes.append(Note("warning", f"the call's pictures and notes could not be kept: {error.strerror}"))
    with logging_failure("emptying a session's outbox", expected=(NotADirectoryError, FileNotFoundError)):
        remove_tree(outbox)
    return notes, pictures
