"""Takes one step's change out of a text that has been edited again since. No I/O."""

from difflib import SequenceMatcher
from typing import NamedTuple

MAX_MERGED_BYTES = 2 << 20
# Matching can take quadratic time, so a longer stretch counts as one edit.
_MAX_LINES_MATCHED = 20_000


class _Edit(NamedTuple):
    """Lines that take the place of those from `start` up to `end`."""

    start: int
    end: int
    lines: tuple[bytes, ...]


def without_change(before: bytes, after: bytes, now: bytes) -> bytes | None:
    """Returns `now` with the change from `before` to `after` reversed, or None if a later edit overlaps that change.

    Unlike git, this takes edits on neighbouring lines to be independent.
    """
    if b"\0" in before or b"\0" in after or b"\0" in now:
        return None
    base = after.splitlines(keepends=True)
    reversal, later = (_edits(base, text.splitlines(keepends=True)) for text in (before, now))
    edits = sorted({*reversal, *later})
    merged: list[bytes] = []
    done = _Edit(-1, 0, ())
    for edit in edits:
        # Two insertions at one place have no known order.
        if edit.start < done.end or edit[:2] == done[:2]:
            return None
        merged += [*base[done.end : edit.start], *edit.lines]
        done = edit
    merged += base[done.end :]
    # A last line without its newline would run into whatever was added after it.
    if any(not line.endswith((b"\n", b"\r")) for line in merged[:-1]):
        return None
    return b"".join(merged)


def _edits(old: list[bytes], new: list[bytes]) -> list[_Edit]:
    # Leaving out the common start and end spares the matcher most of its work.
    shortest = min(len(old), len(new))
    start = next((at for at in range(shortest) if old[at] != new[at]), shortest)
    end = next((at for at in range(shortest - start) if old[-1 - at] != new[-1 - at]), shortest - start)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    if len(old) * len(new) > _MAX_LINES_MATCHED**2:
        return [_Edit(start, start + len(old), tuple(new))]
    opcodes = SequenceMatcher(None, old, new).get_opcodes()
    return [_Edit(start + i, start + j, tuple(new[k:m])) for tag, i, j, k, m in opcodes if tag != "equal"]
