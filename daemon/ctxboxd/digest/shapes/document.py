"""Digests source or prose: unbroken text from the start, passages for the intent, and an outline of the rest."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import product
from typing import Self

from ctxboxd.digest.budget import ByteBudget, first_that_fit, size_of_lines
from ctxboxd.digest.log.patterns import TIMESTAMP
from ctxboxd.digest.quoting import fit_line, numbered, quote_lines
from ctxboxd.digest.request import Digest, DigestRequest, Shape
from ctxboxd.digest.terms import most_relevant
from ctxboxd.support.text import indent_of, shorten

_LINE_NUMBER = re.compile(r"^ *\d+\t")
_LOG_LINE = re.compile(
    rf".{{0,40}}?{TIMESTAMP}|\W{{0,4}}(?:INFO|DEBUG|WARN(?:ING)?|ERROR|TRACE|PASS|FAIL|RUN|ok)\b(?! ?[=(,])"
    r"|\[(?i:info|debug|warn|error)\]|\s*(?:warning|error)(?:\[\w+\])?: |\s*[✓✔√✗✖] |--- (?:PASS|FAIL)"
    r"|\[ *\d+(?:%|/\d+| of \d+)\]|\S+:\d+(?::\d+)?:(?: |$)|(?:Get|Hit):\d|\s+at \S.*:\d+"
    r"|\s*(?:-+ )?[A-Z][a-z]+(?:ing|ed) (?:\S+ ){0,2}\S*[\d/_.-]\w"
    r"|.*(?:\.\.\. ?(?:ok|yes|no|done|skipped)?| PASS(?:ED.*)?|\d%\]|\d ?[kKM]i?B(?:/s)?\)?|\d ?ms\)?)$"
)
# These error messages never stand at the margin of source or prose.
_ERROR_LINE = re.compile(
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
_STOP_WORD = re.compile(r"\b(?:the|an?|of|is|are|that|and|you|to|be|it|or|with|for) ")
_MAX_SAMPLED_LINES = 2000
_MAX_PASSAGES = 8
_CONTEXT_LINES = 3

_MARKDOWN_TITLE = re.compile(r"(#{1,5}|={1,5}) \S")
_UNDERLINE = re.compile(r"([=~^-])\1{2,}$")
_MODIFIERS = r"(?:(?:export|default|pub(?:\(\w+\))?|async|public|private|protected|static|abstract|final|unsafe) )"
_DEFINITION = re.compile(
    "|".join(
        (
            rf"\s*{_MODIFIERS}*(?:def|defp|defmodule|class|fn|func|function|impl|trait|module|sub)[ <]\W{{0,2}}\w",
            rf"\s*{_MODIFIERS}*(?:struct|enum|interface|type) \w+(?:$| ?[<={{]| (?:struct|interface|extends))",
            r"\s*(?:public|private|protected) [\w<>\[\], ]+\(|export (?:const|let) \w|\s*(?:describe|test|it)\([\"'`]",
            # A method without a keyword, and a function of C.
            r"\s{0,4}(?!if|for|while|switch|catch|else|return)(?:\w+ )?\w+\([^;]*\)(?:: [^;]+)? \{$",
            r"\w[\w *]{1,60}[ *]\w+ ?\(",
            # A section of settings or of help, a constant, and the line that `head` puts between files.
            r"\[\[?[\w.\"' -]+\]\]?$|[\w.-]+:$|[A-Z][A-Z ]{3,}$|[A-Z_]{3,} = |==> .+ <==$",
        )
    )
)
_SENTENCE = re.compile(r"[A-Za-z][^=;{}]* \w+ \w+ \w+ [^=;{}]*$|[\u3040-\u9fff]{4}")


def _is_document(lines: list[str]) -> bool:
    """Whether the lines read as source or prose, and not as a log."""
    texts = [text for line in lines if (text := _LINE_NUMBER.sub("", line[:300])).strip()]
    if len(texts) < 3 or sum(map(len, lines)) > 1500 * len(texts):
        return False

    def share(test: Callable[[str], object]) -> float:
        return sum(bool(test(text)) for text in texts) / len(texts)

    code, prose = share(_CODE_LINE.match), share(lambda text: len(_STOP_WORD.findall(text)) > 1)
    if share(_LOG_LINE.match) > 0.05 or share(_MACHINE_WORDS.search) > max(0.04, 0.55 * min(code + prose, 1)):
        return False
    if code + prose < 0.3 and share(_ERROR_LINE.match):
        return False
    # A log says the same thing again and again, with other numbers and names.
    numberless = [re.sub(r"\d+", "#", text) for text in texts]
    starts = [count / len(texts) for _, count in Counter(text.split()[0] for text in numberless).most_common(3)]
    if code > 0.4:
        return starts[0] < 0.9
    return sum(starts) < 0.6 and len(set(numberless)) > len(texts) / 3


class SourceOrProse(Shape):
    is_read_verbatim = True
    is_heuristic = True

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        errors = (i for i, line in enumerate(lines) if _ERROR_LINE.match(line))
        self.other_lines = sorted({near for i in errors for near in self._around(i)})

    def _around(self, i: int) -> range:
        return range(max(i - _CONTEXT_LINES, 0), min(i + _CONTEXT_LINES + 1, len(self._lines)))

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        # A banner or a script's source may come first, and a log after it.
        step = len(lines) // _MAX_SAMPLED_LINES + 1
        return cls(lines) if _is_document(lines[::step]) else None

    def digest(self, request: DigestRequest, budget: ByteBudget) -> Digest:
        headings = _headings_of([_LINE_NUMBER.sub("", line, count=1) for line in self._lines])
        passages = self._passages(request, headings, budget.hard // 2)
        left = budget.hard - size_of_lines(passages)
        start = self._start(left * 3 // 4)
        start = self._start(left - size_of_lines(self._outline(headings, len(start), left // 4)))
        outline = self._outline(headings, len(start), left - size_of_lines(start))
        lines = first_that_fit([*start, *passages, *outline], budget.hard)
        return Digest(lines, next_range=f"{len(start) + 1}-" if len(start) < len(self._lines) else "")

    def _start(self, max_bytes: int) -> list[str]:
        return first_that_fit((numbered(i + 1, line) for i, line in enumerate(self._lines)), max_bytes)

    def _passages(self, request: DigestRequest, headings: dict[int, int], max_bytes: int) -> list[str]:
        """Returns the passages that match the intent, each under the headings that it belongs to."""
        shown: dict[int, str] = {}
        for found in most_relevant(self._lines, request.intent)[:_MAX_PASSAGES]:
            indexes = [*self._around(found)]
            depth = 999
            for i in reversed([i for i in headings if i <= found]):
                if headings[i] < depth:
                    indexes = [i, *indexes]
                    depth = headings[i]
            longer = shown | {i + 1: fit_line(self._lines[i], request.intent, 400) for i in indexes}
            if size_of_lines(quote_lines(longer)) + 25 <= max_bytes:
                shown = longer
        return ["--- for the intent", *quote_lines(shown)] if shown else []

    def _outline(self, headings: dict[int, int], start: int, max_bytes: int) -> list[str]:
        """Returns the headings from `start` on. The deepest go first, so each that stays has its parent."""
        total = len(self._lines)
        if start >= total:
            return []
        rest = {i: depth for i, depth in headings.items() if i >= start}
        title = f"--- lines {start + 1}-{total} are not shown"
        if rest:
            title += "; their outline:"
        lines: list[str] = []
        for deepest, width in product(sorted(set(rest.values()), reverse=True), (90, 45)):
            kept = [i for i, depth in rest.items() if depth <= deepest]
            lines = [numbered(i + 1, shorten(self._lines[i].rstrip(), width)) for i in kept[:max_bytes]]
            if size_of_lines([title, *lines]) <= max_bytes:
                return [title, *lines]
        if not lines:
            return [title]
        step = size_of_lines(lines) // max(max_bytes - 90, 1) + 1
        return first_that_fit([f"{title[:-1]}, one heading in {step}:", *lines[::step]], max_bytes)


def _headings_of(lines: list[str]) -> dict[int, int]:
    """Returns the depth of each definition in source, or of each title in prose, by its line's index."""
    definitions = {}
    titles = {}
    sentences = 0
    is_fenced = False
    for i, line in enumerate(text[:300] for text in lines):
        is_fenced ^= line.startswith("```")
        if is_fenced:
            continue
        if title := _MARKDOWN_TITLE.match(line):
            titles[i] = len(title[1])
        elif _UNDERLINE.match(line) and i and lines[i - 1][:1].strip():
            titles[i - 1] = "=-~^".index(line[0]) + 1
        elif _SENTENCE.match(line) and "(" not in line[:40]:
            sentences += 1
        elif _DEFINITION.match(line):
            definitions[i] = indent_of(line.expandtabs(4))
    # In source, `#` starts a comment, and in prose, a definition is only an example.
    return titles if (titles and sentences > len(definitions) // 2) or not definitions else definitions
