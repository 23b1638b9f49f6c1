"""One failure as a reply shows it: whole, by its essential lines, or in a single line."""

import os
import re

from ctxboxd.digest.excerpts import LONG_LINE, excerpt, fitted
from ctxboxd.digest.failures.finding import Failure
from ctxboxd.digest.failures.statement import is_noise, states_values
from ctxboxd.digest.text import shorten, size_of

_ESSENTIAL_LINES, _WHOLE_LINES = 14, 45
_NOTHING = re.compile("(?!)")


def _first_difference(text: str, others: list[str]) -> re.Pattern[str]:
    """Matches where a long value departs from the value that it was compared with."""
    for other in others:
        mine, theirs = text.partition(":")[2].strip(), other.partition(":")[2].strip()
        if 40 < (shared := len(os.path.commonprefix([mine, theirs]))) < len(mine):
            return re.compile(f"({re.escape(mine[shared - 20 : shared + 5])})")
    return _NOTHING


def _most_telling(texts: list[str], most: int) -> list[int]:
    """The first lines, and then those with values rather than those that only surround them."""
    by_worth = sorted(
        range(len(texts)), key=lambda at: (at > 2 and not states_values(texts[at].removeprefix("E ")), at)
    )
    return sorted(by_worth[:most])


def _texts(failure: Failure, indexes: list[int], width: int) -> dict[int, str]:
    lines, shown = failure.lines, {}
    for at in indexes:
        near = lines[max(at - 1, 0) : at] + lines[at + 1 : at + 2]
        is_long = len(lines[at]) > width
        shown[at + 1] = fitted(lines[at], _first_difference(lines[at], near) if is_long else _NOTHING, width)
    # A blank line costs less than saying that it was left out.
    return shown | {
        at + 1: "" for at in indexes[:-1] for at in [at + 1] if at + 2 in shown and not lines[at].strip()
    }


def _essential_indexes(failure: Failure, most: int) -> list[int]:
    stated = _most_telling([failure.lines[at] for at in failure.stated], most)
    return sorted({*failure.headings, *(failure.stated[at] for at in stated), *failure.trail})


def essential_lines(failure: Failure, width: int = LONG_LINE // 2) -> dict[int, str]:
    """By line number: the heading, the message with its values, and where it happened."""
    return _texts(failure, _essential_indexes(failure, _ESSENTIAL_LINES), width)


def whole_lines(failure: Failure) -> dict[int, str]:
    """By line number. Of a very long failure, the essential lines and those nearest to the message."""
    chosen = _essential_indexes(failure, _WHOLE_LINES)
    centre = (failure.stated or failure.headings)[0]
    others = [at for at in failure.details if at not in chosen and not is_noise(failure.lines[at][:400])]
    spare = _WHOLE_LINES - len(chosen)
    if len(others) > spare:
        opening = others[:3]
        others = [*opening, *sorted(others[3:], key=lambda at: abs(at - centre))][: max(0, min(spare, 12))]
    return _texts(failure, sorted({*chosen, *others}), LONG_LINE)


def gist(failure: Failure, size: int) -> str:
    """The message on one line of at most `size` bytes."""
    message = list(failure.message)
    if size_of(whole := " ⏎ ".join(message)) <= size:
        return whole
    chosen = _most_telling(message, max(1, size // 45))
    pieces, room = {}, size - 6 * len(chosen)
    # The short lines go first, and leave what they don't need to the long ones.
    for done, at in enumerate(sorted(chosen, key=lambda at: len(message[at]))):
        difference = _first_difference(message[at], message[max(at - 1, 0) : at] + message[at + 1 : at + 2])
        pieces[at] = excerpt(message[at], difference, max(room // (len(chosen) - done), 20))
        room -= size_of(pieces[at])
    joints = ("" if not at else " ⏎ " if at - 1 in pieces else " … " for at in chosen)
    text = "".join(joint + pieces[at] for joint, at in zip(joints, chosen, strict=True))
    return shorten(text + " …" * (len(message) - 1 not in pieces), size)
