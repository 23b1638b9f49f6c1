"""Digests text that a reader asked for: its start, its ending, an outline, and what is rare among its repeats."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, compress
from typing import Self

from ctxboxd.digest.budget import ByteBudget, Packer, first_that_fit
from ctxboxd.digest.quoting import fit_line, gap, numbered, without_opaque
from ctxboxd.digest.request import Digest, DigestRequest, Shape
from ctxboxd.digest.severity import ERROR, severity_of
from ctxboxd.digest.shapes.text_kind import TextKind, headings_of, is_logged, is_sentence, kind_of, unquoted
from ctxboxd.digest.templates import Templates, has_words
from ctxboxd.digest.terms import most_relevant
from ctxboxd.support.text import indent_of, shorten, size_of

# These error messages never stand at the margin of source or prose.
_ERROR_LINE = re.compile(
    r"(?:\S+: )?(?:ERROR|FATAL|FAIL(?:ED)?|[Ee]rror:|fatal:|panic:|\*\*\*) |Traceback \(most|\w+Error: "
)
_MAX_PASSAGES, _CONTEXT_LINES, _ENDING_LINES = 8, 3, 30
_WIDTHS = (400, 200, 100, 45)
# This many lines of a kind are content, and the others are repeats.
_FIRST_OF_A_KIND = 3
# Longer text is shown from its start, with no search for what is rare in it.
_MAX_COMPARED_LINES = 50_000
_GAP_BYTES, _TITLES_BYTES = 16, 200


class Text(Shape):
    """Source, prose, or any other text that isn't a log."""

    is_read_verbatim = True

    def __init__(self, lines: list[str], kind: TextKind) -> None:
        self.kind = kind
        self._lines = lines
        errors = (i for i, line in enumerate(unquoted(lines)) if _ERROR_LINE.match(line))
        self.other_lines = sorted({near for i in errors for near in self._around(i)})
        self._paragraphs = list(accumulate(not line.strip() for line in lines))

    def _around(self, i: int) -> range:
        return range(max(i - _CONTEXT_LINES, 0), min(i + _CONTEXT_LINES + 1, len(self._lines)))

    @classmethod
    def may_match(cls, opening: list[str]) -> bool:
        # A log may come first, and a report after it.
        return True

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        kind = kind_of(lines)
        return None if kind == "log" or (kind == "other" and len(lines) > _MAX_COMPARED_LINES) else cls(lines, kind)

    def _repeats(self) -> list[int]:
        """Returns, for each line, how many like it came before. A line goes with the rarest one near it."""
        if self.kind == "source" or len(self._lines) > _MAX_COMPARED_LINES:
            return [0] * len(self._lines)
        templates = Templates([(line[:300], 1) for line in self._lines])
        seen = Counter[object]()
        own = []
        for line in self._lines:
            template = templates.of(line[:300])
            kind = indent_of(line), line if is_sentence(line) and not has_words(template) else template
            own.append(max(seen[kind] - _FIRST_OF_A_KIND + 1, 0))
            seen[kind] += 1
        # A blank line belongs to the paragraph below it.
        return [
            min((own[j] for j in self._around(i) if self._paragraphs[j] == at and self._lines[j].strip()), default=0)
            for i, at in enumerate(self._paragraphs)
        ]

    def _outline(self, headings: dict[int, int], repeats: list[int], has_gaps: bool) -> list[list[int]]:
        """Returns groups of lines, from those that say most about the whole to those that say least."""
        levels = [[i for i in headings if headings[i] == depth] for depth in sorted(set(headings.values()))]
        if self.kind == "source" or len(repeats) > _MAX_COMPARED_LINES:
            return levels
        total = len(repeats)
        after_repeats = [i for i in range(8, total) if not repeats[i] and all(repeats[i - 8 : i])]
        rare = [j for i in after_repeats for j in range(i, min(i + 8, total)) if not repeats[j]]
        content = [i for i in range(total) if not repeats[i]]
        sentences = {i for i, line in enumerate(self._lines) if is_sentence(line)}
        errors = [i for i in content if i not in sentences and severity_of(self._lines[i][:300]) > ERROR]
        sections = list(accumulate(i in headings for i in range(total)))
        first_sentences = {sections[i]: i for i in sorted(sentences - headings.keys(), reverse=True)}
        levels.insert(0 if has_gaps else len(levels), rare)
        return [*levels, errors[-_ENDING_LINES:], sorted(first_sentences.values()), content]

    def _passages(self, request: DigestRequest, headings: dict[int, int]) -> Iterable[int]:
        """Yields the lines around those that match the intent, and the headings that they stand under."""
        for found in most_relevant(self._lines, request.intent)[:_MAX_PASSAGES]:
            yield from [found, *self._around(found)]
            depth = 999
            for i in reversed([i for i in headings if i <= found]):
                if headings[i] < depth:
                    depth = headings[i]
                    yield i

    def digest(self, request: DigestRequest, budget: ByteBudget) -> Digest:
        lines, intent, is_source = self._lines, request.intent, self.kind == "source"
        total, size = len(lines), budget.hard - min(_TITLES_BYTES, budget.hard // 4)
        headings, repeats = headings_of(lines, self.kind), self._repeats()
        # Text that is mostly repeats is shown with gaps, and any other is unbroken from its start.
        has_gaps = sum(map(len, compress(lines, repeats))) * 2 > sum(map(len, lines))
        order = [i for i in range(total) if not (has_gaps and repeats[i] and is_logged(lines[i]))]
        order.sort(key=lambda i: has_gaps and repeats[i])
        shown: dict[int, str] = {}
        packer = Packer(0)

        def text_of(i: int, width: int) -> str:
            line = lines[i] if is_source else without_opaque(lines[i])
            return numbered(i + 1, fit_line(line, intent, width) if intent.search(line) else shorten(line, width))

        def add(indexes: Iterable[int], width: int, limit: int) -> None:
            """Shows these lines, or more of each, until the total would pass `limit`."""
            packer.limit = limit
            for i in indexes:
                text = max(text_of(i, width), shown.get(i, ""), key=len)
                new_gaps = (i - 1 not in shown) - (i + 1 in shown) if has_gaps else 0
                if not packer.take(size_of(text) + (-size_of(shown[i]) if i in shown else 1 + new_gaps * _GAP_BYTES)):
                    break
                shown[i] = text

        add(self._passages(request, headings), 400, size // 2)
        add(
            range(total)[: -_ENDING_LINES - 1 : -1], max(size // 20, 60), packer.used + size // (30 if is_source else 5)
        )
        add(order, size // 2, packer.used + int((size - packer.used) * (0.75 if is_source else 0.35)))
        levels = (
            [i for i in level if i not in shown and lines[i].strip()]
            for level in self._outline(headings, repeats, has_gaps)
        )
        for rank, level in enumerate(filter(None, levels)):
            # Each line's number and the gap before it take some of its share.
            needs = {width: sum(min(len(lines[i]), width) + 8 + has_gaps * 8 for i in level) for width in _WIDTHS}
            width = next((width for width in _WIDTHS if needs[width] <= size - packer.used), 0)
            if rank and not width:
                break
            add(level[:: 1 if width else needs[100] // max(size - packer.used, 1) + 1], width or 100, size)
        add(order, size // 2, size)
        unshown = next((i for i in range(total) if shown.get(i) != text_of(i, size // 2)), total)
        rendered = first_that_fit(self._render(shown, total if has_gaps else unshown), budget.hard)
        return Digest(rendered, next_range=f"{unshown + 1}-" if unshown < total else "")

    def _render(self, shown: dict[int, str], outline_start: int) -> list[str]:
        """Returns the shown lines in order. Gaps are marked up to `outline_start`, and a title stands there."""
        lines = []
        previous = -1
        for i in sorted(shown):
            if previous < outline_start <= i:
                lines.append(f"--- lines {outline_start + 1}-{len(self._lines)} in outline, with the ending:")
            elif previous + 1 < i < outline_start:
                lines.append(self._gap_line(range(previous + 1, i)))
            lines.append(shown[i])
            previous = i
        return lines

    def _gap_line(self, hidden: range) -> str:
        """Counts the lines that are left out, and all the entries of their section if they are in a long one."""
        entries = {(self._paragraphs[i], indent_of(self._lines[i])) for i in hidden if self._lines[i].strip()}
        if len(entries) > 1 or len(hidden) < 20:
            return gap(len(hidden))
        count = sum((at, indent_of(line)) in entries for at, line in zip(self._paragraphs, self._lines, strict=True))
        return f"{gap(len(hidden))}; this section has {count:,}"
