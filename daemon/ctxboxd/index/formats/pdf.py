"""Converts a PDF to Markdown, with a heading for each page."""

import io
import logging

from pypdf import PdfReader
from pypdf.errors import FileNotDecryptedError

from ctxboxd.index.formats.base import Unreadable, storable


def convert(data: bytes) -> str:
    logging.getLogger("pypdf").setLevel(logging.ERROR)
    try:
        pages = [page.extract_text().strip() for page in PdfReader(io.BytesIO(data)).pages]
    except FileNotDecryptedError:
        raise Unreadable("a PDF that needs a password; save a copy without one") from None
    except Exception as error:  # A damaged file can fail in any way.
        raise Unreadable(f"a damaged PDF ({str(error)[:80]}); export it again") from None
    if not any(pages):
        raise Unreadable("a PDF without text, perhaps a scan")
    return storable("".join(f"# Page {number}\n\n{page}\n\n" for number, page in enumerate(pages, 1) if page))
