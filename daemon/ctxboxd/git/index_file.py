"""Reads git's index file, in versions 2 to 4, and sets flags in it. No I/O.

Supervisors import this module, so it uses only the standard library.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

_HEADER_BYTES = 12
# An entry begins with the file's stat data, which includes its mode. The object id, flags and path follow.
_STAT_BYTES, _MODE_OFFSET = 40, 24
# Bits in the first byte of an entry's flags.
_ASSUME_UNCHANGED, _EXTENDED, _STAGE = 0x80, 0x40, 0x30
# A bit in the first byte of its extended flags.
_SKIP_WORKTREE = 0x40


class IndexEntry(NamedTuple):
    path: bytes
    # The mode, the object's id and the merge stage: all that a commit would take from it.
    staged: bytes
    # The flags that a user can set: assume-unchanged, and then the extended ones such as skip-worktree.
    marks: tuple[int, int]
    # The entry's offsets in the file.
    start: int
    end: int
    # What git remembers of the file's status.
    status: bytes

    @property
    def is_assumed(self) -> bool:
        return bool(self.marks[0])

    @property
    def is_skipped(self) -> bool:
        return bool(self.marks[1] & _SKIP_WORKTREE)


def _id_size(index: bytes) -> int:
    """Returns an object id's size: 20, or 32 with SHA-256. The path length in the first entry's flags shows which."""
    at = _HEADER_BYTES + _STAT_BYTES + 20
    flags = int.from_bytes(index[at : at + 2])
    path = at + (4 if flags >> 8 & _EXTENDED else 2) + (index[7:8] == b"\4")
    return 20 if index.find(b"\0", path) == path + (flags & 0xFFF) else 32


def entries(index: bytes) -> Iterator[IndexEntry]:
    """Yields the entries in order of path, and stops at anything that isn't one."""
    if not index.startswith(b"DIRC"):
        return
    is_compressed = index[7:8] == b"\4"
    size = _id_size(index)
    start = _HEADER_BYTES
    path = b""
    for _ in range(int.from_bytes(index[8:12])):
        if (flags := start + _STAT_BYTES + size) + 5 > len(index):
            return
        is_extended = index[flags] & _EXTENDED
        at, dropped = flags + (4 if is_extended else 2), len(path)
        if is_compressed:  # Version 4 stores how many bytes to drop from the previous path, then a new ending.
            dropped, at = index[at] & 0x7F, at + 1
            while index[at - 1] & 0x80 and at < min(len(index), flags + 12):
                dropped, at = (dropped + 1) << 7 | index[at] & 0x7F, at + 1
        if (last := index.find(b"\0", at)) < 0:
            return
        path = path[: len(path) - dropped] + index[at:last]
        end = last + 1 if is_compressed else start + (last - start + 8) // 8 * 8
        mode = index[start + _MODE_OFFSET : start + _MODE_OFFSET + 4]
        staged = mode + index[flags - size : flags] + bytes([index[flags] & _STAGE])
        marks = index[flags] & _ASSUME_UNCHANGED, index[flags + 2] if is_extended else 0
        yield IndexEntry(path, staged, marks, start, end, index[start : start + _STAT_BYTES])
        start = end


def tracked_paths(read: Callable[[str], bytes]) -> list[bytes]:
    """Returns every path in the index, split or not. `read` returns a file in the git folder, or b"" for none."""
    whole = whole_entries(index := read("index"), read)
    return [entry.path for entry in (entries(index) if whole is None else whole) if entry.path]


def whole_entries(index: bytes, read: Callable[[str], bytes]) -> list[IndexEntry] | None:
    """Returns the entries with those of a split index's shared part, or None if `read` can't find that part."""
    own = list(entries(index))
    end = own[-1].end if own else _HEADER_BYTES
    if not index.startswith(b"link", end):
        return own
    # The `link` extension comes first. It holds the shared index's id, and bitmaps of its deleted and replaced entries.
    link = index[end + 8 : end + 8 + int.from_bytes(index[end + 4 : end + 8])]
    for size in (20, 32):
        if content := read(f"sharedindex.{link[:size].hex()}"):
            shared, bitmaps = list(entries(content)), link[size:]
            deleted = _set_bits(bitmaps, len(shared))
            replaced = _set_bits(bitmaps[12 + 8 * int.from_bytes(bitmaps[4:8]) :], len(shared))
            # The replacements come first among its own entries, in order and without their paths.
            for number, entry in zip(sorted(each for each in replaced if each < len(shared)), own, strict=False):
                shared[number] = entry._replace(path=shared[number].path)
            kept = [entry for number, entry in enumerate(shared) if number not in deleted]
            return sorted([*kept, *own[len(replaced) :]], key=lambda entry: (entry.path, entry.staged[-1:]))
    return None if any(link[:20]) else own


