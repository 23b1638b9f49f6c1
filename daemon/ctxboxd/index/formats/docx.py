"""Converts a Word file to Markdown, by way of the HTML that mammoth makes of it."""

import io
import re
import zipfile
from collections.abc import Iterator

from ctxboxd.index.formats.base import Unreadable, storable

_MAX_XML_BYTES = 50_000_000
# mammoth holds about a kilobyte for each element and attribute.
_MAX_NODES = 1_000_000
_MAX_PARTS = 2000
_ZIP_MAGIC = b"PK\x03\x04"
_OLD_OFFICE_MAGIC = b"\xd0\xcf\x11\xe0"
_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_CODE_STYLE = re.compile(r"(?i)\bcode\b|preformatted|verbatim|^macro")
_LIST_STYLE = re.compile(r"(?i)list (bullet|number)(?: ([2-5]))?")
_TOO_LARGE = "a Word file that unpacks to over 50 MB or a million nodes of XML; split it, or save it as text"


def is_word(data: bytes, suffix: str, media_type: str) -> bool:
    """Whether the data is a Word file. A download often has no name, so the names in its archive count too."""
    is_named = suffix in ("docx", "docm", "dotx", "doc") or "word" in media_type
    if data.startswith(_ZIP_MAGIC):
        return is_named or b"word/document" in data[-200_000:]
    return is_named and data.startswith(_OLD_OFFICE_MAGIC)


def _xml_parts(data: bytes) -> dict[str, bytes]:
    """Returns the archive's XML files. It counts bytes as they are unpacked, since the stated sizes may be false."""
    parts = {}
    bytes_left = _MAX_XML_BYTES
    nodes = 0
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = [entry for entry in archive.infolist() if entry.filename.endswith((".xml", ".rels"))]
        if len(entries) > _MAX_PARTS:
            raise Unreadable(f"a Word file of over {_MAX_PARTS:,} parts; split it, or save it as text")
        for entry in entries:
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is packed in a way that Word never uses")
            with archive.open(entry) as packed:
                part = parts[entry.filename] = packed.read(bytes_left + 1)
            bytes_left -= len(part)
            nodes += part.count(b"<") - part.count(b"</") + part.count(b"=")
            if bytes_left < 0 or nodes > _MAX_NODES:
                raise Unreadable(_TOO_LARGE)
            # Entities can expand without limit too. The NULs are dropped so that UTF-16 is checked as well.
            if b"<!DOCTYPE" in part.replace(b"\0", b""):
                raise ValueError("it declares a DOCTYPE, which Word never does")
    return parts


def _style_rules(styles: bytes) -> Iterator[str]:
    """Yields mammoth's rules for the file's headings, code and lists.

    mammoth knows Word's own headings by name. A template's headings are known by their outline level.
    """
    from lxml import etree

    def value(style: etree._Element, path: str) -> str:
        found = style.find(path)
        return "" if found is None else found.get(f"{_WORD}val", "")

    listed = etree.fromstring(styles).findall(f"{_WORD}style[@{_WORD}type='paragraph']")[:500]
    by_id = {style.get(f"{_WORD}styleId", ""): style for style in listed}
    for style in listed:
        name = value(style, f"{_WORD}name")
        level = ""
        ancestor = style
        for _ in range(10):
            level = level or value(ancestor, f"{_WORD}pPr/{_WORD}outlineLvl")
            ancestor = by_id.get(value(ancestor, f"{_WORD}basedOn"), ancestor)
        matcher = "p[style-name='{}']".format(re.sub(r"(['\\])", r"\\\1", " ".join(name.split())))
        if name.lower() == "title":
            yield f"{matcher} => h1:fresh"
        elif re.fullmatch("[0-8]", level):
            yield f"{matcher} => h{min(int(level) + 1, 6)}:fresh"
        elif _CODE_STYLE.search(name):
            yield f"{matcher} => pre:separator('\\n')"
        elif listing := _LIST_STYLE.fullmatch(name):
            outer = "ul|ol > li > " * (int(listing[2] or 1) - 1)
            yield f"{matcher} => {outer}{'ul' if listing[1].lower() == 'bullet' else 'ol'} > li:fresh"


def _html(data: bytes) -> str:
    import mammoth  # type: ignore[import-untyped]

    parts, checked = _xml_parts(data), io.BytesIO()
    with zipfile.ZipFile(checked, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    rules = _style_rules(parts["word/styles.xml"]) if "word/styles.xml" in parts else ()
    result = mammoth.convert_to_html(
        checked, style_map="\n".join(rules), include_embedded_style_map=False, convert_image=lambda _: []
    )
    return storable(result.value)


def convert(data: bytes) -> str:
    from ctxboxd.index.formats import html

    if data.startswith(_OLD_OFFICE_MAGIC):
        raise Unreadable("a Word file in the old format or with a password; save it as a plain .docx")
    try:
        page = _html(data)
    except Unreadable:
        raise
    except Exception as error:  # A damaged file can fail in any way.
        raise Unreadable(f"a damaged Word file ({storable(str(error)[:80])}); save it again from Word") from None
    if not (text := html.convert(page, None)).strip():
        raise Unreadable("a Word file without text, perhaps of pictures alone")
    return text
