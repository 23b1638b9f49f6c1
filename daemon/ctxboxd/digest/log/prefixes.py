"""The timestamp or job name that a log puts before every line, which says nothing about the line."""

import re

TIMESTAMP = (
    r"[\[(]?(?:\d{4}[-/]\d\d[-/]\d\d[T _]|[A-Z][a-z]{2} [ \d]\d |\d\d/\d\d/\d{2,4} )?"
    r"\d\d?:\d\d:\d\d(?:[.,]\d+)?(?: ?(?:Z|UTC|[AP]M|[+-]\d\d:?\d\d))?[\])]?:?(?: |\t|$)"
)
# A level such as [error] is about its own line, so it is never part of the prefix.
_NO_LEVEL = r"(?!\W?(?i:error|err|warn(?:ing)?|info|debug|trace|fatal|note|ok|pass|fail(?:ed)?)\W)"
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
_SAMPLE_LINES, _FEWEST_LINES, _MOST_PIECES, _MOST_JOBS = 300, 8, 4, 12
# Redrawn lines and the logger's own remarks lack the prefix.
_SHARE_OF_LINES = 0.8


def job_of(prefix: str) -> str:
    """The prefix without its time."""
    return _DIGITS.sub("", re.sub(TIMESTAMP, "", prefix)).strip() if prefix else ""


def find_prefix(lines: list[str]) -> re.Pattern[str]:
    """A pattern that matches at the start of any line: its prefix, or nothing."""
    rest = [line for line in lines[:: len(lines) // _SAMPLE_LINES + 1] if line.strip()]
    found: list[str] = []
    while len(rest) >= _FEWEST_LINES and len(found) < _MOST_PIECES:
        if not (piece := next((piece for piece in _PIECES if _is_on_every_line(piece, rest)), None)):
            break
        found.append(f"(?:{piece.pattern})?")
        rest = [line[match.end() :] if (match := piece.match(line)) else line for line in rest]
        rest = [line for line in rest if line.strip()]
    return re.compile("\ufeff?" + "".join(found))


def _is_on_every_line(piece: re.Pattern[str], lines: list[str]) -> bool:
    prefixes = [match[0] for match in map(piece.match, lines) if match]
    if len(prefixes) < _SHARE_OF_LINES * len(lines):
        return False
    return len(set(map(job_of, prefixes))) <= min(max(_MOST_JOBS, len(lines) // 8), len(lines) // 4)
