"""Reads a block of code or an API signature as a reader would copy it, and finds its language."""

import re
from itertools import chain, islice
from typing import NamedTuple

from ctxboxd.index.formats.html.elements import BLOCKS, Element, classes, is_left_out, text_of

_LINE = re.compile(r"(?:^|\s)(?:(?:token-|code-|ec-|cm-)?line|fmt-newline|code-attribute)(?:\s|$)")
_AS_BLOCK = re.compile(r"display\s*:\s*(?:block|flex|grid|table-row)")
_SPACES = re.compile(r"[ \t\n]+")
_LANGUAGE = re.compile(r"(?:^|\s)(?:language-|highlight-(?:source-)?|sourceCode\s+|brush:\s*)([\w+#.-]+)")
_OWN_LANGUAGE = re.compile(r"(?:^|\s)(?:lang-([\w+#.-]+)|(rust)(?:\s|$))")
_NO_LANGUAGE = frozenset(("default", "none", "nohighlight", "undefined", "wrapper", "container"))
_WRAPPERS = frozenset(("div", "figure", "table", "tbody", "tr", "td"))


class _CodeCopier:
    """Collects the text of a block of code.

    There is no style sheet, so an element is known to be a line by its tag, its class or its `style` attribute.
    """

    def __init__(self, keeps_spaces: bool) -> None:
        self.parts: list[str] = []
        self._keeps_spaces = keeps_spaces
        # Whether a line's element has just ended. A newline that follows it in the source is then the same break.
        self._pending_break = False

    def _is_at_start(self) -> bool:
        return not self.parts or self.parts[-1].endswith("\n")

    def _add(self, text: str) -> None:
        if self._pending_break and not text.startswith("\n"):
            self.parts.append("\n")
        self._pending_break = False
        self.parts.append(text)

    def _text(self, text: str) -> None:
        if not self._keeps_spaces:
            text = _SPACES.sub(" ", text)
            if self._pending_break or self._is_at_start() or self.parts[-1].endswith(" "):
                text = text.lstrip(" ")
        if text:
            self._add(text)

    def _end_line(self) -> None:
        if self._pending_break or not self._is_at_start():
            self._add("\n")

    def _line(self, element: Element, is_block: bool) -> None:
        if is_block or self._pending_break:
            self._end_line()
        before = len(self.parts)
        self.children(element)
        self._pending_break = len(self.parts) == before or not self._is_at_start()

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
            is_token = tag == "span" and len(names) < 4 and names not in ("ln", "lnt")
            if is_token and element.keys() == ["class"]:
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
    """Returns the element's text as a browser would copy it."""
    copier = _CodeCopier(keeps_spaces)
    copier.children(element)
    # A browser, too, copies a no-break space as a space.
    return "".join(copier.parts).replace("\xa0", " ").replace("\r", "").removesuffix("\n")


def is_gutter(cell: Element, beside: Element) -> bool:
    """Whether a cell is an unmarked column of line numbers, and not data: it counts the lines of the code beside it."""
    if (code := next(beside.iter("pre"), None)) is None:
        return False
    numbers = copied(cell).split()
    if not numbers or not all(number.isdecimal() and len(number) < 9 for number in numbers):
        return False
    counts_up = int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1
    return counts_up and (len(numbers) > 1 or (cell.find(".//pre") is not None and "\n" not in text_of(code).strip()))


def language_of(block: Element) -> str:
    """Returns the language that a block or its wrappers declare, or ""."""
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


_JAVADOC_CLASSES = frozenset(("member-signature", "type-signature", "memberSignature", "methodSignature"))
_RUST_MEMBER = re.compile(r"\b(?:fn|type|const(?! +(?:fn|unsafe|async|extern)\b)) +(?:r#)?(\w+)")
_SPHINX_NAME = frozenset(("sig-name", "descname"))
_SPHINX_PREFIX = frozenset(("sig-prename", "descclassname"))
_SPHINX_LANGUAGES = {"py": "python", "c": "c", "cpp": "cpp", "js": "javascript"}


class Signature(NamedTuple):
    """The signature of one member in an API reference."""

    code: str
    language: str
    # The member's name. It is empty where the page already has a heading for the member.
    name: str = ""


def _signature_text(element: Element, keeps_spaces: bool) -> str:
    # Javadoc puts zero-width spaces where a line may wrap.
    return copied(element, keeps_spaces).replace("\u200b", "").strip()


def _sphinx(term: Element, names: list[str]) -> Signature | None:
    prefix = ""
    name = ""
    for part in term:
        if not _SPHINX_NAME.isdisjoint(classes(part)):
            name = _signature_text(part, False)
            break
        if not _SPHINX_PREFIX.isdisjoint(classes(part)):
            prefix += _signature_text(part, False)
    if not name and "sig" not in names:
        return None
    code, anchor = _signature_text(term, False), term.get("id", "")
    # The anchor has the member's module and class, which the signature often leaves out.
    is_qualified = name and anchor.endswith(f".{name}")
    name = anchor.removeprefix("c.") if is_qualified else (prefix + name or code)
    language = next((_SPHINX_LANGUAGES[each] for each in names if each in _SPHINX_LANGUAGES), "")
    return Signature(code, language, name)


def _rust(header: Element) -> Signature:
    code = "\n".join(map(str.rstrip, _signature_text(header, True).split("\n")))
    start = re.sub(r"(?m)^#\[.*\n", "", code).partition("\n")[0]
    member = None if re.match(r"(?:unsafe )?impl\b", start) else _RUST_MEMBER.search(start)
    return Signature(code, "rust", member[1] if member else start.removesuffix(" where"))


def signature_of(element: Element, tag: str) -> Signature | None:
    """Returns the element as a signature of Sphinx, rustdoc or Javadoc, if it is one."""
    names = classes(element)
    if tag == "dt":
        return _sphinx(element, names)
    if "code-header" in names and tag in ("h3", "h4"):
        return _rust(element)
    return None if _JAVADOC_CLASSES.isdisjoint(names) else Signature(_signature_text(element, True), "java")
