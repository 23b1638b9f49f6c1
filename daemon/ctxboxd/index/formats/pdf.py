"""Converts a PDF to Markdown, with a heading for each page. PDFium reads it, and `pdf_layout` arranges the text."""

import ctypes
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

from ctxboxd.index.formats.base import Unreadable
from ctxboxd.index.formats.formulas import joined_runs
from ctxboxd.index.formats.omissions import omitted
from ctxboxd.index.formats.pdf_layout import PageWriter, Piece, Row, Rule, insert, is_ruled, rows_of

# A gap of this share of a line's height divides two cells.
_CELL_GAP = 0.75
# Sizes are in points. A picture that is no larger than this is an icon or a rule.
_ICON_SIZE = 40
_MIN_LOGO_PAGES = 3
# A scan may have this much real text, such as a stamp or a page number.
_MAX_STAMP_CHARACTERS = 200
_MIN_DRAWING_CURVES = 8
# PDFium puts one of these for the hyphen at the end of a line.
_HYPHENS = str.maketrans("\x02\ufffe", "--")
_CONTROL = re.compile("[\0-\x08\x0e-\x1f]")
_ILLEGIBLE = re.compile("[\0-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")

_Box = tuple[float, float, float, float]


class _Page(NamedTuple):
    rows: list[Row]
    # Each picture's text is its size in bytes, by which a logo is known again.
    pictures: list[Piece]
    area: float
    has_content: bool


def _upright(angle: float) -> Callable[[float, float, float, float], _Box]:
    """Returns the function that turns a box so that text at this clockwise angle reads from left to right."""
    turns: list[Callable[[float, float, float, float], _Box]] = [
        lambda left, bottom, right, top: (left, bottom, right, top),
        lambda left, bottom, right, top: (-top, left, -bottom, right),
        lambda left, bottom, right, top: (-right, -top, -left, -bottom),
        lambda left, bottom, right, top: (bottom, -right, top, -left),
    ]
    return turns[round(angle / (math.pi / 2)) % 4]


class _TextReader:
    """Divides a page's text into pieces, at the ends of lines, at wide gaps and at a table's rules."""

    def __init__(self, page: Any) -> None:
        self._owner = page.get_textpage()
        self._page = self._owner.raw
        count = self._owner.count_chars()
        self._text = self._owner.get_text_range() if count > 0 else ""
        if len(self._text) != count:
            codes = (raw.FPDFText_GetUnicode(self._page, index) for index in range(count))
            self._text = "".join(chr(min(code, 0x10FFFF)) for code in codes)
        self._words = [word.span() for word in re.finditer(r"[^\s\x02\ufffe]+[\x02\ufffe]?", self._text)]
        angles = Counter(round(raw.FPDFText_GetCharAngle(self._page, start), 1) for start, _ in self._words[::5])
        self.upright = _upright(max(angles.most_common(1)[0][0], 0) if angles else 0)
        self._rectangle = raw.FS_RECTF()

    def _box(self, index: int) -> _Box:
        raw.FPDFText_GetLooseCharBox(self._page, index, box := self._rectangle)
        return self.upright(box.left, box.bottom, box.right, box.top)

    def _baseline(self, index: int) -> float:
        x, y = ctypes.c_double(), ctypes.c_double()
        raw.FPDFText_GetCharOrigin(self._page, index, x, y)
        return self.upright(x.value, y.value, x.value, y.value)[1]

    def _shift(self, index: int, base: int) -> int:
        """Returns 1 if a character is a superscript beside another, -1 if it is a subscript, and else 0."""
        own, other = self._box(index), self._box(base)
        height = other[3] - other[1]
        if own[3] - own[1] > 0.92 * height and abs(own[1] - other[1]) < 0.25 * height:
            return 0
        rise = self._baseline(index) - self._baseline(base)
        return 1 if 0.15 * height < rise < 0.7 * height else -1 if -0.45 * height < rise < -0.08 * height else 0

    def _boxed_words(self) -> Iterator[tuple[int, int, _Box, _Box]]:
        """Yields each word's start and end, and the boxes of its first and last characters."""
        for start, end in self._words:
            first, last = self._box(start), self._box(end - 1)
            height = first[3] - first[1]
            # PDFium can run numbers together that stand far apart, such as those on a chart's axis.
            if self._text[start].isdecimal() and end - start > 1:
                for index in range(start + 1, end):
                    before, box = self._box(index - 1), self._box(index)
                    if box[0] - before[2] > height / 2 or abs(box[1] - before[1]) > height:
                        yield start, index, first, before
                        start, first = index, box
            yield start, end, first, last

    def pieces(self, rules: list[Rule]) -> Iterator[Piece]:
        """`rules` has the vertical lines, in order."""
        runs: list[tuple[str, int]] = []
        left = bottom = right = top = 0.0
        base = previous_end = 0
        for start, end, first, last in self._boxed_words():
            word, word_left, word_right = self._text[start:end], min(first[0], last[0]), max(first[2], last[2])
            height = max(top - bottom, first[3] - first[1])
            gap = max(word_left - right, left - word_right)
            is_level = min(top, first[3]) - max(bottom, first[1]) > 0.3 * min(top - bottom, first[3] - first[1])
            is_apart = gap > _CELL_GAP * height or (rules and is_ruled(rules, right, word_left, bottom + height / 2))
            if runs and (is_apart or not is_level):
                yield Piece(joined_runs(runs), left, bottom, right, top)
                runs = []
            # PDFium often takes a superscript for a line of its own.
            is_attached = bool(runs) and "\n" in self._text[previous_end:start] and abs(gap) < 0.15 * height
            is_script = is_attached and self._shift(start, base) != 0
            if not runs:
                left, bottom, right, top = word_left, first[1], word_right, first[3]
            elif not is_attached:
                runs.append((" ", 0))
            if not is_script:
                base = end - 1 if last[3] - last[1] > 1.15 * (first[3] - first[1]) else start
            is_even = word.rstrip(".,").isalpha() and abs(first[1] - last[1]) < 0.05 * height
            if is_script or not (is_even or len(word) > 40):
                runs += [(self._text[index], self._shift(index, base)) for index in range(start, end)]
            else:
                runs.append((word, 0))
            left, right, previous_end = min(left, word_left), max(right, word_right), end
        if runs:
            yield Piece(joined_runs(runs), left, bottom, right, top)


