"""One client's JSON-RPC connection. Its calls run concurrently, and end when it does."""

import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import trio
from jsonrpcserver import codes

from ctxbox import __version__
from ctxbox.connection import CLOSING, INTERRUPTED
from ctxboxd.config.schema import Limits
from ctxboxd.project import Caller
from ctxboxd.rpc.framing import MAX_INLINE_PARSE_BYTES, ErrorResponse, Framer, Message, Parsed, parse
from ctxboxd.rpc.lifetime import Lifetime, is_newer
from ctxboxd.rpc.mcp import BridgeHello, McpSession
from ctxboxd.rpc.responses import REFUSED, Json, Method, Sender, dispatch, validated
from ctxboxd.support.background import run_logged
from ctxboxd.support.errors import BadArguments
from ctxboxd.support.installation import was_upgraded
from ctxboxd.tools.all_operations import OPERATIONS
from ctxboxd.tools.operation import Call, Operation, Services

_MAX_OPEN_CALLS = 1024
# How long an exiting daemon tries to send its last responses.
_CLOSING_SECONDS = 8


class Hello(msgspec.Struct):
    version: str
    mcp: BridgeHello | None = None


async def _parsed(line: bytes | ErrorResponse, depth: int) -> Parsed:
    if isinstance(line, ErrorResponse):
        return line
    if len(line) > MAX_INLINE_PARSE_BYTES:
        return await trio.to_thread.run_sync(parse, line, depth)
    return parse(line, depth)


