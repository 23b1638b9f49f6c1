"""One run's way out to the hosts it is allowed: an HTTP and CONNECT proxy, and forwarded loopback ports."""

import base64
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

import h11
import trio

from ctxboxd.network.addresses import LOOPBACK_NAMES, AllowedHost, allowed_hosts, kind_of, kind_of_name
from ctxboxd.network.http_peer import Denied, Peer
from ctxboxd.network.network_access import Traffic, entry_for
from ctxboxd.network.relay import MAX_CONNECTIONS, ConnectToServer, accept_each, copy, join
from ctxboxd.network.shared_loopback import may_lead_to_a_job
from ctxboxd.network.token_relay import Logins, TokenRelay
from ctxboxd.network.tokens import Tokens
from ctxboxd.network.upstream import Resolver, proxy_for, resolve

_PLAIN_HOST = re.compile(r"(?=.*[A-Za-z0-9])[A-Za-z0-9.:_-]{1,300}")
_TLS_HANDSHAKE, _HTTP_REQUEST = b"\x16\x03", re.compile(rb"[A-Z]{3,10} /")
_HEAD_SECONDS = _CONNECT_SECONDS = 30
_HOP_BY_HOP = (b"connection", b"proxy-connection", b"proxy-authorization", b"keep-alive", b"host", b"upgrade")


class Target(NamedTuple):
    host: str
    port: int
    # None for a tunnel.
    path: str | None

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.path is not None and self.port == 80 else f"{host}:{self.port}"


def target_of(request: h11.Request) -> Target:
    text = request.target.decode("ascii")
    if text.startswith("/"):
        text = f"http://{dict(request.headers).get(b'host', b'').decode('ascii', 'replace')}{text}"
    try:
        url = urlsplit(f"//{text}" if request.method == b"CONNECT" else text)
        port = url.port or (80 if url.scheme == "http" else 0)
    except ValueError:
        raise Denied(400, "the request's address can't be read") from None
    host = url.hostname or ""
    if not port or url.scheme not in ("", "http") or not _PLAIN_HOST.fullmatch(host):
        raise Denied(400, "give an http:// address, or CONNECT host:port")
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    return Target(host, port, None if request.method == b"CONNECT" else path)


async def checked_addresses(
    target: Target, allowed: Iterable[AllowedHost], resolver: Resolver, through_upstream: bool
) -> list[str]:
    """Returns the addresses to connect to, or raises Denied. Use these, since a second lookup could give others."""
    entries = [entry for entry in allowed if entry.covers(target.host, target.port)]
    named = f"{target.host}:{target.port}"
    if kind_of_name(target.host) == "forbidden":
        raise Denied(403, f"{named} is a link-local or metadata address, which is never allowed")
    if not entries:
        raise Denied(403, f"{named} is not allowed in this sandbox", entry_for(target.host, target.port))
    if through_upstream:
        return []
    try:
        addresses = await resolver(target.host, target.port)
    except OSError as error:
        raise Denied(502, f"{target.host} can't be resolved: {error}") from None
    for address in addresses:
        if not any(entry.reaches(kind := kind_of(address)) for entry in entries):
            advice = "" if kind == "forbidden" else f"; if that is meant, the user can run `ctxbox allow host {named}`"
            raise Denied(403, f"{target.host} resolves to {address}, which is not a public address{advice}")
    return addresses


