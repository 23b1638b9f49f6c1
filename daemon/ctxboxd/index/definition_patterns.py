"""Finds definitions by their keywords and their indentation, in the languages that have no grammar here. No I/O."""

import re
from functools import cache
from typing import Literal, NamedTuple

# "titled" is a call such as `it("adds", …)`, and "" is a node that defines nothing.
Kind = Literal["function", "container", "namespace", "value", "titled", "section", ""]


class Span(NamedTuple):
    """A definition under its qualified name. Its offsets count bytes."""

    name: str
    kind: Kind
    # Where the comments above it begin, and where the definition itself does.
    start: int
    offset: int
    end: int


def unqualified(name: str) -> str:
    return re.split(r"[.:\\]", name)[-1]


# No group here is possessive, because Python before 3.11.5 mismatches those that hold a lookahead.
_MODIFIERS = r"""(?:(?:@[\w.]++(?:\([^()\n]{0,200}\))?|(?:private|protected)(?:\[\w+\])?|export|default|public|internal
    |static|async|pub|abstract|final|open|override|local|suspend|data|case|sealed|implicit|lazy|inline|transparent
    |opaque|package|nonisolated|fileprivate|mutating|extern|base
    |(?:mixin|enum|annotation|inner)(?=[ ]class)|class(?=[ ](?:func|var)[ ]))[ ]){0,6}"""
_NAME = r"[A-Za-z_$\x80-\xff][\w$.:?!\x80-\xff-]{0,100}+"
_CONTAINERS = "class|struct|enum|trait|interface|impl|module|defmodule|defprotocol|object|protocol|mixin|extension"
_FUNCTIONS = "defp?|defmacrop?|defguardp?|defdelegate|function|func|fun|fn|sub|proc|macro|type"
# In each form, the last group holds the name, and is called after its kind.
_COMMON_FORMS = (
    rf"(?:{_CONTAINERS})[ ]++(?P<container>{_NAME})",
    rf"(?:{_FUNCTIONS})[ ]++(?P<function>{_NAME})",
    # A shell's `name() {`, and R's or Lua's `name = function(`.
    rf"(?P<function_2>{_NAME})(?=[ ]?\(\)\s*+[{{(]|[ ]*+(?:<-|=)[ ]*+function[ ]?\()",
)
# A function that begins with its type, as in C. Statements look much the same, so their keywords are ruled out.
_TYPED_FUNCTION = r"""
    (?!(?:return|await|yield|throw|else|new|if|for|while|switch|catch|assert|in|is|as|with|extends|implements|on)\b)
    (?:\w++(?:<[\w<>?,.() ]{0,150}>)?[?\[\]]*+[ ]){1,3}(?!Function\b)(?P<function_3>[\w$.]++)
    (?=(?:(?:<[\w<>?, ]{0,80}>)?\((?:[^()]|\([^()]{0,400}+\)){0,2000}\)|[ ](?==>|\{))
    \s*+(?:(?:async|sync)\*?\s*+|throws[ ][\w, ]++)?(?:\{|=>|:))"""
_SCALA_VALUE = r"(?:val|var|given)[ ](?P<value>\w++)"
_OWN_FORMS = {
    "scala": (_SCALA_VALUE,),
    "sc": (_SCALA_VALUE,),
    "dart": (_TYPED_FUNCTION, r"(?:typedef|const)[ ](?:[\w<>?, ]{1,80}[ ])?(?P<value>\w++)(?=[ ]=)"),
    "groovy": (_TYPED_FUNCTION,),
    "zig": (r"const[ ](?P<container_2>\w++)(?=[ ]=[ ](?:packed[ ]|extern[ ])?(?:struct|enum|union)\b)",),
    "sol": (r"(?:contract|library)[ ](?P<container_2>\w++)", r"(?:modifier|event|error)[ ](?P<function_3>\w++)"),
    "proto": (r"(?:message|service)[ ](?P<container_2>\w++)", r"rpc[ ](?P<function_3>\w++)"),
    "cmake": (r"(?i:function|macro)[ ]?\([ ]?(?P<function_3>\w++)",),
    "sql": (
        r"""(?i:create[ ](?:or[ ]replace[ ])?(?:\w++[ ])?(?:table|view|function|procedure|trigger|index|type)
        [ ](?:if[ ]not[ ]exists[ ])?)["`]?(?P<function_3>[\w.]++)""",
    ),
}
# These hold data, where a line that begins with a keyword is prose.
_DATA_SUFFIXES = ("yaml", "yml", "toml", "ini", "cfg", "conf", "css")
# Long comments and docs, whose examples would pass for definitions.
_SKIPPED = r"""(?s:/\*[*\s].*?(?:\*/|\Z)|--\[\[.*?(?:\]\]|\Z)
    |@\w*doc[ ](?:~[sS])?"{3}.*?(?:"{3}|\Z)|=(?:pod|head\d).*?(?:\n=cut|\Z))"""
