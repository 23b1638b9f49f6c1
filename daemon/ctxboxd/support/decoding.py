"""Decodes text, JSON and TOML as people and editors save them. No I/O."""

import codecs
import json
import re
import tomllib
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from ctxboxd.support.errors import BadArguments
from ctxboxd.support.text import printable

_MANY_KEY_PARTS = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,200}+"|'[^'\n]{0,200}+')[ \t]*+){50}""")


class Decoded(NamedTuple):
    text: str
    # Empty for UTF-8. Any other encoding was guessed or given by the caller, so replies name it.
    encoding: str
    is_binary: bool


def decode(data: bytes, encoding: str | None = None, among: Sequence[str] | None = None) -> Decoded:
    """Decodes a file's content. Without an `encoding` it guesses one, from `among` if that is given."""
    name = encoding or _guess_encoding(data, among)
    is_binary = _looks_binary(data, name)
    text = "" if is_binary else _decode_leniently(data, name)
    is_utf8 = not name or name in ("ascii", "utf-8", "utf-8-sig")
    return Decoded(text, "" if is_utf8 else name, is_binary)


def _is_damaged_utf8(data: bytes) -> bool:
    """Returns whether the data is UTF-8 but for a few stray bytes, for which chardet would rule UTF-8 out."""
    text = data.decode(errors="replace")
    stray = text.count("\ufffd")
    return 0 < stray * 5 <= len(text) - len(text.encode("ascii", errors="ignore"))


def _guess_encoding(data: bytes, among: Sequence[str] | None) -> str:
    """Returns the name of the likeliest encoding, or "" if none fits."""
    import chardet

    if not among and _is_damaged_utf8(data):
        return "utf-8"
    era = chardet.EncodingEra.ALL if among else chardet.EncodingEra.MODERN_WEB
    guess = chardet.detect(
        data, encoding_era=era, max_bytes=len(data) or 1, compat_names=False, include_encodings=among
    )
    return guess["encoding"] or ""


def _decode_leniently(data: bytes, encoding: str) -> str:
    return data.decode(encoding or "utf-8", errors="replace").removeprefix("\ufeff")


def _looks_binary(data: bytes, encoding: str) -> bool:
    # chardet can't decide this. It finds no encoding for a log that is full of colour codes, and it takes some
    # binary files for UTF-16.
    start = _decode_leniently(data[:32768], encoding)[:8192]
    if not encoding:
        return "\0" in start or "\ufffd" in start
    marker = "\0" if encoding.startswith(("utf-16", "utf-32")) else "\0\0"
    return marker in (start.rstrip("\0") or start)


def canonical_encoding(name: str | None) -> str | None:
    """Returns Python's own name for an encoding that a caller gave, or raises BadArguments."""
    try:
        b"a".decode(name or "utf-8", "replace")  # This refuses the codecs that aren't for text, such as zlib.
        return codecs.lookup(name).name if name else None
    except (LookupError, ValueError) as error:
        raise BadArguments(
            f"Can't read text as {printable((name or '')[:40])!r} ({printable(str(error)[:80])}). "
            "Give an encoding such as gbk, shift_jis, cp1252, utf-16-le or utf-16-be."
        ) from None


def decode_settings(data: bytes) -> str:
    """Decodes an editor's settings file, which may be UTF-8, UTF-16 or UTF-32."""
    return data.decode(json.detect_encoding(data), errors="replace")


def decode_json(data: bytes) -> Any:
    """Parses JSON. A lone surrogate becomes "?", so that every string is valid Unicode."""
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        if not re.search(rb"\\u[dD][89a-fA-F]", data):
            raise
        # JavaScript hosts send half a surrogate pair when a model's text was cut.
        return msgspec.json.decode(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))


def parse_toml(text: str) -> dict[str, Any]:
    """Parses TOML, or raises ValueError."""
    # tomllib takes quadratic time and memory over a key of many parts.
    if _MANY_KEY_PARTS.search(text):
        raise ValueError("a key has over 50 dotted parts")
    return tomllib.loads(text)
