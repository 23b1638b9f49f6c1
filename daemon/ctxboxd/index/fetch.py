"""Downloads a page, checking the rules and the address at every hop."""

import glob
import re
import ssl
import zlib
from collections.abc import Callable
from email.utils import format_datetime, parsedate_to_datetime
from functools import lru_cache
from typing import NamedTuple

import httpx
import trio

from ctxbox import __version__
from ctxbox.system import SYSTEM
from ctxboxd.network.addresses import Kind, kind_of, kind_of_name
from ctxboxd.network.upstream import Resolver, proxy_for, resolve
from ctxboxd.support.errors import BadArguments, Refusal

_SECONDS = 60
_HEADERS = {
    "User-Agent": f"ctxbox/{__version__}",
    "Accept": "text/markdown, text/html;q=0.9, */*;q=0.8",
    "Accept-Encoding": "gzip",
}


class Rules(NamedTuple):
    # Raises Refusal for a host that may not be fetched.
    check_host: Callable[[str], None]
    env: dict[str, str]
    most_bytes: int
    most_redirects: int


class Page(NamedTuple):
    url: str
    # None if the server says that the cached page still holds.
    body: bytes | None
    media_type: str = ""
    charset: str | None = None
    etag: str = ""
    last_modified: str = ""


def parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 1) < 65536:
            return url.copy_with(fragment=None)
    except (httpx.InvalidURL, ValueError):
        pass
    raise BadArguments(f"{text[:200]!r} is not an http:// or https:// URL. For a local file, use ctx_index.")


def shown(url: httpx.URL) -> str:
    return str(url.copy_with(userinfo=b""))


async def checked_route(
    host: str, port: int, proxied: bool, came_from: Kind | None, resolver: Resolver
) -> tuple[list[str], Kind]:
    """Returns the addresses to dial (none, through a proxy), and what kind of place the host is."""
    named = kind_of_name(host)
    addresses = [] if proxied or named == "forbidden" else await resolver(host, port)
    kinds: set[Kind] = {*map(kind_of, addresses), *([named] if named else [])} or {"public"}
    if "forbidden" in kinds:
        raise Refusal(f"Refused: {host} is a link-local or metadata address, which is never fetched.")
    if came_from == "public" and kinds != {"public"}:
        raise Refusal(
            f"Refused: a public page redirected to {host}, a private address. If you mean it, fetch that."
        )
    return addresses, "public" if "public" in kinds else kinds.pop()


@lru_cache(4)
def _tls(file: str | None, folder: str | None) -> ssl.SSLContext:
    if SYSTEM.has_keychain and not (file or folder):
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context = ssl.create_default_context(cafile=file, capath=folder)
    # A portable build of Python may look where this system keeps no certificates.
    usual = ssl.get_default_verify_paths().capath
    has_some = (
        file or folder or context.cert_store_stats()["x509_ca"] or (usual and glob.glob(f"{usual}/*.0"))
    )
    return context if has_some else httpx.create_ssl_context(trust_env=False)


async def fetch(url: httpx.URL, rules: Rules, validators: dict[str, dict[str, str]]) -> Page:
    """`validators` has the conditional headers for the URL that is cached."""
    came_from: Kind | None = None
    try:
        with trio.fail_after(_SECONDS):
            for _ in range(rules.most_redirects + 1):
                rules.check_host(url.host)
                port = url.port or (443 if url.scheme == "https" else 80)
                proxy = proxy_for(url.scheme, url.host, port, rules.env)
                host, conditions = url.raw_host.decode(), validators.get(shown(url), {})
                addresses, came_from = await checked_route(host, port, bool(proxy), came_from, resolve)
                answer = await _get(url, addresses, proxy.geturl() if proxy else None, rules, conditions)
                if isinstance(answer, Page):
                    return answer
                url = answer
    except (trio.TooSlowError, httpx.TimeoutException):
        raise Refusal(f"{shown(url)} didn't answer within {_SECONDS} s. Try again later.") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ImportError, zlib.error) as error:
        raise Refusal(
            f"Can't fetch {shown(url)}: {_cause(error)}. Check the URL, your network and your proxy settings."
        ) from None
    raise Refusal(f"Gave up at {shown(url)} after {rules.most_redirects} redirects (limits.redirects).")


