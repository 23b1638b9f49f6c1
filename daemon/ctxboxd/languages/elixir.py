"""Elixir. A variable can't begin with a capital there, so scripts get file_path and file_content."""

import re

from ctxboxd.languages.language import Language
from ctxboxd.languages.syntax import DOUBLE, SINGLE, TRIPLE, Syntax


class Elixir(Language):
    name = "elixir"
    aliases = ("exs",)
    suffix = ".exs"
    programs = ("elixir",)
    package = "Elixir (elixir)"
    passed_variables = "MIX_HOME ERL_LIBS"
    definition = '{name} = File.read!("{file}"); _ = {name}; '
    syntax = Syntax(
        call=r"(?:\bSystem\.(?:cmd|shell)|:os\.cmd)\s*\(?",
        string=f"{TRIPLE}|(?:~[cs])?(?:{DOUBLE}|{SINGLE})",
        interpolation=r"#\{[^}]{0,500}\}",
        interpreter="elixir",
    )

    def mentions(self, code: str, variable: str) -> bool:
        return super().mentions(code.upper(), variable)

    def with_variables(self, code: str, variables: dict[str, str]) -> str:
        code = re.sub(r"""(?<!["'\w$])FILE_(?:PATH|CONTENT)\b""", lambda name: name[0].lower(), code)
        lowered = {name.lower(): file for name, file in variables.items() if name != "FILE"}
        return super().with_variables(code, lowered)
