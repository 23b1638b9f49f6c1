"""The language table."""

from msgspec import Struct

from ctxboxd.errors import BadArguments


class Language(Struct, frozen=True):
    name: str
    aliases: tuple[str, ...]
    # The first one found wins.
    programs: tuple[str, ...]
    install: str
    # Files that tell a version manager which version the project wants.
    pins: tuple[str, ...] = ()


_NODE_PINS = (".node-version", ".nvmrc")
LANGUAGES = (
    Language("javascript", ("js", "node"), ("bun", "node"), "Node.js (nodejs) or Bun", _NODE_PINS),
    Language(
        "typescript",
        ("ts",),
        ("bun", "tsx", "ts-node", "node"),
        "Bun, tsx (npm install -g tsx) or Node.js 22.6 or later",
        _NODE_PINS,
    ),
    Language("python", ("py", "python3"), ("python", "python3"), "Python 3 (python3)", (".python-version",)),
    Language("shell", ("bash", "sh"), ("bash", "sh"), "bash"),
    Language("ruby", ("rb",), ("ruby",), "Ruby (ruby)", (".ruby-version",)),
    Language("php", (), ("php",), "PHP (php-cli)"),
    Language("perl", ("pl",), ("perl",), "Perl (perl)"),
    Language("r", ("rscript",), ("Rscript",), "R (r-base-core)"),
    Language("elixir", ("exs",), ("elixir",), "Elixir (elixir)"),
    Language("go", ("golang",), ("go",), "Go (golang-go)"),
    Language(
        "rust", ("rs",), ("rustc",), "Rust (rustc, or rustup)", ("rust-toolchain", "rust-toolchain.toml")
    ),
)
_BY_NAME = {name: language for language in LANGUAGES for name in (language.name, *language.aliases)}


def find_language(name: str) -> Language | None:
    return _BY_NAME.get(name.strip().lower())


def language_named(name: str) -> Language:
    if language := find_language(name):
        return language
    known = ", ".join(language.name for language in LANGUAGES)
    raise BadArguments(f"Unknown language {name[:40]!r}. Use one of: {known}.")
