"""Rewrites the parts of a web page whose meaning isn't in their text, before `html` writes the page.

In order: formulas, raised text and fractions, the values of forms, icons in tables, and pictures and frames.
"""

import re

from lxml import etree

from ctxboxd.index.formats.formulas import from_mathml, grouped, script_marks
from ctxboxd.index.formats.html_elements import Element, classes, has_tag, is_invisible, is_left_out, text_of
from ctxboxd.index.formats.omissions import Kind, omitted

# lxml refuses these characters, though its own parser lets them through.
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def _replace(element: Element, text: str) -> None:
    element.clear(keep_tail=True)
    element.tag = "span"
    element.text = _NOT_XML.sub("", text)


def _surround(element: Element, opening: str, closing: str) -> None:
    element.text = opening + _NOT_XML.sub("", element.text or "")
    etree.SubElement(element, "span").text = closing


def _select(root: Element, path: str) -> list[Element]:
    return list(root.xpath(f"descendant::{path}"))


# Each of these holds one formula in several forms, for eyes and for screen readers.
_FORMULA_CLASS = re.compile(r"katex|mwe-math-element|MathJax(?:_CHTML|_SVG|_MathML|_Preview)?")
_MATH_WORD = re.compile(r"math(?:(?<=[<:]math)\b|/tex|-element)")
_FORMULA_PICTURE = re.compile(r"(?i)math|latex|\btex\b|equation|formula")


def _is_math(element: Element) -> bool:
    return str(element.tag).rpartition(":")[2] == "math"


def _tex(formula: Element) -> str:
    if formula.tag == "script":
        return formula.text or ""
    for annotation in formula.iter("annotation"):
        if "tex" in annotation.get("encoding", "").lower().replace("text", "") and annotation.text:
            return annotation.text
    if (math := next(filter(_is_math, formula.iter()), None)) is not None:
        return from_mathml(math) or math.get("alttext", "")
    labels = (part.get(name) for part in formula.iter() for name in ("data-latex", "alt", "aria-label"))
    return next(filter(None, labels), "")


def _has_source_after(rendered: Element) -> bool:
    """Whether this is MathJax 2's rendering of the script that follows it."""
    parent = rendered.getparent()
    is_wrapped = parent is not None and re.search("_Display|MJXc-display", parent.get("class", ""))
    script = (parent if parent is not None and is_wrapped else rendered).getnext()
    return script is not None and script.get("type", "").startswith("math/tex")


def _write_formulas(root: Element) -> None:
    candidates = """*[contains(name(), 'math') or self::mjx-container or starts-with(@type, 'math/')
        or contains(@class, 'katex') or contains(@class, 'mwe-math') or contains(@class, 'MathJax')]"""
    for element in _select(root, candidates):
        names = classes(element)
        is_rendered = element.tag == "mjx-container" or any(map(_FORMULA_CLASS.fullmatch, names))
        if not (is_rendered or element.tag == "script" or _is_math(element)):
            continue
        if element.tag == "script" and "mml" in element.get("type", ""):
            continue
        if "MathJax_Preview" in names or (is_rendered and _has_source_after(element)):
            _replace(element, "")
        elif tex := " ".join(_tex(element).split()):
            _replace(element, "${}$".format(re.sub(r"^\{\\(?:display|text)style (.*)\}$", r"\1", tex)))
        elif is_rendered:
            _replace(element, omitted("formula"))


_SCRIPT_STYLE = re.compile(r"vertical-align\s*:\s*(su[pb])")
_SCRIPT_CLASS = re.compile(r"(?:^|\s)(su[pb])(?:(?:er)?script)(?:\s|$)|^(sup)(?:er)?$")
_FRACTION_CLASS = re.compile(r"(?i)(?:\b|_)[sdt]?frac(?:tion)?(?:\b|_)")
_DENOMINATOR_CLASS = re.compile(r"(?i)(?:\b|_)den(?:om(?:inator)?)?(?:\b|_)")
_STYLE_WORDS = ("vertical-align", "frac", "Fraction", "border-", '"den', "denom", '"sup', '"subscript')
_SLASHES = ("/", "⁄", "∕")


