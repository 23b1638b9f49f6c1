"""One failure as a reply shows it: whole, by its essential lines, or in a single line."""

import re
from collections.abc import Sequence
from itertools import pairwise

from ctxboxd.digest.excerpts import LONG_LINE, excerpt, fitted
from ctxboxd.digest.failures.failure import Failure
from ctxboxd.digest.failures.statement import is_noise, is_telling, states_values
from ctxboxd.support.text import shorten, size_of

_ESSENTIAL_LINES, _WHOLE_LINES, _NEAREST_LINES = 14, 45, 10
_SLIGHT_GAP, _NARROWEST_PIECE = 70, 50
_NOTHING = re.compile("(?!)")


def _first_difference(texts: Sequence[str], at: int) -> re.Pattern[str]:
    """Matches where a long value departs from the one above or below it, with which it was compared."""
    mine = texts[at].partition(":")[2].strip()
    for other in (*texts[max(at - 1, 0) : at], *texts[at + 1 : at + 2]):
        pairs = zip(mine, other.partition(":")[2].strip(), strict=False)
        if (shared := next((index for index, (a, b) in enumerate(pairs) if a != b), 0)) > 40:
            return re.compile(f"({re.escape(mine[shared - 20 : shared + 5])})")
    return _NOTHING


def _by_worth(texts: Sequence[str]) -> list[int]:
    """Orders indexes so that the first two lines, and those with values or complaints, come first."""
    return sorted(
        range(len(texts)), key=lambda at: at > 1 and not is_telling(texts[at].removeprefix("E ")[:400])
    )


def _texts(failure: Failure, indexes: list[int], width: int) -> dict[int, str]:
    lines, bridged = failure.lines, indexes[:1]
    for above, at in pairwise(indexes):
        # A short line or two cost no more than saying that they were left out.
        is_slight = at - above <= 3 and sum(map(len, lines[above + 1 : at])) <= _SLIGHT_GAP
        bridged += range(above + 1 if is_slight and not failure.form.stands_under_file else at, at + 1)
    return {
        at + 1: fitted(lines[at], _first_difference(lines, at) if len(lines[at]) > width else _NOTHING, width)
        for at in bridged
    }


def _essential_indexes(failure: Failure, most: int) -> list[int]:
    stated = _by_worth([failure.lines[at] for at in failure.stated])[:most]
    return sorted({*failure.headings, *(failure.stated[at] for at in stated), *failure.trail})


def essential_lines(failure: Failure) -> dict[int, str]:
    """The heading, the message with its values, and where it happened, by line number."""
    return _texts(failure, _essential_indexes(failure, _ESSENTIAL_LINES), LONG_LINE // 2)


def whole_lines(failure: Failure) -> dict[int, str]:
    """The lines by number. A very long failure keeps its essential and first lines, and those by the message."""
    chosen, centre = _essential_indexes(failure, _WHOLE_LINES), (failure.stated or failure.headings)[0]
    texts = [failure.lines[at][:400] for at in failure.details]
    described = zip(failure.details, texts, [*texts[1:], ""], strict=False)
    others = [at for at, text, following in described if at not in chosen and not is_noise(text, following)]
    if len(others) + len(chosen) > _WHOLE_LINES:
        others = [*others[:2], *sorted(others[2:], key=lambda at: abs(at - centre))[:_NEAREST_LINES]]
    return _texts(failure, sorted({*chosen, *others}), LONG_LINE)


def gist(failure: Failure, size: int) -> str:
    """The message on one line of at most `size` bytes."""
    message = failure.message
    if size_of(whole := " ⏎ ".join(message)) <= size:
        return whole
    pieces, room = dict[int, str](), size - 4
    order = _by_worth(message)
    for done, at in enumerate(order):
        # A line leaves room for the values that follow it, since a comparison has two sides.
        values = [message[other] for other in order[done + 1 : done + 3] if states_values(message[other])]
        width = room - min(sum(size_of(text) + 5 for text in values), room * len(values) // (len(values) + 1))
        if pieces and width < min(len(message[at]), _NARROWEST_PIECE):
            break
        pieces[at] = excerpt(message[at], _first_difference(message, at), max(width - 8, _NARROWEST_PIECE))
        room -= size_of(pieces[at]) + 5
    text = "".join(
        ("" if not at else " ⏎ " if at - 1 in pieces else " … ") + pieces[at] for at in sorted(pieces)
    )
    return shorten(text + " …" * (len(message) - 1 not in pieces), size)
