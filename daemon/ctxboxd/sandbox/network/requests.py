"""What a job's request to its proxy asks for, and whether it may have it. No I/O of its own."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

import h11

from ctxboxd.policy.addresses import AllowedHost, kind_of, kind_of_name
from ctxboxd.support.network import Resolver

# h11 takes quadratic time over a long run of blanks in a header. Fed this much at a time, it never sees one.
PIECE_BYTES = 1024
_BLANK_RUN = b" " * 100
_PLAIN_HOST = re.compile(r"(?=.*[A-Za-z0-9])[A-Za-z0-9.:_-]{1,300}")


class Denied(Exception):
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
    """For a parser that needs data. What it holds back then is never part of a body."""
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
    """The addresses to dial: those that were checked, so that no second lookup can swap them."""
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
