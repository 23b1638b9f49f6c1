"""Saves the whole output of a command that fails in Claude Code's shell.

Claude Code cuts a failure's output before any hook sees it, and lets no hook replace it. So as the shell
exits, `set_aside` copies the output and leaves a short remnant that names the copy. This is in the client
because it runs in the editor's sandbox, and because `restored` must work when the daemon doesn't.
"""

import json
import os
import re
import shutil
import time
from zlib import crc32

from ctxbox.saved import lies_at, open_saved, path_of

_COPIES = "claude*/ctxbox-*.output"
_MARKER = re.compile(r"\n\[ctxbox left out [\d,]+ bytes here\. The whole output is in (/.+)\]\n")
# Claude Code reads this many characters of a command's output, and shows this many of those if it failed.
_READ, _SHOWN = 30_000, 10_000
_REMNANT_END = 400
_LARGEST_COPY = 256 << 20
_MOST_COPIES, _COPY_SECONDS = 20, 86_400


def _bare(command: str) -> str:
    """The command without what Claude Code changes in passing it to the shell."""
    return re.sub(r"""< ?/dev/null|['"\\\s]""", "", command)


def key_of(command: str) -> str:
    """It tells one command from another without its text, which may hold a secret."""
    return f"{len(bare := _bare(command))}x{crc32(bare.encode(errors='replace')):08x}"


def copy_ending(command: str) -> str:
    """Where the copy of this command's output lies. A marker that names any other file is mere output."""
    return _COPIES.replace("-*", f"-{key_of(command)}-*")


def _awaited_key(folder: str, task: str, invocation: str) -> str | None:
    """The hook lists each command that it waits for, and each task that has gone to the background."""
    names, bare = os.listdir(folder), _bare(invocation)
    keys = [name.removesuffix(".command") for name in names if name.endswith(".command")]
    # Claude Code runs `eval COMMAND && …`.
    for start in (
        () if f"{task}.background" in names else (found.end() for found in re.finditer("eval", bare))
    ):
        for key in keys:
            end = start + int(key.partition("x")[0])
            if bare.startswith("&&", end) and key_of(bare[start:end]) == key:
                return key
    return None


def _drop_old_copies(folder: str) -> None:
    copies = [entry for entry in os.scandir(folder) if lies_at(entry.path, _COPIES)]
    copies.sort(key=lambda entry: -entry.stat().st_mtime)
    for index, entry in enumerate(copies):
        if index >= _MOST_COPIES or entry.stat().st_mtime < time.time() - _COPY_SECONDS:
            os.unlink(entry.path)


def _head(text: str) -> str:
    return text[:_REMNANT_END].rpartition("\n")[0] or text[:_REMNANT_END]


def set_aside(awaited: str, invocation: str) -> None:
    """After `exec >build.log`, standard output is the user's file, and must be left alone."""
    path, size = path_of(1), os.fstat(1).st_size
    if not lies_at(path, f"claude*/*/{os.path.basename(awaited)}/tasks/*.output") or size > _LARGEST_COPY:
        return
    task, folder = os.path.basename(path).removesuffix(".output"), path.rsplit("/", 4)[0]
    with open(path, "rb") as output:
        start = output.read(4 * _READ).decode(errors="replace")
        if len(start) <= _SHOWN or not (key := _awaited_key(awaited, task, invocation)):
            return
        copy = f"{folder}/ctxbox-{key}-{task}.output"
        output.seek(0)
        with open(os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as kept:
            shutil.copyfileobj(output, kept)
        size = output.tell()
        output.seek(size - _REMNANT_END)
        end = output.read(_REMNANT_END)
    head = _head(start).encode()
    tail = end.partition(b"\n")[2] or end
    marker = (
        f"\n[ctxbox left out {size - len(head) - len(tail):,} bytes here. The whole output is in {copy}]\n"
    )
    os.ftruncate(1, 0)
    os.pwrite(1, head + os.fsencode(marker) + tail, 0)
    _drop_old_copies(folder)


def marked_copy(remnant: str) -> str:
    """The path that a remnant names, or nothing."""
    return found[1] if (found := _MARKER.search(f"\n{remnant}\n")) else ""


def restored(payload: bytes) -> bytes:
    """The hook's answer that gives back what Claude Code would have shown of an output that was set aside."""
    event = json.loads(payload)
    response = event.get("tool_response")
    path = marked_copy(response["stdout"] if response else event["error"])
    if (copy := open_saved(path, copy_ending(event["tool_input"]["command"]))) is None:
        return b""
    with copy:
        text = copy.read(4 * _READ + 1).decode(errors="replace")
    if response:
        rest = f"\n[The whole output is in {path}]" if len(text) > _READ else ""
        answer: dict[str, object] = {
            "updatedToolOutput": response | {"stdout": text[: _READ - len(rest)] + rest}
        }
    else:
        # A hook may add no more than Claude Code shows, so this goes on from where the remnant's start ends.
        title, cut = "The output goes on:\n", "\n[…]\n"
        first = text[max(len(_head(text)), len(title + cut)) : _SHOWN // 2]
        answer = {"additionalContext": title + first + cut + text[:_READ][-_SHOWN // 2 :]}
    specific = {"hookEventName": event["hook_event_name"], **answer}
    return json.dumps({"hookSpecificOutput": specific}).encode() + b"\n"
