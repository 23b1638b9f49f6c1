"""Patterns that find where a script starts another program, so that the rules can judge that command."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

# No opening mark is looked for inside what an earlier, unclosed one has scanned: that would be quadratic.
DOUBLE, SINGLE, BACKTICK = (rf"(?<!\\){quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in "\"'`")
ONE_LINE = "|".join(rf"(?<!\\){quote}(?:[^{quote}\\\n]|\\.)*+{quote}" for quote in "'\"")
TRIPLE = r"""\"\"\".*?\"\"\"|'''.*?'''"""
BLOCK_COMMENT = r"/\*.*?(?:\*/|(?P<unclosed>\Z))"
HASH, SLASHES = r"(?<!\$)#[^\n]*", rf"//[^\n]*|{BLOCK_COMMENT}"
# Stands before a function's name, where that is neither a method nor a definition.
BARE = r"(?<![\w.$>:])(?<!def )(?<!sub )(?<!function )"
NOTHING = "(?!)"


class Syntax(NamedTuple):
    """Regular expressions for the few parts of a language that the rules need."""

    # A call that starts a process, up to its first argument.
    call: str
    comment: str = HASH
    string: str = f"{DOUBLE}|{SINGLE}"
    # An expression inside a string, and what a string's opening must hold for those to count.
    interpolation: str = NOTHING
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
    # Finds more calls from a script's imports, where it gives them names of its own.
    imported_calls: Callable[[str], Iterable[str]] | None = None
