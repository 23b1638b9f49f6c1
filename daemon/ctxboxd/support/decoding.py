"""Reading text as people save it. No I/O."""

import codecs
import json
import re
import tomllib
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from ctxboxd.support.errors import BadArguments
from ctxboxd.support.text import printable

_MANY_KEY_PARTS = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,200}+"|'[^'\n]{0,200}+')[ \t]*+){50}"""
)


class Decoded(NamedTuple):
    text: str
    # Empty for UTF-8. Any other is a guess or the caller's word, so replies name it.
    encoding: str
    is_binary: bool


def decode(data: bytes, encoding: str | None = None, among: Sequence[str] | None = None) -> Decoded:
    """`encoding` overrides the guess, and `among` limits it."""
    import chardet

    era = chardet.EncodingEra.ALL if among else chardet.EncodingEra.MODERN_WEB
    name = (
        encoding
        or chardet.detect(
            data, encoding_era=era, max_bytes=len(data) or 1, compat_names=False, include_encodings=among
        )["encoding"]
    )
    # chardet gives no name for a log that is full of colour codes either, and takes some binary files for UTF-16.
    start = data[:32768].decode(name or "utf-8", errors="replace").removeprefix("\ufeff")[:8192]
    if name:
        is_binary = ("\0" if name.startswith(("utf-16", "utf-32")) else "\0\0") in (
            start.rstrip("\0") or start
        )
    else:
        is_binary = "\0" in start or "\ufffd" in start
    text = "" if is_binary else data.decode(name or "utf-8", errors="replace").removeprefix("\ufeff")
    return Decoded(text, "" if name in ("ascii", "utf-8", "utf-8-sig") else name or "", is_binary)


def checked_encoding(name: str | None) -> str | None:
    """Gives Python's own name for a caller's encoding."""
    try:
        b"a".decode(name or "utf-8", "replace")  # This refuses the codecs that aren't for text, such as zlib.
        return codecs.lookup(name).name if name else None
    except (LookupError, ValueError) as error:
        raise BadArguments(
            f"Can't read text as {printable((name or '')[:40])!r} ({printable(str(error)[:80])}). "
            "Give an encoding such as gbk, shift_jis, cp1252, utf-16-le or utf-16-be."
        ) from None


def decode_settings(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace")


def decode_json(data: bytes) -> Any:
    """The strings in it are always valid Unicode."""
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        if not re.search(rb"\\u[dD][89a-fA-F]", data):
            raise
        # JavaScript hosts send half a surrogate pair when a model's text was cut.
        return msgspec.json.decode(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError. tomllib takes quadratic time and memory over a key of many parts."""
    if _MANY_KEY_PARTS.search(text):
        raise ValueError("a key has over 50 dotted parts")
    return tomllib.loads(text)
