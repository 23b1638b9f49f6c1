"""Turns a file's or a page's bytes into text, and divides that into chunks, which joined are the text again."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from ctxboxd.index.definitions import definitions_in
from ctxboxd.index.formats import asciidoc, binary, json_paths, markdown, notebook, openapi, rst
from ctxboxd.index.formats.base import BINARY, Cut, Unreadable
from ctxboxd.index.grammars import GRAMMARS
from ctxboxd.support.decoding import decode

# HTML and notebooks are converted to Markdown, so a `Text` never has those two formats.
Format = Literal["markdown", "rst", "asciidoc", "json", "openapi", "code", "text", "html", "notebook"]

_PROGRAM_SUFFIXES = frozenset(GRAMMARS).union(
    "scala sc dart lua ex exs sh bash zsh fish ps1 pl pm r zig sql proto groovy jl nim cr sol".split()
)
# Settings, styles and build files are chunked as code too.
_DECLARATIVE_SUFFIXES = "yaml yml toml ini cfg conf css mk cmake gradle tf bzl nix".split()
# A file without a known suffix is recognised by its name, or by the interpreter on its first line.
_BUILD_FILES = re.compile(r"(?:gnu)?makefile|dockerfile|containerfile|justfile|cmakelists\.txt|build\.bazel")
_RUBY_FILES = ("gemfile", "rakefile", "vagrantfile", "podfile")
_INTERPRETERS = {"python": "py", "node": "js", "ruby": "rb", "php": "php"}
_HTML_START = re.compile(r"(?i)\s*(?:<\?xml[^>]*>\s*)?<(?:!doctype html|html|body)\b")
_ASCIIDOC = re.compile(r"(?m)\A(?://.*\n|\s)*+= \S|^(?:\[(?:verse|source,.*)\]$|(?:ifn?def|include)::\S*\[)")
_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys(("md", "markdown", "mdx", "mdc"), "markdown"),
    **dict.fromkeys(("html", "htm", "xhtml"), "html"),
    **dict.fromkeys(("json", "jsonc", "geojson"), "json"),
    **dict.fromkeys(("adoc", "asciidoc", "asc"), "asciidoc"),
    "ipynb": "notebook",
    **dict.fromkeys(("rst", "rest"), "rst"),
    **dict.fromkeys(("csv", "tsv", "log", "jsonl", "ndjson"), "text"),
    **dict.fromkeys((*_PROGRAM_SUFFIXES, *_DECLARATIVE_SUFFIXES), "code"),
}
_MEDIA_TYPES: dict[str, Format] = {
    "markdown": "markdown",
    "asciidoc": "asciidoc",
    "ipynb": "notebook",
    "html": "html",
    "json": "json",
}
# The tags and attributes of templates such as Jinja's, ERB's and Angular's. In TeX, `{{` follows a command or a brace.
_TEMPLATE_SYNTAX = re.compile(
    r'(?<![\w^{}])\{\{[-#>]? ?[\w$.]|\{%-? ?\w|<%|<\?php|\s(?:\*ng\w+|\(\w+\)|\[\w+\]|th:\w+)="'
)
_RST_DIRECTIVE = re.compile(r"(?m)^\.\. (?:[\w:-]+::|_[\w-]+:$)")
_JSON_ESCAPES = re.compile(r"\\\\|(?:\\u[0-9a-fA-F]{4})+")


class Text(NamedTuple):
    content: str
    format: Format
    # For code: the file's suffix, without its dot.
    suffix: str = ""
    # The encoding that the bytes were read in, if it wasn't UTF-8.
    encoding: str = ""
    # The file's path, after which a Vue or Svelte component is named.
    path: str = ""


def _suffix_of(name: str) -> str:
    return name.lower().rpartition(".")[2]


def format_by_name(name: str) -> Format | None:
    """Returns a text file's format, as far as its suffix tells."""
    return _SUFFIXES.get(_suffix_of(name))


def is_code_file(name: str) -> bool:
    return format_by_name(name) == "code"


def is_program_file(name: str) -> bool:
    """Whether a file is code in a programming language, and not settings, styles or a build file."""
    return "." in name and _suffix_of(name) in _PROGRAM_SUFFIXES