def _character_before(element: Element) -> str:
    for _ in range(3):
        if (previous := element.getprevious()) is not None:
            return (previous.tail or text_of(previous))[-1:]
        if (parent := element.getparent()) is None or parent.text:
            return "" if parent is None else (parent.text or "")[-1:]
        if parent.tag in ("p", "li", "td", "div"):
            break
        element = parent
    return ""


def _write_fraction(upper: Element, lower: Element) -> None:
    # The space keeps 1 3/7 from becoming 13/7.
    space = " " if _character_before(upper).isalnum() else ""
    over, under = (grouped(" ".join(text_of(part).split())) for part in (upper, lower))
    _replace(upper, f"{space}{over}/{under}")
    _replace(lower, "")
    upper.tail = None


def _is_stacked_fraction(upper: Element, lower: Element, parent: Element) -> bool:
    """Whether a style sheet sets two elements over each other, to judge by their classes or their own styles."""
    if (upper.tail or "").strip() not in ("", *_SLASHES) or has_tag(parent, "p", "table", "li"):
        return False
    has_bar = "border-bottom" in upper.get("style", "") or "border-top" in lower.get("style", "")
    is_named = _FRACTION_CLASS.search(parent.get("class", "")) or _DENOMINATOR_CLASS.search(lower.get("class", ""))
    return bool(is_named) or (has_bar and bool(re.search(r"inline-(?:block|flex|grid)", parent.get("style", ""))))


def _write_styled_values(root: Element) -> None:
    """Writes the fractions that CSS makes, and gives text that it raises or lowers the usual tag."""
    for element in _select(root, "span[contains(@style, 'vertical-align') or contains(@class, 'su')]"):
        if found := _SCRIPT_STYLE.search(element.get("style", "")) or _SCRIPT_CLASS.search(element.get("class", "")):
            element.tag = found[found.lastindex or 0]
    stacks = """*[*[2] and not(*[5])]
        [contains(@class, 'rac') or contains(@style, 'inline-') or *[contains(@class, 'den')]]"""
    for parent in reversed(_select(root, stacks)):
        parts = [part for part in parent if text_of(part).strip() not in ("", "+", *_SLASHES)]
        if len(parts) >= 2 and _is_stacked_fraction(parts[-2], parts[-1], parent):
            for part in list(parts[-2].itersiblings()):
                if part is parts[-1]:
                    break
                _replace(part, "")
            _write_fraction(*parts[-2:])


def _write_scripts(root: Element) -> None:
    scripts = list(root.iter("sup", "sub"))
    for upper in scripts:
        lower = upper.getnext()
        if upper.tag == "sup" and lower is not None and lower.tag == "sub" and (upper.tail or "").strip() in _SLASHES:
            _write_fraction(upper, lower)
    for element in reversed(scripts):
        if element.tag != "span":
            text, before, after = text_of(element).strip(), _character_before(element), (element.tail or "")[:1]
            _surround(element, *script_marks(text, element.tag == "sup", before, after))


# Themes open their menus and switch their colours with checkboxes that nobody sees.
_THEME_SWITCH = re.compile(r"(?i)md-(?:toggle|option)|sidebar|toctree|drawer|\b(?:nav|menu|theme|tab|toc)s?\b")
_NO_VALUE = ("hidden", "password", "submit", "reset", "button", "image", "file", "search")


def _value(control: Element) -> str:
    kind = control.get("type", "").lower()
    if state := control.get("aria-checked"):
        return {"true": "x", "mixed": "-"}.get(state, " ")
    if control.tag == "select":
        options = list(control.iter("option"))
        chosen = [option for option in options if option.get("selected") is not None]
        shown = chosen if chosen or control.get("multiple") is not None else options[:1]
        return ", ".join(text_of(option).strip() for option in shown)
    if kind in ("checkbox", "radio"):
        if _THEME_SWITCH.search(control.get("class", "")) or control.get("id", "").startswith("__"):
            return ""
        return " " if control.get("checked") is None else "x"
    value = "" if kind in _NO_VALUE else control.get("value", "").strip()
    return f"{value} of {control.get('max')}" if value and control.tag != "input" and control.get("max") else value


