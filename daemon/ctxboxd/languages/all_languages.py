"""Lists every language. Settings, schemas, `doctor` and a job's environment all follow from this list."""

from ctxboxd.languages import (
    c,
    cpp,
    csharp,
    elixir,
    go,
    java,
    javascript,
    perl,
    php,
    python,
    r,
    ruby,
    rust,
    shell,
    typescript,
)
from ctxboxd.languages.language import Language
from ctxboxd.support.errors import BadArguments

SHELL = shell.Shell()
LANGUAGES = (
    javascript.JavaScript(),
    typescript.TypeScript(),
    python.Python(),
    SHELL,
    ruby.Ruby(),
    php.Php(),
    perl.Perl(),
    r.R(),
    elixir.Elixir(),
    go.Go(),
    rust.Rust(),
    java.Java(),
    c.C(),
    cpp.Cpp(),
    csharp.CSharp(),
)
_BY_NAME = {name: language for language in LANGUAGES for name in (language.name, *language.aliases)}


def find_language(name: str) -> Language | None:
    """Returns the language with this name or alias, or None."""
    return _BY_NAME.get(name.strip().lower())


def language_named(name: str) -> Language:
    """Returns the language with this name or alias, or raises BadArguments."""
    if language := find_language(name):
        return language
    known = ", ".join(language.name for language in LANGUAGES)
    raise BadArguments(f"Unknown language {name[:40]!r}. Use one of: {known}.")
