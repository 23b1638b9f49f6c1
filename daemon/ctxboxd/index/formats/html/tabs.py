"""Moves each tab's label from its strip to its own panel."""

from collections.abc import Iterator
from itertools import islice

from lxml import etree

from ctxboxd.index.formats.html.elements import Element, text_of

# A panel has its label in this attribute. The parser lowers the case of a page's own, so none can clash.
LABEL = "Label"
_TABS = etree.XPath("descendant::*[@role='tab' or @data-toggle='tab' or @data-bs-toggle='tab']")
_CONTROLS = ("input", "label", "script", "style", "template")


def _strips(root: Element) -> Iterator[tuple[Element, list[Element]]]:
    strips: dict[Element, list[Element]] = {}
    for label in (*_TABS(root), *(label for label in root.iter("label") if label.get("role") != "tab")):
        strip = label.getparent()
        if strip is not None and (strip.tag == "li" or strip.get("role") == "presentation"):
            strip = strip.getparent()
        if strip is not None:
            strips.setdefault(strip, []).append(label)
    yield from strips.items()


def _named_panels(labels: list[Element], by_id: dict[str, Element]) -> list[Element]:
    targets = (
        label.get("aria-controls") or label.get("data-bs-target") or label.get("href", "") for label in labels
    )
    return [by_id[name] for name in dict.fromkeys(target.lstrip("#") for target in targets) if name in by_id]


def _panels_in_order(strip: Element, labels: list[Element]) -> list[Element]:
    """Panels follow their labels, in the strip itself, after it, or in one box after it."""
    count = len(labels)
    if labels[0].tag == "label" and (own := [part for part in strip if part.tag not in _CONTROLS]):
        follows_radio = (before := labels[0].getprevious()) is not None and before.get("type") == "radio"
        return own if follows_radio else []
    for place in (strip, *islice(strip.iterancestors(), 2)):
        after = [part for part in islice(place.itersiblings(), count + 3) if part.tag not in _CONTROLS]
        inside = list(islice(after[0], count + 1)) if after else []
        for group in (after, inside):
            if len(marked := [part for part in group if part.get("role") == "tabpanel"]) >= count:
                return marked[:count]
        if after:
            is_tab_set = labels[0].tag != "label" or "tab" in strip.get("class", "")
            return (inside if len(inside) == count else after) if is_tab_set else []
    return []


def move_labels(root: Element) -> None:
    by_id: dict[str, Element] | None = None
    for strip, labels in _strips(root):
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
            panel.set(LABEL, "".join(filter(str.isprintable, " ".join(text_of(label).split()))))
            panel.set("role", "tabpanel")
            label.clear(keep_tail=True)
