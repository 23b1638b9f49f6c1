"""Reads git's index file, in versions 2 to 4, and sets one flag in it. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

# An entry has this much of the file's status, with its mode inside. Its object's id, flags and path follow.
_STATUS_BYTES, _MODE_AT = 40, 24
_HEADER_BYTES = 12
# Bits in the first byte of the flags, and in that of the extended flags.
_ASSUME_UNCHANGED, _EXTENDED, _STAGE, _SKIP_WORKTREE = 0x80, 0x40, 0x30, 0x40


class IndexEntry(NamedTuple):
    path: bytes
    # The mode, the object's id and the merge stage: all that a commit would take from it.
    staged: bytes
    # The flags that a user can set: assume-unchanged, and then the extended ones such as skip-worktree.
    marks: tuple[int, int]
    start: int
    end: int

    @property
    def is_skipped(self) -> bool:
        return bool(self.marks[1] & _SKIP_WORKTREE)


def _id_size(index: bytes) -> int:
    """20 bytes, or 32 in a SHA-256 repository. The first entry shows which, as it gives its path's length."""
    at = _HEADER_BYTES + _STATUS_BYTES + 20
    flags = int.from_bytes(index[at : at + 2])
    path = at + (4 if flags >> 8 & _EXTENDED else 2) + (index[7:8] == b"\4")
    return 20 if index.find(b"\0", path) == path + (flags & 0xFFF) else 32


def entries(index: bytes) -> Iterator[IndexEntry]:
    """They come in order of path. It stops at anything that isn't an entry."""
    is_packed, size, start, path = index[7:8] == b"\4", _id_size(index), _HEADER_BYTES, b""
    for _ in range(int.from_bytes(index[8:12]) if index.startswith(b"DIRC") else 0):
        if (flags := start + _STATUS_BYTES + size) + 5 > len(index):
            return
        is_extended = index[flags] & _EXTENDED
        at, dropped = flags + (4 if is_extended else 2), len(path)
        if is_packed:  # A path is the one before it, less some bytes and with a new ending.
            dropped, at = index[at] & 0x7F, at + 1
            while index[at - 1] & 0x80 and at < min(len(index), flags + 12):
                dropped, at = (dropped + 1) << 7 | index[at] & 0x7F, at + 1
        if (last := index.find(b"\0", at)) < 0:
            return
        path = path[: len(path) - dropped] + index[at:last]
        end = last + 1 if is_packed else start + (last - start + 8) // 8 * 8
        mode = index[start + _MODE_AT : start + _MODE_AT + 4]
        staged = mode + index[flags - size : flags] + bytes([index[flags] & _STAGE])
        marks = index[flags] & _ASSUME_UNCHANGED, index[flags + 2] if is_extended else 0
        yield IndexEntry(path, staged, marks, start, end)
        start = end


def with_skipping(index: bytes, chosen: list[IndexEntry], is_skipped: bool) -> bytes:
    """The index with the skip-worktree flag of those entries set or cleared."""
    import hashlib

    size, edited = _id_size(index), bytearray(index)
    for entry in reversed(chosen):
        flags = entry.start + _STATUS_BYTES + size
        was_extended = index[flags] & _EXTENDED
        others = int.from_bytes(index[flags + 2 : flags + 4]) & ~(_SKIP_WORKTREE << 8) if was_extended else 0
        extended = others | (_SKIP_WORKTREE << 8 if is_skipped else 0)
        first = index[flags] & ~_EXTENDED | (_EXTENDED if extended else 0)
        new = (
            index[entry.start : flags]
            + bytes([first, index[flags + 1]])
            + extended.to_bytes(2) * bool(extended)
        )
        if index[7] == 4:
            new += index[flags + (4 if was_extended else 2) : entry.end]
        else:
            new += entry.path + bytes(8 - (len(new) + len(entry.path)) % 8)
        edited[entry.start : entry.end] = new
    edited[7] = max(index[7], 3)  # Version 2 has no extended flags. git goes back to it by itself.
    edited[-size:] = (hashlib.sha1 if size == 20 else hashlib.sha256)(edited[:-size]).digest()
    return bytes(edited)
