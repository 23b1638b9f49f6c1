"""The sending side of a connection."""

import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
import trio

from ctxboxd.tools.operation import Progress

log = logging.getLogger(__name__)

_STALL_SECONDS = 60
_PROGRESS_SECONDS = 0.5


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

    async def notify(self, method: str, params: dict[str, Any] | None = None) -> None:
        await self.send({"jsonrpc": "2.0", "method": method, "params": params or {}})

    @asynccontextmanager
    async def reporting_progress(self, meta: dict[str, Any]) -> AsyncIterator[Progress]:
        """Sends progress notifications while the block runs, if the request's `_meta` asks for them."""
        progress = Progress()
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
