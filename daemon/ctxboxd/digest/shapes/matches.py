"""Digests search matches: every file with its count, then hits from each."""

import re
from dataclasses import dataclass
from itertools import chain, islice, pairwise, zip_longest
from typing import NamedTuple, Self

from ctxboxd.digest.budget import ByteBudget, Packer, first_that_fit, size_of_lines
from ctxboxd.digest.quoting import around_match, gap_if_any
from ctxboxd.digest.request import Digest, DigestRequest, Shape
from ctxboxd.digest.shapes.listing import PathEntry, by_folder
from ctxboxd.digest.terms import most_relevant, pattern_of, searched_for
from ctxboxd.support.text import counted

# A log's time of day also has a number between two colons.
_NO_CLOCK = r"(?!(?<=[\sT\[]\d\d):\d\d:\d\d|(?<=/\d{4}):\d\d:\d\d:\d\d)"
_PATH = r"(?=[^:]{0,300}[^\W\d])[^\s:\[(][^:\t]{0,300}+"
_BARE_PATH = r"[^\s:\[(=\"']{0,300}(?:/[^\s:]{1,100}|\.[A-Za-z]\w{0,9})"
_LINE = r"(?P<line>\d{1,9}):(?:\d+:(?!\d\d\b))?"
_WITH_FILE_AND_LINE = re.compile(rf"(?P<path>{_PATH}){_NO_CLOCK}:{_LINE}")
_UNDER_FILE = re.compile(rf"(?P<path>)(?!\d\d:\d\d[: ]){_LINE}")
_WITH_FILE = re.compile(rf"(?P<path>{_BARE_PATH}):(?P<line>)(?!:|\d+(?::|\s|$))")
# For each style of matching line, the pattern of what follows the path in a line of context.
_STYLES = {
    _WITH_FILE_AND_LINE: re.compile(r"(?=-\d+-)"),
    _UNDER_FILE: re.compile(r"^(?=\d+-)"),
    _WITH_FILE: re.compile(r"(?=-[^:]*$)"),
}
_BINARY = re.compile(r"Binary file (.+) matches$")
# A compiler or a linter puts one space after the location. A search puts the file's own text there.
_MESSAGE = re.compile(r" [^\s*]")
_WIDTHS = (400, 200, 130)


class _GrepHit(NamedTuple):
    """One matching line: its index in the output, and the file, line number and text that it gives."""

    position: int
    path: str
    line: str
    text: str


def _are_hits(files: dict[str, list[_GrepHit]], other_count: int) -> bool:
    """Whether the lines come from a search, and are not a compiler's messages or a log."""
    hits = [hit for found in files.values() for hit in found]
    are_messages = sum(bool(_MESSAGE.match(hit.text)) for hit in hits) * 2 > len(hits)
    # A search goes through each file from top to bottom.
    steps = [int(b.line) - int(a.line) for found in files.values() for a, b in pairwise(found) if a.line and b.line]
    is_in_order = sum(step < 0 for step in steps) * 4 <= len(steps)
    return other_count * 5 < len(hits) and is_in_order and not are_messages


@dataclass
class Matches(Shape):
    """The lines that a search such as grep found, by file."""

    is_read_verbatim = True
    files: dict[str, list[_GrepHit]]
    other_lines: list[int]
    has_context: bool

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        return next(filter(None, (cls._parse(lines, style) for style in _STYLES)), None)

    @classmethod
    def _parse(cls, lines: list[str], style: re.Pattern[str]) -> Self | None:
        matches = [style.match(line) for line in lines]
        paths = {match["path"] for match in matches if match}
        files: dict[str, list[_GrepHit]] = {}
        other_lines = []
        heading = ""
        has_context = False
        for i, (line, match) in enumerate(zip(lines, matches, strict=True)):
            # A line of context can go on to look like a hit, but it starts with the path of a real one.
            if any(line[: end.start()] in paths for end in _STYLES[style].finditer(line, 0, 320)):
                has_context = True
            elif match:
                path = match["path"] or heading
                files.setdefault(path, []).append(_GrepHit(i, path, match["line"], line[match.end() :]))
            elif binary := _BINARY.match(line):
                files.setdefault(binary[1], []).append(_GrepHit(i, binary[1], "", "(a binary file)"))
            elif style is _UNDER_FILE and line and (not i or not lines[i - 1]):
                heading = line
            elif line not in ("", "--"):
                other_lines.append(i)
                if len(other_lines) > 20 + len(lines) // 10:
                    return None
        return cls(files, other_lines, has_context) if _are_hits(files, len(other_lines)) else None

    def digest(self, request: DigestRequest, budget: ByteBudget) -> Digest:
        files = self.files
        total = sum(map(len, files.values()))
        title = counted(total, "matching line") + (f" in {counted(len(files), 'file')}" if any(files) else "")
        if self.has_context:
            title += "; the lines around them are left out"
        left = budget.hard - size_of_lines([title]) - 30
        headings = {path: f"{path} ({len(hits):,})" for path, hits in files.items() if path}
        if size_of_lines(headings.values()) <= left * 2 // 3:
            index = []
            left -= size_of_lines(headings.values())
        else:
            counts = [PathEntry(path, f"({len(hits):,})") for path, hits in files.items()]
            index = by_folder(counts, left * 4 // 5)
            headings = {}
            left -= size_of_lines(index) + 20
        shown = self._choose(request, left, with_paths=bool(index))
        lines = [title, *index]
        if index and shown:
            lines.append("--- some of the hits")
        for path, hits in files.items():
            if path in headings:
                lines.append(headings[path])
            lines += [shown[hit.position] for hit in hits if hit.position in shown]
        unshown = next((hit for hits in files.values() for hit in hits if hit.position not in shown), None)
        lines += gap_if_any(total - len(shown), "more line")
        next_range = f"{unshown.position + 1}-" if unshown else ""
        return Digest(first_that_fit(lines, budget.hard), next_range=next_range)

    def _choose(self, request: DigestRequest, max_bytes: int, with_paths: bool) -> dict[int, str]:
        """Returns the lines to show, by index: the hits that match the intent, then one from each file in turn."""
        every = list(chain.from_iterable(self.files.values()))
        texts = [f"{hit.path} {hit.text[:2000]}" for hit in every] if request.terms else []
        relevant = [every[i] for i in most_relevant(texts, request.intent)]
        max_hits = max(max_bytes // 4, 0)
        in_turn = filter(None, chain.from_iterable(zip_longest(*self.files.values())))
        order = dict.fromkeys([*relevant[:max_hits], *islice(in_turn, max_hits)])
        sought = pattern_of([*searched_for(request.script), *request.terms])
        width = next((width for width in _WIDTHS if len(every) * width <= max_bytes), _WIDTHS[-1])
        shown = {}
        packer = Packer(max_bytes)
        for hit in order:
            location = ":".join(filter(None, [hit.path if with_paths else "", hit.line]))
            text = around_match(hit.text.strip(), sought, width)
            line = f"  {location}: {text}" if location else f"  {text}"
            if not packer.take_lines(line):
                break
            shown[hit.position] = line
        return shown