def _set_bits(bitmap: bytes, limit: int) -> set[int]:
    """Returns the positions of the ones in an EWAH bitmap, as far as `limit`."""
    end = min(8 + 8 * int.from_bytes(bitmap[4:8]), len(bitmap))
    ones: set[int] = set()
    position = literals_left = 0
    for offset in range(8, end, 8):
        word = int.from_bytes(bitmap[offset : offset + 8])
        if literals_left:
            ones.update(position + bit for bit in range(64) if word >> bit & 1)
            position += 64
            literals_left -= 1
        else:
            # A marker word has a bit, the number of words filled with that bit, and the number of literal words.
            run_end = position + 64 * (word >> 1 & 0xFFFFFFFF)
            if word & 1:
                ones.update(range(position, min(run_end, limit)))
            position = run_end
            literals_left = word >> 33
        if position >= limit:
            break
    return ones


def unsplit(index: bytes, read: Callable[[str], bytes]) -> bytes:
    """Returns a split index as one file of version 3, and any other as it is."""
    own = list(entries(index))
    at = own[-1].end if own else _HEADER_BYTES
    if not index.startswith(b"link", at) or not (whole := whole_entries(index, read)):
        return index
    size = len(whole[0].staged) - 5
    parts = [b"DIRC\0\0\0\3", len(whole).to_bytes(4)]
    for entry in whole:
        assumed, extended = entry.marks
        flags = (assumed | (_EXTENDED if extended else 0) | entry.staged[-1]) << 8 | min(len(entry.path), 0xFFF)
        head = entry.status + entry.staged[4:-1] + flags.to_bytes(2) + (bytes([extended, 0]) if extended else b"")
        parts += [head, entry.path, bytes(8 - (len(head) + len(entry.path)) % 8)]
    while at + 8 <= len(index) - size:
        end = at + 8 + int.from_bytes(index[at + 4 : at + 8])
        # The other extensions are caches, some of which refer to the entries' places.
        if index.startswith((b"TREE", b"REUC"), at):
            parts.append(index[at:end])
        at = end
    return _with_checksum(b"".join(parts), size)


def _with_checksum(content: bytes | bytearray, size: int) -> bytes:
    import hashlib

    return bytes(content) + (hashlib.sha1 if size == 20 else hashlib.sha256)(content).digest()


def with_assuming(index: bytes, chosen: list[IndexEntry], is_assumed: bool) -> bytes:
    """Returns the index with the assume-unchanged flag of the chosen entries set or cleared. No entry moves."""
    size, edited = _id_size(index), bytearray(index)
    for entry in chosen:
        flags = entry.start + _STAT_BYTES + size
        edited[flags] = index[flags] & ~_ASSUME_UNCHANGED | (_ASSUME_UNCHANGED if is_assumed else 0)
    return _with_checksum(edited[:-size], size)


def with_skipping(index: bytes, chosen: list[IndexEntry], is_skipped: bool) -> bytes:
    """Returns the index with the skip-worktree flag of the chosen entries set or cleared."""
    size, edited = _id_size(index), bytearray(index)
    for entry in reversed(chosen):
        flags = entry.start + _STAT_BYTES + size
        was_extended = index[flags] & _EXTENDED
        others = int.from_bytes(index[flags + 2 : flags + 4]) & ~(_SKIP_WORKTREE << 8) if was_extended else 0
        extended = others | (_SKIP_WORKTREE << 8 if is_skipped else 0)
        first = index[flags] & ~_EXTENDED | (_EXTENDED if extended else 0)
        new = index[entry.start : flags] + bytes([first, index[flags + 1]])
        if extended:
            new += extended.to_bytes(2)
        if index[7] == 4:
            new += index[flags + (4 if was_extended else 2) : entry.end]
        else:
            new += entry.path + bytes(8 - (len(new) + len(entry.path)) % 8)
        edited[entry.start : entry.end] = new
    edited[7] = max(index[7], 3)  # Version 2 has no extended flags. git goes back to it by itself.
    return _with_checksum(edited[:-size], size)
