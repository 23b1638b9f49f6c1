"""`ctxbox hook HOST`: forwards an editor's event to the daemon, and its answer back.

It runs before most of an agent's tool calls, so it parses nothing and imports next to nothing. If
anything goes wrong it steps aside, and the editor's own rules apply.
"""

import os
import select
import time

from ctxbox.paths import Paths
from ctxbox.startup import ClientError, dial, dial_or_start

HOSTS = ("claude-code", "gemini", "cursor", "vscode", "codex", "opencode")
# What a hook's connection begins with; no JSON does. The header's length and the header follow.
GREETING = b"\0hook"
_ANSWER_SECONDS = 1.5
_START_SECONDS = 2.0


def no_opinion(host: str) -> bytes:
    return b"{}\n" if host in ("gemini", "cursor", "opencode") else b""


def _exchange(host: str) -> bytes:
    paths = Paths(os.environ)
    daemon = dial(paths, _ANSWER_SECONDS) or dial_or_start(paths, _START_SECONDS)
    variables = (name + b"=" + value for name, value in os.environb.items())
    header = b"\0".join([host.encode(), b"%d" % os.getppid(), os.getcwdb(), *variables])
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


def forward(host: str) -> None:
    try:
        answer = _exchange(host)
    except (OSError, ClientError):
        answer = b""
    with open(1, "wb") as output:
        output.write(answer or no_opinion(host))
    os._exit(0)  # The interpreter's tidy exit would take longer than the exchange did.
