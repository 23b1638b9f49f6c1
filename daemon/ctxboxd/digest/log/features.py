"""The features from which the model scores each line: the line itself, its position and its surroundings.

Each feature is a column with one byte for each line. After a change that alters any value, fit the weights
again with scripts/fit_ranker.py. A test fails until that is done.
"""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from operator import sub

from ctxboxd.digest.log.sampling import RARE, Log, LogLine
from ctxboxd.digest.prefixes import TIMESTAMP
from ctxboxd.digest.severity import ERROR, TROUBLE

# A line's own time and level are removed first, since they would hide its indent and its first word.
_LABEL = re.compile(rf"(?:{TIMESTAMP})?(?:#*\[\w{{4,7}}\] ?)?")
_NONZERO_NUMBER = re.compile(r"[1-9]\d*")
_WORD = re.compile(r"[a-z]+")
_MAX_CHARACTERS = 200

# These features are 0 or 1. They go by habits that programs share, and none is about one tool or service.
_BY_START = {
    "frame": r'\s*(?:at \S|from \S+:\d|File "|#\d+ +\S|\d+: +(?:0x|\w+::))|\s+\S+[\w)]:\d+(?::\d+)?\)?(?: \+0x\w+)?$',
    "ruler": r"\s*([-=_*#~─━⎯+])\1{3}",
    "pointer": r"[\s|]*[~^]+\s*$|[\s|]+\^",
    "code": r"\s*>?\s*\d* ?\|",
    "command": r"(?:\$|\++|>|Run|RUN) \S",
    "item": r"\s*(?:\d+\)|\d+\. |[●✗✘✖×✕❌] )",
    "change": r"\s*[-+] ?\S|@@ ",
    "activity": r"\W*[A-Z][a-z]+ing\b|\W*(?:Get|Hit|Ign):",
    "setting": r"\s*[\w.-]+(?: [\w.-]+){0,2}\s*[:=]\s*\S+$",
    "label": r"\W*\w+:(?: |$)",
}
_BY_CONTENT = {
    "location": r"\.[a-zA-Z]\w{0,9}(?::\d|\(\d|\", line \d)|line \d|^\s+\d+:\d+ ",
    "failure_count": r"1 (?:\w+ )?(?:fail|error|problem|offen|issue|violation)|(?:[Ff]ail\w*|[Ee]rrors?)[:=] ?1",
    "success_count": r"\d (?:\w+ )?(?:pass|succe|test|example|spec)|\b0 (?:fail|error)",
    "bad_exit": r"(?:[Ee]xit\w*|[Ss]tatus|returned|Error)(?: with)?(?: (?:exit |error )?(?:code|status))?[ :=(]+-?1",
    "good_exit": r"(?:[Ee]xit\w*|[Ss]tatus|returned)(?: with)?(?: (?:exit )?(?:code|status))?[ :=(]+0\b",
    "verdict": r"\bFAIL|[✗✘✖✕❌]|^\s*not ok",
    "shout": r"\b(?:ERROR|FATAL)\b",
    "exception": r"[a-z](?:Error|Exception)\b",
    "address": r"://",
    "quotation": r"['\"`‘]",
    "measure": r"\d ?(?:%|[kKMG]i?B\b|m?s\b|sec)",
    "tick": r"[✓✔√]|\.\.\. ?ok\b",
    "introduction": r":\s*$",
    "sentence": r"[a-z][.!]\s*$",
}
_BY_WORD = {
    "expectation": "expected expect expecting actual got received want wanted assert assertion asserting should equal",
    "negation": "not no cannot unable never nothing missing unknown undefined unexpected invalid without none",
    "failure": "fail fails failed failing failure failures",
    "error": "error errors err fatal panic panicked exception",
    "warning": "warn warning warnings deprecated deprecation",
    "success": "ok pass passed passing success successful successfully succeeded done finished complete completed",
    "testing": "test tests spec specs example examples suite suites testing",
    "advice": "please see try help hint note use run report information details",
    "setup": "install installed installing download downloaded downloading fetching cache version package packages",
    "timeout": "timeout timed killed terminated stalled aborted",
}
_FLAGS = (*_BY_START, *_BY_CONTENT, *_BY_WORD)

_TESTS = (
    *(re.compile(pattern).match for pattern in _BY_START.values()),
    *(re.compile(pattern).search for pattern in _BY_CONTENT.values()),
)
_VOCABULARIES = tuple(frozenset(words.split()) for words in _BY_WORD.values())

