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
}
# What a hook's connection begins with; no JSON does. The header's length and the header follow.
GREETING = b"\0hook"
_ANSWER_SECONDS = 1.5
_START_SECONDS = 2.0


def _exchange(editor: str) -> bytes:
    paths = Paths(os.environ)
    daemon = dial(paths, _ANSWER_SECONDS) or dial_or_start(paths, _START_SECONDS)
    variables = (name + b"=" + value for name, value in os.environb.items())
    header = b"\0".join([editor.encode(), b"%d" % os.getppid(), os.getcwdb(), *variables])
    daemon.sendall(GREETING + len(header).to_bytes(4, "big") + header)
    deadline, answer, sources = time.monotonic() + _ANSWER_SECONDS, b"", [daemon.fileno(), 0]
    # Some editors never close the input, so it is the daemon that says when the event is whole.
    while ready := select.select(sources, [], [], max(0, deadline - time.monotonic()))[0]:
        if ready != [0]:
            if not (more := daemon.recv(1 << 16)):
                break
            answer += more
            if answer.endswith(b"\n"):
                return answer.lstrip()
        elif data := os.read(0, 1 << 18):
            daemon.sendall(data)
        else:
            sources.remove(0)
            daemon.shutdown(1)
    return b""


def forward(editor: str) -> None:
    try:
        answer = _exchange(editor)
    except (OSError, ClientError):
        answer = b""
    with open(1, "wb") as output:
        output.write(answer or NO_OPINION[editor])
    os._exit(0)  # The interpreter's tidy exit would take longer than the exchange did.
