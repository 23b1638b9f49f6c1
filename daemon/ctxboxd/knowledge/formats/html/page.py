"""Parses a page, and gives it a title or says why it has no text."""

import re

from lxml import etree

from ctxboxd.knowledge.formats.base import Unreadable
from ctxboxd.knowledge.formats.html.elements import Element
from ctxboxd.knowledge.formats.html.links import Links
from ctxboxd.knowledge.formats.html.tabs import move_labels
from ctxboxd.knowledge.formats.html.writer import Writer

_LEAST_PAGE_TEXT = 80
# A browser reads on after these, while libxml2 leaves the rest out of the body.
_EARLY_END = re.compile(r"(?i)</(?:body|html)\s*>")
_NESTING_TAG = re.compile(
    r"(?i)</?(?!(?:p|pre|h[1-6]|br|script|style|title|nav)[\s/>])([a-z][^\s<>/]*+)[^<>]*+>"
)
_APART = frozenset("div li dt dd tr td th section article blockquote".split())
_MOUNT = re.compile(r"root|app|__\w+")


def _parse(html: str) -> Element | None:
    """Gives None for a page that libxml2 gives up on. Its limit of 256 levels bounds all later work too."""
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, collect_ids=False)
    root = etree.fromstring(html.encode(), parser)
    if parser.error_log.filter_from_fatals():
        return None
    return etree.Element("html") if root is None else root


def _tree(html: str) -> Element:
    html = _EARLY_END.sub("", html)
    if (root := _parse(html)) is None:
        # Tags that are never closed pile up in this way, and the text can be read without them.
        root = _parse(_NESTING_TAG.sub(lambda tag: "<br>" * (tag[1].lower() in _APART), html))
    if root is None:
        raise Unreadable("HTML that is nested over 256 deep, or has 10 MB in one element; save it as text")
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