Features = dict[str, bytes]

# For these features, a line also gets its distance to the nearest lines above and below that have them.
_LANDMARKS = (
    "severe rare_severe trouble location frame expectation failure failure_count success_count bad_exit good_exit "
    "command item ruler pointer exception routine verdict urgent"
).split()
# For these, it gets the values of the previous line and the next.
_NEIGHBOURS = "level indent repeats length location gap_before introduction frame".split()
# For these, it gets the number of lines nearby that have them.
_DENSITIES = "severe trouble location frame expectation routine warning success setup activity verdict".split()
_NAME = re.compile(r"[A-Za-z_]\w{4,}")
_MAX_DISTANCE = 2000
_MAX_URGENT = 8
# Counts and distances matter by their order of magnitude.
_SCALE = bytes(round(4 * math.log2(1 + number)) for number in range(_MAX_DISTANCE + 1))


def _normalised(text: str) -> str:
    """Returns the start of the line's own text, with every number but 0 as 1, so that lines can share work."""
    start = match.end() if (match := _LABEL.match(text)) else 0
    return _NONZERO_NUMBER.sub("1", text[start : start + _MAX_CHARACTERS])


def _flags_of(text: str) -> bytes:
    """Returns a 0 or a 1 for each of _FLAGS. `text` comes from `_normalised`."""
    words = _WORD.findall(text.lower())
    return bytes([test(text) is not None for test in _TESTS] + [not known.isdisjoint(words) for known in _VOCABULARIES])


def _scaled(numbers: Iterable[int]) -> bytes:
    """Returns counts or distances on a logarithmic scale, one byte each."""
    return bytes([_SCALE[number if number < _MAX_DISTANCE else _MAX_DISTANCE] for number in numbers])


def _since(flags: bytes) -> list[int]:
    """Returns, for each line, how many lines back the last flagged one is."""
    first, *later = flags.split(b"\1")
    distances = [_MAX_DISTANCE] * (len(first) + bool(later))
    for stretch in later:
        distances += range(1, len(stretch) + 2)
    return distances[: len(flags)]


def _earlier_occurrences(keys: Iterable[str]) -> Iterator[int]:
    seen: Counter[str] = Counter()
    for key in keys:
        yield seen[key]
        seen[key] += 1


def _sums(flags: bytes, window: int) -> tuple[bytes, bytes]:
    """Counts the flagged lines among the `window` before each line, and among the `window` after it."""
    totals = [0, *accumulate(bytes(window) + flags + bytes(window))]
    windows = bytes(map(sub, totals[window:], totals))
    return windows[: len(flags)], windows[window + 1 :]


def _highest_before(column: bytes) -> bytes:
    highest: Iterator[int] = accumulate(column[:-1], max, initial=0)
    return bytes(highest)


def _nearby_max(column: bytes) -> bytes:
    """Returns, for each line, the highest value among it and the six lines before it."""
    return bytes(map(max, column, *(bytes(back) + column for back in range(1, 7))))


def _measures(text: str) -> bytes:
    """Returns a line's indent, length, shares of letters and of capitals, word count, and flags."""
    body = text.strip()
    size = len(body) or 1
    letters, capitals = sum(map(str.isalpha, body)), sum(map(str.isupper, body))
    indent = len(text[: len(text) - len(text.lstrip())].expandtabs(4))
    measures = min(indent, 24), _SCALE[size], 20 * letters // size, 20 * capitals // size, len(body.split())
    return bytes(measures) + _flags_of(text)


def _features_of_each_line(log: Log) -> Features:
    """Returns the features of each line by itself, and of how often lines like it occur."""
    lines = log.lines
    texts = [_normalised(line.text) for line in lines]
    rows = b"".join(map(cache(_measures), texts))
    names = ("indent", "length", "letters", "capitals", "words", *_FLAGS)
    openings = [" ".join(text.split(None, 2)[:2]) for text in texts]
    same_opening = Counter(openings)
    same_text = Counter(texts)
    urgencies = sorted(line.urgency for line in lines)
    more_urgent_counts = [
        len(lines) - bisect_right(urgencies, line.urgency) if line.level else _MAX_DISTANCE for line in lines
    ]
    return {name: rows[index :: len(names)] for index, name in enumerate(names)} | {
        "level": bytes(round(line.level * 4) for line in lines),
        "repeats": _scaled(line.repeats for line in lines),
        "same_opening": _scaled(map(same_opening.__getitem__, openings)),
        "same_text": _scaled(map(same_text.__getitem__, texts)),
        "seen_before": _scaled(_earlier_occurrences(line.template for line in lines)),
        "outranked": _scaled(more_urgent_counts),
        "urgent": bytes(count < _MAX_URGENT for count in more_urgent_counts),
        "gap_before": bytes(line.number - 1 in log.blanks for line in lines),
        "severe": bytes(line.level >= ERROR for line in lines),
        "rare_severe": bytes(line.level >= ERROR and line.repeats <= RARE for line in lines),
        "trouble": bytes(line.level >= TROUBLE - 0.6 for line in lines),
        "routine": bytes(line.repeats > 5 * RARE and not line.level for line in lines),
    }


