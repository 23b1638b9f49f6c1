"""Finds the commands that a script in a language other than the shell starts, and returns them as shell text.

The script isn't parsed. Its language's `Syntax` has the patterns that find calls such as `os.system("…")`.
"""

import re
import shlex
from collections.abc import Iterator

from ctxboxd.languages.syntax import BACKTICK, BLOCK_COMMENT, NOTHING, Syntax
from ctxboxd.policy.words import unescape_c

# Stands in shell text for a value that is known only when the script runs.
UNKNOWN_VARIABLE = "${ctxbox_unknown}"
# Ruby's %x(…) and Perl's qx(…) run a command, as backticks do.
_QUOTE_OPERATOR = r"(?:%x|\bqx\s*+)"
_QUOTED_COMMAND = BACKTICK + "".join(
    rf"|{_QUOTE_OPERATOR}\{start}(?:(?!{_QUOTE_OPERATOR}\{start})[^\{end}])*+\{end}"
    for start, end in ("()", "{}", "[]", "//")
)
_CONCATENATION = re.compile(r"\s*(?:\+|\.|<>)\s*")
_END_OF_ARGUMENTS = re.compile(r"[\]);{]|$|\w+\s*[=:]|\(?\w*(?:,\s*\w+)*\)?\s*=>|function|(?:or|and|if|unless)\b|\|\|")


def _tokens(pattern: str, code: str) -> Iterator[re.Match[str]]:
    for match in re.finditer(pattern, code, re.DOTALL):
        if match.lastgroup == "unclosed":
            # A /* that is never closed starts no comment, and neither does any later one.
            without_comments = re.compile(pattern.replace(BLOCK_COMMENT, NOTHING), re.DOTALL)
            yield from without_comments.finditer(code, match.start())
        else:
            yield match


def _string_value(syntax: Syntax, token: str) -> str:
    """Returns the text of a string literal, with UNKNOWN_VARIABLE for each interpolated expression."""
    start = re.match(r"""([^'"`]*)(\"\"\"|'''|.)""", token)
    assert start
    prefix, quote = start[1].lower(), start[2]
    body = token[start.end() : len(token) - len(quote) - prefix.count("#")]
    if re.search(syntax.interpolating, prefix + quote):
        body = re.sub(syntax.interpolation, UNKNOWN_VARIABLE, body)
    return body if "r" in prefix else unescape_c(body)


def _command_from_arguments(syntax: Syntax, code: str, position: int, takes_a_script: bool) -> str:
    """Reads a call's arguments from `position` up to the first that isn't a string, and returns shell text."""
    string = re.compile(syntax.string, re.DOTALL)
    arguments: list[str] = []
    separator = re.compile(rf"(?:\s|[,\[&]|\b(?:args|command|cmd)\s*[=:]|{syntax.between_arguments})*+")
    while True:
        between = separator.match(code, position)
        assert between
        is_concatenated = arguments and not between[0].strip()
        if is_concatenated and "\n" in between[0] and syntax.arguments_end_with_line:
            break
        if match := string.match(code, between.end()):
            arguments.append((arguments.pop() if is_concatenated else "") + _string_value(syntax, match[0]))
            position = match.end()
            operator = _CONCATENATION.match(code, position)
            if operator and string.match(code, operator.end()):
                position = operator.end()
            continue
        rest = code[between.end() : between.end() + 60]
        has_ended = _END_OF_ARGUMENTS.match(rest) or rest.startswith(".split(")
        if not arguments or (not has_ended and (is_concatenated or not takes_a_script)):
            arguments.append((arguments.pop() if is_concatenated else "") + UNKNOWN_VARIABLE)
        break
    if len(arguments) == 1 or takes_a_script:
        return arguments[0]
    if syntax.joins_arguments:
        return " ".join(arguments)
    return " ".join(word if word == UNKNOWN_VARIABLE else shlex.quote(word) for word in arguments)


def commands_in(syntax: Syntax, code: str) -> Iterator[str]:
    """Yields each command that the code starts, as shell text."""
    imported = syntax.imported_calls(code) if syntax.imported_calls else ()
    calls = "|".join([syntax.call, *sorted(set(imported))])
    quoted = _QUOTED_COMMAND if syntax.backticks_run else NOTHING
    # Strings and comments are matched too, so that a call inside one is skipped.
    for match in _tokens(f"(?P<call>{calls})|(?P<quoted>{quoted})|{syntax.string}|{syntax.comment}", code):
        if match["call"]:
            yield _command_from_arguments(syntax, code, match.end(), bool(re.match(syntax.script_call, match["call"])))
        elif match["quoted"]:
            body = re.sub(r"^(?:%x|qx\s*)?.", "", match["quoted"])[:-1]
            yield re.sub(syntax.interpolation, UNKNOWN_VARIABLE, body)
