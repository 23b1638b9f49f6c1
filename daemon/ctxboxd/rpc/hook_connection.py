"""A hook's connection: the client sends a header and the editor's event as it came, and gets one line back."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import trio

from ctxbox.hook import GREETING
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.hooks.answering import Hooks
from ctxboxd.project.caller import Caller
from ctxboxd.rpc.framing import MAX_INLINE_PARSE_BYTES
from ctxboxd.support.decoding import decode_json

_MAX_HOOK_SECONDS, _HEARTBEAT_SECONDS = 10, 0.4
_HEADER_START = len(GREETING) + 4


class HookRequest(NamedTuple):
    """A header, then an event. NULs separate the header's editor name, parent pid, directory and variables."""

    editor: str
    caller: Caller
    payload: Any


def _may_be_complete(data: bytes | bytearray) -> bool:
    return data[-16:].rstrip().endswith(b"}")


def parse_request(data: bytes | bytearray) -> HookRequest | None:
    """Parses a request, or returns None if it is incomplete or malformed."""
    end = _HEADER_START + int.from_bytes(data[len(GREETING) : _HEADER_START], "big")
    if len(data) <= end or not _may_be_complete(data):
        return None
    try:
        payload = decode_json(data[end:].decode("utf-8-sig", errors="replace").encode())
        name, parent, cwd, *variables = data[_HEADER_START:end].decode(errors="replace").split("\0")
        env = {key: value for key, _, value in (variable.partition("=") for variable in variables)}
        return HookRequest(name, Caller(cwd=cwd, env=env, parent=int(parent)), payload)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return None


async def _receive(
    stream: trio.SocketStream, start: bytes, max_bytes: int, threads: trio.CapacityLimiter
) -> HookRequest | None:
    data = bytearray(start)
    while len(data) <= max_bytes:
        # Output that is full of braces often looks complete, and parsing it each time would take quadratic time.
        if _may_be_complete(data) and not stream.socket.is_readable():
            if len(data) > MAX_INLINE_PARSE_BYTES:
                request = await trio.to_thread.run_sync(parse_request, data, limiter=threads)
            else:
                request = parse_request(data)
            if request:
                return request
        if not (more := await stream.receive_some(1 << 20)):
            return await trio.to_thread.run_sync(parse_request, data, limiter=threads)
        data += more
    return None


async def _send_heartbeats(stream: trio.SocketStream) -> None:
    """Sends spaces, since the client gives up on a silent daemon and a long output can take seconds."""
    with suppress(trio.BrokenResourceError):
        while True:
            await trio.sleep(_HEARTBEAT_SECONDS)
            await stream.send_all(b" ")


async def answer_hook(stream: trio.SocketStream, start: bytes, hooks: Hooks, max_bytes: int) -> None:
    """Reads the rest of a request that began with `start`, and answers it. A bad request gets no answer."""
    with trio.move_on_after(_MAX_HOOK_SECONDS):
        request = await _receive(stream, start, max_bytes, hooks.threads)
        if request is None or request.editor not in EDITORS or not isinstance(request.payload, dict):
            return
        async with trio.open_nursery() as heartbeats:
            heartbeats.start_soon(_send_heartbeats, stream)
            answer = await hooks.answer(request.editor, request.caller, request.payload)
            heartbeats.cancel_scope.cancel()
        line = json.dumps(answer) if answer else ""
        await stream.send_all(f"{line}\n".encode())