class ClientConnection:
    """One client's connection. It speaks plain JSON-RPC, or MCP once a bridge has said hello."""

    def __init__(
        self, stream: trio.SocketStream, services: Services, lifetime: Lifetime, limits: Callable[[], Limits]
    ) -> None:
        self._stream = stream
        self._services = services
        self._lifetime = lifetime
        self._limits = limits
        self._sender = Sender(stream)
        # Each open call's cancel scope, with its request's id. The id is UNSET if no response is wanted.
        self._calls: dict[trio.CancelScope, Any] = {}
        # Only a client that said hello knows to resend the requests that an exiting daemon didn't begin.
        self._said_hello = False
        self._outlasting: trio.Nursery
        self.mcp: McpSession | None = None
        self._methods: dict[str, Method] = {
            **{name: partial(self._call_operation, operation) for name, operation in OPERATIONS.items()},
            "daemon.hello": self._hello,
            "daemon.status": self._status,
            "daemon.stop": self._stop,
        }

    async def serve(self, start: bytes) -> None:
        """Answers requests until the client or the daemon goes. `start` is what has been read already."""
        with self._sender.alive:
            async with trio.open_nursery() as self._outlasting, trio.open_nursery() as calls:
                reading = trio.CancelScope()
                calls.start_soon(self._interrupt_at_exit, reading)
                with reading:
                    await self._read(calls, start)
                    await self._wait_if_half_closed(calls)
                    self._sender.alive.cancel()
            if self._said_hello:
                await self._sender.notify(CLOSING)

    def _spawn(self, task: Callable[[], Awaitable[None]]) -> None:
        """Starts work that may outlast its request. It counts as an open call that wants no response."""
        scope = trio.CancelScope()
        self._calls[scope] = msgspec.UNSET

        async def run() -> None:
            try:
                with scope, self._lifetime.working():
                    await run_logged(task)
            finally:
                del self._calls[scope]

        self._outlasting.start_soon(run)

    async def _interrupt_at_exit(self, reading: trio.CancelScope) -> None:
        await self._lifetime.interrupted.wait()
        self._sender.alive.relative_deadline = _CLOSING_SECONDS
        for scope in (reading, *self._calls):
            scope.cancel()

    async def _read(self, calls: trio.Nursery, data: bytes) -> None:
        framer = Framer()
        with suppress(trio.BrokenResourceError):
            while data:
                limits = self._limits()
                for line in framer.feed(data, limits.request_bytes):
                    await self._begin(calls, await _parsed(line, limits.json_depth))
                    # trio shuffles tasks that start together, and calls on one session must keep their order.
                    await trio.lowlevel.checkpoint()
                data = bytes(await self._stream.receive_some(1 << 18))

    async def _wait_if_half_closed(self, calls: trio.Nursery) -> None:
        """Waits for the open calls of a client that has closed only its sending side, as `nc` does."""
        # An empty send fails once the client has closed both sides. The error differs between systems.
        with suppress(OSError):
            while len(calls.child_tasks) > 1:  # The one that remains is `_interrupt_at_exit`.
                await self._stream.socket.send(b"", getattr(socket, "MSG_NOSIGNAL", 0))
                await trio.sleep(0.05)

    async def _begin(self, calls: trio.Nursery, parsed: Parsed) -> None:
        """Starts a task that answers one line's request or batch."""
        batch: list[Message | ErrorResponse] = parsed if isinstance(parsed, list) else [parsed]
        if isinstance(parsed, Message) and self._handle_control(parsed):
            return
        if self._lifetime.leaving.is_set() and self._said_hello:
            return
        # An answer that the client hasn't read yet counts as open, and so does each call of a batch.
        if max(len(calls.child_tasks) - 1, len(self._calls)) + len(batch) > _MAX_OPEN_CALLS:
            text = f"A connection can have {_MAX_OPEN_CALLS} calls open. Wait for some answers."
            request_id = None if isinstance(parsed, list) or parsed.id is msgspec.UNSET else parsed.id
            response = ErrorResponse(codes.ERROR_INVALID_REQUEST, text, request_id).response()
            await self._sender.send(self._for_client(response))
            return
        # The calls are registered before the task starts, so that a cancellation on the very next line finds them.
        scopes = [trio.CancelScope() for _ in batch]
        self._calls |= {scope: item.id for scope, item in zip(scopes, batch, strict=True)}
        calls.start_soon(self._answer, batch, scopes, isinstance(parsed, list))

    def _handle_control(self, message: Message) -> bool:
        """Handles a response to a request of ours, or a cancellation. Returns whether the message was either."""
        if message.method is None:
            if self.mcp:
                self.mcp.take_response(message)
            return True
        if message.method == "notifications/cancelled" and isinstance(message.params, dict):
            for scope, request_id in self._calls.items():
                if request_id == message.params.get("requestId"):
                    self._calls[scope] = msgspec.UNSET  # A cancelled call gets no response.
                    scope.cancel()
            return True
        return False

    async def _answer(
        self, batch: list[Message | ErrorResponse], scopes: list[trio.CancelScope], as_list: bool
    ) -> None:
        responses: list[Json | None] = [None] * len(batch)

        async def answer_one(index: int) -> None:
            item, scope = batch[index], scopes[index]
            with scope:
                responses[index] = item.response() if isinstance(item, ErrorResponse) else await self._dispatch(item)
            if (request_id := self._calls.pop(scope)) is msgspec.UNSET:
                responses[index] = None
            elif responses[index] is None:
                responses[index] = ErrorResponse(REFUSED, INTERRUPTED, request_id).response()

        async with trio.open_nursery() as nursery:
            for index in range(1, len(batch)):
                nursery.start_soon(answer_one, index)
            await answer_one(0)
        if wanted := [self._for_client(response) for response in responses if response]:
            await self._sender.send(wanted if as_list else wanted[0])

    def _for_client(self, response: Json) -> Json:
        return self.mcp.for_revision(response) if self.mcp else response

    async def _dispatch(self, message: Message) -> Json:
        # A call about the daemon itself doesn't keep it from being idle.
        if (message.method or "").startswith("daemon."):
            return await dispatch(self._methods, message)
        with self._lifetime.working():
            return await dispatch(self._methods, message)

    async def _call_operation(self, operation: Operation, params: Json) -> Any:
        if "caller" not in params:
            raise BadArguments('`caller` is missing. Add {"cwd": "/your/project", "env": {"PATH": …, "HOME": …}}.')
        caller = validated(params.pop("caller"), Caller, "`caller`")
        meta = validated(params.pop("_meta", {}), dict, "`_meta`")
        async with self._sender.reporting_progress(meta) as progress:
            return await operation.invoke(Call(self._services, caller, progress), operation.parse(params))

    async def _hello(self, params: Json) -> Json:
        hello = validated(params, Hello, "daemon.hello request")
        self._said_hello = True
        if is_newer(hello.version) or await trio.to_thread.run_sync(was_upgraded):
            self._lifetime.exit_when_idle()
        if hello.mcp:
            self.mcp = McpSession(self._services, self._sender, hello.mcp, self._spawn)
            self._methods = self.mcp.methods()
        return {"version": __version__, "leaving": self._lifetime.leaving.is_set()}

    async def _status(self, _params: Json) -> Json:
        queue = self._services.jobs.queue
        jobs = queue.running + len(self._services.background)
        path = self._services.scopes.paths.socket
        return {
            "text": f"running: ctxbox {__version__}, pid {os.getpid()}, {jobs} jobs, socket {path}",
            "failed": False,
            "running": True,
            "pid": os.getpid(),
            "version": __version__,
            "socket": path,
            "jobs": jobs,
            "queued": queue.waiting,
            "standbys": len(self._services.jobs.standbys),
        }

    async def _stop(self, _params: Json) -> Json:
        self._lifetime.stop()
        return {"pid": os.getpid()}
