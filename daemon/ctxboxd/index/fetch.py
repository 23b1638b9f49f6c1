"""Downloads and indexes a page, or finds it cached. The rules and the address are checked at every redirect."""

import re
import ssl
import time
import zlib
from collections.abc import Callable
from email.utils import format_datetime, parsedate_to_datetime
from typing import NamedTuple

import httpx
import trio
from msgspec.structs import replace

from ctxbox import __version__
from ctxboxd.index import writer
from ctxboxd.index.formats.base import Unreadable
from ctxboxd.index.knowledge_base import KnowledgeBase
from ctxboxd.index.sources import Source, check_source_name
from ctxboxd.network.addresses import Kind, kind_of, kind_of_name
from ctxboxd.network.certificates import client_context
from ctxboxd.network.upstream import Resolver, proxy_for, resolve
from ctxboxd.support.errors import BadArguments, Refusal

_TIMEOUT_SECONDS = 60
_HEADERS = {
    "User-Agent": f"ctxbox/{__version__}",
    "Accept": "text/markdown, text/html;q=0.9, */*;q=0.8",
    "Accept-Encoding": "gzip",
}


class Unreachable(Refusal):
    """The server couldn't be reached, or broke off."""


class FetchRules(NamedTuple):
    # Raises Refusal for a host that may not be fetched.
    check_host: Callable[[str], None]
    env: dict[str, str]
    max_bytes: int
    max_redirects: int


class Page(NamedTuple):
    url: str
    # None if the server says that the cached page is unchanged.
    body: bytes | None
    media_type: str = ""
    charset: str | None = None
    etag: str = ""
    last_modified: str = ""


def _parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 1) < 65536:
            return url.copy_with(fragment=None)
    except (httpx.InvalidURL, ValueError):
        pass
    raise BadArguments(f"{text[:200]!r} is not an http:// or https:// URL. For a local file, use ctx_index.")


def _without_login(url: httpx.URL) -> str:
    return str(url.copy_with(userinfo=b""))


async def checked_route(
    host: str, port: int, proxied: bool, came_from: Kind | None, resolver: Resolver
) -> tuple[list[str], Kind]:
    """Returns the addresses to connect to, and the kind of address that the host has.

    Through a proxy there are no addresses. `came_from` is the kind of the host that redirected here.
    """
    named = kind_of_name(host)
    addresses = [] if proxied or named == "forbidden" else await resolver(host, port)
    kinds: set[Kind] = {kind for kind in (named, *map(kind_of, addresses)) if kind} or {"public"}
    if "forbidden" in kinds:
        raise Refusal(f"Refused: {host} is a link-local or metadata address, which is never fetched.")
    if came_from == "public" and kinds != {"public"}:
        raise Refusal(f"Refused: a public page redirected to {host}, a private address. If you mean it, fetch that.")
    return addresses, "public" if "public" in kinds else kinds.pop()


async def _download(url: httpx.URL, rules: FetchRules, validators: dict[str, dict[str, str]]) -> Page:
    """Returns the page, after any redirects. `validators` maps the cached URL to its conditional headers."""
    came_from: Kind | None = None
    try:
        with trio.fail_after(_TIMEOUT_SECONDS):
            for _ in range(rules.max_redirects + 1):
                rules.check_host(url.host)
                port = url.port or (443 if url.scheme == "https" else 80)
                proxy = proxy_for(url.scheme, url.host, port, rules.env)
                host = url.raw_host.decode()
                conditions = validators.get(_without_login(url), {})
                addresses, came_from = await checked_route(host, port, bool(proxy), came_from, resolve)
                answer = await _get(url, addresses, proxy.geturl() if proxy else None, rules, conditions)
                if isinstance(answer, Page):
                    return answer
                url = answer
    except (trio.TooSlowError, httpx.TimeoutException):
        raise Refusal(f"{_without_login(url)} didn't answer within {_TIMEOUT_SECONDS} s. Try again later.") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ImportError, zlib.error) as error:
        advice = "Check the URL, your network and your proxy settings."
        if kind_of_name(url.host) == "loopback":
            advice = "Check that its server is running, and isn't in a job that lacks `ports`."
        raise Unreachable(f"Can't fetch {_without_login(url)}: {_first_message(error)}. {advice}") from None
    raise Refusal(f"Gave up at {_without_login(url)} after {rules.max_redirects} redirects (limits.redirects).")


def _first_message(error: BaseException) -> str:
    """Returns the error's message, from inside the empty errors that httpx and trio wrap it in."""
    while not str(error) and (inner := error.__cause__ or error.__context__):
        error = inner
    return str(error) or type(error).__name__


async def _get(
    url: httpx.URL, addresses: list[str], proxy: str | None, rules: FetchRules, conditions: dict[str, str]
) -> Page | httpx.URL:
    """Makes one request, and returns the page or the URL that it redirects to."""
    if url.scheme == "https":
        tls = await trio.to_thread.run_sync(client_context, rules.env)
    else:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    headers = {**_HEADERS, **conditions, "Host": url.netloc.decode()}
    timeout = httpx.Timeout(_TIMEOUT_SECONDS, connect=10)
    async with httpx.AsyncClient(proxy=proxy, verify=tls, trust_env=False, timeout=timeout) as client:
        # We connect to the very address that was checked. The name still picks the certificate.
        targets = [url.copy_with(host=address) for address in addresses] or [url]
        extensions = {"sni_hostname": url.raw_host.decode()} if addresses else {}
        while True:
            target = targets.pop(0)
            try:
                async with client.stream("GET", target, headers=headers, extensions=extensions) as response:
                    return await _read_response(url, response, rules.max_bytes, bool(conditions))
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if not targets:
                    raise


