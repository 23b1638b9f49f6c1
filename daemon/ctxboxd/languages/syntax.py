"""Patterns that find where a script starts another program, so that the rules can judge that command."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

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
