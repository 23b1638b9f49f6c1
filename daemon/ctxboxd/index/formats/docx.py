"""Converts a Word file to Markdown, by way of the HTML that mammoth makes of it."""

import re
from collections.abc import Iterator

import mammoth  # type: ignore[import-untyped]
from lxml import etree

from ctxboxd.index.formats import html
from ctxboxd.index.formats.base import storable
from ctxboxd.index.formats.formulas import OMML, from_omml
from ctxboxd.index.formats.html_elements import Element
from ctxboxd.index.formats.office import Package, graphic_text, use_newer_content
from ctxboxd.index.formats.omissions import omitted

_MAX_XML_BYTES = 50_000_000
# mammoth holds about a kilobyte for each element and attribute.
_MAX_NODES = 1_000_000
_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_CODE_STYLE = re.compile(r"(?i)\bcode\b|preformatted|verbatim|^macro")
_LIST_STYLE = re.compile(r"(?i)list (bullet|number)(?: ([2-5]))?")
# Emphasis is dropped, because it would split a superscript in two.
_RULES = ("b =>", "i =>", "comment-reference => span")
_CHECKBOXES = {"☐": "[ ] ", "☑": "[x] ", "☒": "[x] "}
_TEXT_PART = re.compile(r"word/(?:document\d*|footnotes|endnotes|comments)\.xml")
_MARGIN_PART = re.compile(r"word/(header|footer)\d*\.xml")


def _value(element: Element, path: str) -> str:
    found = element.find(path)
    return "" if found is None else found.get(f"{_WORD}val", "")


def _matcher(style: Element) -> str:
    name = " ".join(_value(style, f"{_WORD}name").split())
    return "[style-name='{}']".format(re.sub(r"(['\\])", r"\\\1", name))


def _style_rules(root: Element) -> Iterator[str]:
    """Yields mammoth's rules for the file's headings, code and lists.

    mammoth knows Word's own headings by name. A template's headings are known by their outline level.
    """
    for style in root.findall(f"{_WORD}style[@{_WORD}type='character']")[:500]:
        if (alignment := _value(style, f"{_WORD}rPr/{_WORD}vertAlign")) in ("superscript", "subscript"):
            yield f"r{_matcher(style)} => {alignment[:3]}"
    listed = root.findall(f"{_WORD}style[@{_WORD}type='paragraph']")[:500]
    by_id = {style.get(f"{_WORD}styleId", ""): style for style in listed}
    for style in listed:
        name = _value(style, f"{_WORD}name")
        level = ""
        ancestor = style
        for _ in range(10):
            level = level or _value(ancestor, f"{_WORD}pPr/{_WORD}outlineLvl")
            ancestor = by_id.get(_value(ancestor, f"{_WORD}basedOn"), ancestor)
        matcher = f"p{_matcher(style)}"
        if name.lower() == "title":
            yield f"{matcher} => h1:fresh"
        elif re.fullmatch("[0-8]", level):
            yield f"{matcher} => h{min(int(level) + 1, 6)}:fresh"
        elif _CODE_STYLE.search(name):
            yield f"{matcher} => pre:separator('\\n')"
        elif listing := _LIST_STYLE.fullmatch(name):
            outer = "ul|ol > li > " * (int(listing[2] or 1) - 1)
            yield f"{matcher} => {outer}{'ul' if listing[1].lower() == 'bullet' else 'ol'} > li:fresh"


def _add(parent: Element, *names: str) -> Element:
    """Adds elements, each inside the last, and returns the innermost."""
    for name in names:
        parent = etree.SubElement(parent, _WORD + name)
    return parent


def _make_run(element: Element, text: str) -> None:
    element.clear()
    element.tag = f"{_WORD}r"
    for number, line in enumerate(text.split("\n")):
        if number:
            _add(element, "br")
        _add(element, "t").text = line


def _write_graphic(graphic: Element, package: Package, part: str) -> None:
    """Replaces a drawing with its text boxes, and with what can be said of the rest."""
    boxes = list(graphic.iter(f"{_WORD}txbxContent"))
    is_in_cell = next(graphic.iterancestors(f"{_WORD}tc"), None) is not None
    text = graphic_text(graphic, package, part, is_in_cell)
    if "\n" in text:
        boxes.append(box := etree.Element(f"{_WORD}txbxContent"))
        _make_run(_add(box, "p", "r"), text.replace("\n\n", "\n"))
        text = ""
    _make_run(graphic, f" {text} " if text else "")
    # mammoth puts the content of a `pict` after its paragraph.
    _add(graphic, "pict").extend(boxes)