def _position(own: Features) -> Features:
    """Returns each line's distances to the end and to landmarks, and what comes before and after it."""
    count = len(own["level"])
    columns = {"from_end": _scaled(range(count - 1, -1, -1))}
    for name in _LANDMARKS:
        columns[f"since_{name}"] = _scaled(_since(own[name]))
        columns[f"until_{name}"] = _scaled(_since(own[name][::-1]))[::-1]
    for name in ("severe", "bad_exit", "failure_count", "location"):
        columns[f"{name}_before"] = _scaled(accumulate(own[name][:-1], initial=0))
        columns[f"{name}_after"] = _scaled(accumulate(own[name][:0:-1], initial=0))[::-1]
    columns["worst_before"] = _highest_before(own["level"])
    columns["worst_after"] = _highest_before(own["level"][::-1])[::-1]
    return columns


def _surroundings(own: Features) -> Features:
    columns = {}
    for name in _NEIGHBOURS:
        columns[f"previous_{name}"] = b"\0" + own[name][:-1]
        columns[f"next_{name}"] = own[name][1:] + b"\0"
    # A line is surprising if the lines on both sides of it are much more common.
    sides = map(min, _nearby_max(own["same_opening"]), _nearby_max(own["same_opening"][::-1])[::-1])
    columns["surprise"] = bytes(max(0, side - mine) for side, mine in zip(sides, own["same_opening"], strict=True))
    for name in _DENSITIES:
        for window in (3, 12):
            before, after = _sums(own[name], window)
            columns[f"{name}_in_{window}_before"] = before
            columns[f"{name}_in_{window}_after"] = after
    return columns


def _structure(own: Features) -> Features:
    """Returns the level that each line inherits from the less indented lines above it, and its paragraph's."""
    inherited = bytearray()
    parents: list[tuple[int, int]] = []
    for indent, level in zip(own["indent"], own["level"], strict=True):
        while parents and parents[-1][0] >= indent:
            parents.pop()
        inherited.append(parents[-1][1] if parents else 0)
        parents.append((indent, max(level, inherited[-1])))
    count = len(inherited)
    starts = [i for i in range(count) if own["gap_before"][i] or not i]
    paragraphs = [own["level"][start:end] for start, end in zip(starts, [*starts[1:], count], strict=True)]
    return {
        "parent_level": bytes(inherited),
        "paragraph_level": b"".join(bytes([max(levels)]) * len(levels) for levels in paragraphs),
        "paragraph_length": b"".join(_scaled([len(levels)]) * len(levels) for levels in paragraphs),
    }


def _echoes(lines: Sequence[LogLine], own: Features) -> Features:
    """Counts each line's rare names that recur in an error or at the end, as a failed test's name does."""
    names = [frozenset(_NAME.findall(line.text[:300])) for line in lines]
    everywhere = Counter(name for held in names for name in held)
    rare = {name for name, count in everywhere.items() if 1 < count <= 2 * RARE}
    ending = bytes(distance <= _SCALE[60] for distance in own["from_end"])
    columns = {}
    for region, flags in (("errors", own["trouble"]), ("ending", ending)):
        flagged = [(held & rare, flag) for held, flag in zip(names, flags, strict=True)]
        there = Counter(name for held, flag in flagged if flag for name in held)
        columns[f"echoes_in_{region}"] = bytes(sum(there[name] > flag for name in held) for held, flag in flagged)
    return columns


def features_of(log: Log) -> Features:
    """Measures every line of the log, which must have at least one."""
    columns = _features_of_each_line(log)
    columns |= _position(columns)
    return columns | _surroundings(columns) | _structure(columns) | _echoes(log.lines, columns)
