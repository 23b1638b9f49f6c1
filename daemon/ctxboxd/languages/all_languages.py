"""Lists every language. Settings, schemas, `doctor` and a job's environment all follow from this list."""

from ctxboxd.languages.c import C
from ctxboxd.languages.cpp import Cpp
from ctxboxd.languages.csharp import CSharp
from ctxboxd.languages.elixir import Elixir
from ctxboxd.languages.go import Go
from ctxboxd.languages.java import Java
from ctxboxd.languages.javascript import JavaScript
from ctxboxd.languages.language import Language
from ctxboxd.languages.perl import Perl
from ctxboxd.languages.php import Php
from ctxboxd.languages.python import Python
from ctxboxd.languages.r import R
from ctxboxd.languages.ruby import Ruby
from ctxboxd.languages.rust import Rust
from ctxboxd.languages.shell import Shell
from ctxboxd.languages.typescript import TypeScript
from ctxboxd.support.errors import BadArguments

SHELL = Shell()
LANGUAGES = (
    JavaScript(), TypeScript(), Python(), SHELL, Ruby(), Php(), Perl(), R(), Elixir(),
    Go(), Rust(), Java(), C(), Cpp(), CSharp(),
)  # fmt: skip
_BY_NAME = {name: language for language in LANGUAGES for name in (language.name, *language.aliases)}


def find_language(name: str) -> Language | None:
    return _BY_NAME.get(name.strip().lower())


def language_named(name: str) -> Language:
    """Returns the language with this name or alias, or raises BadArguments."""
    if language := find_language(name):
        return language
    known = ", ".join(language.name for language in LANGUAGES)
    raise BadArguments(f"Unknown language {name[:40]!r}. Use one of: {known}.")
