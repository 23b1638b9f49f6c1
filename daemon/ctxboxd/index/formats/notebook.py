"""Converts a Jupyter notebook to Markdown: its cells in order, each with the start of its output."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import msgspec

from ctxboxd.index.formats.base import Unreadable, storable
from ctxboxd.index.formats.markdown import fenced, with_fence_closed
from ctxboxd.index.formats.omissions import omitted

_MAX_OUTPUT_LINES = 20
_MAX_OUTPUT_CHARACTERS = 1500
_DATA_URL = re.compile(r"data:[\w/+.;=-]{0,100};base64,[\w+/=]*(?:\n[\w+/=]{60,})*")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{200,}={0,2}")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# A picture or a widget leaves such a line as its text.
_PLACEHOLDER = re.compile(r"\[?<[\w.]+(?: [^<>\n]*)?>\]?")

_PASTED_PICTURE = re.compile(r"!\[([^\[\]\n]*)\]\((?:data:…|attachment:[^()\n]*)\)")

_Lines = str | list[str]


class _CellOutput(msgspec.Struct):
    text: _Lines = ""
    data: dict[str, Any] = {}
    ename: str = ""
    evalue: str = ""


class _NotebookCell(msgspec.Struct):
    cell_type: str
    source: _Lines = ""
    outputs: list[_CellOutput] = []
    # These two and `worksheets` belong to version 3 of the format.
    input: _Lines = ""
    level: int = 1


class _KernelLanguage(msgspec.Struct):
    name: str | None = None
    language: str | None = None


class _Metadata(msgspec.Struct):
    language_info: _KernelLanguage | None = None
    kernelspec: _KernelLanguage | None = None


class _Sheet(msgspec.Struct):
    cells: list[_NotebookCell] = []


class _Notebook(_Sheet):
    worksheets: list[_Sheet] = []
    metadata: _Metadata | None = None


def _joined(lines: _Lines) -> str:
    return _DATA_URL.sub("data:…", "".join(lines).replace("\r\n", "\n"))


def _printed(output: _CellOutput) -> str:
    if output.ename:
        return f"{output.ename}: {output.evalue}\n"
    if output.text:
        return _joined(output.text)
    shown = output.data.get("text/markdown") or output.data.get("text/latex") or output.data.get("text/plain") or ""
    text = _joined(msgspec.convert(shown, _Lines))
    return "" if not text or _PLACEHOLDER.fullmatch(text) else f"{text}\n"


def _omission(output: _CellOutput) -> str:
    """Returns the mark for an output that has no text to stand for it, or ""."""
    if any(kind.startswith("image/") for kind in output.data):
        return omitted("picture")
    rich = [kind for kind in output.data if not kind.startswith("text/plain")]
    return omitted("rich output", rich[0]) if rich and not _printed(output) else ""


def _short_output(cell: _NotebookCell) -> str:
    text = _BASE64.sub("…", _COLOUR.sub("", "".join(map(_printed, cell.outputs))))
    # A progress bar writes each of its states over the last.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.strip("\n").split("\n")]
    start = "\n".join(lines[:_MAX_OUTPUT_LINES])[:_MAX_OUTPUT_CHARACTERS]
    if start == "\n".join(lines):
        return start
    return f"{start}\n{omitted('output ending', f'{len(lines):,} lines in all')}"


def _blocks(notebook: _Notebook) -> Iterator[str]:
    metadata = notebook.metadata or _Metadata()
    language = (metadata.language_info or _KernelLanguage()).name or (metadata.kernelspec or _KernelLanguage()).language
    for cell in (cell for sheet in (notebook, *notebook.worksheets) for cell in sheet.cells):
        source = _joined(cell.source or cell.input).strip("\n")
        if cell.cell_type == "markdown":
            source = _PASTED_PICTURE.sub(lambda picture: omitted("picture", picture[1]), source)
            yield with_fence_closed(unicodedata.normalize("NFC", source))
        elif cell.cell_type == "heading":
            yield f"{'#' * min(max(cell.level, 1), 6)} {source}"
        elif source.strip():
            label = language if language and cell.cell_type == "code" else ""
            yield fenced(_BASE64.sub("…", source), label)
        if (output := _short_output(cell)).strip():
            yield fenced(output, "output")
        yield from map(_omission, cell.outputs)


def convert(text: str) -> str:
    if not text.strip():
        return ""
    try:
        blocks = list(_blocks(msgspec.convert(json.loads(text, strict=False), _Notebook)))
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        cause = "a merge conflict" if "\n<<<<<<< " in text else storable(str(error)[:100])
        raise Unreadable(f"a damaged notebook ({cause}); repair it, or save it again from Jupyter") from None
    return storable("\n\n".join(filter(str.strip, blocks))) + "\n"
