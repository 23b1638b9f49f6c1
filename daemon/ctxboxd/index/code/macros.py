"""Blanks the macros that would mislead a parser of C++. Every byte keeps its place. No I/O."""

import re

_MACRO = rb"[A-Z][A-Z0-9]*+_[A-Z0-9_]*+(?:\((?:[^()]|\([^()]{0,200}\)){0,400}+\))?"
_MISLEADING = re.compile(
    # It has a line to itself, as those that open a namespace or stand for a template's header do.
    rb"(?m)(?<!\\\n)^[ \t]*+(%s)[ \t]*+(?=(?://.*)?\n(?!\s*+[{:,)|]))" % _MACRO
    # It stands for `public:` or `private:`.
    + rb"|^[ \t]*+([A-Z]++_[A-Z_]++:)$"
    # It marks a class as exported.
    + rb"|\b(?:class|struct) (%s|[A-Z]{3,}+)(?=\s+(?!final\b)\w+\s*+(?:final\s*+)?[:{<])" % _MACRO
    # It stands before a declaration's type.
    + rb"|^[ \t]*+(?:(?:static|inline|friend|template ?<[^\n]{0,200}>) )*+(%s)(?= \w[\w:<>]*+[ *&]++[\w~])"
    % _MACRO
    # It stands between a function's parameters and its body.
    + rb"|\)(?: const)? (%s)(?=\s*+[{;:])" % _MACRO
)
_NOT_A_LINE_END = re.compile(rb"[^\n]")


def _blanked(match: re.Match[bytes]) -> bytes:
    start, end = (place - match.start() for place in match.span(match.lastindex or 0))
    return match[0][:start] + _NOT_A_LINE_END.sub(b" ", match[0][start:end]) + match[0][end:]


def without_macros(source: bytes) -> bytes:
    return _MISLEADING.sub(_blanked, source)