def _string(function: Any, *arguments: object) -> str:
    """Calls one of PDFium's functions that fill a buffer with UTF-16."""
    size = function(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2 + 1))()
    function(*arguments, buffer, size)
    return " ".join(bytes(buffer).decode("utf-16-le", "replace").replace("\0", "").split())


def _field_text(form: Any, widget: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
    name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
    name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, widget).rpartition(".")[2]
    value = _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        choice = _string(raw.FPDFAnnot_GetFormFieldExportValue, form, widget)
        state = _string(raw.FPDFAnnot_GetStringValue, widget, b"AS")
        if kind == raw.FPDF_FORMFIELD_RADIOBUTTON:
            is_checked, name = state != "Off" if state else value == choice, f"{name}: {choice}"
        else:
            is_checked = (state or _string(raw.FPDFAnnot_GetStringValue, widget, b"V") or value) not in ("", "Off")
        return f"[{'x' if is_checked else ' '}] ({name})"
    if kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
        chosen = (option for option in options if raw.FPDFAnnot_IsOptionSelected(form, widget, option))
        value = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, option) for option in chosen) or value
    elif raw.FPDFAnnot_GetFormFieldFlags(form, widget) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    return f"[{name}: {value}]" if value else ""


def _annotations(page: Any, form: Any) -> Iterator[tuple[str, _Box]]:
    """Yields the values of the page's form, and its comments."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind, text = raw.FPDFAnnot_GetSubtype(annotation), ""
        if kind == raw.FPDF_ANNOT_WIDGET and form:
            text = _field_text(form, annotation)
        elif kind == raw.FPDF_ANNOT_WIDGET:
            name, value = (_string(raw.FPDFAnnot_GetStringValue, annotation, key) for key in (b"T", b"V"))
            text = value and f"[{name}: {value}]"
        elif kind == raw.FPDF_ANNOT_FILEATTACHMENT:
            text = omitted("embedded file")
        elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
            comment = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
            text = comment and f"[comment: {comment}]"
        raw.FPDFAnnot_GetRect(annotation, box := raw.FS_RECTF())
        raw.FPDFPage_CloseAnnot(annotation)
        if text:
            yield text, (box.left, min(box.bottom, box.top), box.right, max(box.bottom, box.top))


def _bounds(item: Any) -> _Box:
    box: _Box = item.get_bounds()
    while item := item.container:
        box = item.get_matrix().on_rect(*box)
    return box


def _read_page(page: Any, form: Any) -> _Page:
    reader = _TextReader(page)
    pictures, curves, vertical, horizontal = [], [], [], []
    graphics = list(page.get_objects((raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH)))
    for item in graphics:
        box = Piece("", *reader.upright(*_bounds(item)))
        if item.type == raw.FPDF_PAGEOBJ_IMAGE:
            pictures.append(box._replace(text=str(raw.FPDFImageObj_GetImageDataRaw(item, None, 0))))
        elif min(box.height, box.right - box.left) > 3 and raw.FPDFPath_CountSegments(item) > 5:
            curves.append(box)
        elif box.height > 5 and box.right - box.left < 3:
            vertical.append(((box.left + box.right) / 2, box.bottom, box.top))
        else:
            horizontal += [(box.bottom, box.left, box.right), (box.top, box.left, box.right)]
    pieces = [piece._replace(text=_valid(piece.text)) for piece in reader.pieces(sorted(vertical))]
    rows = rows_of(pieces, sorted(horizontal))
    for text, place in _annotations(page, form):
        insert(rows, Piece(text, *reader.upright(*place)), is_inline=not text.startswith("[comment"))
    if rows and len(curves) >= _MIN_DRAWING_CURVES:
        tallest = max(curves, key=lambda curve: curve.height)
        if tallest.height > _ICON_SIZE:
            insert(rows, tallest._replace(text=omitted("drawing")), is_inline=False)
    width, height = page.get_size()
    return _Page(rows, pictures, width * height, bool(pictures) or len(curves) >= _MIN_DRAWING_CURVES)


def _valid(text: str) -> str:
    """Joins the halves of surrogate pairs, which PDFium counts as two characters."""
    return text.translate(_HYPHENS).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _mark_omissions(page: _Page, number: int, logos: set[Piece]) -> None:
    text = "".join(piece.text for row in page.rows for piece in row)
    pictures = [picture for picture in page.pictures if picture not in logos]
    is_covered = sum(picture.height * (picture.right - picture.left) for picture in pictures) > 0.7 * page.area
    if (is_covered and len(text) < _MAX_STAMP_CHARACTERS) or (page.has_content and not text):
        page.rows.append([Piece(omitted("scanned page", page=number), 0, 0, 0, 0)])
    elif len(_ILLEGIBLE.findall(text)) > 0.3 * len(text):
        page.rows[:] = [
            [Piece(omitted("illegible page", "its fonts don't say which letters they show", number), 0, 0, 0, 0)]
        ]
    # A page that is covered and has text too is a scan that has been through OCR, or has a background.
    elif not is_covered:
        for picture in pictures:
            if min(picture.height, picture.right - picture.left) > _ICON_SIZE:
                insert(page.rows, picture._replace(text=omitted("picture")), is_inline=False)


def _blocks(document: Any) -> Iterator[str]:
    document.init_forms()
    pages = []
    for page in document:
        pages.append(_read_page(page, document.formenv))
        page.close()
    seen = Counter(picture for page in pages for picture in set(page.pictures))
    logos = {picture for picture, count in seen.items() if count >= _MIN_LOGO_PAGES}
    writer = PageWriter()
    for number, page in enumerate(pages, 1):
        _mark_omissions(page, number, logos)
        if text := "\n".join(writer.lines(page.rows)).strip():
            yield f"# Page {number}\n\n{_CONTROL.sub('', text)}"
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        yield omitted("scripted form")
    for index in range(document.count_attachments()):
        yield omitted("embedded file", document.get_attachment(index).get_name())


def convert(data: bytes) -> str:
    logging.getLogger("pypdfium2").setLevel(logging.ERROR)
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Unreadable("a PDF that needs a password; save a copy without one") from None
        raise
    with document:
        return "".join(f"{block}\n\n" for block in _blocks(document))
