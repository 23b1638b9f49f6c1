"""`ctxbox hook EDITOR`: forwards an editor's event to the daemon, and its answer back.

It runs before most of an agent's tool calls, so it parses nothing and imports next to nothing. If
anything goes wrong it steps aside, and the editor's own rules apply.
"""

import os
import select
import time

from ctxbox.paths import Paths
from ctxbox.startup import ClientError, dial, dial_or_start

# The table of editors, each with what it expects from a hook that has nothing to say. All else about
# one is in the module of its name in ctxboxd/editors.
NO_OPINION = {
    "claude-code": b"",
    "gemini": b"{}\n",
    "cursor": b"{}\n",
    "vscode": b"",
    "codex": b"",
    "opencode": b"{}\n",
    "copilot": b"",
}
# What a hook's connection begins with; no JSON does. The header's length and the header follow.
GREETING = b"\0hook"
# A daemon that is at work sends a space now and then. Editors end a hook after ten seconds.
_SILENT_SECONDS, _MOST_SECONDS = 1.5, 8.0
_START_SECONDS = 2.0
_SET_ASIDE = b"[ctxbox left out "


def _exchange(editor: str, event: bytearray) -> bytes:
    paths, latest = Paths(os.environ), time.monotonic() + _MOST_SECONDS
    daemon = dial(paths, _SILENT_SECONDS) or dial_or_start(paths, _START_SECONDS)
    variables = (name + b"=" + value for name, value in os.environb.items())
    header = b"\0".join([editor.encode(), b"%d" % os.getppid(), os.getcwdb(), *variables])
    daemon.sendall(GREETING + len(header).to_bytes(4, "big") + header)
    answer, sources = b"", [daemon.fileno(), 0]
    # Some editors never close the input, so it is the daemon that says when the event is whole.
    while (left := min(latest - time.monotonic(), _SILENT_SECONDS)) > 0:
        if not (ready := select.select(sources, [], [], left)[0]):
            break
        if ready != [0]:
            if not (more := daemon.recv(1 << 16)):
                break
            answer += more
            if answer.endswith(b"\n"):
                return answer.lstrip()
        elif data := os.read(0, 1 << 18):
            event += data
            daemon.sendall(data)
        else:
            sources.remove(0)
            daemon.shutdown(1)
    return b""


def _without_an_answer(event: bytearray) -> bytes:
    """If an output was set aside for a digest that hasn't come, the model must get it back."""
    while select.select([0], [], [], 0 if event else 0.2)[0] and (data := os.read(0, 1 << 18)):
        event += data
    if _SET_ASIDE not in event:
        return b""
    from ctxbox.set_aside import restored

    try:
        return restored(bytes(event))
    except (ValueError, LookupError, TypeError, AttributeError):
        return b""  # The words were in some other kind of event.


def forward(editor: str) -> None:
    event = bytearray()
    try:
        answer = _exchange(editor, event)
    except (OSError, ClientError):
        answer = b""
    with open(1, "wb") as output:
        output.write(answer or _without_an_answer(event) or NO_OPINION[editor])
    os._exit(0)  # The interpreter's tidy exit would take longer than the exchange did.
