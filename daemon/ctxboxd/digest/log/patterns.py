"""Finds what a log's lines have in common: the prefix before all of them, and the template of each.

A line's template is its words, with those that vary from line to line masked: "order # shipped to …".
"""

import re
from collections import Counter
from functools import cache

TIMESTAMP = (
    r"[\[(]?(?:\d{4}[-/]\d\d[-/]\d\d[T _]|[A-Z][a-z]{2} [ \d]\d |\d\d/\d\d/\d{2,4} )?"
    r"\d\d?:\d\d:\d\d(?:[.,]\d+)?(?: ?(?:Z|UTC|[AP]M|[+-]\d\d:?\d\d))?[\])]?:?(?: |\t|$)"
)
# A level such as [error] is about its own line, so it is never part of the prefix.
_NO_LEVEL = r"(?!\W?(?i:error|err|warn(?:ing)?|info|debug|trace|fatal|note|ok|pass|fail(?:ed)?)\W)"
# A prefix is a series of these: times, a CI job's columns, a process id, a build step, or a service's name.
_PIECES = tuple(
    re.compile(piece)
    for piece in (
        TIMESTAMP,
        r"\[ *\d+\.\d+s?\](?: |$)",
        r"\d{10}(?:\d{3}|\.\d+)?(?: |$)",
        rf"(?:[^\t]{{1,100}}\t){{1,2}}\ufeff?(?={TIMESTAMP})",
        r"==\d+==(?: |$)",
        r"#\d+ (?:\d+\.\d+(?: |$))?",
        rf"{_NO_LEVEL}\[[^\]\[]{{1,60}}\]:?(?: |$)",
        rf"{_NO_LEVEL}[\w@./-]{{1,50}} *\|(?: |$)",
        rf"{_NO_LEVEL}[A-Za-z@][\w@/-]{{0,50}}(?:[: ][A-Za-z][\w-]{{0,30}}){{0,2}}(?:\[\d+\])?[:>](?: |$)",
        rf"{_NO_LEVEL}[A-Za-z][^\t]{{0,80}}\t",
    )
)
_DIGITS = re.compile(r"\d+")
_MIN_LINES, _PREFIX_SAMPLE_LINES = 8, 300
_MAX_PIECES, _MAX_JOBS = 4, 12
# This share of the lines must have a prefix. Redrawn lines and the logger's own remarks lack it.
_MIN_PREFIXED_SHARE = 0.8

MASK = "…"
_NUMBER = re.compile(r"\b(?=[a-f]*\d)[0-9a-f]{6,}\b|\b0x\w+|\d+(?:[.,:]\d+)*")
_QUOTED = re.compile(r"(?<!\w)(?:'[^'\s]*'|`[^`\s]*`|‘[^’\s]*’)")
_PATH = re.compile(r"(?<![\w.#@~+-])[\w.#@~+-]*+(?:/|::)[\w./:#@~+\[\]-]*")
_FIELD_BREAK = re.compile(r'(?<=\w=)|(?<=[,;])|(?<=":)')


def job_of(prefix: str) -> str:
    """Returns the prefix without its time and other numbers, which leaves the job's name."""
    return _DIGITS.sub("", re.sub(TIMESTAMP, "", prefix)).strip() if prefix else ""


def find_prefix(lines: list[str]) -> re.Pattern[str]:
    """Learns the timestamp or job name that begins these lines. The pattern matches "" on a line without it."""
    rest = [line for line in lines[:: len(lines) // _PREFIX_SAMPLE_LINES + 1] if line.strip()]
    found: list[str] = []
    while len(rest) >= _MIN_LINES and len(found) < _MAX_PIECES:
        if not (piece := next((piece for piece in _PIECES if _is_on_every_line(piece, rest)), None)):
            break
        found.append(f"(?:{piece.pattern})?")
        rest = [line[match.end() :] if (match := piece.match(line)) else line for line in rest]
        rest = [line for line in rest if line.strip()]
    return re.compile("\ufeff?" + "".join(found))


def _is_on_every_line(piece: re.Pattern[str], lines: list[str]) -> bool:
    """Whether nearly all the lines begin with this piece, and it names only a few different jobs."""
    prefixes = [match[0] for match in map(piece.match, lines) if match]
    if len(prefixes) < _MIN_PREFIXED_SHARE * len(lines):
        return False
    return len(set(map(job_of, prefixes))) <= min(max(_MAX_JOBS, len(lines) // 8), len(lines) // 4)


class Templates:
    """Learns the common words of a log's weighted lines, so that `of(text)` can return a line's template."""

    def __init__(self, weighted: list[tuple[str, int]]) -> None:
        self._words = cache(_words)
        self.of = cache(self._template)
        self._numberless = cache(lambda text: _NUMBER.sub("#", text))
        self._frequency: Counter[str] = Counter()
        for text, weight in weighted:
            for word in set(self._words(self._numberless(text))):
                self._frequency[word] += weight
        self._common = max(3, min(sum(weight for _, weight in weighted) // 200, 25))

    def _template(self, text: str) -> str:
        words = self._words(self._numberless(text))
        return " ".join(word if self._frequency[word] >= self._common else MASK for word in words)


def _words(text: str) -> list[str]:
    """Splits a line into words, with paths and quoted names masked."""
    return _FIELD_BREAK.sub(" ", _PATH.sub(MASK, _QUOTED.sub(MASK, text))).split()[:40]


def has_words(template: str) -> bool:
    """Whether a template has anything besides masks and numbers."""
    return bool(template.strip(f"{MASK}# "))
