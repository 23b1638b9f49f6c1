"""Turns a stream's bytes into JSON-RPC messages. No I/O."""

import re
from itertools import accumulate
from typing import Any, Literal

import msgspec
from jsonrpcserver import codes
from msgspec import UNSET, Struct, UnsetType

from ctxboxd.support.decoding import decode_json

Id = int | float | str | None

# Parsing a longer line would hold up the event loop.
MAX_INLINE_PARSE_BYTES = 1 << 18
# How much of each end of a line is searched for its id.
_END_BYTES = 512
_ID = rb'"id"\s*:\s*(-?\d{1,18}|"[^"\\]{0,200}")'
_LEADING_ID = re.compile(rb'\s*\{(?:\s*"\w+"\s*:\s*"[^"\\]*"\s*,)*\s*' + _ID)
_TRAILING_ID = re.compile(_ID + rb'(?:\s*,\s*"\w+"\s*:\s*"[^"\\]*")*\s*\}\s*$')
_STRING = re.compile(rb'"[^"]*"')
_NOT_BRACKETS = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


class Message(Struct):
    """A request, a notification, or the client's answer to a request of ours."""

    jsonrpc: Literal["2.0"]
    method: str | None = None
    params: dict[str, Any] | list[Any] | None = None
    id: Id | UnsetType = UNSET
    result: Any = UNSET
    error: Any = UNSET

    def __post_init__(self) -> None:
        if self.method is None and self.result is UNSET and self.error is UNSET:
            raise ValueError("Object missing required field `method`")


class ErrorResponse(Struct):
    """The JSON-RPC error for a request that can't be dispatched or finished."""

    code: int
    message: str
    id: Id = None

    def response(self) -> dict[str, Any]:
        return {"jsonrpc": "2.0", "id": self.id, "error": {"code": self.code, "message": self.message}}


Parsed = Message | ErrorResponse | list[Message | ErrorResponse]


class Framer:
    """Splits a stream into lines. Of a line over the limit, it keeps only enough to find the id."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._dropped = 0

    def feed(self, data: bytes, limit: int) -> list[bytes | ErrorResponse]:
        """Returns the lines that `data` completes, with an error in place of each that is over `limit` bytes."""
        found: list[bytes | ErrorResponse] = []
        *complete, rest = data.split(b"\n")
        for piece in complete:
            self._add(piece, limit)
            if self._dropped:
                message = (
                    f"The request is {len(self._line) + self._dropped:,} bytes, over limits.requestBytes "
                    f"({limit:,}). Put large input in a file, and pass its path."
                )
                found.append(ErrorResponse(codes.ERROR_INVALID_REQUEST, message, _find_id(bytes(self._line))))
            elif self._line and not self._line.isspace():
                found.append(bytes(self._line))
            self._line = bytearray()
            self._dropped = 0
        self._add(rest, limit)
        return found

    def _add(self, piece: bytes, limit: int) -> None:
        self._line += piece
        if (self._dropped or len(self._line) > limit) and len(self._line) > 2 * _END_BYTES:
            self._dropped += len(self._line) - 2 * _END_BYTES
            del self._line[_END_BYTES:-_END_BYTES]


def _find_id(line: bytes) -> Id:
    """Finds the id of a request that won't be parsed, so that its sender isn't left waiting."""
    match = _LEADING_ID.match(line[:_END_BYTES]) or _TRAILING_ID.search(line[-_END_BYTES:])
    try:
        return msgspec.json.decode(match[1], type=int | str) if match else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def nests_deeper(line: bytes, limit: int) -> bool:
    """Returns whether JSON nests deeper than `limit`, without parsing it."""
    if line.count(b"[") + line.count(b"{") <= limit:
        return False
    skeleton = line.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_BRACKETS)
    brackets = _STRING.sub(b"", skeleton).replace(b'"', b"")
    return max(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets)), default=0) > limit


def _message(value: Any) -> Message | ErrorResponse:
    try:
        return msgspec.convert(value, Message)
    except msgspec.ValidationError as error:
        given = value.get("id") if isinstance(value, dict) else None
        usable = given if type(given) in (int, str) else None
        return ErrorResponse(codes.ERROR_INVALID_REQUEST, f"Invalid JSON-RPC 2.0 request: {error}", usable)


def parse(line: bytes, depth_limit: int) -> Parsed:
    """Returns a line's message or its batch, with an error in place of whatever isn't valid."""
    if nests_deeper(line, depth_limit):
        message = f"The request nests deeper than limits.jsonDepth ({depth_limit}). Flatten it."
        return ErrorResponse(codes.ERROR_INVALID_REQUEST, message, _find_id(line))
    try:
        value = decode_json(line)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        return ErrorResponse(codes.ERROR_PARSE_ERROR, f"Parse error: {error}. Send one UTF-8 JSON value a line.")
    if value == []:
        return ErrorResponse(codes.ERROR_INVALID_REQUEST, "Invalid JSON-RPC 2.0 request: the batch is empty")
    return [_message(item) for item in value] if isinstance(value, list) else _message(value)
