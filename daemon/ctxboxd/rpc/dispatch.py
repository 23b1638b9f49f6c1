"""Calls a method through jsonrpcserver, and turns its errors into responses.

jsonrpcserver's own async entry point needs asyncio, so this uses the functions below that.
"""

import errno
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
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

log = logging.getLogger(__name__)

Json = dict[str, Any]
Method = Callable[[Json], Awaitable[Any]]
T = TypeVar("T")

REFUSED = -32000
_MAX_ERROR_BYTES = 2000
_NEXT_STEP = {
    errno.ENOSPC: "Free some disk space; `ctxbox purge --runs` removes kept output.",
    errno.EDQUOT: "Free some disk space; `ctxbox purge --runs` removes kept output.",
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