def is_template(html: str) -> bool:
    """Whether HTML is a program's template. Converting one would lose its tags and the numbers of its lines."""
    return bool(_TEMPLATE_SYNTAX.search(html, 0, 2000))


def _basic_format(suffix: str, media_type: str, start: str) -> Format:
    """Returns the format that the media type states, or else the suffix, or else the start of the text."""
    by_name = _SUFFIXES.get(suffix)
    if by_type := next((kind for word, kind in _MEDIA_TYPES.items() if word in media_type), None):
        return "notebook" if (by_type, by_name) == ("json", "notebook") else by_type
    # A browser shows plain text as it is, whatever its address or its first line.
    if media_type == "text/plain" and by_name == "html":
        return "markdown"
    if by_name:
        return by_name
    if media_type != "text/plain" and _HTML_START.match(start):
        return "html"
    if _ASCIIDOC.search(start):
        return "asciidoc"
    return "json" if re.match(r'\s*(?:\{\s*"|\[\s*[{"[])', start) else "markdown"


def _implied_suffix(name: str, text: str) -> str | None:
    """Returns the suffix of the language that a build file or a script is written in."""
    name = name.lower().rpartition("/")[2]
    if name in _RUBY_FILES:
        return "rb"
    if text.startswith("#!"):
        first_line = text[:200].partition("\n")[0]
        return next((suffix for program, suffix in _INTERPRETERS.items() if program in first_line), "sh")
    return "sh" if _BUILD_FILES.match(name) else None


def _detect_format(suffix: str, media_type: str, text: str) -> Format:
    """Returns the format, and recognises notebooks and OpenAPI among JSON and YAML."""
    kind = _basic_format(suffix, media_type, text[:500])
    if kind == "json":
        if re.match(r'\s*\{\s*"cells"\s*:\s*\[', text) and '"nbformat"' in text and '"cell_type"' in text:
            return "notebook"
        return "openapi" if openapi.is_json(text) else kind
    is_yaml = suffix in ("yaml", "yml") or "yaml" in media_type or "openapi" in media_type
    if kind != "html" and (is_yaml or suffix not in _SUFFIXES) and openapi.is_yaml(text, is_yaml):
        return "openapi"
    return kind


def _known_charset(charset: str | None) -> tuple[str, str] | None:
    """Returns the encodings to try first for a server's charset, or None if chardet doesn't know that name."""
    from chardet.registry import lookup_encoding

    return ("utf-8", charset) if charset and charset.isprintable() and lookup_encoding(charset) else None


def extract(
    data: bytes,
    name: str,
    media_type: str = "",
    charset: str | None = None,
    url: str | None = None,
    encoding: str | None = None,
    isolates: bool = True,
) -> Text:
    """Returns a document's text, or raises `Unreadable`.

    `charset` is the encoding that a server claims, and `encoding` one that the caller knows to be right.
    If it `isolates`, a PDF or Office file is converted in a child process, so call this from a worker.
    """
    if converter := binary.converter_for(data, name, media_type):
        return Text(binary.run_limited(converter, data) if isolates else converter(data), "markdown")
    suffix = name.lower().removesuffix(".txt").rpartition(".")[2] if "." in name else ""
    text, encoding, is_binary = decode(data, encoding, _known_charset(charset))
    if is_binary:
        raise Unreadable(BINARY)
    text = text.rstrip("\0\x1a").replace("\0", "")
    # A lone CR ends a line only in files that have no other line ends.
    text = text.replace("\r\n", "\n").replace("\r", " " if "\n" in text else "\n")
    if suffix not in _SUFFIXES:
        suffix = _implied_suffix(name, text) or suffix
    kind = _detect_format(suffix, media_type, text)
    if kind == "markdown" and name.endswith(".txt") and suffix not in _SUFFIXES and _RST_DIRECTIVE.search(text):
        kind = "rst"
    elif kind == "html" and not media_type and name.startswith("/") and is_template(text):
        kind = "text"
    if kind == "html":
        from ctxboxd.index.formats import html

        text, kind = html.convert(text, url), "markdown"
    elif kind == "notebook":
        text, kind = notebook.convert(text), "markdown"
    elif kind != "code":
        text = unicodedata.normalize("NFC", text)
    if "\\u" in text and (kind == "json" or (kind == "openapi" and openapi.is_json(text))):
        text = _JSON_ESCAPES.sub(_unescape, text)
    if not text.strip():
        raise Unreadable("empty")
    return Text(text, kind, suffix if kind == "code" else "", encoding, path=name)