def _write_checkbox_bullets(root: Element, numbering: Element) -> None:
    """Begins each item of a checklist with its box, which is the list's bullet."""
    boxes = {
        (kind.get(f"{_WORD}abstractNumId"), level.get(f"{_WORD}ilvl")): _CHECKBOXES[bullet]
        for kind in numbering.iter(f"{_WORD}abstractNum")
        for level in kind.iter(f"{_WORD}lvl")
        if (bullet := _value(level, f"{_WORD}lvlText")) in _CHECKBOXES
    }
    kinds = {each.get(f"{_WORD}numId"): _value(each, f"{_WORD}abstractNumId") for each in numbering.iter(f"{_WORD}num")}
    for paragraph in root.iter(f"{_WORD}p") if boxes else ():
        number, level = (_value(paragraph, f"{_WORD}pPr/{_WORD}numPr/{_WORD}{name}") for name in ("numId", "ilvl"))
        if box := boxes.get((kinds.get(number), level or "0")):
            paragraph.insert(1, run := etree.Element("run"))
            _make_run(run, box)


def _rewrite(root: Element, package: Package, part: str) -> None:
    """Turns what mammoth would drop into plain runs of text."""
    use_newer_content(root, f"{_WORD}drawing")
    _write_checkbox_bullets(root, package.xml("word/numbering.xml"))
    for formula in list(root.iter(f"{OMML}oMath")):
        tex = from_omml(formula).strip()
        _make_run(formula, f"${tex}$" if tex else "")
    for wrapper in list(root.iter(f"{OMML}oMathPara", *(_WORD + name for name in ("fldSimple", "dir", "bdo")))):
        wrapper.tag = f"{_WORD}smartTag"
    for ruby in list(root.iter(f"{_WORD}ruby")):
        _make_run(ruby, "".join(text.text or "" for text in ruby.iterfind(f"{_WORD}rubyBase//{_WORD}t")))
    for choices in list(root.iter(f"{_WORD}ddList")):
        entries = [entry.get(f"{_WORD}val", "") for entry in choices.iter(f"{_WORD}listEntry")]
        chosen = int(_value(choices, f"{_WORD}result") or _value(choices, f"{_WORD}default") or 0)
        for run in choices.xpath("ancestor::*[local-name() = 'r'][1]"):
            _add(run, "t").text = f"[{''.join(entries[chosen : chosen + 1])}]"
    for row in root.iter(f"{_WORD}tr"):
        if skipped := int(_value(row, f"{_WORD}trPr/{_WORD}gridBefore") or 0):
            row.insert(0, cell := etree.Element(f"{_WORD}tc"))
            _add(cell, "tcPr", "gridSpan").set(f"{_WORD}val", str(skipped))
    for graphic in reversed(list(root.iter(f"{_WORD}drawing", f"{_WORD}pict", f"{_WORD}object"))):
        _write_graphic(graphic, package, part)
    for inserted in list(root.iter(f"{_WORD}altChunk")):
        inserted.clear()
        inserted.tag = f"{_WORD}p"
        _make_run(_add(inserted, "r"), omitted("embedded file"))


def _margins(package: Package) -> Iterator[str]:
    """Yields the text of each page header and footer that says more than the page's number."""
    for part in package.parts:
        if kind := _MARGIN_PART.fullmatch(part):
            root = package.xml(part)
            etree.strip_elements(root, "{*}Fallback")
            pieces = root.iter(*(_WORD + name for name in ("t", "p", "tab", "ptab", "br")))
            text = " ".join("".join(piece.text or " " for piece in pieces).split())
            if not re.fullmatch(r"(?i)(?:page|of|[\W\d])*", text):
                yield f"Page {kind[1]}: {text}\n"


def convert(data: bytes) -> str:
    package = Package(data, _MAX_XML_BYTES, _MAX_NODES)
    for part in filter(_TEXT_PART.fullmatch, package.parts):
        _rewrite(root := package.xml(part), package, part)
        package.parts[part] = etree.tostring(root, encoding="utf-8")
    styles = package.xml("word/styles.xml")
    for style in styles.iter(f"{_WORD}style"):
        # These attributes are optional, but mammoth needs them.
        for name, default in (("type", "paragraph"), ("styleId", "")):
            style.set(_WORD + name, style.get(_WORD + name, default))
    package.parts["word/styles.xml"] = etree.tostring(styles)
    rules = "\n".join([*_RULES, *_style_rules(styles)])
    page = mammoth.convert_to_html(
        package.repacked(), style_map=rules, include_embedded_style_map=False, convert_image=lambda _: []
    )
    return "\n".join([*dict.fromkeys(_margins(package)), html.convert(storable(page.value), None)])