def _cause(error: BaseException) -> str:
    """httpx and trio wrap an error, such as a certificate's, in several that say nothing."""
    while not str(error) and (inner := error.__cause__ or error.__context__):
        error = inner
    return str(error) or type(error).__name__


async def _get(
    url: httpx.URL, addresses: list[str], proxy: str | None, rules: Rules, conditions: dict[str, str]
) -> Page | httpx.URL:
    certificates = rules.env.get("SSL_CERT_FILE"), rules.env.get("SSL_CERT_DIR")
    tls = (
        await trio.to_thread.run_sync(_tls, *certificates)
        if url.scheme == "https"
        else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    )
    headers = {**_HEADERS, **conditions, "Host": url.netloc.decode()}
    timeout = httpx.Timeout(_SECONDS, connect=10)
    async with httpx.AsyncClient(proxy=proxy, verify=tls, trust_env=False, timeout=timeout) as client:
        # The address that was checked is the one dialled; the name still picks the certificate.
        targets = [url.copy_with(host=address) for address in addresses] or [url]
        extensions = {"sni_hostname": url.raw_host.decode()} if addresses else {}
        while True:
            target = targets.pop(0)
            try:
                async with client.stream("GET", target, headers=headers, extensions=extensions) as response:
                    return await _answer(url, response, rules.most_bytes, bool(conditions))
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if not targets:
                    raise


def _wait(retry_after: str) -> str:
    """The header holds seconds or a date. Anything else is the server's own text, and isn't passed on."""
    if re.fullmatch(r"[0-9]{1,10}(?:\.[0-9]{1,6})?", retry_after):
        return f" Try again in {retry_after} s (Retry-After)."
    try:
        return f" Try again after {format_datetime(parsedate_to_datetime(retry_after))} (Retry-After)."
    except (ValueError, OverflowError):
        return ""


def _window_bits(encoding: str, first_byte: int) -> int:
    """Some servers send deflate without zlib's header. No packer begins a raw stream as zlib or gzip begin."""
    has_header = encoding != "deflate" or first_byte & 0x0F == 8 or first_byte == 0x1F
    return zlib.MAX_WBITS | 32 if has_header else -zlib.MAX_WBITS


async def _answer(
    url: httpx.URL, response: httpx.Response, most_bytes: int, conditional: bool
) -> Page | httpx.URL:
    headers = response.headers
    if response.has_redirect_location:
        return parse_url(str(url.join(headers["location"])))
    if response.status_code == 304 and conditional:
        return Page(shown(url), None)
    if not response.is_success:
        raise Refusal(
            f"{shown(url)} answered {response.status_code} {response.reason_phrase}. Nothing was indexed."
            + _wait(headers.get("retry-after", "").strip())
        )
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
        raise Refusal(f"{shown(url)} is compressed with {encoding}, which is unsupported.")
    unpacker, body = None, bytearray()
    async for data in response.aiter_raw():
        if encoding != "identity" and data:
            unpacker = unpacker or zlib.decompressobj(_window_bits(encoding, data[0]))
            data = unpacker.decompress(data, most_bytes + 1 - len(body))
        body += data
        if len(body) > most_bytes:
            raise Refusal(
                f"{shown(url)} is over limits.fetchedBodyBytes ({most_bytes:,}). Download it, and index the file."
            )
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    given = headers.get("etag", ""), headers.get("last-modified", "")
    validators = (value if value.isascii() else "" for value in given)
    return Page(shown(url), bytes(body), media_type, response.charset_encoding, *validators)
