"""The definitions of source, and the titles of prose."""

import re

from ctxboxd.support.text import indent_of

_MARKDOWN_TITLE = re.compile(r"(#{1,5}|={1,5}) \S")
_UNDERLINE = re.compile(r"([=~^-])\1{2,}$")
_MODIFIERS = (
    r"(?:(?:export|default|pub(?:\(\w+\))?|async|public|private|protected|static|abstract|final|unsafe) )"
)
_DEFINITION = re.compile(
    "|".join(
        (
            rf"\s*{_MODIFIERS}*(?:def|defp|defmodule|class|fn|func|function|impl|trait|module|sub)[ <]\W{{0,2}}\w",
            rf"\s*{_MODIFIERS}*(?:struct|enum|interface|type) \w+(?:$| ?[<={{]| (?:struct|interface|extends))",
            r"\s*(?:public|private|protected) [\w<>\[\], ]+\(|export (?:const|let) \w|\s*(?:describe|test|it)\([\"'`]",
            # A method without a keyword, and a function of C.
            r"\s{0,4}(?!if|for|while|switch|catch|else|return)(?:\w+ )?\w+\([^;]*\)(?:: [^;]+)? \{$",
            r"\w[\w *]{1,60}[ *]\w+ ?\(",
            # A section of settings or of help, a constant, and the line that `head` puts between files.
            r"\[\[?[\w.\"' -]+\]\]?$|[\w.-]+:$|[A-Z][A-Z ]{3,}$|[A-Z_]{3,} = |==> .+ <==$",
        )
    )
)
_SENTENCE = re.compile(r"[A-Za-z][^=;{}]* \w+ \w+ \w+ [^=;{}]*$|[\u3040-\u9fff]{4}")


def headings_of(lines: list[str]) -> dict[int, int]:
    """The depth of each definition or title, by its index."""
    definitions, titles, sentences, is_fenced = {}, {}, 0, False
    for at, line in enumerate(text[:300] for text in lines):
        is_fenced ^= line.startswith("```")
        if is_fenced:
            continue
        if title := _MARKDOWN_TITLE.match(line):
            titles[at] = len(title[1])
        elif _UNDERLINE.match(line) and at and lines[at - 1][:1].strip():
            titles[at - 1] = "=-~^".index(line[0]) + 1
        elif _SENTENCE.match(line) and "(" not in line[:40]:
            sentences += 1
        elif _DEFINITION.match(line):
            definitions[at] = indent_of(line.expandtabs(4))
    # In source, `#` starts a comment, and in prose, a definition is only an example.
    return titles if (titles and sentences > len(definitions) // 2) or not definitions else definitions