_COMMENT = re.compile(rb"[ \t]*+(?:@|#(?!!)|//|--|/\*|\*(?![.)]))")
_CLOSER = rb"(?:[})\]]++[;,]?|end\w*+(?:\(\w*\))?[),;]*+)[ \t]*+(?:(?:\#|--|//)[^\n]*+)?$"
_MAX_COMMENT_LINES = 200


@cache
def _pattern_for(suffix: str) -> re.Pattern[bytes]:
    forms = "|".join((*_COMMON_FORMS, *_OWN_FORMS.get(suffix, ())))
    return re.compile(rf"(?mx)^(?P<indent>[ \t]{{0,12}}+)(?:{_SKIPPED}|{_MODIFIERS}(?:{forms}))".encode())


def _line_end(source: bytes, offset: int) -> int:
    return source.find(b"\n", offset) + 1 or len(source)


def _comments_start(source: bytes, offset: int, floor: int, blocks: dict[int, int]) -> int:
    """Returns where the comments right above a line begin. `blocks` maps each long comment's end to its start."""
    for _ in range(_MAX_COMMENT_LINES):
        above = blocks.get(offset, source.rfind(b"\n", 0, max(offset - 1, 0)) + 1)
        if not floor <= above < offset or not _COMMENT.match(source, above):
            break
        offset = above
    return offset


def _body_end(source: bytes, offset: int, indent: int, limit: int) -> int:
    """Returns the end of the definition on the line at `offset`. `limit` is the next one that isn't inside it."""
    start = _line_end(source, offset)
    # A line that opens the body or closes the parameters isn't indented, and still belongs to the definition.
    outdented = re.compile(rb"(?m)^[ \t]{0,%d}+(?!\{|[)\]][^\n]*(?:[{=]|\bdo)$)\S" % indent)
    following = outdented.search(source, start, limit)
    end = following.start() if following else limit
    # A here-document or a label may be outdented too, so a closing line is the better sign.
    closer = re.compile(rb"(?m)^[ \t]{%d}%s" % (indent, _CLOSER))
    has_body = bool(source[start:end].strip())
    if closing := closer.search(source, end, limit) if has_body else closer.match(source, end, limit):
        return _line_end(source, closing.start())
    return _line_end(source, offset + len(source[offset:end].rstrip()))


def spans_by_pattern(source: bytes, suffix: str) -> list[Span]:
    """Returns the definitions in order."""
    found, blocks = [], {}
    for match in () if suffix in _DATA_SUFFIXES else _pattern_for(suffix).finditer(source):
        if match.lastgroup == "indent":
            blocks[_line_end(source, match.end())] = match.start()
        else:
            found.append(match)
    # Each definition ends, at the latest, where the next one begins that is indented no further.
    limits = [len(source)] * len(found)
    unclosed: list[int] = []
    for index, match in enumerate(found):
        while unclosed and len(found[unclosed[-1]]["indent"]) >= len(match["indent"]):
            limits[unclosed.pop()] = match.start()
        unclosed.append(index)
    spans: list[Span] = []
    enclosing: list[Span] = []
    floor = 0
    for match, limit in zip(found, limits, strict=True):
        group, offset = match.lastgroup or "", match.start()
        while enclosing and enclosing[-1].end <= offset:
            floor = max(floor, enclosing.pop().end)
        kind: Kind = "value" if group == "value" else "container" if group.startswith("container") else "function"
        name = match[group].decode(errors="ignore").rstrip(":.")
        if enclosing:
            if kind == "value" and enclosing[-1].kind != "container":
                continue
            name, limit = f"{enclosing[-1].name}.{name}", min(limit, enclosing[-1].end)
        end = _body_end(source, offset, len(match["indent"]), limit)
        spans.append(Span(name, kind, _comments_start(source, offset, floor, blocks), offset, end))
        enclosing.append(spans[-1])
        floor = _line_end(source, offset)
    return spans