def _write_controls(root: Element, has_roles: bool) -> None:
    controls = list(root.iter("input", "select", "progress", "meter"))
    if has_roles:
        controls += _select(root, "*[@aria-checked and not(self::input or .//input)]")
    for control in controls:
        if not is_invisible(control) and (value := _value(control)):
            label = text_of(control) if control.get("aria-checked") else ""
            _replace(control, f" [{value}] {label}")


_TABLE_ROLES = {"table": "table", "grid": "table", "rowgroup": "tbody", "row": "tr", "cell": "td", "gridcell": "td"}
_TABLE_ROLES |= {"columnheader": "th", "rowheader": "th"}
_ICON_CLASS = re.compile(r"\b(?:fa|bi|mdi|icon|glyphicon|octicon|lucide)-(?!solid|regular|light|fw|lg|sm|\d)([a-z-]+)")
_HAS_TEXT = etree.XPath("boolean(descendant::text()[normalize-space()][not(ancestor::svg)][1])")
_MAX_ICON_PIXELS, _MAX_ICON_LABEL = 64, 40


def _pixels(element: Element) -> list[float]:
    sizes = [element.get("width", ""), element.get("height", "")]
    sizes += re.findall(r"(?:^|[;\s])(?:width|height)\s*:\s*([\d.]+)px", element.get("style", ""))
    return [float(found[1]) for size in sizes if (found := re.fullmatch(r"(\d{1,6}(?:\.\d+)?)(?:px|pt)?", size))]


def _label(element: Element) -> str:
    title = element.findtext("title") if element.tag == "svg" else None
    return (element.get("aria-label") or element.get("alt") or title or element.get("title") or "").strip()


def _write_icons(cell: Element) -> None:
    """Writes the label of each icon in a cell. If the cell would be empty, an icon's name or a button's text does."""
    has_text = _HAS_TEXT(cell)
    for part in list(cell.iter("img", "svg") if has_text else cell.iter()):
        label = _label(part)
        is_large = min(_pixels(part), default=0) > _MAX_ICON_PIXELS or len(label) > _MAX_ICON_LABEL
        if (part.tag in ("img", "svg") and is_large) or (part is not cell and is_invisible(part)):
            continue
        if has_text and (part.get("aria-hidden") == "true" or part.xpath("ancestor::a | ancestor::button")):
            continue
        if label and part is cell:
            cell[:] = []
            _surround(cell, "", _NOT_XML.sub("", label))
        elif label:
            _replace(part, f" {label} ")
    if not has_text and not text_of(cell).strip():
        if icon := _ICON_CLASS.search(" ".join(part.get("class", "") for part in cell.iter())):
            _surround(cell, "", f"[icon: {icon[1]}]")
        elif (picture := next(cell.iter("img", "svg"), None)) is not None and picture.get("alt") != "":
            _replace(picture, omitted("picture", _file_name(picture)))
    # A header that sorts its column is a button, and an emoji is often hidden from screen readers.
    if len(cell) == 1 and not (cell.text or "").strip() and not (cell[0].tail or "").strip():
        only = cell[0]
        if not is_invisible(only) and (only.get("aria-hidden") or (only.tag == "button" and cell.tag == "th")):
            _replace(only, text_of(only))


