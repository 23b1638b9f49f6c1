import datetime
import io
import os
import re
import signal
from contextlib import suppress

import openpyxl
import pptx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.comments import Comment
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from ctxboxd.index.chunking import extract
from ctxboxd.index.formats.base import Unreadable
from ctxboxd.index.formats.binary import run_limited
from ctxboxd.index.formats.number_formats import shown_number
from ctxboxd.index.formats.pdf_layout import PageWriter, Piece, rows_of
from harness import http_server


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def workbook():
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "Sales"
    for row in (
        ["Report"],
        [],
        ["Region", "Day", "Share", "Total"],
        ["NA", datetime.date(2024, 3, 5), 0.125, "=C4*2"],
        [None, None, 0.5, 7],
        [],
        ["EU", None, 1, True],
        [],
        ["Owner", "Desks"],
        ["Jo", 3],
    ):
        sheet.append(row)
    sheet["C4"].number_format = "0.0%"
    sheet["D5"].comment = Comment("a guess", "Jo")
    sheet.merge_cells("A4:A5")
    book.create_sheet("Empty")
    hidden = book.create_sheet("Old")
    hidden.sheet_state, hidden["XFD1048576"] = "hidden", "far"
    return saved(book)


def test_a_workbook_reads_as_it_is_shown():
    assert extract(workbook(), "download", isolates=False).content.split("\n\n") == [
        "# Sheet Sales",
        "Report",
        "| Region | Day | Share | Total |\n| --- | --- | --- | --- |\n"
        "| NA | 2024-03-05 | 12.5% | =C4*2 (not calculated) |\n"
        "| NA |  | 0.5 | 7 [comment: a guess] |\n| EU |  | 1 | TRUE |",
        "| Owner | Desks |\n| --- | --- |\n| Jo | 3 |",
        "# Sheet Old (hidden)",
        "far\n",
    ]


def test_number_formats():
    for value, code, shown in (
        (0.1 + 0.2, "General", "0.3"),
        (-1234.5, '"$"#,##0.00_);("$"#,##0.00)', "($1,234.50)"),
        (-3, "0;[Red]0", "-3"),
        (2.5, "0", "3"),
        (501, "00000", "00501"),
        (5551234567, "(000) 000-0000", "(555) 123-4567"),
        (1234567, '0.0,,"M"', "1.2M"),
        (12.5, "0.00\\ [$€-407]", "12.50 €"),
        (5, "0.00 USD", "5.00 USD"),
        (12345.678, "0.00E+00", "1.23E+04"),
        (45356.5, "m/d/yy h:mm", "2024-03-05 12:00"),
        (1.5, "[h]:mm", "36:00:00"),
    ):
        assert shown_number(value, code) == shown


@given(st.floats() | st.integers(), st.lists(st.sampled_from([*'0#?.,%;"\\_*[]$-/@ dhmsy', "E+0", "General", "[h]"])))
def test_any_number_in_any_format_shows_something(value, code):
    assert shown_number(value, "".join(code))


def test_slides_keep_groups_tables_charts_and_notes():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text = "Plan"
    table = slide.shapes.add_table(3, 2, 0, 3_000_000, 99, 99).table
    for (row, column), text in {(0, 0): "Team", (0, 1): "Size", (1, 0): "Web", (1, 1): "3", (2, 1): "4"}.items():
        table.cell(row, column).text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    slide.shapes.add_group_shape().shapes.add_textbox(0, 2_000_000, 99, 99).text = "# grouped"
    values = CategoryChartData(number_format="0%")
    values.categories = ["Q1"]
    values.add_series("Margin", [0.25])
    slide.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 4_000_000, 99, 99, values)
    slide.notes_slide.notes_text_frame.text = "Speak slowly"
    assert extract(saved(deck), "a.pptx", isolates=False).content.split("\n\n") == [
        "# Slide 1: Plan",
        "\\# grouped",
        "| Team | Size |\n| --- | --- |\n| Web | 3 |\n| Web | 4 |",
        "Chart:",
        "|  | Margin |\n| --- | --- |\n| Q1 | 25% |",
        "Speaker notes: Speak slowly\n",
    ]


def test_old_and_cut_files_are_explained():
    for name in ("a.xls", "a.xlsx", "a.ppt"):
        with pytest.raises(Unreadable, match="old format or with a password"):
            extract(b"\xd0\xcf\x11\xe0" + bytes(100), name)
    with pytest.raises(Unreadable, match="damaged Excel"):
        extract(workbook()[:-30], "a.xlsx", isolates=False)


