"""Finds the commands that a script in a language other than the shell starts, so that the rules can judge them.

The script isn't parsed. Its language's `Syntax` has the patterns that find calls such as `os.system("…")`.
"""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ctxboxd.support.text import unescape_c

# Patterns for string literals and comments. None searches again inside what an unclosed one has scanned, because
# that would take quadratic time.
DOUBLE, SINGLE, BACKTICK = (rf"(?<!\\){quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in "\"'`")
ONE_LINE = "|".join(rf"(?<!\\){quote}(?:[^{quote}\\\n]|\\.)*+{quote}" for quote in "'\"")
TRIPLE = r"""\"\"\".*?\"\"\"|'''.*?'''"""
BLOCK_COMMENT = r"/\*.*?(?:\*/|(?P<unclosed>\Z))"
HASH, SLASHES = r"(?<!\$)#[^\n]*", rf"//[^\n]*|{BLOCK_COMMENT}"
# Goes before a function's name, to rule out a method or a definition of that name.
BARE = r"(?<![\w.$>:])(?<!def )(?<!sub )(?<!function )"
# Never matches.
NOTHING = "(?!)"


class Syntax(NamedTuple):
    """Regular expressions for the few parts of a language that the rules need."""

    # A call that starts a process, up to its first argument.
    call: str
    comment: str = HASH
    string: str = f"{DOUBLE}|{SINGLE}"
    # An expression inside a string, such as ${name}.
    interpolation: str = NOTHING
    # The prefix or quote of the strings in which such expressions count, such as Python's f.
    interpolating: str = "\"|'''"
    # What else may stand between a call's arguments, apart from commas and brackets.
    between_arguments: str = NOTHING
    # Those of the calls whose first argument is a whole shell script, whatever follows it.
    script_call: str = NOTHING
    # An interpreter's name in a shell command, and its flag that takes code.
    interpreter: str = NOTHING
    code_flag: str = "-e"
    backticks_run: bool = False
    arguments_end_with_line: bool = False
    # Whether the arguments are joined with spaces and split again, so that one may hold several words.
    joins_arguments: bool = False
    # Takes a script, and returns more patterns like `call` for the names that its imports introduce.
    imported_calls: Callable[[str], Iterable[str]] | None = None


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
