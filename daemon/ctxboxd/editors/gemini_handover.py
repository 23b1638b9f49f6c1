"""Puts a digest in place of a result in Gemini CLI, without making it an error.

A hook can have another tool's result stand in for the first. Reading a file in the editor's temporary folder
needs no approval, so the digest is written there. Call these from a thread.
"""

import glob
import os
from contextlib import suppress

from ctxbox.saved import lies_at, open_saved
from ctxboxd.editors.events import Event, Json, text_at, value_at
from ctxboxd.support.files import write_atomically

TRANSCRIPT = ".gemini/tmp/*/chats/session-*.json*"
_FILES = ".gemini/tmp/*/ctxbox-*"


def _stem(event: Event) -> str:
    """How the names of this session's files begin. A digest is a .txt, then perhaps .missed, then .told."""
    transcript = os.path.realpath(text_at(event.payload, "transcript_path"))
    if not lies_at(transcript, TRANSCRIPT):
        return ""
    return f"{transcript.rsplit('/', 2)[0]}/ctxbox-{event.session.replace('/', '')[:36]}"


def _files(event: Event, *kinds: str) -> list[str]:
    stem = glob.escape(_stem(event))
    return [file for kind in kinds for file in glob.glob(f"{stem}-*.{kind}")] if stem else []


def is_possible(event: Event) -> bool:
    """If one digest didn't arrive, some rule or hook of the user's forbids the reading."""
    return os.access(os.path.dirname(_stem(event)), os.W_OK) and not _files(event, "missed", "told")


def is_ours(event: Event) -> bool:
    """Whether this is the reading of a digest."""
    return "original_request_name" in event.payload and any(lies_at(path, _FILES) for path in event.paths)


def reading_call(event: Event, text: str) -> Json:
    file = f"{_stem(event)}-{os.urandom(4).hex()}.txt"
    write_atomically(file, text.encode())
    return {"name": "read_file", "args": {"file_path": file}}


def follow(event: Event) -> str:
    """Removes a digest that has been read. Returns any that the model should have got and didn't."""
    owed = []
    with suppress(OSError):
        if is_ours(event) and event.name == "AfterTool" and not value_at(event.response, "error"):
            for file in set(event.paths) & set(_files(event, "txt")):
                os.unlink(file)
        elif event.name == "PreCompress":  # This comes before each request, when the calls have ended.
            for file in _files(event, "txt"):
                os.rename(file, f"{file}.missed")
        elif event.moment in ("after", "prompt"):
            for file in _files(event, "missed"):
                if digest := open_saved(file, _FILES):
                    with digest:
                        owed.append(
                            f"The result of an earlier call:\n{digest.read().decode(errors='replace')}"
                        )
                os.rename(file, f"{file}.told")
    return "\n".join(owed)
