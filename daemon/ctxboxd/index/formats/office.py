"""What Word, Excel and PowerPoint files share: the archive of XML parts, and the text, charts and pictures in it."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from urllib.parse import unquote

from lxml import etree

from ctxboxd.index.formats.base import TooLarge
from ctxboxd.index.formats.formulas import OMML, from_omml, joined_runs
from ctxboxd.index.formats.html_elements import Element
from ctxboxd.index.formats.number_formats import shown_number
from ctxboxd.index.formats.omissions import omitted
from ctxboxd.index.formats.tables import Cell, pipe_table

DRAWING = "{http://schemas.openxmlformats.org/drawingml/2006/main}"
_RELATIONSHIP = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}"
_MAX_PARTS = 10_000
# The "strict" variant of the formats differs mostly in its namespaces, which the libraries don't know.
_STRICT_NAMESPACE = re.compile(rb'(?<=")http://purl\.oclc\.org/ooxml/(\w+)/')
# Half an inch, in Office's unit. A picture that is no larger is an icon.
_ICON_SIZE = 457_200


class Package:
    """A file's XML parts, by name. Their bytes are counted as they are unpacked, since stated sizes may be false."""

    def __init__(self, data: bytes, max_bytes: int, max_nodes: int) -> None:
        self.parts: dict[str, bytes] = {}
        size = nodes = 0
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            self.names = archive.namelist()
            entries = [entry for entry in archive.infolist() if entry.filename.lower().endswith((".xml", ".rels"))]
            if len(entries) > _MAX_PARTS:
                raise TooLarge(f"has over {_MAX_PARTS:,} parts")
            for entry in entries:
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("it is packed in a way that Office never uses")
                with archive.open(entry) as packed:
                    part = packed.read(max_bytes - size + 1)
                size += len(part)
                nodes += part.count(b"<") - part.count(b"</") + part.count(b"=")
                if size > max_bytes or nodes > max_nodes:
                    raise TooLarge(f"unpacks to over {max_bytes // 10**6} MB or {max_nodes:,} nodes of XML")
                # Entities can expand without limit too. The NULs are dropped so that UTF-16 is checked as well.
                if b"<!DOCTYPE" in part.replace(b"\0", b""):
                    raise ValueError("it declares a DOCTYPE, which Office never does")
                if b"purl.oclc.org" in part[:2000]:
                    part = _STRICT_NAMESPACE.sub(rb"http://schemas.openxmlformats.org/\1/2006/", part)
                self.parts[entry.filename.replace("\\", "/")] = part
        self._relationships: dict[str, dict[str, tuple[str, str]]] = {}

    def repacked(self) -> io.BytesIO:
        """Returns an archive of the checked parts alone, for a library to read."""
        saved = io.BytesIO()
        with zipfile.ZipFile(saved, "w") as archive:
            for name, part in self.parts.items():
                archive.writestr(name, part)
        return saved

    def xml(self, part: str) -> Element:
        """Returns a part's tree, which is empty if the part is missing."""
        parser = etree.XMLParser(remove_comments=True, remove_pis=True)
        return etree.fromstring(self.parts.get(part) or b"<missing/>", parser)

    def _links(self, part: str) -> dict[str, tuple[str, str]]:
        if part not in self._relationships:
            folder, name = posixpath.split(part)
            self._relationships[part] = {
                link.get("Id", ""): (
                    link.get("Type", "").rpartition("/")[2],
                    posixpath.normpath(posixpath.join("/", folder, unquote(link.get("Target", "")))).lstrip("/"),
                )
                for link in self.xml(f"{folder}/_rels/{name}.rels")
            }
        return self._relationships[part]

    def related(self, part: str, kind: str) -> list[str]:
        """Returns the parts of a kind, such as "comments", that a part refers to."""
        return [target for each, target in self._links(part).values() if each == kind]

    def target_name(self, part: str, reference: Element, attribute: str = "id") -> str:
        """Returns the part that an element of `part` refers to, or ""."""
        return self._links(part).get(reference.get(_RELATIONSHIP + attribute, ""), ("", ""))[1]


def use_newer_content(root: Element, tag: str = "") -> None:
    """Where a file has content in two forms, keeps the newer if it has this tag, and otherwise the fallback."""
    for both in list(root.iter("{*}AlternateContent")):
        newer = both.find("{*}Choice")
        kept = newer if tag and newer is not None and newer.find(f".//{tag}") is not None else both.find("{*}Fallback")
        for child in [] if kept is None else list(kept):
            both.addprevious(child)
        both.clear()
    etree.strip_elements(root, "{*}AlternateContent")