def _unescape(match: re.Match[str]) -> str:
    """Turns JSON's Unicode escapes into letters, so that they can be found. What JSON needs escaped stays so."""
    if match[0] == "\\\\":
        return match[0]
    text = bytes.fromhex(match[0].replace("\\u", "")).decode("utf-16-be", errors="replace")
    return "".join(
        letter if letter.isprintable() and letter not in '"\\' else f"\\u{ord(letter) & 0xFFFF:04x}" for letter in text
    )


CHARACTERS_PER_TOKEN = 4
# Where a long section is split, best first.
_BREAKS = ("\n\n", "\n", "。", ". ", ",", " ")
_ONLY_TITLE = re.compile(r"\s*(?:#+ [^\n]*|(?:[=*#-]+\n)?[^\n]*\n[=\-~^*#]+|[\[{]?\s*(?:\"[^\"]*\"\s*:\s*[\[{])?)\s*")


class Chunk(NamedTuple):
    heading: str
    first_line: int
    last_line: int
    text: str
    # For code, the names that it defines.
    names: tuple[str, ...] = ()


def _sections(content: str, cuts: list[Cut], joins_titles: bool) -> Iterator[tuple[int, int, str]]:
    """Yields each section's start, end and heading. `joins_titles` joins a lone title to its first subsection."""
    start = 0
    last = Cut(len(content), "")
    for cut, following in pairwise([Cut(0, ""), *cuts, last]):
        is_short = joins_titles and following.offset - cut.offset < 400
        is_parent = following is not last and following.heading.startswith(cut.heading)
        joins_next = is_short and is_parent and _ONLY_TITLE.fullmatch(content, cut.offset, following.offset)
        if following.offset > start and not joins_next:
            yield start, following.offset, cut.heading
            start = following.offset


def _chunk_end(content: str, start: int, size: int, fences: list[tuple[int, int]]) -> int:
    """Returns the best offset at which to end a chunk. That is never inside a code block that would fit in one."""
    limit = start + size
    for mark in _BREAKS:
        if (found := content.rfind(mark, start + size // 3, limit)) >= 0:
            limit = found + len(mark)
            break
    if fences and (index := bisect_right(fences, (limit, 0)) - 1) >= 0:
        opening, closing = fences[index]
        if limit < closing and closing - opening <= size:
            return closing if closing - start <= size else opening
    return limit


def chunks(text: Text, chunk_size: int) -> Iterator[Chunk]:
    """Yields the text's chunks in order. `chunk_size` is their largest size, in tokens."""
    content = text.content
    size = chunk_size * CHARACTERS_PER_TOKEN
    is_code = text.format == "code"
    cuts, fences = outline(text, size)
    names: list[tuple[int, str]] = []
    if is_code:
        cuts, names = definitions_in(content, text.suffix, size, text.path)
    line = 1
    for start, end, heading in _sections(content, cuts, joins_titles=not is_code):
        while start < end:
            stop = end if end - start <= size else _chunk_end(content, start, size, fences)
            piece = content[start:stop]
            own = tuple(name for _, name in names[bisect_left(names, (start,)) : bisect_left(names, (stop,))])
            yield Chunk(heading, line, line + piece.rstrip("\n").count("\n"), piece, own)
            line, start = line + piece.count("\n"), stop


def outline(text: Text, size: int) -> tuple[list[Cut], list[tuple[int, int]]]:
    """Returns where a document's sections begin, and the spans of its blocks of code. `size` is in characters."""
    content = text.content
    match text.format:
        case "json":
            return json_paths.cuts(content, size), []
        case "openapi":
            return openapi.cuts(content) or json_paths.cuts(content, size), []
        case "asciidoc":
            return asciidoc.scan(content)
        case "markdown":
            return list(markdown.cuts(content)), markdown.fenced_spans(content)
        case "rst":
            return list(rst.cuts(content)), []
    return [], []
