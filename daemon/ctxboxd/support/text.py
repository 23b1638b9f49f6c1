"""Making a program's bytes safe to show, and measuring and cutting text by its UTF-8 size."""

import re
import unicodedata
from collections.abc import Iterable

# Colours and cursor moves but the one to the left; then titles, links and other strings; then the short escapes.
_ESCAPE = re.compile(
    r"\x1b(?!\[\d{0,5}D)(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])"
)
# Progress displays also go back to the start of the line by moving the cursor, or by erasing the line.
_RETURN = re.compile(r"\x1b\[(?:[01]?G|2K(?=[^\r\n\x1b]))")
_LEFT = re.compile(r"\x08|\x1b\[(\d{0,5})D")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def clean(data: bytes) -> str:
    """What a terminal would be left showing, as plain text with the same lines."""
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
    """Text that follows a move to the left replaces all that the cursor went back over."""
    first, *rest = _LEFT.split(line)
    shown, back = list(first), 0
    for count, text in zip(rest[::2], rest[1::2], strict=True):
        back += int(count or 1)
        if text:
            shown[max(len(shown) - back, 0) :], back = text, 0
    return "".join(shown)


def printable(text: str) -> str:
    """For messages that quote paths or other outside text, which may not even be valid Unicode."""
    return _CONTROL.sub("?", text.encode(errors="replace").decode())


def size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def head(text: str, size: int) -> str:
    return text[: max(size, 0)].encode()[: max(size, 0)].decode(errors="ignore")


def tail(text: str, size: int) -> str:
    return text[-size:].encode()[-size:].decode(errors="ignore") if size > 0 else ""


def shorten(text: str, size: int) -> str:
    return text if size_of(text) <= size else head(text, size - 3) + "…" * (size >= 3)


def human_size(size: float) -> str:
    for unit in ("B", "KB", "MB"):
        if size < 999.5:
            return f"{size:.1f} {unit}" if size < 9.95 and unit != "B" else f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def indent_of(line: str) -> int:
    return len(line) - len(line.lstrip())


def shared_folder(paths: Iterable[str]) -> str:
    """The deepest folder that all the paths are in, with its slash."""
    ordered = sorted(paths) or [""]
    folder = ordered[0][: ordered[0].rfind("/", 0, -1) + 1]
    while not ordered[-1].startswith(folder):
        folder = folder[: folder.rfind("/", 0, -1) + 1]
    return folder


def folded(name: str) -> str:
    """The form in which a disk that ignores case, as a Mac's does, compares file names."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name.lower())


def matches_wildcards(pieces: list[str], text: str) -> bool:
    """Whether `text` matches a pattern that was split at each `*`. It takes linear time."""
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
