"""One connection: its calls run side by side, and end when it does."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import trio
from jsonrpcserver import codes

from ctxbox import __version__
from ctxbox.connection import CLOSING, INTERRUPTED
from ctxboxd.config.schema import Limits
from ctxboxd.project.caller import Caller
from ctxboxd.rpc.dispatch import REFUSED, Json, Method, dispatch, typed
from ctxboxd.rpc.framing import PARSE_IN_THREAD, Fault, Framer, Message, Parsed, parse
from ctxboxd.rpc.lifetime import Lifetime, is_newer
from ctxboxd.rpc.link import Link
from ctxboxd.rpc.mcp import Attachment, McpSession
from ctxboxd.support.errors import BadArguments
from ctxboxd.support.installation import was_upgraded
from ctxboxd.tools.all_operations import OPERATIONS
from ctxboxd.tools.operation import Call, Operation, Services

_MOST_CALLS = 1024
_FAREWELL_SECONDS = 8


class Hello(msgspec.Struct):
    version: str
    mcp: Attachment | None = None


async def _parsed(line: bytes | Fault, depth: int) -> Parsed:
    if isinstance(line, Fault):
        return line
    if len(line) > PARSE_IN_THREAD:
        return await trio.to_thread.run_sync(parse, line, depth)
    return parse(line, depth)


class Connection:
    """One client's connection. It speaks plain JSON-RPC, or MCP once a bridge has said hello."""

    def __init__(
        self, stream: trio.SocketStream, services: Services, lifetime: Lifetime, limits: Callable[[], Limits]
    ) -> None:
        self._stream = stream
        self._services = services
        self._lifetime = lifetime
        self._limits = limits
        self._link = Link(stream)
        self._calls: dict[trio.CancelScope, Any] = {}
        # Only a client that said hello knows to send again what a leaving daemon didn't begin.
        self._greeted = False
        self.mcp: McpSession | None = None
        plain: dict[str, Method] = {name: partial(self._operate, item) for name, item in OPERATIONS.items()}
        own = {"daemon.hello": self._hello, "daemon.status": self._status, "daemon.stop": self._stop}
        self._methods = plain | own

    async def serve(self, start: bytes) -> None:
        """`start` is what has been read already."""
        with self._link.alive:
            async with trio.open_nursery() as calls:
                reading = trio.CancelScope()
                calls.start_soon(self._interrupt_at_end, reading)
                with reading:
                    await self._read(calls, start)
                    await self._outlast_half_close(calls)
                    self._link.alive.cancel()
            if self._greeted:
                await self._link.notify(CLOSING)

    async def _interrupt_at_end(self, reading: trio.CancelScope) -> None:
        await self._lifetime.over.wait()
        self._link.alive.relative_deadline = _FAREWELL_SECONDS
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

    async def _outlast_half_close(self, calls: trio.Nursery) -> None:
        """A client that closed only its sending side, as `nc` does, still gets its answers."""
        with suppress(OSError):
            while len(calls.child_tasks) > 1:
                await self._stream.socket.send(b"", getattr(socket, "MSG_NOSIGNAL", 0))
                await trio.sleep(0.05)

    async def _begin(self, calls: trio.Nursery, parsed: Parsed) -> None:
        batch: list[Message | Fault] = parsed if isinstance(parsed, list) else [parsed]
        if isinstance(parsed, Message) and self._handle_control(parsed):
            return
        if self._lifetime.leaving.is_set() and self._greeted:
            return
        # An answer that the client hasn't read yet counts as open, and so does each call of a batch.
        if max(len(calls.child_tasks) - 1, len(self._calls)) + len(batch) > _MOST_CALLS:
            text = f"A connection can have {_MOST_CALLS} calls open. Wait for some answers."
            given = None if isinstance(parsed, list) or parsed.id is msgspec.UNSET else parsed.id
            await self._link.send(
                self._in_dialect(Fault(codes.ERROR_INVALID_REQUEST, text, given).response())
            )
            return
        # Registered before the task starts, so that a cancel in the very next line finds it.
        scopes = [trio.CancelScope() for _ in batch]
        self._calls |= {scope: item.id for scope, item in zip(scopes, batch, strict=True)}
        calls.start_soon(self._answer, batch, scopes, isinstance(parsed, list))

    def _handle_control(self, message: Message) -> bool:
        """Handles a message that is about other calls, and says whether this was one."""
        if message.method is None and self.mcp:
            self.mcp.take_answer(message)
        elif message.method == "notifications/cancelled" and isinstance(message.params, dict):
            for scope, request_id in self._calls.items():
                if request_id == message.params.get("requestId"):
                    self._calls[scope] = msgspec.UNSET  # A cancelled call gets no response.
                    scope.cancel()
        else:
            return message.method is None
        return True

    async def _answer(
        self, batch: list[Message | Fault], scopes: list[trio.CancelScope], as_list: bool
    ) -> None:
        responses: list[Json | None] = [None] * len(batch)

        async def answer_one(index: int) -> None:
            item, scope = batch[index], scopes[index]
            with scope:
                responses[index] = item.response() if isinstance(item, Fault) else await self._dispatch(item)
            if (request_id := self._calls.pop(scope)) is msgspec.UNSET:
                responses[index] = None
            elif responses[index] is None:
                responses[index] = Fault(REFUSED, INTERRUPTED, request_id).response()

        async with trio.open_nursery() as nursery:
            for index in range(1, len(batch)):
                nursery.start_soon(answer_one, index)
            await answer_one(0)
        if wanted := [self._in_dialect(response) for response in responses if response]:
            await self._link.send(wanted if as_list else wanted[0])

    def _in_dialect(self, response: Json) -> Json:
        return self.mcp.in_its_revision(response) if self.mcp else response

    async def _dispatch(self, message: Message) -> Json:
        if (message.method or "").startswith("daemon."):
            return await dispatch(self._methods, message)
        with self._lifetime.working():
            return await dispatch(self._methods, message)

    async def _operate(self, operation: Operation, params: Json) -> Any:
        if "caller" not in params:
            raise BadArguments(
                '`caller` is missing. Add {"cwd": "/your/project", "env": {"PATH": …, "HOME": …}}.'
            )
        caller = typed(params.pop("caller"), Caller, "`caller`")
        async with self._link.reporting(typed(params.pop("_meta", {}), dict, "`_meta`")) as progress:
            return await operation.invoke(Call(self._services, caller, progress), operation.parse(params))

    async def _hello(self, params: Json) -> Json:
        hello = typed(params, Hello, "daemon.hello request")
        self._greeted = True
        if is_newer(hello.version) or await trio.to_thread.run_sync(was_upgraded):
            self._lifetime.retire()
        if hello.mcp:
            self.mcp = McpSession(self._services, self._link, hello.mcp)
            self._methods = self.mcp.methods()
        return {"version": __version__, "leaving": self._lifetime.leaving.is_set()}

    async def _status(self, _params: Json) -> Json:
        queue, path = self._services.jobs.queue, self._services.scopes.paths.socket
        return {
            "text": f"running: ctxbox {__version__}, pid {os.getpid()}, {queue.running} jobs, socket {path}",
            "failed": False,
            "running": True,
            "pid": os.getpid(),
            "version": __version__,
            "socket": path,
            "jobs": queue.running,
            "queued": queue.waiting,
            "standbys": len(self._services.jobs.standbys),
        }

    async def _stop(self, _params: Json) -> Json:
        self._lifetime.stop()
        return {"pid": os.getpid()}
