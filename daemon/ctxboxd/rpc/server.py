"""Accepts connections for as long as the daemon lives."""

import json
import logging
import os
import socket
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import trio

from ctxbox import shell
from ctxbox.hook import GREETING
from ctxbox.startup import peer_uid
from ctxboxd.config.schema import Limits
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.hooks.answering import Hooks
from ctxboxd.project import Caller
from ctxboxd.rpc.connection import ClientConnection
from ctxboxd.rpc.framing import MAX_INLINE_PARSE_BYTES
from ctxboxd.rpc.lifetime import DRAIN_SECONDS, Lifetime
from ctxboxd.rpc.listener import DaemonLock, notify_ready
from ctxboxd.rpc.shell import answer_shell
from ctxboxd.support.background import run_logged
from ctxboxd.support.decoding import decode_json
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import Stamp, stamp
from ctxboxd.support.installation import was_upgraded
from ctxboxd.tools.operation import Services

_MAX_HOOK_SECONDS, _HEARTBEAT_SECONDS = 10, 0.4
_HEADER_START = len(GREETING) + 4


class HookRequest(NamedTuple):
    """A header, then an event. NULs separate the header's editor name, parent pid, directory and variables."""

    editor: str
    caller: Caller
    payload: Any


def _may_be_complete(data: bytes | bytearray) -> bool:
    return data[-16:].rstrip().endswith(b"}")


def parse_hook_request(data: bytes | bytearray) -> HookRequest | None:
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


async def _receive_hook_request(
    stream: trio.SocketStream, start: bytes, max_bytes: int, threads: trio.CapacityLimiter
) -> HookRequest | None:
    data = bytearray(start)
    while len(data) <= max_bytes:
        # Output that is full of braces often looks complete, and parsing it each time would take quadratic time.
        if _may_be_complete(data) and not stream.socket.is_readable():
            if len(data) > MAX_INLINE_PARSE_BYTES:
                request = await trio.to_thread.run_sync(parse_hook_request, data, limiter=threads)
            else:
                request = parse_hook_request(data)
            if request:
                return request
        if not (more := await stream.receive_some(1 << 20)):
            return await trio.to_thread.run_sync(parse_hook_request, data, limiter=threads)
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
        request = await _receive_hook_request(stream, start, max_bytes, hooks.threads)
        if request is None or request.editor not in EDITORS or not isinstance(request.payload, dict):
            return
        async with trio.open_nursery() as heartbeats:
            heartbeats.start_soon(_send_heartbeats, stream)
            answer = await hooks.answer(request.editor, request.caller, request.payload)
            heartbeats.cancel_scope.cancel()
        line = json.dumps(answer) if answer else ""
        await stream.send_all(f"{line}\n".encode())


log = logging.getLogger(__name__)

_CHECK_SECONDS = 2


class Server:
    """Listens on the socket, and serves each connection as JSON-RPC, a hook's or a shell's."""

    def __init__(self, services: Services, lifetime: Lifetime, lock: DaemonLock) -> None:
        self._services = services
        self._lifetime = lifetime
        self._lock = lock
        self._clients: set[ClientConnection] = set()
        self._limits = Limits()
        self._config_stamp: Stamp = None
        self.hooks = Hooks(services)

    async def reload(self) -> None:
        """Applies the settings that calls don't read for themselves: request limits, and editors' tool lists."""
        self._config_stamp = await trio.to_thread.run_sync(stamp, self._services.scopes.paths.config_file)
        try:
            self._limits = (await trio.to_thread.run_sync(self._services.scopes.config.for_user)).limits
        except Refusal as refusal:
            log.warning("%s", refusal)
        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = 5
            for client in self._clients:
                if client.mcp:
                    nursery.start_soon(client.mcp.settings_changed)

    async def serve(self, listener: socket.socket) -> None:
        """Accepts connections until the daemon is leaving, and then gives the open ones time to finish."""
        await self.reload()
        notify_ready()
        async with trio.open_nursery() as connections:
            async with trio.open_nursery() as accepting:
                accepting.start_soon(self._keep_listening, listener, connections)
                await self._lifetime.leaving.wait()
                accepting.cancel_scope.cancel()
            await trio.to_thread.run_sync(self._lock.unbind)
            with trio.move_on_after(DRAIN_SECONDS):
                await self._lifetime.interrupted.wait()
            self._lifetime.stop()

    async def _keep_listening(self, listener: socket.socket, connections: trio.Nursery) -> None:
        while True:
            async with trio.open_nursery() as accepting:
                accepting.start_soon(self._accept, listener, connections)
                listener = await self._poll_disk()
                accepting.cancel_scope.cancel()

    async def _poll_disk(self) -> socket.socket:
        """Acts on changes to ctxbox's own files. If the socket is deleted, this returns a new one."""
        holds_lock = True
        while True:
            await trio.sleep(_CHECK_SECONDS)
            # An editor's connection lasts all day, so no new client may come to report an upgrade.
            if await trio.to_thread.run_sync(was_upgraded):
                self._lifetime.exit_when_idle()
            config_stamp = await trio.to_thread.run_sync(stamp, self._services.scopes.paths.config_file)
            if config_stamp != self._config_stamp:  # The file watcher is quicker, but it may not work.
                await run_logged(self.reload)
            try:
                if holds_lock and not await trio.to_thread.run_sync(self._lock.holds_lock):
                    holds_lock = False
                    log.warning("the data folder was deleted; leaving when idle")
                    self._lifetime.exit_when_idle()
                if holds_lock and await trio.to_thread.run_sync(self._lock.lost_socket):
                    return await trio.to_thread.run_sync(self._lock.bind)
            except OSError as error:
                log.warning("can't make the socket again (%s); leaving when idle", error)
                self._lifetime.exit_when_idle()

    async def _accept(self, listener: socket.socket, connections: trio.Nursery) -> None:
        with trio.socket.from_stdlib_socket(listener) as accepting:
            while True:
                try:
                    connection, _ = await accepting.accept()
                except OSError as error:
                    log.warning("can't accept a connection: %s", error)
                    await trio.sleep(0.2)
                else:
                    connections.start_soon(self._serve_connection, connection)

    async def _serve_connection(self, connection: trio.socket.SocketType) -> None:
        with connection:
            try:
                if peer_uid(connection) == os.getuid():  # type: ignore[arg-type]
                    await self._serve_stream(trio.SocketStream(connection))
            except* (trio.BrokenResourceError, Refusal):
                pass  # Only a hook's connection ends this way, and its client then answers "no opinion".
            except* Exception:
                log.exception("a connection failed")

    async def _serve_stream(self, stream: trio.SocketStream) -> None:
        """Chooses the protocol by the first byte that the client sends."""
        start = b""
        while not start and not self._lifetime.interrupted.is_set():
            with trio.move_on_after(1):
                if not (start := bytes(await stream.receive_some(1 << 18))):
                    return
        if start[:1] == GREETING[:1]:
            with self._lifetime.working():
                return await answer_hook(stream, start, self.hooks, self._limits.request_bytes)
        if start[:1] == shell.GREETING[:1]:
            return await answer_shell(stream, start, self._services, self._lifetime, self._limits.request_bytes)
        client = ClientConnection(stream, self._services, self._lifetime, lambda: self._limits)
        self._clients.add(client)
        try:
            await client.serve(start)
        finally:
            self._clients.discard(client)
