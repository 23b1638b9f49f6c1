"""Converts a PowerPoint file to Markdown: each slide under its number and title, with its notes and comments."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from pptx.package import Package as PresentationPackage

from ctxboxd.index.formats.html_elements import Element
from ctxboxd.index.formats.markdown import escaped
from ctxboxd.index.formats.office import (
    DRAWING,
    Package,
    graphic_text,
    paragraph_text,
    paragraphs_in,
    use_newer_content,
)
from ctxboxd.index.formats.tables import Cell, grid_of, pipe_table

_MAX_XML_BYTES, _MAX_NODES = 50_000_000, 5_000_000
# These placeholders say the same on every slide.
_FURNITURE = ("sldNum", "dt", "sldImg")
_TITLES = ("title", "ctrTitle")
# Shapes whose tops differ by less than this, a quarter of an inch, are read from left to right.
_ROW_HEIGHT = 228_600
_MIN_LOGO_SLIDES = 3


def _placeholder(element: Element) -> str | None:
    found = element.find("*/{*}nvPr/{*}ph")
    return None if found is None else found.get("type", "body")


def _in_reading_order(shapes: Iterable[Any]) -> Iterator[Element]:
    """Yields the shapes from the top down. Those of a group stay together."""
    for shape in sorted(shapes, key=_position):
        if hasattr(shape, "shapes"):
            yield from _in_reading_order(shape.shapes)
        elif _placeholder(shape.element) not in _FURNITURE:
            yield shape.element


def _position(shape: Any) -> tuple[int, int]:
    try:
        return round((shape.top or 0) / _ROW_HEIGHT), shape.left or 0
    except (AttributeError, KeyError):  # Ink has no position, and a placeholder's layout may be missing.
        return 0, 0


def _table(table: Element) -> str:
    def cells(row: Element) -> Iterator[tuple[Cell, int, int]]:
        for cell in row.iterfind(f"{DRAWING}tc"):
            if {cell.get("hMerge"), cell.get("vMerge")}.isdisjoint(("1", "true")):
                yield Cell(" ".join(paragraphs_in(cell))), int(cell.get("rowSpan", "1")), int(cell.get("gridSpan", "1"))

    return pipe_table(grid_of(map(cells, table.iterfind(f"{DRAWING}tr"))))


def _lines(shape: Element) -> Iterator[str]:
    # The numbered items so far, at each level.
    counts: dict[int, int] = {}
    for paragraph in shape.iter(f"{DRAWING}p"):
        if not (text := paragraph_text(paragraph)):
            continue
        style = next(paragraph.iter(f"{DRAWING}pPr"), paragraph)
        level = min(int(style.get("lvl", "0")), 8)
        counts = {outer: count for outer, count in counts.items() if outer <= level}
        if (numbering := style.find(f"{DRAWING}buAutoNum")) is not None:
            counts[level] = counts.get(level, 0) + 1
            marker = f"{int(numbering.get('startAt', '1')) + counts[level] - 1}. "
        else:
            counts.pop(level, None)
            is_bulleted = _placeholder(shape) == "body" or style.find(f"{DRAWING}buChar") is not None
            marker = "- " if is_bulleted and style.find(f"{DRAWING}buNone") is None else ""
        yield "  " * level + escaped(marker + text)


def _picture_key(shape: Element, package: Package, part: str) -> tuple[str, ...]:
    """Returns what tells a picture that stands at the same place on many slides, such as a logo."""
    place = [value for box in shape.iterfind("*/{*}xfrm/*") for value in box.values()]
    return (*(package.target_name(part, blip, "embed") for blip in shape.iter(f"{DRAWING}blip")), *place)


def _slide_blocks(number: int, slide: Any, package: Package, part: str, logos: set[tuple[str, ...]]) -> Iterator[str]:
    use_newer_content(slide.element, "{*}oMath")
    shapes = list(_in_reading_order(slide.shapes))
    titles = [shape for shape in shapes if _placeholder(shape) in _TITLES and paragraphs_in(shape)][:1]
    heading = f"# Slide {number}" + (" (hidden)" if slide.element.get("show") in ("0", "false") else "")
    yield f"{heading}: {' '.join(paragraphs_in(titles[0]))}" if titles else heading
    for shape in shapes:
        if (table := shape.find(f".//{DRAWING}tbl")) is not None:
            yield _table(table)
        elif shape not in titles and (text := "\n".join(_lines(shape))):
            yield text
        elif shape not in titles and _picture_key(shape, package, part) not in logos:
            yield graphic_text(shape, package, part)
    for name in package.related(part, "notesSlide"):
        boxes = (box for box in package.xml(name).iter("{*}sp") if _placeholder(box) in (None, "body"))
        if notes := [escaped(line) for box in boxes for line in paragraphs_in(box)]:
            yield "Speaker notes: " + "\n".join(notes)
    for name in package.related(part, "comments"):
        for comment in package.xml(name).iter("{*}cm"):
            yield f"[comment: {' '.join((comment.findtext('{*}text') or ' / '.join(paragraphs_in(comment))).split())}]"


def convert(data: bytes) -> str:
    package = Package(data, _MAX_XML_BYTES, _MAX_NODES)
    main: Any = PresentationPackage.open(package.repacked()).main_document_part
    # Listing the slides renames their parts, so the names in the file are noted first.
    parts = {link.target_part: link.target_part.partname[1:] for link in main.rels.values() if not link.is_external}
    slides = [(slide, parts[slide.part]) for slide in main.presentation.slides]
    pictures = Counter(
        _picture_key(each, package, part) for slide, part in slides for each in slide.element.iter("{*}pic")
    )
    logos = {key for key, count in pictures.items() if count >= _MIN_LOGO_SLIDES}
    blocks = (
        block
        for number, (slide, part) in enumerate(slides, 1)
        for block in _slide_blocks(number, slide, package, part, logos)
    )
    return "\n\n".join(filter(None, blocks)) + "\n"
