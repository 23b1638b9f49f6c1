"""Source or prose: unbroken text from the start, an outline of the rest, and where to read on."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import product
from typing import Self

from ctxboxd.digest.excerpts import fitted
from ctxboxd.digest.log.prefixes import TIMESTAMP
from ctxboxd.digest.quoting import first_that_fit, numbered, quoted, size_of_lines
from ctxboxd.digest.request import ByteBudget, Digest, DigestRequest
from ctxboxd.digest.shapes.outline import headings_of
from ctxboxd.digest.shapes.shape import Shape
from ctxboxd.digest.terms import most_relevant
from ctxboxd.support.text import shorten

_LINE_NUMBER = re.compile(r"^ *\d+\t")
_LOG_LINE = re.compile(
    rf".{{0,40}}?{TIMESTAMP}|\W{{0,4}}(?:INFO|DEBUG|WARN(?:ING)?|ERROR|TRACE|PASS|FAIL|RUN|ok)\b(?! ?[=(,])"
    r"|\[(?i:info|debug|warn|error)\]|\s*(?:warning|error)(?:\[\w+\])?: |\s*[✓✔√✗✖] |--- (?:PASS|FAIL)"
    r"|\[ *\d+(?:%|/\d+| of \d+)\]|\S+:\d+(?::\d+)?:(?: |$)|(?:Get|Hit):\d|\s+at \S.*:\d+"
    r"|\s*(?:-+ )?[A-Z][a-z]+(?:ing|ed) (?:\S+ ){0,2}\S*[\d/_.-]\w"
    r"|.*(?:\.\.\. ?(?:ok|yes|no|done|skipped)?| PASS(?:ED.*)?|\d%\]|\d ?[kKM]i?B(?:/s)?\)?|\d ?ms\)?)$"
)
# No source or prose has these at the margin.
_ALARM = re.compile(
    r"(?:\S+: )?(?:ERROR|FATAL|FAIL(?:ED)?|[Ee]rror:|fatal:|panic:|\*\*\*) |Traceback \(most|\w+Error: "
)
# Versions, hashes, the machine's own paths and echoed commands are common in logs, and rare in what people write.
_MACHINE_WORDS = re.compile(
    r"\d\.\d+\.\d|(?:^|[ =(:'\"])/(?:home|usr|tmp|var|opt|Users|root)/|\b[0-9a-f]{12}|^[$+] \w"
    r"|\b(?i:install|download|build|compil)(?:ed|ing)\b"
)
_CODE_LINE = re.compile(
    r".*[{};,(\[]\s*$|\s*(?:[})\]]|#[ !a-z#]|//|/?\*|</?\w|@\w|- \S|[\w.]+\(.*\)$|[\w.\"'$\[\]-]+ [:+]?= \S)"
    r"|\s*(?:def|class|import|from|return|if|else|for|end|let|const|var|fn|func)\b"
    r"|\s+(?:[\w.\"'-]+:(?: |$)|-[\w-]+[ ,=])"
)
_SMALL_WORD = re.compile(r"\b(?:the|an?|of|is|are|that|and|you|to|be|it|or|with|for) ")
_MOST_JUDGED, _PASSAGES, _AROUND = 2000, 8, 3


def _is_document(lines: list[str]) -> bool:
    texts = [text for line in lines if (text := _LINE_NUMBER.sub("", line[:300])).strip()]
    if len(texts) < 3 or sum(map(len, lines)) > 1500 * len(texts):
        return False

    def share(test: Callable[[str], object]) -> float:
        return sum(bool(test(text)) for text in texts) / len(texts)

    code, prose = share(_CODE_LINE.match), share(lambda text: len(_SMALL_WORD.findall(text)) > 1)
    if share(_LOG_LINE.match) > 0.05 or share(_MACHINE_WORDS.search) > max(0.04, 0.55 * min(code + prose, 1)):
        return False
    if code + prose < 0.3 and share(_ALARM.match):
        return False
    # A log says the same thing again and again, with other numbers and names.
    numberless = [re.sub(r"\d+", "#", text) for text in texts]
    starts = [
        count / len(texts) for _, count in Counter(text.split()[0] for text in numberless).most_common(3)
    ]
    if code > 0.4:
        return starts[0] < 0.9
    return sum(starts) < 0.6 and len(set(numberless)) > len(texts) / 3


class Document(Shape):
    """Text that a person wrote, such as source code or prose."""

    is_read_verbatim = True
    is_a_guess = True

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        alarms = (at for at, line in enumerate(lines) if _ALARM.match(line))
        self.strays = sorted({near for at in alarms for near in self._around(at)})

    def _around(self, at: int) -> range:
        return range(max(at - _AROUND, 0), min(at + _AROUND + 1, len(self._lines)))

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        # A banner or a script's source may come first, and a log after it.
        step = len(lines) // _MOST_JUDGED + 1
        return cls(lines) if _is_document(lines[::step]) else None

    def digest(self, question: DigestRequest, room: ByteBudget) -> Digest:
        headings = headings_of([_LINE_NUMBER.sub("", line, count=1) for line in self._lines])
        passages = self._passages(question, headings, room.most // 2)
        left = room.most - size_of_lines(passages)
        start = self._start(left * 3 // 4)
        start = self._start(left - size_of_lines(self._outline(headings, len(start), left // 4)))
        outline = self._outline(headings, len(start), left - size_of_lines(start))
        lines = first_that_fit([*start, *passages, *outline], room.most)
        return Digest(lines, read_on=f"{len(start) + 1}-" if len(start) < len(self._lines) else "")

    def _start(self, room: int) -> list[str]:
        return first_that_fit((numbered(at + 1, line) for at, line in enumerate(self._lines)), room)

    def _passages(self, question: DigestRequest, headings: dict[int, int], room: int) -> list[str]:
        """What the intent asks for, each under the headings that it belongs to."""
        shown: dict[int, str] = {}
        for found in most_relevant(self._lines, question.wanted)[:_PASSAGES]:
            indexes, depth = [*self._around(found)], 999
            for at in reversed([at for at in headings if at <= found]):
                if headings[at] < depth:
                    indexes, depth = [at, *indexes], headings[at]
            longer = shown | {at + 1: fitted(self._lines[at], question.wanted, 400) for at in indexes}
            shown = longer if size_of_lines(quoted(longer)) + 25 <= room else shown
        return ["--- for the intent", *quoted(shown)] if shown else []

    def _outline(self, headings: dict[int, int], start: int, room: int) -> list[str]:
        """The headings from `start` on. The deepest are dropped first, so each that stays has its parent."""
        total = len(self._lines)
        if start >= total:
            return []
        rest = {at: depth for at, depth in headings.items() if at >= start}
        title = f"--- lines {start + 1}-{total} are not shown" + "; their outline:" * bool(rest)
        lines: list[str] = []
        for deepest, width in product(sorted(set(rest.values()), reverse=True), (90, 45)):
            kept = [at for at, depth in rest.items() if depth <= deepest]
            lines = [numbered(at + 1, shorten(self._lines[at].rstrip(), width)) for at in kept[:room]]
            if size_of_lines([title, *lines]) <= room:
                return [title, *lines]
        if not lines:
            return [title]
        step = size_of_lines(lines) // max(room - 90, 1) + 1
        return first_that_fit([f"{title[:-1]}, one heading in {step}:", *lines[::step]], room)
