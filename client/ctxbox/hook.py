"""`ctxbox hook EDITOR`: forwards an editor's event to the daemon, and its answer back.

It runs before most of an agent's tool calls, so it parses nothing and imports next to nothing. If
anything goes wrong it steps aside, and the editor's own rules apply.
"""

import os
import select
import time
from _socket import SHUT_WR, socket

from ctxbox.paths import Paths
from ctxbox.startup import ClientError, dial, dial_or_start

# Every supported editor, with the output that it expects from a hook that has nothing to say. Everything
# else about an editor is in the module of its name in ctxboxd/editors.
NO_OPINION = {
    "claude-code": b"",
    "gemini": b"{}\n",
    "cursor": b"{}\n",
    "vscode": b"",
    "codex": b"",
    "opencode": b"{}\n",
    "copilot": b"",
}
# A hook's connection begins with these bytes, which no JSON does. The header's length and the header follow.
GREETING = b"\0hook"
# A busy daemon sends a space now and then, so one that is silent for this long is stuck.
_MAX_SILENCE_SECONDS = 1.5
# Editors kill a hook after ten seconds.
_MAX_SECONDS = 8.0
_START_SECONDS = 2.0
# The start of the marker that `set_aside` leaves in a command's output.
_SET_ASIDE_MARKER = b"[ctxbox left out "


def _pass_on(daemon: socket, data: bytes) -> bool:
    """Sends more of the event, or with b"" its end. Returns whether more may follow."""
    try:
        if data:
            daemon.sendall(data)
        else:
            daemon.shutdown(SHUT_WR)
    except OSError:
        return False  # The daemon may have answered and closed already. On macOS even `shutdown` then fails.
    return bool(data)


def _ask_daemon(editor: str, event: bytearray) -> bytes:
    """Relays standard input to the daemon, copying it to `event`. Returns the answer, or b"" if none came."""
    paths = Paths(os.environ)
    deadline = time.monotonic() + _MAX_SECONDS
    daemon = dial(paths, _MAX_SILENCE_SECONDS) or dial_or_start(paths, _START_SECONDS)
    variables = (name + b"=" + value for name, value in os.environb.items())
    header = b"\0".join([editor.encode(), b"%d" % os.getppid(), os.getcwdb(), *variables])
    daemon.sendall(GREETING + len(header).to_bytes(4, "big") + header)
    answer = b""
    sources = [daemon.fileno(), 0]
    # Some editors never close standard input, so the daemon decides when the event is complete.
    while (left := min(deadline - time.monotonic(), _MAX_SILENCE_SECONDS)) > 0:
        if not (ready := select.select(sources, [], [], left)[0]):
            break
        if ready != [0]:
            if not (more := daemon.recv(1 << 16)):
                break
            answer += more
            if answer.endswith(b"\n"):
                return answer.lstrip()
        else:
            event += (data := os.read(0, 1 << 18))
            if not _pass_on(daemon, data):
                sources.remove(0)
    return b""


def _fallback_answer(event: bytearray) -> bytes:
    """Returns an answer that restores output which was set aside for a digest, or b"" if there is none."""
    while select.select([0], [], [], 0 if event else 0.2)[0] and (data := os.read(0, 1 << 18)):
        event += data
    if _SET_ASIDE_MARKER not in event:
        return b""
    from ctxbox.set_aside import restoring_answer

    try:
        return restoring_answer(bytes(event))
    except (ValueError, LookupError, TypeError, AttributeError):
        return b""  # The marker's text happened to be in some other kind of event.


def forward(editor: str) -> None:
    """Answers the event on standard input, and exits the process."""
    event = bytearray()
    try:
        answer = _ask_daemon(editor, event)
    except (OSError, ClientError):
        answer = b""
    with open(1, "wb") as output:
        output.write(answer or _fallback_answer(event) or NO_OPINION[editor])
    os._exit(0)  # The interpreter's normal shutdown would take longer than the exchange did.
