"""Picks out the lines that use a name, and lists them by file and enclosing definition. No I/O."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from ctxboxd.digest.budget import Packer, size_of_lines
from ctxboxd.digest.quoting import numbered
from ctxboxd.index.formats.base import HEADING_SEPARATOR
from ctxboxd.support.text import clean, counted, printable, shorten

_LINE_CHARACTERS, _LEAD_CHARACTERS, _HEADING_BYTES = 120, 50, 80
# If the uses don't all fit, this share of the bytes shows whole lines, and the rest gives only their numbers.
_SHARE_FOR_LINES = 0.6
_OMISSION_BYTES = 100


class Use(NamedTuple):
    file: str
    # The definition or section that the line is in.
    heading: str
    line: int
    text: str


class Uses(NamedTuple):
    name: str
    found: list[Use]
    # False if the name is so common that the search for it was cut short.
    is_complete: bool


class ReadChunk(NamedTuple):
    id: int
    file: str
    heading: str
    first_line: int
    last_line: int
    text: str


def whole_name(name: str) -> re.Pattern[str]:
    # The name comes first, so that the search for it is quick.
    literal = re.escape(name)
    return re.compile(rf"{literal}(?<!\w{literal})(?!\w)")


def name_to_list(query: str, name: str, hits: list[ReadChunk], definitions: set[int]) -> str:
    """Returns the text whose uses answer a query, or nothing if it isn't meant as a name in code.

    `name` is the last part of a query that is one name. A method's callers don't spell its class, so a name that the
    index defines is listed by that part. Any other, such as `os.path.join`, is listed as it was typed.
    """
    if hits[0].id in definitions:
        return name
    typed = query.split()[-1].strip("`").removesuffix("()")
    is_plain_word = typed == query.strip() and typed.isalpha() and (typed[1:].islower() or typed.isupper())
    return "" if is_plain_word else name if definitions else typed


def uses_in(chunk: ReadChunk, name: re.Pattern[str]) -> Iterator[Use]:
    for number, line in enumerate(chunk.text.split("\n"), chunk.first_line):
        if name.search(line):
            text = clean(line.encode()).strip()
            if len(text) > _LINE_CHARACTERS:
                at = match.start() if (match := name.search(text)) else 0
                start = max(0, min(at - _LEAD_CHARACTERS, len(text) - _LINE_CHARACTERS))
                end = start + _LINE_CHARACTERS
                text = f"{'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}"
            yield Use(chunk.file, chunk.heading.rpartition(HEADING_SEPARATOR)[2], number, text)


def _in_full(file: str, uses: list[Use]) -> list[str]:
    lines = [file]
    for heading, own in groupby(uses, lambda use: use.heading):
        if heading:
            lines.append(f"  in {shorten(heading, _HEADING_BYTES)}:")
        lines += [f"{'    ' if heading else '  '}{numbered(use.line, use.text)}" for use in own]
    return lines


def _numbers_only(file: str, uses: list[Use]) -> list[str]:
    return [f"{file} · {'lines' if len(uses) > 1 else 'line'} {', '.join(str(use.line) for use in uses)}"]


def list_uses(uses: Uses, budget: int) -> list[str]:
    """Returns the lines that list the uses. What doesn't fit is given by its lines' numbers, and then only counted."""
    files = [(file, [*own]) for file, own in groupby(uses.found, lambda use: use.file)]
    if not files and uses.is_complete:
        return [printable(f"--- no other line has {uses.name}")]
    count = f"{'' if uses.is_complete else 'at least '}{counted(len(uses.found), 'use')}"
    lines = [f"--- {count} of {uses.name} in {counted(len(files), 'file')}"]
    whole = [*lines, *(line for file in files for line in _in_full(*file))]
    if uses.is_complete and size_of_lines(whole) <= budget:
        return [*map(printable, whole)]
    packer = Packer(budget - size_of_lines(lines) - _OMISSION_BYTES)
    reserved = min(sum(size_of_lines(_numbers_only(*file)) for file in files), packer.limit * (1 - _SHARE_FOR_LINES))
    left_out = 0
    for file, own in files:
        # One file with very many uses must not crowd out the others.
        block = _in_full(file, own)
        if size_of_lines(block) > min(packer.free - reserved, packer.limit / min(len(files), 3)):
            block = _numbers_only(file, own)
        if packer.take_lines(*block):
            lines += block
        else:
            left_out += len(own)
    if left_out or not uses.is_complete:
        more = f"{left_out:,} more" if uses.is_complete else "more"
        lines.append(f"… {more} didn't fit; `source` narrows the search to a folder or a glob")
    return [*map(printable, lines)]
