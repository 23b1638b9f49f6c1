"""The way from the daemon to a host: name lookups, and the caller's own proxy."""

import ipaddress
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import SplitResult, urlsplit

import trio

Resolver = Callable[[str, int], Awaitable[list[str]]]


async def resolve(host: str, port: int) -> list[str]:
    if host.rstrip(".").endswith(".localhost"):
        return ["127.0.0.1", "::1"]
    try:
        answers = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(f"not a valid name ({error})") from None
    return list(dict.fromkeys(str(answer[4][0]) for answer in answers))


def _is_exempt(host: str, port: int, entry: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    entry = entry.lstrip("*").lstrip(".")
    return any(name == entry or name.endswith(f".{entry}") for name in (host, f"{host}:{port}"))


def proxy_for(scheme: str, host: str, port: int, env: dict[str, str]) -> SplitResult | None:
    """Returns the proxy that the caller's variables name for this host, if any."""

    def setting(name: str) -> str:
        return env.get(name) or env.get(name.upper()) or ""

    host = host.lower().rstrip(".")
    proxy = setting(f"{scheme}_proxy") or setting("all_proxy")
    # Another machine's proxy would take these to mean itself.
    exempt = ["localhost", "127.0.0.0/8", "::1", *setting("no_proxy").lower().replace(",", " ").split()]
    if not proxy or "*" in exempt or any(_is_exempt(host, port, entry) for entry in exempt):
        return None
    with suppress(ValueError):
        url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if url.hostname and url.port != 0:
            return url
    raise OSError(f"{scheme}_proxy is not a URL such as http://proxy.example:3128")
