"""Turns a file's or a page's bytes into text in a format that the chunker knows. No I/O."""

import io
import logging
import re
import unicodedata
from html import unescape
from typing import Literal, NamedTuple

from ctxboxd.support.decoding import decode
from ctxboxd.support.errors import Refusal

Format = Literal["markdown", "rst", "json", "code", "text", "html"]

_CODE = """py pyi js jsx mjs cjs ts tsx mts cts go rs rb rake php pl pm r ex exs c h cc cpp cxx hh hpp hxx
    java kt cs swift scala sh bash
    zsh lua sql zig dart vue svelte yaml yml toml ini css"""
_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys(("md", "markdown", "mdx", "mdc"), "markdown"),
    **dict.fromkeys(("html", "htm", "xhtml"), "html"),
    **dict.fromkeys(("json", "jsonc", "geojson", "ipynb"), "json"),
    **dict.fromkeys(("rst", "rest"), "rst"),
    **dict.fromkeys(("csv", "tsv", "log", "jsonl", "ndjson"), "text"),
    **dict.fromkeys(_CODE.split(), "code"),
}
_NOT_CONTENT = """nav footer script style template noscript svg button select [aria-hidden=true] [role=navigation]
    [role=banner] [role=contentinfo] [role=search] .sidebar #sidebar .sphinxsidebar .navbar .breadcrumbs .headerlink
    .mobile-nav .footer""".split()
_JSON_ESCAPES = re.compile(r"\\\\|(?:\\u[0-9a-fA-F]{4})+")
_LEAST_PAGE_TEXT = 80


class Unreadable(Refusal):
    """A file or page has no text to index. The message says why."""


class Text(NamedTuple):
    content: str
    format: Format
    # For code: the file's suffix, without its dot.
    suffix: str = ""
    # What the bytes were read as, if not UTF-8.
    encoding: str = ""


def _format(name: str, media_type: str, start: str) -> Format:
    by_name = _SUFFIXES.get(name.lower().removesuffix(".txt").rpartition(".")[2]) if "." in name else None
    if "html" in media_type or "json" in media_type:
        return "html" if "html" in media_type else "json"
    if by_name:
        return by_name
    if re.match(r"(?i)\s*(?:<\?xml[^>]*>\s*)?<(?:!doctype html|html|body)\b", start):
        return "html"
    return "json" if re.match(r'\s*(?:\{\s*"|\[\s*[{"[])', start) else "markdown"


def extract(
    data: bytes,
    name: str,
    media_type: str = "",
    charset: str | None = None,
    url: str | None = None,
    encoding: str | None = None,
) -> Text:
    """`charset` is what a server claims, and `encoding` what the caller knows."""
    if data[:1024].lstrip().startswith(b"%PDF-"):
        return Text(_from_pdf(data), "markdown")
    text, encoding, is_binary = decode(data, encoding, ("utf-8", charset) if charset else None)
    if is_binary:
        raise Unreadable("binary, which is unsupported")
    text = text.rstrip("\0\x1a").replace("\0", "")
    # A lone CR ends a line only in files that have no other line ends.
    text = text.replace("\r\n", "\n").replace("\r", " " if "\n" in text else "\n")
    kind = _format(name, media_type, text[:500])
    text = text if kind == "code" else unicodedata.normalize("NFC", text)
    if kind == "html":
        text, kind = _from_html(text, url), "markdown"
    elif kind == "json" and "\\u" in text:
        text = _JSON_ESCAPES.sub(_unescape, text)
    if not text.strip():
        raise Unreadable("empty")
    return Text(text, kind, name.lower().rpartition(".")[2] * (kind == "code"), encoding)


def _unescape(match: re.Match[str]) -> str:
    """Letters written as escapes must be searchable; what JSON needs escaped stays so."""
    if match[0] == "\\\\":
        return match[0]
    text = bytes.fromhex(match[0].replace("\\u", "")).decode("utf-16-be", errors="replace")
    return "".join(
        letter if letter.isprintable() and letter not in '"\\' else f"\\u{ord(letter) & 0xFFFF:04x}"
        for letter in text
    )


def _from_html(html: str, url: str | None) -> str:
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

    options = ConversionOptions(
        exclude_selectors=_NOT_CONTENT,
        preprocessing=PreprocessingOptions(enabled=False),
        extract_metadata=False,
        skip_images=True,
        compact_tables=True,
        base_url=url,
        # A local file's links lead nowhere useful, and would fill its snippets.
        strip_tags=[] if url else ["a"],
    )
    try:
        text = (convert(html, options).content or "").strip()
    except Exception as error:
        raise Unreadable(f"HTML that can't be converted ({str(error)[:80]})") from None
    is_shell = not text or (len(text) < _LEAST_PAGE_TEXT and re.search(r"(?i)loading|javascript", text))
    has_mount = len(text) < _LEAST_PAGE_TEXT and re.search(
        r"""(?i)<div[^>]+id=["']?(?:root|app|__\w+)["']?[^>]*>\s*</div>""", html
    )
    if (is_shell or has_mount) and re.search(r"(?i)<script", html):
        raise Unreadable("a page that needs JavaScript to show its content")
    title = re.search(r"(?is)<title[^>]*>(.{1,300}?)</title>", html)
    if text and title and not re.search(r"(?m)^# ", text):
        text = f"# {' '.join(unescape(title[1]).split())}\n\n{text}"
    return text + "\n"


def _from_pdf(data: bytes) -> str:
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)
    try:
        pages = [page.extract_text().strip() for page in PdfReader(io.BytesIO(data)).pages]
    except Exception as error:  # A damaged file can fail in any way.
        raise Unreadable(f"a PDF that is damaged or encrypted ({str(error)[:80]})") from None
    if not any(pages):
        raise Unreadable("a PDF without text, perhaps a scan")
    text = "".join(f"# Page {number}\n\n{page}\n\n" for number, page in enumerate(pages, 1) if page)
    return text.replace("\0", "").encode(errors="replace").decode()
