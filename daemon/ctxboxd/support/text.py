"""Makes a program's output safe to show, and measures, cuts and compares text. Sizes are in UTF-8 bytes."""

import codecs
import re
import unicodedata
from collections.abc import Iterable

# Matches colours and cursor moves (except a move to the left), titles and links, and the short escapes.
_ESCAPE = re.compile(r"\x1b(?!\[\d{0,5}D)(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
# Progress displays also go back to the start of the line by moving the cursor, or by erasing the line.
_RETURN = re.compile(r"\x1b\[(?:[01]?G|2K(?=[^\r\n\x1b]))")
_LEFT = re.compile(r"\x08|\x1b\[(\d{0,5})D")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_C_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|[0-3]?[0-7]{1,2}|u[0-9a-cA-C][0-9a-fA-F]{3}|[ntr\\'\"])")


def clean(data: bytes) -> str:
    """Returns the plain text that a terminal would be left showing, with the same lines."""
    text = data.decode(errors="replace")
    if not _CONTROL.search(text):
        return text
    text = _ESCAPE.sub("", _RETURN.sub("\r", text))
    if "\r" in text:
        text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    if _LEFT.search(text):
        text = "\n".join(_overwritten(line) if _LEFT.search(line) else line for line in text.split("\n"))
    return _CONTROL.sub("", text.replace("\0", "␀"))


def _overwritten(line: str) -> str:
    """Applies a line's moves to the left. The text after one replaces all that the cursor went back over."""
    first, *rest = _LEFT.split(line)
    shown = list(first)
    back = 0
    for count, text in zip(rest[::2], rest[1::2], strict=True):
        back += int(count or 1)
        if text:
            shown[max(len(shown) - back, 0) :] = text
            back = 0
    return "".join(shown)


def printable(text: str) -> str:
    """Replaces control characters and invalid Unicode with "?", for a message that quotes outside text."""
    return _CONTROL.sub("?", text.encode(errors="replace").decode())


def unescape_c(text: str) -> str:
    """Decodes C's backslash escapes, as in the shell's $'…' and in most languages' strings."""
    return _C_ESCAPE.sub(lambda match: codecs.decode(match[0], "unicode_escape"), text)


def size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def head(text: str, size: int) -> str:
    """Returns as much of the text's start as fits in `size` bytes."""
    return text[: max(size, 0)].encode()[: max(size, 0)].decode(errors="ignore")


def tail(text: str, size: int) -> str:
    """Returns as much of the text's end as fits in `size` bytes."""
    return text[-size:].encode()[-size:].decode(errors="ignore") if size > 0 else ""


def shorten(text: str, size: int) -> str:
    """Cuts text to at most `size` bytes, and ends it with "…" if anything was cut."""
    if size_of(text) <= size:
        return text
    return head(text, size - 3) + "…" if size >= 3 else ""


def human_size(size: float) -> str:
    for unit in ("B", "KB", "MB"):
        if size < 999.5:
            return f"{size:.1f} {unit}" if size < 9.95 and unit != "B" else f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def counted(number: int, noun: str, plural: str = "") -> str:
    """Returns a number with its noun, such as "1 file" or "1,200 files"."""
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"


def indent_of(line: str) -> int:
    return len(line) - len(line.lstrip())


def shared_folder(paths: Iterable[str]) -> str:
    """Returns the deepest folder that all the paths are in, with its slash."""
    ordered = sorted(paths) or [""]
    folder = ordered[0][: ordered[0].rfind("/", 0, -1) + 1]
    while not ordered[-1].startswith(folder):
        folder = folder[: folder.rfind("/", 0, -1) + 1]
    return folder


def fold_case(name: str) -> str:
    """Returns the form in which a disk that ignores case, as a Mac's does, compares file names."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name.lower())


def matches_wildcards(pieces: list[str], text: str) -> bool:
    """Returns whether `text` matches a pattern that was split at each `*`. It takes linear time."""
    first, *middle = pieces
    if not middle:
        return text == first
    last, position = middle.pop(), len(first)
    if not text.startswith(first):
        return False
    for piece in middle:
        if (position := text.find(piece, position)) < 0:
            return False
        position += len(piece)
    return text.endswith(last) and len(text) - len(last) >= position
