"""Connects a job whose network is filtered to its proxy."""

import array
import importlib
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Literal

import trio

from ctxboxd.network.addresses import LOOPBACK_NAMES, AllowedHost
from ctxboxd.network.network_access import MAX_LOCAL_PORTS, Traffic, local_ports, proxy_port
from ctxboxd.network.relay import ConnectToServer, receive_each
from ctxboxd.network.tokens import Tokens
from ctxboxd.supervisor.messages import PROXY_FD

if TYPE_CHECKING:
    from ctxboxd.network.proxy import Proxy

# In a namespace, the listeners are made inside it and sent here. A supervisor that makes its job's connections sends
# each of those. Otherwise the proxy listens on the host.
GatewayKind = Literal["namespace", "supervisor", "host"]
# Relays a job's connection to the server of its project that holds the port.
PassToServer = Callable[[int, trio.SocketStream], Awaitable[None]]


class Gateway:
    """A job's way to its proxy."""

    def __init__(self, hosts: tuple[AllowedHost, ...], kind: GatewayKind, tokens: Tokens) -> None:
        # A shell changes this list for each command, and the proxy then goes by the new one.
        self.hosts = [*hosts]
        self._kind, self._tokens = kind, tokens
        self._forwarded = local_ports(hosts)
        self.far_end: socket.socket | None = None
        self.traffic = Traffic()
        if kind == "host":
            self._near = socket.create_server(("127.0.0.1", 0))
            self.port = self._near.getsockname()[1]
        else:
            self._near, self.far_end = socket.socketpair()
            self.port = proxy_port(self._forwarded)

    def passed(self) -> dict[int, socket.socket]:
        """Returns the sockets that the sandbox must be started with, by descriptor number."""
        return {PROXY_FD: self.far_end} if self.far_end else {}

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that point the job's programs at the proxy."""
        url = f"http://127.0.0.1:{self.port}"
        local = [entry for entry in self.hosts if entry.host in LOOPBACK_NAMES]
        are_forwarded = all(entry.port in local_ports(self.hosts) for entry in local)
        # With a proxy on the host, a local port is reached directly, where no token can be put in.
        if not self.far_end and any(self._tokens.cover(entry.host, entry.port or 443) for entry in local):
            are_forwarded = False
        # A job also reaches its own servers by these two names.
        own = [name for name in ("0.0.0.0", os.uname().nodename) if name not in (each.host for each in self.hosts)]
        direct = ",".join(dict.fromkeys([*LOOPBACK_NAMES, *own])) if are_forwarded else ""
        if any(entry.host.endswith(".localhost") for entry in self.hosts):
            direct = direct.removeprefix("localhost,")  # Clients take it to cover its subdomains too.
        settings = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": direct}
        return settings | {name.upper(): value for name, value in settings.items()} | {"CTXBOX_PROXY": url}

    async def serve(self, caller_env: dict[str, str], to_server: ConnectToServer, pass_on: PassToServer) -> None:
        if self.far_end and self._kind == "supervisor":
            self.far_end.close()
            await trio.lowlevel.wait_readable(self._near)
            # The supervisor may only have ended. Most jobs never connect, and needn't pay for a proxy.
            if self._near.recv(1, socket.MSG_PEEK):
                proxy = await self._new_proxy(caller_env, to_server)
                await receive_each(self._near, partial(self._route, proxy, pass_on))
        elif listeners := await self._listeners():
            with ExitStack() as held:
                for listener in listeners:
                    held.enter_context(listener)
                if len(listeners) == 1:
                    await trio.lowlevel.wait_readable(listeners[0])
                await (await self._new_proxy(caller_env, to_server)).serve(listeners[0], listeners[1:])

    async def _new_proxy(self, caller_env: dict[str, str], to_server: ConnectToServer) -> "Proxy":
        await trio.to_thread.run_sync(importlib.import_module, "ctxboxd.network.proxy")
        from ctxboxd.network.proxy import Proxy

        return Proxy(self.hosts, self._tokens, caller_env, self.traffic, to_server)

    async def _route(self, proxy: "Proxy", pass_on: PassToServer, port: int, client: trio.SocketStream) -> None:
        if port == self.port:
            await proxy.serve_client(client)
        elif port in self._forwarded:
            await proxy.forward(port, client)
        else:
            await pass_on(port, client)

    async def _listeners(self) -> list[socket.socket]:
        """Returns the proxy's listener, then those of the forwarded ports, or none if the sandbox failed to start."""
        if self.far_end is None:
            return [self._near]
        self.far_end.close()
        with trio.socket.from_stdlib_socket(self._near) as near:
            _, attached, _, _ = await near.recvmsg(1, socket.CMSG_SPACE(4 * (2 * MAX_LOCAL_PORTS + 1)))
        numbers = array.array("i", b"".join(data for _, _, data in attached))
        listeners = [socket.socket(fileno=number) for number in numbers]
        for listener in listeners:
            listener.set_inheritable(False)
        return listeners

    def close(self) -> None:
        self._near.close()
        if self.far_end:
            self.far_end.close()
