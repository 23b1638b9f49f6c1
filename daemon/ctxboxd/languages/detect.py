"""Finds the runtime for a language, and remembers it. It reads the disk, so call it from a thread."""

import os

from msgspec.structs import replace

from ctxboxd.languages.language import Language
from ctxboxd.languages.search import Runtime, Search, start_of
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import Stamp, expand_home, programs_on, stamp

_SHARED_PINS = (".tool-versions", "mise.toml", ".mise.toml")
_MISE_PIN = ("MISE_CONFIG_DIR", ".config/mise", "config.toml")
_MOST_CACHED = 256


class RuntimeCache:
    """The runtimes found so far. Each holds until a program is installed, removed or selected."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[list[Stamp], Stamp, Runtime]] = {}

    def find(self, language: Language, configured: str | None, search: Search) -> Runtime:
        """A miss is never cached, so a runtime works as soon as it is installed."""
        home = search.env["HOME"]
        key = repr((language.name, configured, search.root, search.cwd, search.env, search.is_plain))
        watched = [*search.env["PATH"].split(":"), *search.anywhere_above(*language.pins, *_SHARED_PINS)]
        watched += [f"{home}/.tool-versions", *search.upwards(*language.project_folders)]
        for variable, usual, file in (_MISE_PIN, *language.user_pins):
            watched.append(f"{search.env.get(variable, f'{home}/{usual}')}/{file}")
        stamps = [stamp(path) for path in watched]
        if (entry := self._found.get(key)) and entry[:2] == (stamps, stamp(entry[2].program)):
            return entry[2]
        runtime = _first_usable(language, configured, search)
        runtime = replace(runtime, is_binary=not start_of(runtime.program).startswith(b"#!"))
        if len(self._found) >= _MOST_CACHED:
            self.forget()
        self._found[key] = stamps, stamp(runtime.program), runtime
        return runtime

    def forget(self) -> None:
        self._found.clear()


def _first_usable(language: Language, configured: str | None, search: Search) -> Runtime:
    programs = language.programs[-1:] if search.is_plain else language.programs
    candidates = language.candidates(search)
    if configured:
        named = expand_home(configured, search.env["HOME"])
        folder, name = os.path.split(os.path.join(search.root, named))
        found = programs_on(folder if "/" in named else search.env["PATH"], name)
        candidates = ((name if name in programs else programs[-1], program) for program in found)
    for kind, program in candidates:
        if runtime := language.examine(search, kind, program):
            return runtime
    why = "".join(f" {reason}." for reason in search.rejected[:3])
    if configured:
        raise Refusal(f"{language.name}.interpreter is {configured!r}, which can't be run.{why} Correct it.")
    raise Refusal(
        f"No {language.name} runtime was found: looked for {', '.join(programs)} on PATH.{why} "
        f"Install {language.package}, or set {language.name}.interpreter."
    )
