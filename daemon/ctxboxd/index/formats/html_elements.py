"""Recognises the parts of a web page, for `html` to write.

In order: what is no content, tabs and their panels, blocks of code, API signatures, and the links worth keeping.
"""

import re
from functools import lru_cache
from itertools import chain, islice, takewhile
from typing import Literal, NamedTuple, TypeAlias
from urllib.parse import urljoin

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


def is_invisible(element: Element) -> bool:
    return element.get("hidden") is not None or bool(_INVISIBLE.search(element.get("style", "")))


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
    return is_chrome and element.get("role") != "tabpanel" and all(map(_is_numbers, element.iter("pre", "main")))


def _is_numbered_code(element: Element) -> bool:
    return element.tag == "code" or (has_tag(element, "code") and element.tag != "td")


# The attribute in which a panel gets its tab's label. The parser lowers the case of a page's own attributes, so
# none can clash with it.
TAB_LABEL = "Label"
_TABS = etree.XPath("descendant::*[@role='tab' or @data-toggle='tab' or @data-bs-toggle='tab']")
_CONTROLS = ("input", "label", "script", "style", "template")


def _tab_strips(root: Element) -> dict[Element, list[Element]]:
    """Returns each element that holds a row of tab labels, with those labels."""
    strips: dict[Element, list[Element]] = {}
    for label in (*_TABS(root), *(label for label in root.iter("label") if label.get("role") != "tab")):
        strip = label.getparent()
        if strip is not None and (strip.tag == "li" or strip.get("role") == "presentation"):
            strip = strip.getparent()
        if strip is not None:
            strips.setdefault(strip, []).append(label)
    return strips


def _named_panels(labels: list[Element], by_id: dict[str, Element]) -> list[Element]:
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
    for strip, labels in _tab_strips(root).items():
        panels = []
        if labels[0].tag != "label":
            if by_id is None:
                by_id = {element.get("id", ""): element for element in root.iterfind(".//*[@id]")}
                by_id.pop("", None)
            panels = _named_panels(labels, by_id)
        panels = panels or _panels_in_order(strip, labels)
        if len(panels) != len(labels):
            continue
        before = takewhile(lambda sibling: sibling.tag == "input", strip.itersiblings(preceding=True))
        for radio in (*strip.iterchildren("input"), *before):
            radio.set("hidden", "")
        for label, panel in zip(labels, panels, strict=True):
            # lxml refuses the control characters that its own parser lets through.
            panel.set(TAB_LABEL, "".join(filter(str.isprintable, " ".join(text_of(label).split()))))
            panel.set("role", "tabpanel")
            label.clear(keep_tail=True)


_LINE = re.compile(r"(?:^|\s)(?:(?:token-|code-|ec-|cm-)?line|fmt-newline|code-attribute)(?:\s|$)")
_AS_BLOCK = re.compile(r"display\s*:\s*(?:block|flex|grid|table-row)")
_SPACES = re.compile(r"[ \t\n]+")
_LANGUAGE = re.compile(r"(?:^|\s)(?:language-|highlight-(?:source-)?|sourceCode\s+|brush:\s*)([\w+#.-]+)")
_OWN_LANGUAGE = re.compile(r"(?:^|\s)(?:lang-([\w+#.-]+)|(rust)(?:\s|$))")
_NO_LANGUAGE = frozenset(("default", "none", "nohighlight", "undefined", "wrapper", "container"))
_WRAPPERS = frozenset(("div", "figure", "table", "tbody", "tr", "td"))


class _CodeCopier:
    """Collects a block of code. With no style sheet, a line is known by its tag, its class or its `style`."""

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
                pass  # A styled link to nowhere, before the code of its line, is a button.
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
    """Returns the element's text as a browser would copy it, which makes a no-break space a plain one."""
    copier = _CodeCopier(keeps_spaces)
    copier.children(element)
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
    """One member's signature in an API reference. `name` is empty if the page has a heading for it already."""

    code: str
    language: str
    name: str = ""


def _signature_text(element: Element, keeps_spaces: bool) -> str:
    # Javadoc puts zero-width spaces where a line may wrap.
    return copied(element, keeps_spaces).replace("\u200b", "").strip()


def _sphinx(term: Element, names: list[str]) -> Signature | None:
    prefix = name = ""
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


# The budget for links' addresses: this many characters, and one more for every so many of the page's text.
_FREE_CHARACTERS = 1000
_TEXT_PER_CHARACTER = 10
# Javadoc, rustdoc and Sphinx give such a title to a link that only names a type or a member.
_API_TITLE = re.compile(
    r"(?:class|interface|enum|annotation|record|type parameter)\b.{0,20} in |\(in |"
    r"(?:struct|enum|trait|primitive|type|fn|macro|mod|union|constant) [\w:]+$"
)


class LinkChooser:
    """Decides which links keep their addresses, within a budget that grows with the page's text."""

    def __init__(self, url: str | None, root: Element) -> None:
        base = root.find("head/base[@href]")
        self._page = url or ""
        self._base = self._page if base is None else _absolute(self._page, base.get("href", "")) or self._page
        self._seen = {"", self._page}
        self._spent = 0
        # The writer counts the page's text so far here.
        self.text_size = 0

    def address(self, link: Element, label: str) -> str:
        """Returns the address to show for a link, or "". A local file's links lead nowhere useful, and get none."""
        href = link.get("href", "").strip()
        budget = _FREE_CHARACTERS + self.text_size // _TEXT_PER_CHARACTER
        if not self._page or href[:1] in ("", "#") or self._spent + len(href) > budget:
            return ""
        if label[0] == label[-1] == "`" or _API_TITLE.match(link.get("title", "")):
            return ""
        address = _absolute(self._base, href)
        page = address.partition("#")[0]
        if page in self._seen or address == label or self._spent + len(address) > budget:
            return ""
        self._seen.add(page)
        self._spent += len(address)
        return address


def _absolute(base: str, href: str) -> str:
    try:
        address = urljoin(base, href).replace(" ", "%20")
    except ValueError:
        return ""
    return address if address.startswith(("http://", "https://", "mailto:")) and len(address) < 2000 else ""
