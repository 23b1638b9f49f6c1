"""Reads a block of code as a reader would copy it, and finds its language."""

import re
from itertools import chain, islice

from ctxboxd.index.formats.html.elements import BLOCKS, Element, classes, is_left_out, text_of

_LINE = re.compile(r"(?:^|\s)(?:(?:token-|code-|ec-|cm-)?line|fmt-newline|code-attribute)(?:\s|$)")
_AS_BLOCK = re.compile(r"display\s*:\s*(?:block|flex|grid|table-row)")
_SPACES = re.compile(r"[ \t\n]+")
_LANGUAGE = re.compile(r"(?:^|\s)(?:language-|highlight-(?:source-)?|sourceCode\s+|brush:\s*)([\w+#.-]+)")
_OWN_LANGUAGE = re.compile(r"(?:^|\s)(?:lang-([\w+#.-]+)|(rust)(?:\s|$))")
_NO_LANGUAGE = frozenset(("default", "none", "nohighlight", "undefined", "wrapper", "container"))
_WRAPPERS = frozenset(("div", "figure", "table", "tbody", "tr", "td"))


class _Copy:
    """Without a style sheet, an element is known to be a line by its tag, its class or its own style."""

    def __init__(self, keeps_spaces: bool) -> None:
        self.parts: list[str] = []
        self._keeps_spaces = keeps_spaces
        # A line's element has ended. A newline may follow it in the source, and is then the same break.
        self._owes_break = False

    def _is_at_start(self) -> bool:
        return not self.parts or self.parts[-1].endswith("\n")

    def _add(self, text: str) -> None:
        if self._owes_break and not text.startswith("\n"):
            self.parts.append("\n")
        self._owes_break = False
        self.parts.append(text)

    def _text(self, text: str) -> None:
        if not self._keeps_spaces:
            text = _SPACES.sub(" ", text)
            if self._owes_break or self._is_at_start() or self.parts[-1].endswith(" "):
                text = text.lstrip(" ")
        if text:
            self._add(text)

    def _end_line(self) -> None:
        if self._owes_break or not self._is_at_start():
            self._add("\n")

    def _line(self, element: Element, is_block: bool) -> None:
        if is_block or self._owes_break:
            self._end_line()
        before = len(self.parts)
        self.children(element)
        self._owes_break = len(self.parts) == before or not self._is_at_start()

    def _block(self, element: Element) -> None:
        self._end_line()
        if element.tag == "dd" and not self._keeps_spaces:
            self._add("    ")
        self.children(element)
        self._end_line()

    def children(self, parent: Element) -> None:
        if text := parent.text:
            self._text(text.removeprefix("\n") if parent.tag == "pre" else text)
        for element in parent:
            tag, names = str(element.tag), element.get("class", "")
            if (
                tag == "span"
                and len(names) < 4
                and names not in ("ln", "lnt")
                and element.keys() == ["class"]
            ):
                # Most of a page's elements are a highlighter's tokens, which need no closer look.
                self.children(element)
            elif tag == "br":
                self._add("\n")
            elif is_left_out(element, tag):
                pass
            elif names and element.get("href") == "#" and parent.tag == "pre" and self._is_at_start():
                # A styled link to nowhere, before the code of its line, is a button.
                pass
            elif names == "type-parameters":
                # Javadoc's style sheet keeps a signature's line breaks everywhere but here.
                self._text(text_of(element).replace("\n", ""))
            elif _LINE.search(names) or element.get("data-line") is not None:
                self._line(element, tag in BLOCKS or "fmt-newline" in names)
            elif tag in BLOCKS:
                self._block(element)
            elif _AS_BLOCK.search(element.get("style", "")):
                self._line(element, True)
            else:
                self.children(element)
            if text := element.tail:
                self._text(text)


def copied(element: Element, keeps_spaces: bool = True) -> str:
    copy = _Copy(keeps_spaces)
    copy.children(element)
    # A browser, too, copies a no-break space as a space.
    return "".join(copy.parts).replace("\xa0", " ").replace("\r", "").removesuffix("\n")


def is_gutter(cell: Element, beside: Element) -> bool:
    """Tells an unmarked column of line numbers from a column of data, by its counting the lines beside it."""
    if (code := next(beside.iter("pre"), None)) is None:
        return False
    numbers = copied(cell).split()
    if not numbers or not all(number.isdecimal() and len(number) < 9 for number in numbers):
        return False
    counts_up = int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1
    return counts_up and (
        len(numbers) > 1 or (cell.find(".//pre") is not None and "\n" not in text_of(code).strip())
    )


def language_of(block: Element) -> str:
    own = [*islice(block.iterchildren("code"), 1), block]
    for element in chain(own, islice(block.iterancestors(), 7)):
        if element not in own and element.tag not in _WRAPPERS:
            break
        names = " ".join(classes(element))
        match = _LANGUAGE.search(names) or (_OWN_LANGUAGE.search(names) if element in own else None)
        given = element.get("data-language") or element.get("data-lang")
        if language := given or (match[match.lastindex or 0] if match else ""):
            return "" if language in _NO_LANGUAGE else language
    return ""
