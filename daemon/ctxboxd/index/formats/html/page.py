"""Parses a page within safe limits and converts it to Markdown, or says why it has no text."""

import re
from collections.abc import Sized

from lxml import etree

from ctxboxd.index.formats.base import Unreadable
from ctxboxd.index.formats.html.elements import Element, move_tab_labels
from ctxboxd.index.formats.html.writer import LinkChooser, MarkdownWriter

_MIN_PAGE_TEXT = 80
# The writer makes up to four calls for each level, and Python allows a thousand.
_MAX_DEPTH = 200
_MAX_ATTRIBUTES = 300
_PIECE_BYTES = 16_384
# A browser reads on after these, while libxml2 leaves the rest out of the body.
_EARLY_END = re.compile(r"(?i)</(?:body|html)\s*>")
_NESTING_TAG = re.compile(r"(?i)</?(?!(?:p|pre|h[1-6]|br|script|style|title|nav)[\s/>])([a-z][^\s<>/]*+)[^<>]*+>")
_LINE_BREAKING = frozenset("div li dt dd tr td th section article blockquote".split())
_APP_ROOT_ID = re.compile(r"root|app|__\w+")


class _LimitChecker:
    """A parser target that only checks the limits. Building a tree takes quadratic time in one tag's attributes."""

    def __init__(self) -> None:
        self.depth = 0
        self.is_over_limit = False

    def start(self, tag: str, attributes: Sized) -> None:
        self.depth += 1
        if self.depth > _MAX_DEPTH or len(attributes) > _MAX_ATTRIBUTES:
            self.is_over_limit = True

    def end(self, tag: str) -> None:
        self.depth -= 1

    def close(self) -> None:
        pass


def _parse(html: str) -> Element | None:
    """Returns the page's tree, or None if it is beyond the limits. Those bound all later work too."""
    data, checker = html.encode(), _LimitChecker()
    dry_run = etree.HTMLParser(encoding="utf-8", target=checker, huge_tree=True)  # type: ignore[call-overload]
    for start in range(0, len(data), _PIECE_BYTES):
        dry_run.feed(data[start : start + _PIECE_BYTES])
        if checker.is_over_limit:
            return None
    # A picture in a `data:` address can be larger than libxml2 allows by default.
    parser = etree.HTMLParser(
        encoding="utf-8", remove_comments=True, remove_pis=True, collect_ids=False, huge_tree=True
    )
    if data:
        dry_run.close()
    if checker.is_over_limit:
        return None
    root = etree.fromstring(data, parser)
    return etree.Element("html") if root is None else root


def _tree(html: str) -> Element:
    html = _EARLY_END.sub("", html)
    if (root := _parse(html)) is None:
        # Tags that are never closed make a page this deep, and its text can be read without them.
        root = _parse(_NESTING_TAG.sub(lambda tag: "<br>" if tag[1].lower() in _LINE_BREAKING else "", html))
    if root is None:
        raise Unreadable(
            f"HTML over {_MAX_DEPTH} levels deep, or with over {_MAX_ATTRIBUTES} attributes in a tag; save it as text"
        )
    return root


def _needs_scripts(root: Element, text: str) -> bool:
    """Whether the page is an empty shell that JavaScript would fill."""
    if len(text) >= _MIN_PAGE_TEXT or root.find(".//script") is None:
        return False
    has_app_root = any(_APP_ROOT_ID.fullmatch(div.get("id", "")) and not len(div) for div in root.iter("div"))
    return has_app_root or not text or bool(re.search(r"(?i)loading|javascript", text))


def convert(html: str, url: str | None) -> str:
    """Returns the page as Markdown. `url` is its address, or None for a file, whose links are then dropped."""
    root = _tree(html)
    move_tab_labels(root)
    writer = MarkdownWriter(LinkChooser(url, root))
    writer.children(root)
    text = writer.text()
    if _needs_scripts(root, text):
        raise Unreadable("a page that needs JavaScript to show its content")
    title = " ".join((root.findtext("head/title") or "")[:300].split())
    return f"# {title}\n\n{text}\n" if text and title and not writer.has_title else f"{text}\n"
