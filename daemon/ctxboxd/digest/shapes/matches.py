"""Digests search matches: the best hits under their files, and every other file with its count."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from itertools import chain, count, groupby, islice, pairwise, takewhile, zip_longest
from typing import NamedTuple, Self

from ctxboxd.digest.budget import ByteBudget, Packer, first_that_fit, size_of_lines
from ctxboxd.digest.prefixes import has_tasks
from ctxboxd.digest.quoting import around_match, gap_if_any
from ctxboxd.digest.request import Digest, DigestRequest, Shape
from ctxboxd.digest.shapes.listing import PathEntry, by_folder
from ctxboxd.digest.shapes.text_kind import DEFINITION
from ctxboxd.digest.terms import most_relevant, pattern_of, relevance, searched_for
from ctxboxd.support.text import counted, shorten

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
_IMPORT_OR_COMMENT = re.compile(r"\s*(?:(?:import|from|use|using|require)\b|#|//|/?\*|--|>>>)")
_TESTS_OR_DOCS = re.compile(
    r"(?:^|[/_.])(?:tests?|testing|specs?|docs?|examples?|vendor|node_modules|dist)[/_.]|\.(?:md|rst|txt|po|lock)$"
)
# Hits within this many lines of a file are at one place, which a reader opens once.
_PLACE_LINES = 40
_MIN_WIDTH, _MAX_WIDTH = 100, 400
_MAX_RANKED = 20_000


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
    # By their indexes, the lines around the hits, without their paths.
    context: dict[int, str]

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        # A task runner's prefix, such as "@shop/web:test: ", reads like a path.
        styles = [style for style in _STYLES if style is not _WITH_FILE or not has_tasks(lines)]
        return next(filter(None, (cls._parse(lines, style) for style in styles)), None)

    @classmethod
    def _parse(cls, lines: list[str], style: re.Pattern[str]) -> Self | None:
        matches = [style.match(line) for line in lines]
        paths = {match["path"] for match in matches if match}
        files: dict[str, list[_GrepHit]] = {}
        other_lines = []
        heading = ""
        context = {}
        for i, (line, match) in enumerate(zip(lines, matches, strict=True)):
            # A line of context can go on to look like a hit, but it starts with the path of a real one.
            if ends := [end.start() for end in _STYLES[style].finditer(line, 0, 320) if line[: end.start()] in paths]:
                context[i] = re.sub(r"^-?(\d*)-?\s*", r"\1- ", line[ends[-1] :])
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
        return cls(files, other_lines, context) if _are_hits(files, len(other_lines)) else None

    def digest(self, request: DigestRequest, budget: ByteBudget) -> Digest:
        files = self.files
        total = sum(map(len, files.values()))
        title = counted(total, "matching line") + (f" in {counted(len(files), 'file')}" if any(files) else "")
        if self.context:
            title += "; the lines around them as far as they fit"
        left = budget.hard - size_of_lines([title]) - 60
        counts = {path: PathEntry(path, f"({len(hits):,})") for path, hits in files.items() if path}
        sought = pattern_of([*searched_for(request.script), *request.terms])
        ranked = _ranked(list(chain.from_iterable(files.values())), sought, request.intent)
        width = min(max(left // total, _MIN_WIDTH), _MAX_WIDTH)
        shown: dict[str, dict[int, str]] = {}
        packer, best = Packer(0), list[_GrepHit]()
        # Room is kept to list the files that have no hit yet. That list shrinks, which makes room for more hits.
        for _ in range(2):
            others = [entry for path, entry in counts.items() if path not in shown]
            packer.limit = left - size_of_lines(by_folder(others, left // 3))
            while ranked:
                hit = ranked[0]
                line = "  " + ": ".join(filter(None, [hit.line, around_match(hit.text.strip(), sought, width)]))
                is_new = hit.path and hit.path not in shown
                if not packer.take_lines(line, *([" ".join(counts[hit.path])] if is_new else [])):
                    break
                shown.setdefault(hit.path, {})[hit.position] = line
                best.append(ranked.pop(0))
        for hit in best:
            sides = (takewhile(self.context.__contains__, count(hit.position + step, step)) for step in (-1, 1))
            around = {i: f"  {shorten(self.context[i], width)}" for i in chain(*sides) if i not in shown[hit.path]}
            if packer.take_lines(*around.values()):
                shown[hit.path] |= around
        lines = [title]
        for path, own in shown.items():
            lines += [*([" ".join(counts[path])] if path else []), *(own[position] for position in sorted(own))]
        if others := [entry for path, entry in counts.items() if path not in shown]:
            lines += [f"--- {counted(len(others), 'more file')}", *by_folder(others, left - packer.used)]
        lines += gap_if_any(total - len(best), "more line")
        return Digest(first_that_fit(lines, budget.hard), next_range=f"{min(ranked).position + 1}-" if ranked else "")


def _ranked(hits: list[_GrepHit], sought: re.Pattern[str], intent: re.Pattern[str]) -> list[_GrepHit]:
    """Orders the hits: those for the intent, then by how rare their terms are and by their role, spread over places."""
    relevant = most_relevant([f"{hit.path} {hit.text[:2000]}" for hit in hits] if intent.groups else [], intent)
    # Of a flood, each file's first hits are ranked.
    in_turn = chain.from_iterable(zip_longest(*(list(own) for _, own in groupby(hits, lambda hit: hit.path))))
    pool = list(islice(filter(None, in_turn), _MAX_RANKED))
    scores, whole_words = {}, re.compile(rf"\b(?:{sought.pattern})\b", re.IGNORECASE)
    for hit, rarity in zip(pool, relevance([hit.text[:2000] for hit in pool], sought), strict=True):
        role = 2.5 if DEFINITION.match(hit.text[:300]) else 0.3 if _IMPORT_OR_COMMENT.match(hit.text) else 1
        # A whole word is likelier to be what was meant than a part of a longer name.
        role *= 1.5 if whole_words.search(hit.text, 0, 2000) else 1
        scores[hit] = math.sqrt(rarity + 0.001) * role * (0.5 if _TESTS_OR_DOCS.search(hit.path) else 1)
    seen = Counter[object]()
    for hit in sorted(pool, key=lambda hit: -scores[hit]):
        place = hit.path, int(hit.line or 0) // _PLACE_LINES
        scores[hit] /= (1 + seen[place]) ** 2
        seen[place] += 1
    return list(dict.fromkeys([*(hits[i] for i in relevant), *sorted(pool, key=lambda hit: -scores[hit])]))
