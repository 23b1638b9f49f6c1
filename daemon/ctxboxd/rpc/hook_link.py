"""A hook's connection: a header, the editor's event as it came, and one line back."""

import json
from typing import Any

import msgspec
import trio

from ctxbox.hook import GREETING, HOSTS
from ctxboxd.hosts.answers import render
from ctxboxd.hosts.events import parse_event
from ctxboxd.project.caller import Caller
from ctxboxd.rpc.framing import decode_json
from ctxboxd.tools.base import Call, Services
from ctxboxd.tools.hooks import Hooks

_PATIENCE_SECONDS = 10
_HEADER_START = len(GREETING) + 4


def split(data: bytes) -> tuple[str, Caller, Any] | None:
    """The host, the caller and the payload, once all of it has come."""
    end = _HEADER_START + int.from_bytes(data[len(GREETING) : _HEADER_START], "big")
    if len(data) <= end or not data[-16:].rstrip().endswith(b"}"):
        return None
    try:
        payload = decode_json(data[end:].decode("utf-8-sig", errors="replace").encode())
        host, parent, cwd, *variables = data[_HEADER_START:end].decode(errors="replace").split("\0")
        env = {name: value for name, _, value in (variable.partition("=") for variable in variables)}
        return host, Caller(cwd=cwd, env=env, parent=int(parent)), payload
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return None


async def answer_hook(
    stream: trio.SocketStream, start: bytes, services: Services, hooks: Hooks, most_bytes: int
) -> None:
    data = bytearray(start)
    with trio.move_on_after(_PATIENCE_SECONDS):
        while (whole := split(bytes(data)) if data[-16:].rstrip().endswith(b"}") else None) is None:
            if len(data) > most_bytes or not (more := await stream.receive_some(1 << 20)):
                return
            data += more
        host, caller, payload = whole
        if host in HOSTS and isinstance(payload, dict):
            # Cursor also runs the hooks that were set up for Claude Code.
            host = "cursor" if "cursor_version" in payload else host
            event = parse_event(payload)
            answer = render(host, event, await hooks.answer(Call(services, caller), host, event))
            await stream.send_all((json.dumps(answer) if answer else "").encode() + b"\n")