def report():
    """Returns a PDF with a table and a filled form on its first page, and two scanned pages."""
    rows = [("Part", "Min", "Max"), ("Volts", "2", ""), ("Amps", "", "9")]
    shown = [(50 + 90 * x, 700 - 20 * y, cell) for y, row in enumerate(rows) for x, cell in enumerate(row)]
    text = "".join(f"BT /F 11 Tf {x} {y} Td ({cell}) Tj ET\n" for x, y, cell in [*shown, (50, 500, "Team:")])
    text += "BT /F 11 Tf 50 400 Td (10) Tj /F 7 Tf 4 Ts (9) Tj ET"
    page = "<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents {} 0 R/Resources<<{}>>{}>>".format
    scan = page(7, "/XObject<</I 8 0 R>>", "")

    def stream(content, entries=""):
        return f"<<{entries}/Length {len(content)}>>\nstream\n{content}\nendstream"

    objects = [
        "<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[9 0 R 10 0 R]>>>>",
        "<</Type/Pages/Kids[3 0 R 4 0 R 5 0 R]/Count 3>>",
        page(6, "/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>", "/Annots[9 0 R 10 0 R]"),
        scan,
        scan,
        stream(text),
        stream("612 0 0 792 0 0 cm /I Do"),
        stream("a", "/Subtype/Image/Width 1/Height 1/ColorSpace/DeviceGray/BitsPerComponent 8"),
        "<</Subtype/Widget/FT/Tx/T(team)/V(Hydrology)/Rect[150 495 350 510]>>",
        "<</Subtype/Widget/FT/Btn/T(urgent)/V/Yes/AS/Yes/Rect[50 450 60 460]>>",
    ]
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, item in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{item}\nendobj\n"
    return f"{body}{table}trailer\n<</Size {len(objects) + 1}/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF\n".encode()


def test_a_pdf_keeps_columns_form_values_and_powers():
    assert extract(report(), "a.pdf", isolates=False).content.split("\n\n")[1:5] == [
        "| Part | Min | Max |\n| --- | --- | --- |\n| Volts | 2 |  |\n| Amps |  | 9 |",
        "Team: [team: Hydrology]\n[x] (urgent)\n10^9",
        "# Page 2",
        "[omitted: scanned page 2]",
    ]


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 8), st.sampled_from([0, 20, 70])), max_size=30), st.booleans()
)
def test_a_page_loses_no_text_wherever_it_stands(places, is_in_order):
    places = sorted(places, key=lambda place: (-place[1], place[0])) if is_in_order else places
    pieces = [Piece(f"w{n}", 50 * x, 13 * y, 50 * x + width, 13 * y + 10) for n, (x, y, width) in enumerate(places)]
    text = "\n".join(PageWriter().lines(rows_of(pieces, [])))
    assert set(re.findall(r"w\d+", text)) == {piece.text for piece in pieces}


@given(st.integers(0, 1500), st.binary(min_size=1, max_size=4))
def test_a_damaged_pdf_gives_text_or_a_reason(offset, damage):
    data = report()
    with suppress(Unreadable):
        assert extract(data[:offset] + damage + data[offset + len(damage) :], "a.pdf", isolates=False).content.encode()


def spin(_):
    while True:
        pass


def crash(_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("converter", [spin, crash])
def test_a_reader_that_stalls_or_crashes_is_stopped(converter):
    with pytest.raises(Unreadable, match="crashed its reader or took over 1 s"):
        run_limited(converter, b"", seconds=1)


@pytest.mark.slow
def test_replies_name_what_was_omitted(box):
    (box.project / "report.pdf").write_bytes(report())
    (box.project / "sales.xlsx").write_bytes(workbook())
    (box.project / "notes.md").write_text("A mark looks like [omitted: picture].")
    assert box.call("ctx_index", {"path": "."})["text"].splitlines()[-1] == (
        "omitted from report.pdf, and marked in its text: 2 scanned pages (2-3)"
    )
    assert "| Jo | 3 |" in box.cli("search", "desks").stdout
    with http_server(lambda _: (200, {}, report())) as server:
        for _ in ("fetched", "cached"):
            assert "2 scanned pages (2-3)" in box.call("ctx_fetch_and_index", {"url": server.url})["text"]
