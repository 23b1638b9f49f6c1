"""The lines around a finding that explain it: its details, what led to it, and its heading."""

import re
from collections.abc import Iterator
from itertools import islice

from ctxboxd.digest.ranking import Patterns, Ranked

LOOK_BACK, LOOK_AHEAD = 400, 60
_MOST_AFTER, _MOST_BEFORE, _MOST_FRAMES = 24, 5, 3
_HEADING = re.compile(r"diff --git |commit [0-9a-f]{7}|[=_*#>-]{3,} ?\S*\w|#{1,3} \w|Checking \S+$")
_FRAME = re.compile(
    r'\s+(?:at \S|from \S+:\d|File "|#?\d+:? +(?:0x|\w+::))|\s+\S+[\w)]:\d+(?::\d+)?\)?(?: \+0x\w+)?$'
)
_LIBRARY = re.compile(
    r"node_modules|node:internal|site-packages|/usr/|/rustc/|\b(?:java|jdk|sun|junit|std|core)[.:]"
)


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def explain(finding: Ranked, lines: dict[int, str], patterns: Patterns) -> list[int]:
    """Line numbers, the most telling first."""
    depth = _indent(finding.text)
    # A neighbour that is far more common than the finding is the output's routine, not its detail.
    routine = max(6, 3 * finding.count)

    def belongs(text: str) -> bool:
        if patterns.of(text) == finding.pattern and finding.count > _MOST_AFTER:
            return False
        return _indent(text) > depth or patterns.count(text) <= routine

    after: list[int] = []
    frames = blanks = 0
    for number, text in _walk(lines, finding.number, 1, LOOK_AHEAD):
        blanks = 0 if text.strip() else blanks + 1
        # One short, common line (a bar, a brace, "---") doesn't end the details.
        is_filler = len(text.strip()) <= 3
        if blanks > 2 or len(after) == _MOST_AFTER or not (is_filler or belongs(text)):
            break
        if _FRAME.match(text):
            if frames >= _MOST_FRAMES or (frames and _LIBRARY.search(text)):
                continue
            frames += 1
        if any(character.isalnum() for character in text):
            after.append(number)

    before: list[int] = []
    for number, text in _walk(lines, finding.number, -1, _MOST_BEFORE):
        # However routine, the line just before an error often says what was being worked on.
        if text.strip() and (belongs(text) or (not before and finding.level and finding.count <= 3)):
            before.append(number)
        if not text.strip() or not belongs(text):
            break
    return [*_headings(finding, lines), *after[:6], *before[:2], *after[6:], *before[2:]]


def _walk(lines: dict[int, str], start: int, step: int, most: int) -> Iterator[tuple[int, str]]:
    for number in range(start + step, start + step * (most + 1), step):
        if number not in lines:
            return
        yield number, lines[number]


def _headings(finding: Ranked, lines: dict[int, str]) -> list[int]:
    """The nearest less indented line, and the nearest title (two, for a file's diff in a commit)."""
    found: list[int] = []
    depth, wants_title = _indent(finding.text), not _HEADING.match(finding.text)
    for number, text in _walk(lines, finding.number, -1, LOOK_BACK * 10):
        if not depth and not wants_title:
            break
        is_title = bool(_HEADING.match(text)) and not text.startswith(("--- a/", "--- /"))
        if text.startswith("diff --git "):
            if wants_title and not any(lines[other].startswith("diff --git ") for other in found):
                found.append(number)
        elif wants_title and is_title:
            # A title that is far away, or that was a failure's own, probably heads something else.
            if finding.number - number <= LOOK_AHEAD or text.startswith("commit "):
                found.append(number)
            if text.startswith("commit "):
                subjects = (at for at, line in _walk(lines, number, 1, 6) if line.startswith("    "))
                found += islice(subjects, 1)
            wants_title = False
        elif depth and text.strip() and _indent(text) < depth:
            found.append(number)
            depth = _indent(text) if len(found) < 2 else 0
    return found