class Proxy:
    """Checks each of one job's requests, and relays those that are allowed."""

    def __init__(
        self,
        allowed: Iterable[AllowedHost],
        tokens: Tokens,
        caller_env: dict[str, str],
        traffic: Traffic,
        to_server: ConnectToServer,
    ) -> None:
        self._allowed, self._caller_env, self._traffic, self._to_server = allowed, caller_env, traffic, to_server
        self._logins = Logins(tokens, caller_env, traffic)
        self._slots = trio.Semaphore(MAX_CONNECTIONS)

    async def serve(self, proxy: socket.socket, forwarded: list[socket.socket]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(accept_each, proxy, self.serve_client, self._slots)
            for listener in forwarded:
                nursery.start_soon(accept_each, listener, partial(self.forward, listener.getsockname()[1]), self._slots)

    async def serve_client(self, client: trio.SocketStream) -> None:
        with suppress(trio.TooSlowError, h11.ProtocolError):
            await self._relay(client)

    async def forward(self, port: int, client: trio.SocketStream) -> None:
        self._traffic.note_reached("localhost", port)
        with suppress(Denied, trio.TooSlowError, h11.ProtocolError):
            async with await _connect_to_any(["127.0.0.1", "::1"], port) as server:
                await self._tunnel(Target("localhost", port, None), client, server)

    async def _relay(self, client: trio.SocketStream) -> None:
        peer = Peer(client, h11.SERVER)
        try:
            with trio.fail_after(_HEAD_SECONDS):
                request = await peer.next_event()
            if not isinstance(request, h11.Request):
                return
            target = target_of(request)
            server, upstream = await self._connect(target)
        except Denied as denied:
            await self._refuse(client, denied)
        except h11.RemoteProtocolError as error:
            await self._refuse(client, Denied(400, str(error)[:200]))
        else:
            self._traffic.note_reached(target.host, target.port)
            async with server:
                if target.path is not None:
                    passed = _as_passed_on(request, target, upstream)
                    if _names_its_target(request, target) and (relay := await self._token_relay(target, server)):
                        await relay.serve(peer, passed)
                    else:
                        await _pass_request(passed, peer, client, server)
                elif await _open_tunnel(target, upstream, client, server):
                    # Java ignores the variables that name our authority, so it gets its tunnel, and no token.
                    if peer.unread or b"Java/" in dict(request.headers).get(b"user-agent", b""):
                        await server.send_all(peer.unread)
                        await join(client, server)
                    else:
                        await self._tunnel(target, client, server)

    async def _token_relay(self, target: Target, server: trio.SocketStream) -> TokenRelay | None:
        if not self._logins.tokens.cover(target.host, target.port):
            return None
        # What listens on this machine may be a job, which must never be sent a token.
        if _is_a_jobs_listener(server):
            return None
        if kind_of(server.socket.getpeername()[0]) == "loopback" and (job := await self._to_server(target.port)):
            await job.aclose()
            return None
        return TokenRelay(self._logins, target.host, target.port, server)

    async def _tunnel(self, target: Target, client: trio.SocketStream, server: trio.SocketStream) -> None:
        """Passes the bytes on untouched, unless a token is for this host and the job speaks TLS or HTTP to it."""
        relay = await self._token_relay(target, server)
        start = await _first_bytes(client, server) if relay else b""
        if relay and start.startswith(_TLS_HANDSHAKE):
            await relay.serve_tls(client)
        elif relay and _HTTP_REQUEST.match(start):
            await relay.serve(Peer(client, h11.SERVER))
        else:
            await join(client, server)

    async def _connect(self, target: Target) -> tuple[trio.SocketStream, SplitResult | None]:
        """Returns the connection, and the user's own proxy if it leads to that."""
        if target.host in LOOPBACK_NAMES and (sibling := await self._to_server(target.port)):
            return sibling, None
        upstream = proxy_for("http" if target.path else "https", target.host, target.port, self._caller_env)
        try:
            addresses = await checked_addresses(target, self._allowed, resolve, upstream is not None)
        except Denied as denied:
            entry = await self._ask(target, denied)
            addresses = await checked_addresses(target, allowed_hosts([entry]), resolve, upstream is not None)
        return await (_connect_upstream(upstream) if upstream else _connect_to_any(addresses, target.port)), upstream

    async def _ask(self, target: Target, denied: Denied) -> str:
        """Holds the connection while the user is asked. Returns the entry that they allow, or raises `denied`."""
        if not denied.unlisted or not self._traffic.ask_for_host:
            raise denied
        # The job may give up and end before the user answers.
        self._traffic.note_refused(str(denied), denied.unlisted)
        if not (entry := await self._traffic.ask_for_host(target.host, target.port)):
            raise denied
        self._traffic.refused.pop(str(denied), None)
        return entry

    async def _refuse(self, client: trio.SocketStream, denied: Denied) -> None:
        if denied.status == 403:
            self._traffic.note_refused(str(denied), denied.unlisted)
        await client.send_all(denied.response)


async def _open_tunnel(
    target: Target, upstream: SplitResult | None, client: trio.SocketStream, server: trio.SocketStream
) -> bool:
    """Returns whether the tunnel opened. After a refusal, the job must not be left talking to the upstream proxy."""
    answer = b"HTTP/1.1 200 Connected\r\n\r\n"
    if upstream:
        authority = target.authority.encode()
        lines = [b"CONNECT %s HTTP/1.1" % authority, b"Host: " + authority]
        lines += map(b": ".join, _proxy_authorization(upstream))
        await server.send_all(b"\r\n".join([*lines, b"", b""]))
        answer = b""
        while b"\r\n\r\n" not in answer and len(answer) < 1 << 16 and (more := await server.receive_some()):
            answer += more
    await client.send_all(answer)
    return answer[9:10] == b"2"


def _proxy_authorization(upstream: SplitResult | None) -> list[tuple[bytes, bytes]]:
    if not upstream or not upstream.username:
        return []
    secret = f"{unquote(upstream.username)}:{unquote(upstream.password or '')}".encode()
    return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(secret))]


