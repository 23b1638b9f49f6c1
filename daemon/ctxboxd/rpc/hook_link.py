"""A hook's connection: a header, the editor's event as it came, and one line back."""

import json
from contextlib import suppress
from typing import Any

import msgspec
import trio

from ctxbox.hook import GREETING
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.hooks.answering import Hooks
from ctxboxd.project.caller import Caller
from ctxboxd.rpc.framing import PARSE_IN_THREAD
from ctxboxd.support.decoding import decode_json

Received = tuple[str, Caller, Any]

_PATIENCE_SECONDS, _BEAT_SECONDS = 10, 0.4
_HEADER_START = len(GREETING) + 4


def _may_be_whole(data: bytes | bytearray) -> bool:
    return data[-16:].rstrip().endswith(b"}")


def split(data: bytes | bytearray) -> Received | None:
    """Returns the editor's name, the caller and the payload, once all of it has come."""
    end = _HEADER_START + int.from_bytes(data[len(GREETING) : _HEADER_START], "big")
    if len(data) <= end or not _may_be_whole(data):
        return None
    try:
        payload = decode_json(data[end:].decode("utf-8-sig", errors="replace").encode())
        name, parent, cwd, *variables = data[_HEADER_START:end].decode(errors="replace").split("\0")
        env = {key: value for key, _, value in (variable.partition("=") for variable in variables)}
        return name, Caller(cwd=cwd, env=env, parent=int(parent)), payload
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return None


async def _receive(
    stream: trio.SocketStream, start: bytes, most_bytes: int, threads: trio.CapacityLimiter
) -> Received | None:
    data = bytearray(start)
    while len(data) <= most_bytes:
        # Output that is full of braces often looks whole, and parsing it each time would take quadratic time.
        if _may_be_whole(data) and not stream.socket.is_readable():
            is_large = len(data) > PARSE_IN_THREAD
            if (
                whole := await trio.to_thread.run_sync(split, data, limiter=threads)
                if is_large
                else split(data)
            ):
                return whole
        if not (more := await stream.receive_some(1 << 20)):
            return await trio.to_thread.run_sync(split, data, limiter=threads)
        data += more
    return None


def _line(answer: object) -> bytes:
    return (json.dumps(answer) if answer else "").encode() + b"\n"


async def _show_signs_of_life(stream: trio.SocketStream) -> None:
    """The client steps aside for a silent daemon, and a long output can take seconds."""
    with suppress(trio.BrokenResourceError):
        while True:
            await trio.sleep(_BEAT_SECONDS)
            await stream.send_all(b" ")


async def answer_hook(stream: trio.SocketStream, start: bytes, hooks: Hooks, most_bytes: int) -> None:
    with trio.move_on_after(_PATIENCE_SECONDS):
        if (whole := await _receive(stream, start, most_bytes, hooks.threads)) is None:
            return
        name, caller, payload = whole
        if name in EDITORS and isinstance(payload, dict):
            async with trio.open_nursery() as waiting:
                waiting.start_soon(_show_signs_of_life, stream)
                answer = await hooks.answer(name, caller, payload)
                waiting.cancel_scope.cancel()
            await stream.send_all(_line(answer))
