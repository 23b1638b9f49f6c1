"""Answers requests: calls a method through jsonrpcserver, turns its errors into responses, and sends messages.

jsonrpcserver's own async entry point needs asyncio, so this uses the functions below that.
"""

import errno
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec
import trio
from jsonrpcserver import JsonRpcError, Success, codes
from jsonrpcserver.async_dispatcher import dispatch_request
from jsonrpcserver.dispatcher import to_response
from jsonrpcserver.request import Request
from jsonrpcserver.response import to_serializable_one
from jsonrpcserver.sentinels import NOCONTEXT

from ctxbox.system import SYSTEM
from ctxboxd.rpc.framing import ErrorResponse, Message
from ctxboxd.support.errors import BadArguments, Refusal, first_cause
from ctxboxd.support.text import printable, shorten
from ctxboxd.tools.operation import Progress

log = logging.getLogger(__name__)

Json = dict[str, Any]
Method = Callable[[Json], Awaitable[Any]]
T = TypeVar("T")

REFUSED = -32000
_MAX_ERROR_BYTES = 2000
_STALL_SECONDS = 60
_PROGRESS_SECONDS = 0.5
_FREE_SPACE = "Free some disk space. `ctxbox purge --caches` loses nothing; `--runs` also erases what undo needs."
_NEXT_STEP = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EROFS: "Make that folder writable, or set CTXBOX_HOME to one that is.",
    errno.EACCES: "Check its permissions, and that its folder is writable.",
    errno.EPERM: SYSTEM.if_not_permitted or "See `ctxbox doctor`.",
    errno.EMFILE: "Too many files are open; try again when other jobs have ended.",
}


def explain(error: BaseException) -> str:
    """Returns an error's message for the caller. Anything but a refusal or an OS error is a bug, and is logged."""
    error = first_cause(error)
    if isinstance(error, Refusal):
        text = str(error)
    elif isinstance(error, OSError):
        where = f": {error.filename}" if error.filename else ""
        text = f"{error.strerror or error}{where}. {_NEXT_STEP.get(error.errno or 0, 'See `ctxbox doctor`.')}"
    else:
        log.error("unexpected failure", exc_info=error)
        text = f"ctxbox failed unexpectedly ({error!r}). The details are in daemon.log in its data folder."
    return shorten(printable(text), _MAX_ERROR_BYTES)


def _code_for(error: BaseException) -> int:
    if isinstance(error, BadArguments):
        return codes.ERROR_INVALID_PARAMS
    return REFUSED if isinstance(error, Refusal | OSError) else codes.ERROR_INTERNAL_ERROR


def validated(value: Any, kind: type[T], what: str) -> T:
    """Converts part of a request to a type, or raises BadArguments that names it as `what`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise BadArguments(f"Bad {what}: {error}") from None


async def dispatch(methods: dict[str, Method], message: Message) -> Json:
    """Calls a method and returns the response, which the caller drops if the message is a notification."""

    async def call(*positional: Any, **named: Any) -> Any:
        try:
            if positional:
                raise BadArguments("Give `params` as an object, not a list.")
            return Success(await methods[request.method](named))
        except JsonRpcError:
            raise
        except Exception as error:
            raise JsonRpcError(_code_for(first_cause(error)), explain(error)) from None

    request_id = None if message.id is msgspec.UNSET else message.id
    request = Request(message.method or "", message.params or {}, request_id)
    if request.method not in methods:
        known = ", ".join(name for name in methods if not name.startswith("notifications/"))
        text = f"Method not found: {printable(request.method[:80])}. The methods are {known}."
        return ErrorResponse(codes.ERROR_METHOD_NOT_FOUND, text, request_id).response()
    outcome = await dispatch_request({request.method: call}, NOCONTEXT, request)
    response = to_serializable_one(to_response(*outcome))
    assert isinstance(response, dict)
    return response


def _encoded(message: Any) -> bytes:
    try:
        return msgspec.json.encode(message)
    except UnicodeEncodeError:  # A file's name that isn't UTF-8 must not cost the connection.
        return json.dumps(msgspec.to_builtins(message), ensure_ascii=False).encode(errors="replace")


class Sender:
    """Sends whole messages to one client, one at a time, and gives up on a client that stops reading."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream
        self._lock = trio.StrictFIFOLock()
        # Cancelled when the client can no longer be reached.
        self.alive = trio.CancelScope()

    async def send(self, message: Any) -> None:
        line = _encoded(message) + b"\n"
        async with self._lock:
            try:
                with trio.fail_after(_STALL_SECONDS):
                    await self._stream.send_all(line)
            except trio.TooSlowError:
                log.warning("a client read nothing for %d s, so its connection and calls were ended", _STALL_SECONDS)
                self.alive.cancel()
            except (trio.BrokenResourceError, trio.ClosedResourceError):
                self.alive.cancel()

    async def notify(self, method: str, params: Json | None = None) -> None:
        await self.send({"jsonrpc": "2.0", "method": method, "params": params or {}})

    @asynccontextmanager
    async def reporting_progress(self, meta: Json, progress: Progress | None = None) -> AsyncIterator[Progress]:
        """Sends progress notifications while the block runs, if the request's `_meta` asks for them."""
        progress = progress or Progress()
        token = meta.get("progressToken")
        done = trio.Event()
        if not isinstance(token, int | str):
            yield progress
            return

        async def report() -> None:
            started = trio.current_time()
            while True:
                with trio.move_on_after(_PROGRESS_SECONDS):
                    await done.wait()
                    return
                seconds = round(trio.current_time() - started, 1)
                update = {"progressToken": token, "progress": seconds, "message": progress.message}
                # A cancelled send could leave half a line on the wire, which would spoil the next message.
                with trio.move_on_after(_STALL_SECONDS, shield=True):
                    await self.notify("notifications/progress", update)

        failure = None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(report)
            try:
                yield progress
            except Exception as error:
                failure = error  # Raised below, so that it isn't wrapped in a group.
            finally:
                done.set()
        if failure:
            raise failure
