"""Accepts connections for as long as the daemon lives."""

import logging
import os
import socket

import trio

from ctxbox.hook import GREETING
from ctxbox.peer import peer_uid
from ctxboxd.config.schema import Limits
from ctxboxd.editors.hooks.answering import Hooks
from ctxboxd.rpc.activation import notify_ready
from ctxboxd.rpc.connection import Connection
from ctxboxd.rpc.hook_link import answer_hook
from ctxboxd.rpc.lifetime import DRAIN_SECONDS, Lifetime
from ctxboxd.rpc.listener import Claim
from ctxboxd.support.background import logging_errors
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import Stamp, stamp
from ctxboxd.support.installation import was_upgraded
from ctxboxd.tools.operation import Services

log = logging.getLogger(__name__)

_CHECK_SECONDS = 2


class Server:
    """Listens on the socket, and hands each connection to a session or to the hooks."""

    def __init__(self, services: Services, lifetime: Lifetime, claim: Claim) -> None:
        self._services = services
        self._lifetime = lifetime
        self._claim = claim
        self._sessions: set[Connection] = set()
        self._limits = Limits()
        self._config_stamp: Stamp = None
        self._hooks = Hooks(services)

    async def reload(self) -> None:
        """Take up changed settings where no call would: request limits, and editors' tool lists."""
        self._config_stamp = await trio.to_thread.run_sync(stamp, self._services.scopes.paths.config_file)
        try:
            self._limits = (await trio.to_thread.run_sync(self._services.scopes.config.for_user)).limits
        except Refusal as refusal:
            log.warning("%s", refusal)
        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = 5
            for session in self._sessions:
                if session.mcp:
                    nursery.start_soon(session.mcp.settings_changed)

    async def serve(self, listener: socket.socket) -> None:
        await self.reload()
        notify_ready()
        async with trio.open_nursery() as sessions:
            async with trio.open_nursery() as accepting:
                accepting.start_soon(self._keep_listening, listener, sessions)
                await self._lifetime.leaving.wait()
                accepting.cancel_scope.cancel()
            await trio.to_thread.run_sync(self._claim.unbind)
            with trio.move_on_after(DRAIN_SECONDS):
                await self._lifetime.over.wait()
            self._lifetime.stop()

    async def _keep_listening(self, listener: socket.socket, sessions: trio.Nursery) -> None:
        while True:
            async with trio.open_nursery() as accepting:
                accepting.start_soon(self._accept, listener, sessions)
                listener = await self._poll_disk()
                accepting.cancel_scope.cancel()

    async def _poll_disk(self) -> socket.socket:
        """Acts on changes to ctxbox's own files. If the socket is deleted, this returns a new one."""
        holds_lock = True
        while True:
            await trio.sleep(_CHECK_SECONDS)
            # An editor's connection lasts all day, so no new client may come to report an upgrade.
            if await trio.to_thread.run_sync(was_upgraded):
                self._lifetime.retire()
            config_stamp = await trio.to_thread.run_sync(stamp, self._services.scopes.paths.config_file)
            if config_stamp != self._config_stamp:  # The watcher is quicker, when it works.
                await logging_errors(self.reload)
            try:
                if holds_lock and not await trio.to_thread.run_sync(self._claim.holds_lock):
                    holds_lock = False
                    log.warning("the data folder was deleted; leaving when idle")
                    self._lifetime.retire()
                if holds_lock and await trio.to_thread.run_sync(self._claim.lost_socket):
                    return await trio.to_thread.run_sync(self._claim.bind)
            except OSError as error:
                log.warning("can't make the socket again (%s); leaving when idle", error)
                self._lifetime.retire()

    async def _accept(self, listener: socket.socket, sessions: trio.Nursery) -> None:
        with trio.socket.from_stdlib_socket(listener) as accepting:
            while True:
                try:
                    connection, _ = await accepting.accept()
                except OSError as error:
                    log.warning("can't accept a connection: %s", error)
                    await trio.sleep(0.2)
                else:
                    sessions.start_soon(self._converse, connection)

    async def _converse(self, connection: trio.socket.SocketType) -> None:
        with connection:
            try:
                if peer_uid(connection) == os.getuid():  # type: ignore[arg-type]
                    await self._speak(trio.SocketStream(connection))
            except* (trio.BrokenResourceError, Refusal):
                pass  # Only a hook ends this way, and its client steps aside.
            except* Exception:
                log.exception("a connection failed")

    async def _speak(self, stream: trio.SocketStream) -> None:
        start = b""
        while not start and not self._lifetime.over.is_set():
            with trio.move_on_after(1):
                if not (start := bytes(await stream.receive_some(1 << 18))):
                    return
        if start[:1] == GREETING[:1]:
            with self._lifetime.working():
                return await answer_hook(stream, start, self._hooks, self._limits.request_bytes)
        session = Connection(stream, self._services, self._lifetime, lambda: self._limits)
        self._sessions.add(session)
        try:
            await session.serve(start)
        finally:
            self._sessions.discard(session)
