"""Connects a job whose network is filtered to its proxy."""

import array
import importlib
import os
import socket
from contextlib import ExitStack

import trio

from ctxboxd.network.addresses import LOOPBACK_NAMES, AllowedHost
from ctxboxd.network.network_access import MAX_LOCAL_PORTS, Traffic, local_ports, proxy_port
from ctxboxd.network.relay import ConnectToServer
from ctxboxd.network.tokens import Tokens
from ctxboxd.supervisor.messages import PROXY_FD


class Gateway:
    """A job's way to its proxy. With a network namespace, the listeners are made inside it and sent here."""

    def __init__(self, hosts: tuple[AllowedHost, ...], in_namespace: bool, tokens: Tokens) -> None:
        # A shell changes this list for each command, and the proxy then goes by the new one.
        self.hosts = [*hosts]
        self._tokens = tokens
        self.far_end: socket.socket | None = None
        self.traffic = Traffic()
        if in_namespace:
            self._near, self.far_end = socket.socketpair()
            self.port = proxy_port(hosts)
        else:
            self._near = socket.create_server(("127.0.0.1", 0))
            self.port = self._near.getsockname()[1]

    def passed(self) -> dict[int, socket.socket]:
        """Returns the sockets that the sandbox must be started with, by descriptor number."""
        return {PROXY_FD: self.far_end} if self.far_end else {}

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that point the job's programs at the proxy."""
        url = f"http://127.0.0.1:{self.port}"
        local = [entry for entry in self.hosts if entry.host in LOOPBACK_NAMES]
        are_forwarded = all(entry.port in local_ports(self.hosts) for entry in local)
        # Without a namespace a local port is reached directly, where no token can be put in.
        if not self.far_end and any(self._tokens.cover(entry.host, entry.port or 443) for entry in local):
            are_forwarded = False
        # A job also reaches its own servers by these two names.
        own = [name for name in ("0.0.0.0", os.uname().nodename) if name not in (each.host for each in self.hosts)]
        direct = ",".join(dict.fromkeys([*LOOPBACK_NAMES, *own])) if are_forwarded else ""
        if any(entry.host.endswith(".localhost") for entry in self.hosts):
            direct = direct.removeprefix("localhost,")  # Clients take it to cover its subdomains too.
        settings = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": direct}
        return settings | {name.upper(): value for name, value in settings.items()} | {"CTXBOX_PROXY": url}

    async def serve(self, caller_env: dict[str, str], to_server: ConnectToServer) -> None:
        if not (listeners := await self._listeners()):
            return
        with ExitStack() as held:
            for listener in listeners:
                held.enter_context(listener)
            # Most jobs never connect, and needn't pay for a proxy.
            if len(listeners) == 1:
                await trio.lowlevel.wait_readable(listeners[0])
            await trio.to_thread.run_sync(importlib.import_module, "ctxboxd.network.proxy")
            from ctxboxd.network.proxy import Proxy

            await Proxy(self.hosts, self._tokens, caller_env, self.traffic, to_server).serve(
                listeners[0], listeners[1:]
            )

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
