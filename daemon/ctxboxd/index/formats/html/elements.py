"""Tells a page's content from what surrounds it: navigation, controls and line numbers."""

import re
from functools import lru_cache
from typing import Literal, TypeAlias

from lxml import etree

Element: TypeAlias = etree._Element

HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
BLOCKS = frozenset(
    """address article aside blockquote body caption center dd details dialog div dl dt fieldset figcaption figure
    footer form header hgroup hr legend li main menu nav ol p pre section summary table tbody tfoot thead tr
    ul""".split()
).union(HEADINGS)
_NEVER_SHOWN = frozenset(
    "script style template noscript svg select title iframe annotation annotation-xml rp datalist".split()
)
_AROUND_TAGS = frozenset(("nav", "footer", "button"))
_AROUND_ROLES = frozenset(("navigation", "banner", "contentinfo", "search"))
_AROUND = re.compile(
    r"""sidebar|sphinxsidebar|navbar|breadcrumbs|mobile-nav|footer|(?:top|sub|bottom)Nav|md-skip|skip-?(?:link|to).*
    |headerlink|hash-link|doc-anchor|viewcode-(?:link|back)|srclink|hideme|test-arrow|notable-traits
    |copy-?(?:btn|button).*|theme-doc-toc-mobile""",
    re.VERBOSE | re.IGNORECASE,
)
_GUTTER = re.compile(r"(?i)line-?_?(?:no|num)|gutter|\blnt?\b|hljs-ln-n|blob-num")
_INVISIBLE = re.compile(r"(?i)display\s*:\s*none|visibility\s*:\s*hidden")
_ONLY_NUMBERS = re.compile(r"[\d\s.:|]*")
_ANCHOR_MARKS = frozenset(("¶", "§", "#", "🔗", "ⓘ", "\u200b"))


def classes(element: Element) -> list[str]:
    return element.get("class", "").split()


def text_of(element: Element) -> str:
    return etree.tostring(element, method="text", encoding="unicode", with_tail=False)


def holds(element: Element, *tags: str) -> bool:
    return next(element.iter(*tags), None) is not None


@lru_cache(2048)
def _class_says(value: str) -> Literal["around", "gutter", ""]:
    if any(map(_AROUND.fullmatch, value.split())):
        return "around"
    return "gutter" if _GUTTER.search(value) else ""


def _is_numbers(element: Element) -> bool:
    return bool(_ONLY_NUMBERS.fullmatch(text_of(element)))


def is_left_out(element: Element, tag: str) -> bool:
    if tag in _NEVER_SHOWN:
        return True
    is_around = tag in _AROUND_TAGS
    for name, value in element.items():
        if name == "class":
            says = _class_says(value[:300])
            # Some highlighters give the gutter's class to the code as well, and code may be only a number.
            if says == "gutter" and _is_numbers(element) and not _is_numbered_code(element):
                return True
            is_around |= says == "around" or (tag == "a" and value in ("src", "src rightside"))
        elif name == "href":
            is_around |= element.text in _ANCHOR_MARKS and value[:1] == "#" and not len(element)
        elif name == "style":
            if "user-select" in value and "none" in value and _is_numbers(element):
                return True
            is_around |= bool(_INVISIBLE.search(value))
        elif name == "data-nosnippet":
            if _is_numbers(element):
                return True
        elif name == "role":
            is_around |= value in _AROUND_ROLES
        elif name == "id":
            is_around |= value == "sidebar" and tag != "section"
        elif name == "hidden":
            is_around |= value != "until-found" and not holds(element, *HEADINGS)
        elif name == "aria-hidden":
            is_around |= value == "true"
    # A sidebar or a folded part that has code in it is content after all.
    return is_around and element.get("role") != "tabpanel" and not _holds_content(element)


def _is_numbered_code(element: Element) -> bool:
    return element.tag == "code" or (holds(element, "code") and element.tag != "td")


def _holds_content(element: Element) -> bool:
    return any(not _is_numbers(inner) for inner in element.iter("pre", "main"))
