"""Search matches: every file with its count, then hits from each."""

import re
from itertools import chain, pairwise, zip_longest
from typing import NamedTuple, Self

from ctxboxd.digest.excerpts import around_match
from ctxboxd.digest.question import Digest, Question, Room
from ctxboxd.digest.quoting import first_that_fit, size_of_lines
from ctxboxd.digest.shapes.folders import Entry, by_folder
from ctxboxd.digest.shapes.shape import Shape
from ctxboxd.digest.terms import most_relevant, pattern_of, searched_for
from ctxboxd.digest.text import counted, size_of

_PATH = (
    r"(?=[^:]*[A-Za-z\x80-\U0010ffff])(?!\d{4}[-/]\d\d|.{0,40}\d\d:\d\d:\d\d\b(?!:))[^\s:\[(][^:\t]{0,300}"
)
_BARE_PATH = r"[^\s:\[(=\"']{0,300}(?:/[^\s:]{1,100}|\.[A-Za-z]\w{0,9})"
# With the file and the line, with the line under the file's name, and with the file alone.
_STYLES = (
    re.compile(rf"(?P<path>{_PATH}):(?P<line>\d{{1,9}}):(?:\d+:)?"),
    re.compile(r"(?P<path>)(?!\d\d:\d\d[: ])(?P<line>\d{1,9}):(?:\d+:)?"),
    re.compile(rf"(?P<path>{_BARE_PATH}):(?P<line>)(?!:|\d+[:\s])"),
)
_CONTEXT = re.compile(r"(?:[^:]{1,300}?-)?\d{1,9}-|--$|$")
_BINARY = re.compile(r"Binary file (.+) matches$")
# A compiler or a linter puts one space after the place. A search puts the file's own text there.
_MESSAGE = re.compile(r" [^\s*]")
_WIDTHS = (400, 200, 130)


class _Hit(NamedTuple):
    at: int
    path: str
    line: str
    text: str


class Matches(Shape):
    is_read_verbatim = True

    def __init__(self, files: dict[str, list[_Hit]], strays: list[int], has_context: bool) -> None:
        self._files = files
        self._has_context = has_context
        self.strays = strays

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        return next(filter(None, (cls._parse(lines, style) for style in _STYLES)), None)

    @classmethod
    def _parse(cls, lines: list[str], style: re.Pattern[str]) -> Self | None:
        files: dict[str, list[_Hit]] = {}
        strays, heading, last, context = [], "", "", 0
        for at, line in enumerate(lines):
            is_context = bool(last) and line.startswith(f"{last}-")
            if not is_context and (match := style.match(line)) and not _is_context(match):
                last = match["path"] or heading
                files.setdefault(last, []).append(_Hit(at, last, match["line"], line[match.end() :]))
            elif is_context or _CONTEXT.match(line):
                context += bool(line)
            elif binary := _BINARY.match(line):
                files.setdefault(binary[1], []).append(_Hit(at, binary[1], "", "(a binary file)"))
            elif style is _STYLES[1] and (not at or not lines[at - 1]):
                heading = line
            else:
                strays.append(at)
                if len(strays) > 20 + len(lines) // 10:
                    return None
        hits = [hit for found in files.values() for hit in found]
        steps = [
            (a.line, b.line) for found in files.values() for a, b in pairwise(found) if a.line and b.line
        ]
        if (
            len(strays) * 5 >= len(hits)
            or context > 60 * len(hits)
            or sum(bool(_MESSAGE.match(hit.text)) for hit in hits) * 2 > len(hits)
            or sum(int(above) > int(below) for above, below in steps) * 4 > len(steps)
        ):
            return None
        return cls(files, strays, context > 0)

    def digest(self, question: Question, room: Room) -> Digest:
        files = self._files
        total = sum(map(len, files.values()))
        title = counted(total, "matching line") + (f" in {counted(len(files), 'file')}" if any(files) else "")
        title += "; the lines around them are left out" * self._has_context
        left = room.most - size_of_lines([title]) - 30
        headings = {path: f"{path} ({len(hits):,})" for path, hits in files.items() if path}
        if size_of_lines(headings.values()) <= left * 2 // 3:
            index, left = [], left - size_of_lines(headings.values())
        else:
            index = by_folder(
                [Entry(path, f"({len(hits):,})") for path, hits in files.items()], left * 4 // 5
            )
            headings, left = {}, left - size_of_lines(index) - 20
        shown = self._choose(question, left, with_paths=bool(index))
        lines = [title, *index, *(["--- some of the hits"] if index and shown else [])]
        for path, hits in files.items():
            lines += [headings[path]] if path in headings else []
            lines += [shown[hit.at] for hit in hits if hit.at in shown]
        unshown = next((hit for hits in files.values() for hit in hits if hit.at not in shown), None)
        lines += [f"  … {counted(total - len(shown), 'more line')}"] if unshown else []
        return Digest(first_that_fit(lines, room.most), read_on=f"{unshown.at + 1}-" if unshown else "")

    def _choose(self, question: Question, room: int, with_paths: bool) -> dict[int, str]:
        """By index: those that the intent asks for, and then one from each file in turn."""
        every = list(chain.from_iterable(self._files.values()))
        texts = [f"{hit.path} {hit.text[:2000]}" for hit in every] if question.terms else []
        asked = [every[at] for at in most_relevant(texts, question.wanted)]
        in_turn = filter(
            None, chain.from_iterable(zip_longest(*(hits[: room // 4] for hits in self._files.values())))
        )
        order = list(
            dict.fromkeys([*asked[:room], *(hit for hit, _ in zip(in_turn, range(room // 4), strict=False))])
        )
        sought = pattern_of([*searched_for(question.script), *question.terms])
        width = next((width for width in _WIDTHS if len(every) * width <= room), _WIDTHS[-1])
        shown = {}
        for hit in order:
            place = ":".join(filter(None, [hit.path * with_paths, hit.line]))
            text = around_match(hit.text.strip(), sought, width)
            line = f"  {place}: {text}" if place else f"  {text}"
            if (room := room - size_of(line) - 1) < 0:
                break
            shown[hit.at] = line
        return shown


def _is_context(match: re.Match[str]) -> bool:
    """A line of context, `path-12-text`, can go on to look like a hit."""
    return bool(re.search(r"\.\w{1,9}-\d+-", match["path"]))
