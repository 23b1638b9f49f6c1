"""Source or prose: unbroken text from the start, an outline of the rest, and where to read on."""

import re
from collections import Counter
from typing import Self

from ctxboxd.digest.excerpts import fitted
from ctxboxd.digest.log.prefixes import TIMESTAMP
from ctxboxd.digest.question import Digest, Question, Room
from ctxboxd.digest.quoting import first_that_fit, numbered, quoted, size_of_lines
from ctxboxd.digest.shapes.shape import Shape
from ctxboxd.digest.terms import most_relevant
from ctxboxd.digest.text import shorten

_LINE_NUMBER = re.compile(r" *\d+\t")
_LOG_LINE = re.compile(
    rf".{{0,40}}?{TIMESTAMP}|\W{{0,3}}(?:INFO|DEBUG|WARN(?:ING)?|ERROR|TRACE|PASS|FAIL|RUN|ok)\b(?! ?[=(,])"
    r"|\[(?i:info|debug|warn|error)\]|\s*(?:warning|error)(?:\[\w+\])?: |\s*[✓✔√✗✖] |\[ *\d+(?:%|/\d+)\]|--- (?:PASS|FAIL)"
    r"|\S+:\d+(?::\d+)?: |\s*(?:-- )?[A-Z][a-z]+ing (?:\S+ ){0,2}\S*[\d/_.-]\w|(?:Get|Hit):\d"
    r"|.*(?:\.\.\. ?(?:ok|yes|no|done|skipped)?| PASSED.*|\d%\]|\d ?[kKM]i?B(?:/s)?\)?|\d ?ms\)?)$"
)
_CODE_LINE = re.compile(
    r".*[{};:,(\[]\s*$|\s*(?:[})\]]|#|//|/?\*|</?\w|@\w|(?:def|class|import|from|return|if|end|let|const|var|fn|func)\b)"
    r"|\s*[\w.\"'-]+ ?[:+]?= ?\S|\s*[\w.]+\(.*\)$|\s*(?:- )?[\w.\"'-]+: \S|\s*- \S"
)
_MARKDOWN_HEADING = re.compile(r"(#{1,4}) \S")
_UNDERLINE = re.compile(r"([=~^-])\1{2,}$")
_DEFINITION = re.compile(
    r"(\s*)(?:(?:export|default|pub(?:\(\w+\))?|async|public|private|protected|static|abstract|final|unsafe) )*"
    r"(?:(?:def|defp|defmodule|class|fn|func|function|impl|trait|struct|enum|interface|module|type|sub)[ <]\W{0,2}\w"
    r"|(?<=public )[\w<>\[\], ]+\(|(?<=private )[\w<>\[\], ]+\(|(?<=export )(?:const|let) \w|(?:describe|test|it)\([\"'`])"
    r"|(\s{0,4})(?!if|for|while|switch|catch|else|return)(?:\w+ )?\w+\([^;]*\)(?:: [^;]+)? \{$"
    r"|()(?:\[\[?[\w.\"' -]+\]\]?$|[\w.-]+:$|==> .+ <==$|[A-Z][A-Z ]{3,}$|\w[\w *]+[ *]\w+\([^;]*$|[A-Z_]{3,} = )"
)
_MOST_JUDGED, _PASSAGES, _AROUND = 2000, 8, 3


def _is_document(lines: list[str]) -> bool:
    texts = [line[:300] for line in lines if line.strip()]
    if sum(bool(_LINE_NUMBER.match(text)) for text in texts) > 0.9 * len(texts):
        texts = [text for text in (text.partition("\t")[2] for text in texts) if text.strip()]
    if len(texts) < 3 or sum(map(len, lines)) > 1500 * len(texts):
        return False
    if sum(bool(_LOG_LINE.match(text)) for text in texts) > 0.15 * len(texts):
        return False
    is_code = sum(bool(_CODE_LINE.match(text)) for text in texts) > 0.4 * len(texts)
    # A log says the same thing again and again, with other numbers and names.
    starts = Counter(re.sub(r"\d+", "", text.split()[0]) for text in texts)
    commonest = [count for _, count in starts.most_common(3)]
    if is_code:
        return commonest[0] < 0.9 * len(texts)
    return (
        sum(commonest) < 0.6 * len(texts)
        and len({re.sub(r"\d+", "", text) for text in texts}) > len(texts) / 3
    )