def _runs(paragraph: Element) -> Iterator[tuple[str, int]]:
    for part in paragraph:
        if part.tag == f"{DRAWING}br":
            yield " ", 0
        elif (text := part.findtext(f"{DRAWING}t")) is not None:
            style = dict(next(part.iter(f"{DRAWING}rPr"), part).items())
            is_struck = style.get("strike", "noStrike") != "noStrike" and text.strip()
            yield f"~~{text}~~" if is_struck else text, int(float(style.get("baseline", "0").rstrip("%")))
        else:
            yield from ((f"${from_omml(formula)}$", 0) for formula in part.iter(f"{OMML}oMath"))


def paragraph_text(paragraph: Element) -> str:
    return " ".join(joined_runs(_runs(paragraph)).split())


def paragraphs_in(element: Element) -> list[str]:
    return [text for paragraph in element.iter(f"{DRAWING}p") if (text := paragraph_text(paragraph))]


def _points(series: Element, *tags: str) -> dict[int, str]:
    """Returns the values that a chart keeps of one of a series' ranges, by their index."""
    values: dict[int, str] = {}
    for cells in (cells for tag in tags for cells in series.iterfind(f"{{*}}{tag}")):
        code = cells.findtext(".//{*}formatCode")
        for point in cells.iter("{*}pt"):
            text, index = point.findtext("{*}v") or "", int(point.get("idx", "0"))
            if code and re.fullmatch(r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d\d?)?", text):
                text = shown_number(float(text), code)
            values[index] = f"{text} {values[index]}" if index in values else text
    return values


def _chart(chart: Element, has_own_data: bool) -> str:
    """Returns a chart's titles and its values. In a workbook the values are in the cells already."""
    title = "; ".join(" ".join(paragraphs_in(each)) for each in chart.iter("{*}title") if paragraphs_in(each))
    # Series that have the same categories share a table.
    tables: dict[tuple[tuple[int, str], ...], list[tuple[str, dict[int, str]]]] = {}
    for series in chart.iter("{*}ser") if has_own_data else ():
        if values := _points(series, "val", "yVal"):
            categories = tuple(_points(series, "cat", "xVal").items())
            tables.setdefault(categories, []).append((series.findtext("{*}tx//{*}v") or "", values))
    blocks = [f"Chart: {title}" if title else "Chart:"]
    for categories, columns in tables.items():
        names = dict(categories)
        rows = [["", *(name or "Value" for name, _ in columns)]]
        for index in sorted({index for _, values in columns for index in values}):
            rows.append([names.get(index, str(index + 1)), *(values.get(index, "") for _, values in columns)])
        blocks.append(pipe_table([[Cell(text) for text in row] for row in rows]))
    return "\n\n".join(blocks) if tables else omitted("chart", title)


def _is_icon(graphic: Element) -> bool:
    for size in graphic.iter("{*}extent", "{*}ext"):
        if size.get("cx"):
            return 0 < min(int(size.get("cx", "0")), int(size.get("cy", "0"))) <= _ICON_SIZE
    return False


def graphic_text(graphic: Element, package: Package, part: str, is_in_cell: bool = False) -> str:
    """Returns the text of a chart or a diagram, or the mark for a picture or an object. Decoration gives ""."""

    def find(*names: str) -> Element | None:
        return next(graphic.iter(*(f"{{*}}{name}" for name in names)), None)

    described = find("docPr", "cNvPr", "shape")
    label = "" if described is None else described.get("descr") or described.get("title") or described.get("alt", "")
    if (chart := find("chart")) is not None:
        return _chart(package.xml(package.target_name(part, chart)), has_own_data=not part.startswith("xl/"))
    if (diagram := find("relIds")) is not None:
        texts = paragraphs_in(package.xml(package.target_name(part, diagram, "dm")))
        return f"Diagram: {'; '.join(texts)}" if texts else omitted("drawing", label)
    if (embedded := find("OLEObject", "oleObj")) is not None:
        program = embedded.get("ProgID") or embedded.get("progId", "")
        return omitted("formula") if program.startswith("Equation") else omitted("embedded file", program)
    if find("videoFile", "audioFile") is not None:
        return omitted("recording", label)
    if find("contentPart") is not None:
        return omitted("drawing", label)
    flag = find("decorative")
    if find("blip", "imagedata") is None or (flag is not None and flag.get("val") in ("1", "true")):
        return ""
    if not _is_icon(graphic):
        return omitted("picture", label)
    return " ".join(label.split()) or omitted("picture") if is_in_cell else ""
