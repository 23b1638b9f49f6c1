"""Reading text as people save it. No I/O."""

import codecs
import json
import re
import tomllib
from contextlib import suppress
from typing import Any

import msgspec

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SAMPLE = 1 << 16
_MANY_KEY_PARTS = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,200}+"|'[^'\n]{0,200}+')[ \t]*+){50}"""
)
_BINARY_STARTS = tuple(b"\x89PNG \xff\xd8\xff GIF87a GIF89a PK\3\4 \x1f\x8b \x7fELF %PDF-".split(b" "))
_TEXT_BYTES = bytes([7, 8, 9, 10, 11, 12, 13, 26, 27, *range(32, 256)])
_HIGH_RUN = re.compile(rb"[\x80-\xff]+")
_WESTERN = frozenset("‘’“”–—…•€£¥§©®°±µ·«»¿¡½¼¾²³ºª™œŒšŠžŽ\xa0".encode("cp1252")) | frozenset(
    range(0xC0, 0x100)
)
# For each encoding, the lead bytes of its punctuation and its everyday characters.
_EVERYDAY = {
    "gb18030": frozenset([*range(0xA1, 0xA4), *range(0xB0, 0xD8)]),
    "cp932": frozenset([*range(0x81, 0x84), *range(0x88, 0x99)]),
    "euc_jp": frozenset([*range(0xA1, 0xA6), *range(0xB0, 0xD0)]),
    "big5": frozenset(range(0xA1, 0xC7)),
    "euc_kr": frozenset([0xA1, 0xA3, *range(0xB0, 0xC9)]),
}


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    sample = data[:4096]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    # Without a mark, UTF-16 shows in the zero half of its ASCII characters, always on one side.
    if max(even, odd) > max(1, len(sample) // 50) and min(even, odd) * 4 < max(even, odd):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        text = sample.decode(encoding, errors="replace")[:-1]
        if all(character.isprintable() or character.isspace() for character in text) and "\ufffd" not in text:
            return encoding
    return None


def is_binary(data: bytes) -> bool:
    if encoding := _wide_encoding(data):
        return "\0" in data[:8192].decode(encoding, errors="replace")
    sample = data[:_SAMPLE].rstrip(b"\0") or data[:2]
    odd_bytes = len(sample.translate(None, _TEXT_BYTES))
    return data.startswith(_BINARY_STARTS) or b"\0\0" in sample or odd_bytes > 1 + len(sample) // 50


def decode(data: bytes, declared: str | None = None) -> str:
    """`declared` is what a header or tag claims. A byte-order mark outranks it."""
    return data.decode(detect_encoding(data, declared), errors="replace").removeprefix("\ufeff")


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


def detect_encoding(data: bytes, declared: str | None = None) -> str:
    if wide := _wide_encoding(data):
        return wide
    text = data.decode(errors="replace")
    damaged = text.count("\ufffd") - data.count("\ufffd".encode())
    # Other encodings almost never pass as UTF-8, so a label that says otherwise is out of date.
    if not damaged and b"\x1b$" not in data[:_SAMPLE]:
        return "utf-8"
    if declared:
        with suppress(LookupError, ValueError):
            name = codecs.lookup(declared).name
            wider = {"iso8859-1": "cp1252", "gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932"}
            data.decode(wider.get(name, name))
            return wider.get(name, name)
    if len(text) - len(text.encode("ascii", "ignore")) >= 4 * damaged:
        return "utf-8"
    first = match.start() if (match := _HIGH_RUN.search(data)) else 0
    return _guess(data[max(0, first - 1) :][:_SAMPLE])


def _guess(sample: bytes) -> str:
    """Statistical detectors need a few sentences. These tests also hold for a word or two."""
    scores = {"cp1252": _western_share(sample)}
    scores |= {encoding: _everyday_share(sample, encoding) for encoding in _EVERYDAY}
    # Korean bytes all read as everyday Chinese, while much of Chinese doesn't read as Korean.
    if scores["euc_kr"] > 0.98 and len(re.findall(rb"[\xb0-\xc8][\xa1-\xfe] [\xb0-\xc8]", sample)) >= 2:
        return "euc_kr"
    best = max(scores, key=scores.__getitem__)
    if scores[best] >= 0.7:
        return best
    from charset_normalizer import from_bytes

    match = from_bytes(sample).best()
    if match and match.coherence > 0.1:
        return match.encoding
    return best if scores[best] else "cp1252"


def _western_share(sample: bytes) -> float:
    """Accented letters stand alone or in pairs, among plain ones."""
    fitting = total = 0
    for run in _HIGH_RUN.finditer(sample):
        start, end = run.span()
        in_word = sample[max(start - 1, 0) : start].isalpha() or sample[end : end + 1].isalpha()
        total += end - start
        if end - start == 1 or (end - start <= 3 and (in_word or 0xA0 in run[0])):
            fitting += sum(byte in _WESTERN for byte in run[0])
    return fitting / (total or 1)


def _everyday_share(sample: bytes, encoding: str) -> float:
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(sample, final=len(sample) < _SAMPLE)
    except UnicodeDecodeError:
        return 0.0
    pairs = [character.encode(encoding, "replace") for character in text[:4000] if not character.isascii()]
    low_trail = encoding in ("cp932", "big5")
    common = (
        len(pair) == 2 and pair[0] in _EVERYDAY[encoding] and (low_trail or pair[1] > 0xA0) for pair in pairs
    )
    return sum(common) / (len(pairs) or 1)