class Document(Shape):
    is_read_verbatim = True

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        # A banner or a script's source may come first, and a log after it.
        step = len(lines) // _MOST_JUDGED + 1
        return cls(lines) if _is_document(lines[::step]) else None

    def _headings(self) -> dict[int, int]:
        """The depth of each definition or title, by its index."""
        lines = [line[match.end() :] if (match := _LINE_NUMBER.match(line)) else line for line in self._lines]
        definitions, titles, is_fenced = {}, {}, False
        for at, line in enumerate(lines):
            is_fenced ^= line.startswith("```")
            if is_fenced:
                continue
            if (title := _MARKDOWN_HEADING.match(line)) and not (at and lines[at - 1].strip()):
                titles[at] = len(title[1])
            elif _UNDERLINE.match(line) and at and lines[at - 1][:1].isalnum():
                titles[at - 1] = "=-~^".index(line[0]) + 1
            elif match := _DEFINITION.match(line[:300]):
                definitions[at] = len(match[match.lastindex or 0].expandtabs(4))
        # In source, `#` starts a comment, and in prose, a definition is only an example.
        is_prose = any(depth > 1 for depth in titles.values()) and len(titles) * 2 > len(definitions)
        return titles if is_prose or not definitions else definitions

    def digest(self, question: Question, room: Room) -> Digest:
        headings = self._headings()
        passages = self._passages(question, headings, room.most // 2)
        left = room.most - size_of_lines(passages)
        start = self._start(left * 3 // 4)
        start = self._start(left - size_of_lines(self._outline(headings, len(start), left // 4)))
        outline = self._outline(headings, len(start), left - size_of_lines(start))
        lines = first_that_fit([*start, *passages, *outline], room.most)
        return Digest(lines, read_on=f"{len(start) + 1}-" if len(start) < len(self._lines) else "")

    def _start(self, room: int) -> list[str]:
        return first_that_fit((numbered(at + 1, line) for at, line in enumerate(self._lines)), room)

    def _passages(self, question: Question, headings: dict[int, int], room: int) -> list[str]:
        """What the intent asks for, each under the headings that it belongs to."""
        shown: dict[int, str] = {}
        for found in most_relevant(self._lines, question.wanted)[:_PASSAGES]:
            indexes, depth = (
                [*range(max(found - _AROUND, 0), min(found + _AROUND + 1, len(self._lines)))],
                999,
            )
            for at in reversed([at for at in headings if at <= found]):
                if headings[at] < depth:
                    indexes, depth = [at, *indexes], headings[at]
            longer = shown | {at + 1: fitted(self._lines[at], question.wanted, 400) for at in indexes}
            shown = longer if size_of_lines(quoted(longer)) + 25 <= room else shown
        return ["--- for the intent", *quoted(shown)] if shown else []

    def _outline(self, headings: dict[int, int], start: int, room: int) -> list[str]:
        """The deepest headings go first when room is short, so each that stays is under its own parent."""
        total = len(self._lines)
        if start >= total:
            return []
        rest = {at: depth for at, depth in headings.items() if at >= start}
        title = f"--- lines {start + 1}-{total} are not shown" + "; their outline:" * bool(rest)
        lines: list[str] = []
        for deepest in sorted(set(rest.values()), reverse=True):
            kept = [at for at, depth in rest.items() if depth <= deepest]
            lines = [numbered(at + 1, shorten(self._lines[at].rstrip(), 90)) for at in kept[:room]]
            if size_of_lines([title, *lines]) <= room:
                return [title, *lines]
        if not lines:
            return [title]
        step = size_of_lines(lines) // max(room - 90, 1) + 1
        return first_that_fit([f"{title[:-1]}, one heading in {step}:", *lines[::step]], room)
