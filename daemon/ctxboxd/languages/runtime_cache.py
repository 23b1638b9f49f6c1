"""Finds the runtime for a language, and caches it. This reads the disk, so call it from a thread."""

import os
from typing import NamedTuple

from msgspec.structs import replace

from ctxboxd.languages.language import Language, UserPin
from ctxboxd.languages.runtime import Runtime, RuntimeSearch, first_bytes
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import Stamp, expand_home, programs_on, stamp

_SHARED_PINS = (".tool-versions", "mise.toml", ".mise.toml")
_MISE_PIN = UserPin("MISE_CONFIG_DIR", ".config/mise", "config.toml")
_MAX_CACHED = 256


class _CachedRuntime(NamedTuple):
    runtime: Runtime
    program_stamp: Stamp
    deciding_stamps: list[Stamp]


class RuntimeCache:
    """The runtimes found so far. Each holds until a program is installed, removed or selected."""

    def __init__(self) -> None:
        self._found: dict[str, _CachedRuntime] = {}

    def find(self, language: Language, configured: str | None, search: RuntimeSearch) -> Runtime:
        """Returns a language's runtime, or raises Refusal. `configured` is its `interpreter` setting.

        A miss is never cached, so a runtime works as soon as it is installed. This reads the disk: use a thread.
        """
        key = repr((language.name, configured, search.root, search.cwd, search.env, search.is_plain))
        stamps = [stamp(path) for path in _deciding_paths(language, search)]
        cached = self._found.get(key)
        if cached and cached.deciding_stamps == stamps and cached.program_stamp == stamp(cached.runtime.program):
            return cached.runtime
        runtime = _first_usable(language, configured, search)
        runtime = replace(runtime, is_binary=not first_bytes(runtime.program).startswith(b"#!"))
        if len(self._found) >= _MAX_CACHED:
            self.forget()
        self._found[key] = _CachedRuntime(runtime, stamp(runtime.program), stamps)
        return runtime

    def forget(self) -> None:
        self._found.clear()


def _deciding_paths(language: Language, search: RuntimeSearch) -> list[str]:
    """Returns the folders and files in which a change could select another runtime."""
    home = search.env["HOME"]
    paths = [*search.env["PATH"].split(":"), *search.anywhere_above(*language.pins, *_SHARED_PINS)]
    paths += [f"{home}/.tool-versions", *search.upwards(*language.project_folders)]
    for pin in (_MISE_PIN, *language.user_pins):
        folder = search.env.get(pin.variable, f"{home}/{pin.default_folder}")
        paths.append(f"{folder}/{pin.file}")
    return paths


def _first_usable(language: Language, configured: str | None, search: RuntimeSearch) -> Runtime:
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
