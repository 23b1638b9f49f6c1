"""Search matches: every file with its count, then hits from each."""

import re
from itertools import chain, islice, pairwise, zip_longest
from typing import NamedTuple, Self

from ctxboxd.digest.excerpts import around_match
from ctxboxd.digest.quoting import first_that_fit, gap_if_any, size_of_lines
from ctxboxd.digest.request import ByteBudget, Digest, DigestRequest
from ctxboxd.digest.shapes.folders import NotedPath, by_folder
from ctxboxd.digest.shapes.shape import Shape
from ctxboxd.digest.terms import most_relevant, pattern_of, searched_for
from ctxboxd.support.text import counted, size_of

# A log's time of day also has a number between two colons.
_NO_CLOCK = r"(?!(?<=[\sT\[]\d\d):\d\d:\d\d|(?<=/\d{4}):\d\d:\d\d:\d\d)"
_PATH = r"(?=[^:]{0,300}[^\W\d])[^\s:\[(][^:\t]{0,300}+"
_BARE_PATH = r"[^\s:\[(=\"']{0,300}(?:/[^\s:]{1,100}|\.[A-Za-z]\w{0,9})"
_LINE = r"(?P<line>\d{1,9}):(?:\d+:(?!\d\d\b))?"
_WITH_FILE_AND_LINE = re.compile(rf"(?P<path>{_PATH}){_NO_CLOCK}:{_LINE}")
_UNDER_FILE = re.compile(rf"(?P<path>)(?!\d\d:\d\d[: ]){_LINE}")
_WITH_FILE = re.compile(rf"(?P<path>{_BARE_PATH}):(?P<line>)(?!:|\d+(?::|\s|$))")
# In each style, what follows the path in a line of context.
_STYLES = {
    _WITH_FILE_AND_LINE: re.compile(r"(?=-\d+-)"),
    _UNDER_FILE: re.compile(r"^(?=\d+-)"),
    _WITH_FILE: re.compile(r"(?=-[^:]*$)"),
}
_BINARY = re.compile(r"Binary file (.+) matches$")
# A compiler or a linter puts one space after the place. A search puts the file's own text there.
_MESSAGE = re.compile(r" [^\s*]")
_WIDTHS = (400, 200, 130)


class _Hit(NamedTuple):
    """One matching line: its index in the output, and the place and text that it gives."""

    at: int
    path: str
    line: str
    text: str


def _are_hits(files: dict[str, list[_Hit]], strays: int) -> bool:
    hits = [hit for found in files.values() for hit in found]
    are_messages = sum(bool(_MESSAGE.match(hit.text)) for hit in hits) * 2 > len(hits)
    # A search goes through each file from top to bottom.
    steps = [
        int(b.line) - int(a.line) for found in files.values() for a, b in pairwise(found) if a.line and b.line
    ]
    is_in_order = sum(step < 0 for step in steps) * 4 <= len(steps)
    return strays * 5 < len(hits) and is_in_order and not are_messages


class Matches(Shape):
    """The lines that a search such as grep found, by file."""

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
        matches = [style.match(line) for line in lines]
        paths = {match["path"] for match in matches if match}
        files: dict[str, list[_Hit]] = {}
        strays, heading, has_context = [], "", False
        for at, (line, match) in enumerate(zip(lines, matches, strict=True)):
            # A line of context can go on to look like a hit, but it starts with the path of a real one.
            if any(line[: end.start()] in paths for end in _STYLES[style].finditer(line, 0, 320)):
                has_context = True
            elif match:
                path = match["path"] or heading
                files.setdefault(path, []).append(_Hit(at, path, match["line"], line[match.end() :]))
            elif binary := _BINARY.match(line):
                files.setdefault(binary[1], []).append(_Hit(at, binary[1], "", "(a binary file)"))
            elif style is _UNDER_FILE and line and (not at or not lines[at - 1]):
                heading = line
            elif line not in ("", "--"):
                strays.append(at)
                if len(strays) > 20 + len(lines) // 10:
                    return None
        return cls(files, strays, has_context) if _are_hits(files, len(strays)) else None

    def digest(self, question: DigestRequest, room: ByteBudget) -> Digest:
        files = self._files
        total = sum(map(len, files.values()))
        title = counted(total, "matching line") + (f" in {counted(len(files), 'file')}" if any(files) else "")
        title += "; the lines around them are left out" * self._has_context
        left = room.most - size_of_lines([title]) - 30
        headings = {path: f"{path} ({len(hits):,})" for path, hits in files.items() if path}
        if size_of_lines(headings.values()) <= left * 2 // 3:
            index, left = [], left - size_of_lines(headings.values())
        else:
            counts = [NotedPath(path, f"({len(hits):,})") for path, hits in files.items()]
            index = by_folder(counts, left * 4 // 5)
            headings, left = {}, left - size_of_lines(index) - 20
        shown = self._choose(question, left, with_paths=bool(index))
        lines = [title, *index, *(["--- some of the hits"] if index and shown else [])]
        for path, hits in files.items():
            lines += [headings[path]] if path in headings else []
            lines += [shown[hit.at] for hit in hits if hit.at in shown]
        unshown = next((hit for hits in files.values() for hit in hits if hit.at not in shown), None)
        lines += gap_if_any(total - len(shown), "more line")
        return Digest(first_that_fit(lines, room.most), read_on=f"{unshown.at + 1}-" if unshown else "")

    def _choose(self, question: DigestRequest, room: int, with_paths: bool) -> dict[int, str]:
        """The lines to show, by index: the hits that the intent asks for, then one from each file in turn."""
        every = list(chain.from_iterable(self._files.values()))
        texts = [f"{hit.path} {hit.text[:2000]}" for hit in every] if question.terms else []
        asked = [every[at] for at in most_relevant(texts, question.wanted)]
        most = max(room // 4, 0)
        in_turn = filter(None, chain.from_iterable(zip_longest(*self._files.values())))
        order = dict.fromkeys([*asked[:most], *islice(in_turn, most)])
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
