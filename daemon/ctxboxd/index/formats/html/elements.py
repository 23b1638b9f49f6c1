"""Tells a page's content from its navigation, controls and line numbers, and pairs tabs with their panels."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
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
# "Chrome" is what surrounds a page's content: navigation, banners and buttons.
_CHROME_TAGS = frozenset(("nav", "footer", "button"))
_CHROME_ROLES = frozenset(("navigation", "banner", "contentinfo", "search"))
_CHROME_CLASS = re.compile(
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


def has_tag(element: Element, *tags: str) -> bool:
    """Whether the element, or any inside it, has one of the tags."""
    return next(element.iter(*tags), None) is not None


@lru_cache(2048)
def _kind_of_class(value: str) -> Literal["chrome", "gutter", ""]:
    if any(map(_CHROME_CLASS.fullmatch, value.split())):
        return "chrome"
    return "gutter" if _GUTTER.search(value) else ""


def _is_numbers(element: Element) -> bool:
    return bool(_ONLY_NUMBERS.fullmatch(text_of(element)))


def is_left_out(element: Element, tag: str) -> bool:
    """Whether the element is hidden, chrome or line numbers, and so no part of the page's text."""
    if tag in _NEVER_SHOWN:
        return True
    is_chrome = tag in _CHROME_TAGS
    for name, value in element.items():
        if name == "class":
            kind = _kind_of_class(value[:300])
            # Some highlighters give the gutter's class to the code as well, and code may be only a number.
            if kind == "gutter" and _is_numbers(element) and not _is_numbered_code(element):
                return True
            is_chrome |= kind == "chrome" or (tag == "a" and value in ("src", "src rightside"))
        elif name == "href":
            is_chrome |= element.text in _ANCHOR_MARKS and value[:1] == "#" and not len(element)
        elif name == "style":
            if "user-select" in value and "none" in value and _is_numbers(element):
                return True
            is_chrome |= bool(_INVISIBLE.search(value))
        elif name == "data-nosnippet":
            if _is_numbers(element):
                return True
        elif name == "role":
            is_chrome |= value in _CHROME_ROLES
        elif name == "id":
            is_chrome |= value == "sidebar" and tag != "section"
        elif name == "hidden":
            is_chrome |= value != "until-found" and not has_tag(element, *HEADINGS)
        elif name == "aria-hidden":
            is_chrome |= value == "true"
    # A sidebar or a folded part that has code in it is content after all.
    return is_chrome and element.get("role") != "tabpanel" and not _holds_content(element)


def _is_numbered_code(element: Element) -> bool:
    return element.tag == "code" or (has_tag(element, "code") and element.tag != "td")


def _holds_content(element: Element) -> bool:
    return any(not _is_numbers(inner) for inner in element.iter("pre", "main"))


# The attribute in which a panel gets its tab's label. The parser lowers the case of a page's own attributes, so
# none can clash with it.
TAB_LABEL = "Label"
_TABS = etree.XPath("descendant::*[@role='tab' or @data-toggle='tab' or @data-bs-toggle='tab']")
_CONTROLS = ("input", "label", "script", "style", "template")


def _tab_strips(root: Element) -> Iterator[tuple[Element, list[Element]]]:
    """Yields each element that holds a row of tab labels, with those labels."""
    strips: dict[Element, list[Element]] = {}
    for label in (*_TABS(root), *(label for label in root.iter("label") if label.get("role") != "tab")):
        strip = label.getparent()
        if strip is not None and (strip.tag == "li" or strip.get("role") == "presentation"):
            strip = strip.getparent()
        if strip is not None:
            strips.setdefault(strip, []).append(label)
    yield from strips.items()


def _named_panels(labels: list[Element], by_id: dict[str, Element]) -> list[Element]:
    """Returns the panels that the labels point to by id."""
    targets = (label.get("aria-controls") or label.get("data-bs-target") or label.get("href", "") for label in labels)
    return [by_id[name] for name in dict.fromkeys(target.lstrip("#") for target in targets) if name in by_id]


def _panels_in_order(strip: Element, labels: list[Element]) -> list[Element]:
    """Returns the panels by their position: in the strip itself, after it, or in one box after it."""
    count = len(labels)
    if labels[0].tag == "label" and (own := [part for part in strip if part.tag not in _CONTROLS]):
        follows_radio = (before := labels[0].getprevious()) is not None and before.get("type") == "radio"
        return own if follows_radio else []
    for anchor in (strip, *islice(strip.iterancestors(), 2)):
        after = [part for part in islice(anchor.itersiblings(), count + 3) if part.tag not in _CONTROLS]
        inside = list(islice(after[0], count + 1)) if after else []
        for group in (after, inside):
            if len(marked := [part for part in group if part.get("role") == "tabpanel"]) >= count:
                return marked[:count]
        if after:
            is_tab_set = labels[0].tag != "label" or "tab" in strip.get("class", "")
            return (inside if len(inside) == count else after) if is_tab_set else []
    return []


def move_tab_labels(root: Element) -> None:
    """Moves each tab's label from its strip into the `TAB_LABEL` attribute of its own panel."""
    by_id: dict[str, Element] | None = None
    for strip, labels in _tab_strips(root):
        panels = []
        if labels[0].tag != "label":
            if by_id is None:
                by_id = {element.get("id", ""): element for element in root.iterfind(".//*[@id]")}
                by_id.pop("", None)
            panels = _named_panels(labels, by_id)
        panels = panels or _panels_in_order(strip, labels)
        if len(panels) != len(labels):
            continue
        for label, panel in zip(labels, panels, strict=True):
            # lxml refuses the control characters that its own parser lets through.
            panel.set(TAB_LABEL, "".join(filter(str.isprintable, " ".join(text_of(label).split()))))
            panel.set("role", "tabpanel")
            label.clear(keep_tail=True)