def _retry_advice(retry_after: str) -> str:
    """Returns a sentence for a Retry-After of seconds or a date. Any other text of the server's isn't passed on."""
    if re.fullmatch(r"[0-9]{1,10}(?:\.[0-9]{1,6})?", retry_after):
        return f" Try again in {retry_after} s (Retry-After)."
    try:
        return f" Try again after {format_datetime(parsedate_to_datetime(retry_after))} (Retry-After)."
    except (ValueError, OverflowError):
        return ""


def _window_bits(encoding: str, first_byte: int) -> int:
    """Returns zlib's `wbits`. Some servers send deflate without a header, which no raw stream can pass for."""
    has_header = encoding != "deflate" or first_byte & 0x0F == 8 or first_byte == 0x1F
    return zlib.MAX_WBITS | 32 if has_header else -zlib.MAX_WBITS


async def _read_body(response: httpx.Response, encoding: str, max_bytes: int, shown: str) -> bytes:
    """Returns the whole body, decompressed. One that ends early is refused."""
    decompressor = None
    body = bytearray()
    is_whole = response.status_code != 206 or _is_whole_range(response.headers.get("content-range", ""))
    try:
        async for data in response.aiter_raw():
            while data and len(body) <= max_bytes:
                if encoding == "identity":
                    body += data
                    break
                # A gzip stream can have several members. Anything else after its end is padding.
                if decompressor and decompressor.eof and data[0] != 0x1F:
                    break
                if not decompressor or decompressor.eof:
                    decompressor = zlib.decompressobj(_window_bits(encoding, data[0]))
                body += decompressor.decompress(data, max_bytes + 1 - len(body))
                data = decompressor.unused_data
            if len(body) > max_bytes:
                raise Refusal(
                    f"{shown} is over limits.fetchedBodyBytes ({max_bytes:,}). Download it, and index the file."
                )
    except (httpx.RemoteProtocolError, httpx.ReadError):
        is_whole = False
    if not is_whole or (decompressor and not decompressor.eof):
        raise Unreachable(
            f"The download of {shown} ended early, after {len(body):,} bytes. Nothing was indexed. Try again."
        )
    return bytes(body)


def _is_whole_range(content_range: str) -> bool:
    found = re.fullmatch(r"bytes 0-(\d{1,18})/(\d{1,18})", content_range)
    return found is not None and int(found[1]) + 1 == int(found[2])


async def _read_response(
    url: httpx.URL, response: httpx.Response, max_bytes: int, conditional: bool
) -> Page | httpx.URL:
    headers = response.headers
    shown = _without_login(url)
    if response.has_redirect_location:
        return _parse_url(str(url.join(headers["location"])))
    if response.status_code == 304 and conditional:
        return Page(shown, None)
    if not response.is_success:
        raise Refusal(
            f"{shown} answered {response.status_code} {response.reason_phrase}. Nothing was indexed."
            + _retry_advice(headers.get("retry-after", "").strip())
        )
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
        raise Refusal(f"{shown} is compressed with {encoding}, which is unsupported.")
    body = await _read_body(response, encoding, max_bytes, shown)
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    validators = headers.get("etag", ""), headers.get("last-modified", "")
    etag, last_modified = (value if value.isascii() else "" for value in validators)
    return Page(shown, body, media_type, response.charset_encoding, etag, last_modified)


class IndexedPage(NamedTuple):
    source: Source
    is_cached: bool
    # The words for the reply and the log, such as "cached 5 min ago".
    status: str


async def index_page(
    base: KnowledgeBase,
    address: str,
    name: str | None,
    chunk_size: int,
    rules: FetchRules,
    max_age_ms: int | None,
    report: Callable[[str], None],
) -> IndexedPage:
    """Indexes a page, unless the cached copy is young enough or unchanged. A `max_age_ms` of None skips the cache."""
    url = _parse_url(address)
    location = _without_login(url)
    wanted = Source(name=check_source_name(name or location), kind="url", location=location, chunk_size=chunk_size)
    rules.check_host(url.host)
    cached = None
    validators = {}
    for old in await trio.to_thread.run_sync(base.reader.sources, wanted.name):
        is_same_page = (old.kind, old.location, old.chunk_size) == ("url", location, chunk_size)
        if is_same_page and max_age_ms is not None:
            cached = old
            rules.check_host(_parse_url(old.final_url).host)
            if 0 <= (age := time.time() - old.indexed) * 1000 < max_age_ms:
                return IndexedPage(old, True, f"cached {age / 60:.0f} min ago")
            conditions = {"If-None-Match": old.etag, "If-Modified-Since": old.last_modified}
            validators = {old.final_url: {header: value for header, value in conditions.items() if value}}
    report("downloading")
    page = await _download(url, rules, validators)
    if page.body is None and cached:
        await base.write(writer.define, replace(cached, indexed=time.time()))
        return IndexedPage(cached, True, "cached, and unchanged")
    report("indexing")
    source = replace(wanted, indexed=time.time(), final_url=page.url, etag=page.etag, last_modified=page.last_modified)
    try:
        await base.put_text(source, page.body or b"", page.media_type, page.charset)
    except Unreadable as why:
        raise Refusal(f"Nothing was indexed: {page.url} is {why}. Look for a text, Markdown or API version.") from None
    return IndexedPage(source, False, "fetched")
