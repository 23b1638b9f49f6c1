"""Saves the whole output of a command that fails in Claude Code's shell.

Claude Code truncates a failure's output before any hook sees it, and lets no hook replace it. So as the shell
exits, `set_aside` copies the output, and leaves in its place a stub: the first and last lines, around a marker
that names the copy. This is in the client because it runs in the editor's sandbox, and because
`restoring_answer` must work when the daemon doesn't.
"""

import json
import os
import re
import shutil
import time
from zlib import crc32

from ctxbox.saved import matches_tail, open_saved, path_of

_ALL_COPIES = "claude*/ctxbox-*.output"
_MARKER = re.compile(r"\n\[ctxbox left out [\d,]+ bytes here\. The whole output is in (/.+)\]\n")
# How many characters of a command's output Claude Code reads, and how many of those it shows after a failure.
_READ_CHARS, _SHOWN_CHARS = 30_000, 10_000
# A character takes at most four bytes in UTF-8.
_READ_BYTES = 4 * _READ_CHARS
# How much of each end of the output the stub keeps.
_STUB_END_SIZE = 400
_MAX_COPIES, _MAX_COPY_BYTES, _MAX_COPY_AGE_SECONDS = 20, 256 << 20, 86_400


def _normalised(command: str) -> str:
    """Removes what Claude Code changes as it passes a command to the shell: quoting, spaces and `</dev/null`."""
    return re.sub(r"""< ?/dev/null|['"\\\s]""", "", command)


def command_key(command: str) -> str:
    """Returns LENGTHxCHECKSUM, which identifies a command without its text, since that may hold a secret."""
    text = _normalised(command)
    return f"{len(text)}x{crc32(text.encode(errors='replace')):08x}"


def copy_pattern(command: str) -> str:
    """Returns the pattern of this command's copy. A marker that names any other file is ordinary output."""
    return f"claude*/ctxbox-{command_key(command)}-*.output"


def _awaited_key(awaited: str, task: str, invocation: str) -> str | None:
    """Returns the key of the command that the shell ran, if the hook is waiting for its output.

    In the folder `awaited`, the hook lists each command that it waits for, and each task that has gone to the
    background. `invocation` is the shell's whole script, which holds `eval COMMAND && …`.
    """
    names = os.listdir(awaited)
    if f"{task}.background" in names:
        return None
    keys = [name.removesuffix(".command") for name in names if name.endswith(".command")]
    script = _normalised(invocation)
    for found in re.finditer("eval", script):
        for key in keys:
            end = found.end() + int(key.partition("x")[0])
            if script.startswith("&&", end) and command_key(script[found.end() : end]) == key:
                return key
    return None


def _remove_old_copies(folder: str) -> None:
    copies = [entry for entry in os.scandir(folder) if matches_tail(entry.path, _ALL_COPIES)]
    copies.sort(key=lambda entry: -entry.stat().st_mtime)
    for index, entry in enumerate(copies):
        if index >= _MAX_COPIES or entry.stat().st_mtime < time.time() - _MAX_COPY_AGE_SECONDS:
            os.unlink(entry.path)


def _stub_head(text: str) -> str:
    return text[:_STUB_END_SIZE].rpartition("\n")[0] or text[:_STUB_END_SIZE]


def set_aside(awaited: str, invocation: str) -> None:
    """Copies the file behind standard output, and replaces its content with a stub."""
    path = path_of(1)
    # After `exec >build.log`, standard output is the user's file, and must be left alone.
    is_editors_file = matches_tail(path, f"claude*/*/{os.path.basename(awaited)}/tasks/*.output")
    if not is_editors_file or os.fstat(1).st_size > _MAX_COPY_BYTES:
        return
    task = os.path.basename(path).removesuffix(".output")
    folder = path.rsplit("/", 4)[0]
    with open(path, "rb") as output:
        start = output.read(_READ_BYTES).decode(errors="replace")
        if len(start) <= _SHOWN_CHARS or not (key := _awaited_key(awaited, task, invocation)):
            return
        copy_path = f"{folder}/ctxbox-{key}-{task}.output"
        output.seek(0)
        with open(os.open(copy_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as copy:
            shutil.copyfileobj(output, copy)
        size = output.tell()
        output.seek(size - _STUB_END_SIZE)
        end = output.read(_STUB_END_SIZE)
    head = _stub_head(start).encode()
    tail = end.partition(b"\n")[2] or end
    omitted = size - len(head) - len(tail)
    marker = f"\n[ctxbox left out {omitted:,} bytes here. The whole output is in {copy_path}]\n"
    os.ftruncate(1, 0)
    os.pwrite(1, head + os.fsencode(marker) + tail, 0)
    _remove_old_copies(folder)


def copy_named_in(stub: str) -> str:
    """Returns the path in a stub's marker, or "" if the text has no marker."""
    found = _MARKER.search(f"\n{stub}\n")
    return found[1] if found else ""


def restoring_answer(payload: bytes) -> bytes:
    """Returns a hook's answer that gives the model what Claude Code would have shown in place of the stub."""
    event = json.loads(payload)
    response = event.get("tool_response")
    path = copy_named_in(response["stdout"] if response else event["error"])
    if (copy := open_saved(path, copy_pattern(event["tool_input"]["command"]))) is None:
        return b""
    with copy:
        text = copy.read(_READ_BYTES + 1).decode(errors="replace")
    answer: dict[str, object] = {"hookEventName": event["hook_event_name"]}
    if response:
        notice = f"\n[The whole output is in {path}]" if len(text) > _READ_CHARS else ""
        answer["updatedToolOutput"] = response | {"stdout": text[: _READ_CHARS - len(notice)] + notice}
    else:
        # A hook may add no more than Claude Code shows, so this continues from the end of the stub's head.
        title = "The output goes on:\n"
        gap = "\n[…]\n"
        first_half = text[max(len(_stub_head(text)), len(title + gap)) : _SHOWN_CHARS // 2]
        second_half = text[:_READ_CHARS][-_SHOWN_CHARS // 2 :]
        answer["additionalContext"] = title + first_half + gap + second_half
    return json.dumps({"hookSpecificOutput": answer}).encode() + b"\n"
