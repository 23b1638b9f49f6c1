"""One run's way out to the hosts it is allowed: an HTTP and CONNECT proxy, and forwarded loopback ports."""

import base64
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

import h11
import trio

from ctxboxd.network.addresses import LOOPBACK_NAMES, AllowedHost, kind_of, kind_of_name
from ctxboxd.network.network_access import Traffic
from ctxboxd.network.relay import MAX_CONNECTIONS, ConnectToServer, accept_each, copy, join
from ctxboxd.network.upstream import Resolver, proxy_for, resolve

# h11 takes quadratic time over a long run of blanks in a header. Fed this much at a time, it never sees one.
PIECE_BYTES = 1024
_BLANK_RUN = b" " * 100
_PLAIN_HOST = re.compile(r"(?=.*[A-Za-z0-9])[A-Za-z0-9.:_-]{1,300}")
_HEAD_SECONDS = _CONNECT_SECONDS = 30
_HOP_BY_HOP = (b"connection", b"proxy-connection", b"proxy-authorization", b"keep-alive", b"host", b"upgrade")


class Denied(Exception):
    """A request that gets an HTTP error. `unlisted` is its host, if adding that to sandbox.allowHosts would do."""

    def __init__(self, status: int, reason: str, unlisted: str = "") -> None:
        super().__init__(reason)
        self.status, self.unlisted = status, unlisted


class Target(NamedTuple):
    host: str
    port: int
    # None for a tunnel.
    path: str | None

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.path is not None and self.port == 80 else f"{host}:{self.port}"


def feed(parser: h11.Connection, data: bytes) -> None:
    """Feeds a parser that has asked for data. What such a parser holds back is never part of a body."""
    if _BLANK_RUN in parser.trailing_data[0].replace(b"\t", b" "):
        raise h11.RemoteProtocolError("a header holds too many blanks in a row")
    parser.receive_data(data)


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
        entry = target.host if target.port in (80, 443) else named
        raise Denied(403, f"{named} is not allowed by sandbox.allowHosts or a grant", entry)
    if through_upstream:
        return []
    try:
        addresses = await resolver(target.host, target.port)
    except OSError as error:
        raise Denied(502, f"{target.host} can't be resolved: {error}") from None
    for address in addresses:
        if not any(entry.reaches(kind := kind_of(address)) for entry in entries):
            advice = "" if kind == "forbidden" else f'; if that is meant, add "{named}" to sandbox.allowHosts'
            raise Denied(403, f"{target.host} resolves to {address}, which is not a public address{advice}")
    return addresses


class Proxy:
    """Checks each of one job's requests, and relays those that are allowed."""

    def __init__(
        self, allowed: tuple[AllowedHost, ...], caller_env: dict[str, str], traffic: Traffic, to_server: ConnectToServer
    ) -> None:
        self._allowed, self._caller_env, self._traffic, self._to_server = allowed, caller_env, traffic, to_server
        self._slots = trio.Semaphore(MAX_CONNECTIONS)

    async def serve(self, proxy: socket.socket, forwarded: list[socket.socket]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(accept_each, proxy, self._serve_client, self._slots)
            for listener in forwarded:
                nursery.start_soon(accept_each, listener, self._forward, self._slots)

    async def _serve_client(self, client: trio.SocketStream) -> None:
        with suppress(trio.TooSlowError, h11.ProtocolError):
            await self._relay(client)

    async def _forward(self, client: trio.SocketStream) -> None:
        self._traffic.note_reached("localhost", port := client.socket.getsockname()[1])
        with suppress(Denied):
            async with await _connect_to_any(["127.0.0.1", "::1"], port) as server:
                await join(client, server)

    async def _relay(self, client: trio.SocketStream) -> None:
        parser = h11.Connection(h11.SERVER)
        try:
            with trio.fail_after(_HEAD_SECONDS):
                request = await _next_event(parser, client)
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
                    await _pass_request(request, target, upstream, parser, client, server)
                elif await _open_tunnel(target, upstream, client, server):
                    await server.send_all(parser.trailing_data[0])
                    await join(client, server)

    async def _connect(self, target: Target) -> tuple[trio.SocketStream, SplitResult | None]:
        """Returns the connection, and the user's own proxy if it leads to that."""
        if target.host in LOOPBACK_NAMES and (sibling := await self._to_server(target.port)):
            return sibling, None
        upstream = proxy_for("http" if target.path else "https", target.host, target.port, self._caller_env)
        addresses = await checked_addresses(target, self._allowed, resolve, upstream is not None)
        return await (_connect_upstream(upstream) if upstream else _connect_to_any(addresses, target.port)), upstream

    async def _refuse(self, client: trio.SocketStream, denied: Denied) -> None:
        if denied.status == 403:
            self._traffic.note_refused(str(denied), denied.unlisted)
        body = f"ctxbox: {denied}\n".encode()
        head = b"HTTP/1.1 %d Refused by ctxbox\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
        await client.send_all(head % (denied.status, len(body)) + body)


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


async def _pass_request(
    request: h11.Request,
    target: Target,
    upstream: SplitResult | None,
    parser: h11.Connection,
    client: trio.SocketStream,
    server: trio.SocketStream,
) -> None:
    """Passes on a connection's first request only. A second could name another host, and would go unchecked."""
    headers = [header for header in request.headers.raw_items() if header[0].lower() not in _HOP_BY_HOP]
    if is_chunked := b"transfer-encoding" in dict(request.headers):
        headers = [(name, value) for name, value in headers if name.lower() != b"content-length"]
    headers.insert(0, (b"Host", target.authority.encode()))
    headers += [(b"Connection", b"close"), *_proxy_authorization(upstream)]
    path = f"http://{target.authority}{target.path}" if upstream else target.path or "/"
    sender = h11.Connection(h11.CLIENT)
    await server.send_all(sender.send(h11.Request(method=request.method, target=path, headers=headers)))

    async def send_body() -> None:
        max_bytes = PIECE_BYTES if is_chunked else 1 << 16  # Chunks may end in more headers.
        with suppress(trio.BrokenResourceError, h11.ProtocolError):
            while isinstance(event := await _next_event(parser, client, max_bytes), h11.Data):
                await server.send_all(sender.send(event))
            await server.send_all(sender.send(h11.EndOfMessage()))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send_body)
        await copy(server, client)
        nursery.cancel_scope.cancel()


async def _next_event(parser: h11.Connection, stream: trio.SocketStream, max_bytes: int = PIECE_BYTES) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        feed(parser, await stream.receive_some(max_bytes))
    return event


async def _connect_upstream(upstream: SplitResult) -> trio.SocketStream:
    if upstream.scheme != "http":
        raise Denied(502, f"your proxy uses {upstream.scheme}://, and sandbox.allowHosts can only go through http://")
    return await _connect_to_any([upstream.hostname or ""], upstream.port or 80)


async def _connect_to_any(addresses: list[str], port: int) -> trio.SocketStream:
    for address in addresses:
        with trio.move_on_after(_CONNECT_SECONDS / len(addresses)), suppress(OSError):  # The caller is told below.
            return await trio.open_tcp_stream(address, port)
    raise Denied(502, f"nothing answered at {', '.join(addresses)} on port {port}")
