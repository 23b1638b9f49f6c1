"""Parses a page, and gives it a title or says why it has no text."""

import re
from collections.abc import Sized

from lxml import etree

from ctxboxd.index.formats.base import Unreadable
from ctxboxd.index.formats.html.elements import Element
from ctxboxd.index.formats.html.links import Links
from ctxboxd.index.formats.html.tabs import move_labels
from ctxboxd.index.formats.html.writer import Writer

_LEAST_PAGE_TEXT = 80
# The writer makes up to four calls for each level, and Python allows a thousand.
_DEEPEST = 200
_MOST_ATTRIBUTES = 300
_PIECE = 16_384
# A browser reads on after these, while libxml2 leaves the rest out of the body.
_EARLY_END = re.compile(r"(?i)</(?:body|html)\s*>")
_NESTING_TAG = re.compile(
    r"(?i)</?(?!(?:p|pre|h[1-6]|br|script|style|title|nav)[\s/>])([a-z][^\s<>/]*+)[^<>]*+>"
)
_APART = frozenset("div li dt dd tr td th section article blockquote".split())
_MOUNT = re.compile(r"root|app|__\w+")


class _Shape:
    """Watches a parse that builds nothing, since building takes quadratic time over one tag's attributes."""

    def __init__(self) -> None:
        self.depth = 0
        self.is_too_much = False

    def start(self, tag: str, attributes: Sized) -> None:
        self.depth += 1
        if self.depth > _DEEPEST or len(attributes) > _MOST_ATTRIBUTES:
            self.is_too_much = True

    def end(self, tag: str) -> None:
        self.depth -= 1

    def close(self) -> None:
        pass


def _parse(html: str) -> Element | None:
    """Gives None for a page that is beyond the limits, which bound all later work too."""
    data, shape = html.encode(), _Shape()
    watcher = etree.HTMLParser(encoding="utf-8", target=shape, huge_tree=True)  # type: ignore[call-overload]
    for start in range(0, len(data), _PIECE):
        watcher.feed(data[start : start + _PIECE])
        if shape.is_too_much:
            return None
    # A picture in a `data:` address can be larger than libxml2 allows by default.
    parser = etree.HTMLParser(
        encoding="utf-8", remove_comments=True, remove_pis=True, collect_ids=False, huge_tree=True
    )
    if data:
        watcher.close()
    if shape.is_too_much:
        return None
    root = etree.fromstring(data, parser)
    return etree.Element("html") if root is None else root


def _tree(html: str) -> Element:
    html = _EARLY_END.sub("", html)
    if (root := _parse(html)) is None:
        # Tags that are never closed pile up in this way, and the text can be read without them.
        root = _parse(_NESTING_TAG.sub(lambda tag: "<br>" * (tag[1].lower() in _APART), html))
    if root is None:
        raise Unreadable(
            f"HTML over {_DEEPEST} levels deep, or with over {_MOST_ATTRIBUTES} attributes in a tag; save it as text"
        )
    return root


def _needs_scripts(root: Element, text: str) -> bool:
    if len(text) >= _LEAST_PAGE_TEXT or root.find(".//script") is None:
        return False
    has_mount = any(_MOUNT.fullmatch(div.get("id", "")) and not len(div) for div in root.iter("div"))
    return has_mount or not text or bool(re.search(r"(?i)loading|javascript", text))


def convert(html: str, url: str | None) -> str:
    root = _tree(html)
    move_labels(root)
    writer = Writer(Links(url, root))
    writer.children(root)
    text = writer.text()
    if _needs_scripts(root, text):
        raise Unreadable("a page that needs JavaScript to show its content")
    title = " ".join((root.findtext("head/title") or "")[:300].split())
    return f"# {title}\n\n{text}\n" if text and title and not writer.has_title else f"{text}\n"
