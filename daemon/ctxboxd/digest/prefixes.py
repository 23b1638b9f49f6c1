"""Finds what stands before each of a log's lines, such as a time or a task's name, and sorts the lines by task."""

import re
from collections import Counter
from dataclasses import replace

from ctxboxd.digest.stream import Stream, stream_of

TIMESTAMP = (
    r"[\[(]?(?:\d{4}[-/]\d\d[-/]\d\d[T _]|[A-Z][a-z]{2} [ \d]\d |\d\d/\d\d/\d{2,4} )?"
    r"\d\d?:\d\d:\d\d(?:[.,]\d+)?(?: ?(?:Z|UTC|[AP]M|[+-]\d\d:?\d\d))?[\])]?:?(?: |\t|$)"
)
# A level such as [error] is about its own line, so it is never part of the prefix.
_NO_LEVEL = r"(?!\W?(?i:error|err|warn(?:ing)?|info|debug|trace|fatal|note|ok|pass|fail(?:ed)?)\W)"
# The ways in which task runners and compose tools name the task that printed a line.
_TASK_NAMES = (
    rf"{_NO_LEVEL}\[[^\]\[]{{1,60}}\]:?(?: |$)",
    rf"{_NO_LEVEL}[\w@./-]{{1,50}} *\|(?: |$)",
    rf"{_NO_LEVEL}[A-Za-z@][\w@/-]{{0,50}}(?:[: ][A-Za-z][\w-]{{0,30}}){{0,2}}(?:\[\d+\])?[:>](?: |$)",
)
# A prefix is a series of these: times, a CI job's columns, a process id, a build step, or a task's name.
_PIECES = tuple(
    re.compile(piece)
    for piece in (
        TIMESTAMP,
        r"\[ *\d+\.\d+s?\](?: |$)",
        r"\d{10}(?:\d{3}|\.\d+)?(?: |$)",
        rf"(?:[^\t]{{1,100}}\t){{1,2}}\ufeff?(?={TIMESTAMP})",
        r"==\d+==(?: |$)",
        r"#\d+ (?:\d+\.\d+(?: |$))?",
        *_TASK_NAMES,
        rf"{_NO_LEVEL}[A-Za-z][^\t]{{0,80}}\t",
    )
)
# A name after a time is a part of one program, whose log is read in order. Only a process manager puts a bar there.
_TASK = re.compile(rf"(?:{TIMESTAMP}(?=\S+ *\|))?(?!{TIMESTAMP})(#\d+ |{'|'.join(_TASK_NAMES)})")
_MIN_TASK_LINES = 3
_DIGITS = re.compile(r"\d+")
_MIN_LINES, _PREFIX_SAMPLE_LINES = 8, 300
_MAX_PIECES, _MAX_JOBS = 4, 12
# This share of the lines must have a prefix. Redrawn lines and the logger's own remarks lack it.
_MIN_PREFIXED_SHARE = 0.8


def job_of(prefix: str) -> str:
    """Returns the prefix without its time and other numbers, which leaves the job's name."""
    return _DIGITS.sub("", re.sub(TIMESTAMP, "", prefix)).strip() if prefix else ""


def _sample(lines: list[str]) -> list[str]:
    return [line for line in lines[:: len(lines) // _PREFIX_SAMPLE_LINES + 1] if line.strip()]


def find_prefix(lines: list[str]) -> re.Pattern[str]:
    """Learns the timestamp or job name that begins these lines. The pattern matches "" on a line without it."""
    rest = _sample(lines)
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


def task_of(line: str) -> str:
    """Returns the name of the task that the line's prefix gives, or ""."""
    return match[1].rstrip(" |:>") if (match := _TASK.match(line)) else ""


def has_tasks(lines: list[str]) -> bool:
    """Whether nearly every line begins with the name of one of a few tasks."""
    sample = _sample(lines)
    return len(sample) >= _MIN_LINES and _is_on_every_line(_TASK, sample)


def by_task(stream: Stream) -> Stream:
    """Returns the stream with each task's lines together, in the order in which the tasks ended."""
    if not has_tasks(stream.opening().split("\n")) or (lines := stream.all_lines) is None:
        return stream
    names = [task_of(line) for line in lines]
    counts = Counter(names)
    ends = {name: i for i, name in enumerate(names) if name and counts[name] >= _MIN_TASK_LINES}
    # A line without a name stays with the line above it, so what the runner says first and last stays there.
    place = -1
    places = [place := ends.get(name, place) for name in names]
    order = sorted(range(len(lines)), key=places.__getitem__)
    regrouped = stream_of(stream.name, "".join(f"{lines[i]}\n" for i in order).encode())
    return replace(regrouped, numbers=[i + 1 for i in order])