_DECORATION = re.compile(r"(?i)logo|(?:fav|(?<![a-z]))icon|badge|avatar|emoji|spacer|shields\.io|spinner")
# Outside a table, an icon's label counts only if it is a verdict on the text beside it.
_VERDICT = re.compile(r"(?i)yes|no|(?:not |un)?(?:supported|included|available|checked)|done|passed|failed|warning")
_PICTURE_FILE = re.compile(r"(?i)\.(?:png|jpe?g|gif|svg|webp|avif)\b")
_MEDIA: dict[str, Kind] = {
    **dict.fromkeys(("iframe", "frame"), "frame"),
    **dict.fromkeys(("video", "audio"), "recording"),
    **dict.fromkeys(("object", "embed"), "embedded file"),
    **dict.fromkeys(("svg", "canvas"), "drawing"),
    "img": "picture",
}


def _file_name(element: Element) -> str:
    address = element.get("src") or element.get("data") or ""
    return "" if address.startswith("data:") else address.partition("?")[0].rpartition("/")[2]


def _is_decoration(element: Element) -> bool:
    sizes = _pixels(element)
    if element.get("role") in ("presentation", "none") or (sizes and max(sizes) <= _MAX_ICON_PIXELS) or 0 in sizes:
        return True
    if element.tag == "svg":
        return not has_tag(element, "text", "foreignobject") and min(sizes, default=0) <= 2 * _MAX_ICON_PIXELS
    if element.tag != "img":
        return False
    if next(element.iterancestors("figure"), None) is not None:
        return False
    link = next(element.iterancestors("a"), None)
    is_button = link is not None and not _PICTURE_FILE.search(link.get("href", ""))
    # Markdown's converters give an empty `alt` to any picture without a caption.
    is_blank = element.get("alt") == "" and not element.xpath("parent::p | parent::a")
    names = " ".join(element.get(name, "")[:300] for name in ("class", "src", "alt"))
    return is_button or is_blank or bool(_DECORATION.search(names))


def _write_media(element: Element) -> None:
    label = _label(element)
    if element.tag == "img" and label:
        parent = element.getparent()
        names = f"{element.get('class', '')} {'' if parent is None else parent.get('class', '')}"
        if _FORMULA_PICTURE.search(names) or re.search("latex|codecogs|/math/", element.get("src", "")[:300]):
            return _replace(element, f"${label.strip('$')}$")
        if len(label) <= 2 and not label.isascii():
            return _replace(element, label)
    is_chrome = element.tag not in ("svg", "iframe") and is_left_out(element, str(element.tag))
    if is_chrome or is_invisible(element) or element.get("aria-hidden") == "true":
        return None
    if _VERDICT.fullmatch(label):
        return _replace(element, f" [{label}] ")
    if _is_decoration(element):
        return None
    if element.tag == "svg":
        detail = " ".join([label, *map(text_of, element.iter("text", "foreignobject"))])
    elif element.tag in ("iframe", "frame"):
        detail = f"{label} {element.get('src', '').partition('?')[0]}"
    else:
        detail = label or _file_name(element)
    mark = f" {omitted(_MEDIA[str(element.tag)], detail)} "
    # The parser takes what follows an <embed> for its content, and an <object> may hold a text in its place.
    if element.tag in ("embed", "object"):
        return _surround(element, _NOT_XML.sub("", mark), "")
    return _replace(element, mark)


def write_values(root: Element, source: str) -> None:
    """Rewrites the tree. Its `source` tells cheaply which searches of it can be spared."""
    if _MATH_WORD.search(source) or any(word in source for word in ("katex", "MathJax", "<mjx-")):
        _write_formulas(root)
    if any(word in source for word in _STYLE_WORDS):
        _write_styled_values(root)
    _write_scripts(root)
    _write_controls(root, "aria-checked" in source)
    if "columnheader" in source:
        for element in _select(root, "*[@role and (self::div or self::span)]"):
            element.tag = _TABLE_ROLES.get(element.get("role", ""), element.tag)
    for cell in list(root.iter("td", "th")):
        if (len(cell) or not (cell.text or "").strip()) and not has_tag(cell, "table", "pre"):
            _write_icons(cell)
    for element in list(root.iter(*_MEDIA)):
        if element.tag in _MEDIA and next(element.iterancestors("pre"), None) is None:
            _write_media(element)