async def _first_bytes(client: trio.SocketStream, server: trio.SocketStream) -> bytes:
    """Returns the start of what the job sends, without taking it. It is empty if the server speaks first."""
    starts = {}

    async def peek(stream: trio.SocketStream) -> None:
        with suppress(OSError):  # Whoever reads next meets the same error.
            starts[stream] = await stream.socket.recv(16, socket.MSG_PEEK)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(peek, server)
        await peek(client)
    return starts.get(client, b"")


def _names_its_target(request: h11.Request, target: Target) -> bool:
    named = dict(request.headers).get(b"host", b"").decode("ascii", "replace").lower()
    return named.removesuffix(":80") == target.authority


def _as_passed_on(request: h11.Request, target: Target, upstream: SplitResult | None) -> h11.Request:
    """A connection's first request is its last. A second could name another host, and would go unchecked."""
    dropped = (*_HOP_BY_HOP, b"content-length") if b"transfer-encoding" in dict(request.headers) else _HOP_BY_HOP
    headers = [header for header in request.headers.raw_items() if header[0].lower() not in dropped]
    headers = [
        (b"Host", target.authority.encode()),
        *headers,
        (b"Connection", b"close"),
        *_proxy_authorization(upstream),
    ]
    path = f"http://{target.authority}{target.path}" if upstream else target.path or "/"
    return h11.Request(method=request.method, target=path, headers=headers)


async def _pass_request(request: h11.Request, peer: Peer, client: trio.SocketStream, server: trio.SocketStream) -> None:
    sender = Peer(server, h11.CLIENT)
    await sender.send(request)

    async def send_body() -> None:
        with suppress(trio.BrokenResourceError, h11.ProtocolError):
            while isinstance(event := await peer.next_event(), h11.Data):
                await sender.send(event)
            await sender.send(h11.EndOfMessage())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send_body)
        await copy(server, client)
        nursery.cancel_scope.cancel()


async def _connect_upstream(upstream: SplitResult) -> trio.SocketStream:
    if upstream.scheme != "http":
        raise Denied(502, f"your proxy uses {upstream.scheme}://, and allowed hosts can only go through http://")
    server = await _connect_to_any([upstream.hostname or ""], upstream.port or 80)
    if upstream.username and _is_a_jobs_listener(server):
        await server.aclose()
        raise Denied(502, "a job listens on the port of your proxy, and mustn't be sent its password")
    return server


def _is_a_jobs_listener(server: trio.SocketStream) -> bool:
    """A job without a network namespace can take any free port of this machine's loopback."""
    peer = server.socket.getpeername()
    return kind_of(peer[0]) == "loopback" and may_lead_to_a_job(server.socket.getsockname(), peer)


async def _connect_to_any(addresses: list[str], port: int) -> trio.SocketStream:
    for address in addresses:
        with trio.move_on_after(_CONNECT_SECONDS / len(addresses)), suppress(OSError):  # The caller is told below.
            return await trio.open_tcp_stream(address, port)
    raise Denied(502, f"nothing answered at {', '.join(addresses)} on port {port}")
