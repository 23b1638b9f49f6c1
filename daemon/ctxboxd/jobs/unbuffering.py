"""Has a background job's programs print each line at once, as they would on a terminal. Call this from a thread."""

import os
import re
import shutil
from collections.abc import Callable
from zlib import crc32

from msgspec.structs import replace

from ctxbox.system import SYSTEM
from ctxboxd.languages.all_languages import LANGUAGES
from ctxboxd.languages.language import BOOT
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.plan import Plan
from ctxboxd.sandbox.scratch import ScratchFolders
from ctxboxd.support.files import read_small

_SOURCE = f"{BOOT}/line_buffered.c"
# The library puts the name of the job's stdout in its place.
_PLACEHOLDER = "_" * 32
# Two jobs may build at once, so each builds under a name of its own.
_BUILD = 'cc -shared -fPIC -nostdlib -fno-stack-protector -o "$2.$3" "$1" && mv "$2.$3" "$2"'
# These variables have no way to quote a path.
_SEPARATOR = re.compile(r"[\s:]")


def unbuffering_variables(
    env: dict[str, str], cache: str, scratch: ScratchFolders, backend: Backend, read_only: Plan
) -> dict[str, str]:
    """Returns the variables to set, with their values in `env` kept. `cache` is the project's cache for tools."""

    def run_confined(argv: list[str]) -> None:
        # A job may have left a link in the cache.
        scratch.run_in_new(backend, replace(read_only, writable=(cache,)), argv, {"PATH": os.defpath}, "/")

    added: dict[str, str] = {}
    if not _SEPARATOR.search(BOOT):
        for language in LANGUAGES:
            added |= language.unbuffering_options
    if not SYSTEM.has_proc:
        added["STDBUF1"] = "" if "STDBUF1" in env else "L"  # Apple's C library reads this; see setbuf(3).
    elif not _SEPARATOR.search(cache) and (library := _stdio_library(cache, run_confined)):
        added |= {"LD_PRELOAD": library, "CTXBOX_STDOUT": _PLACEHOLDER}
        # This is for a program whose own default options replace the library's.
        added["ASAN_OPTIONS"] = "verify_asan_link_order=0"
    return {name: f"{env.get(name, '')} {value}".strip() for name, value in added.items()}


def _stdio_library(cache: str, run_confined: Callable[[list[str]], None]) -> str | None:
    """Returns the library that sets C's buffer, or None if this machine has no compiler to build it.

    coreutils has one too, but it stops programs of another C library, and makes long pipelines many times slower.
    """
    library = f"{cache}/line-buffered-{crc32(read_small(_SOURCE) or b''):x}.so"
    if not os.path.isfile(library) and shutil.which("cc", path=os.defpath):
        run_confined(["/bin/sh", "-c", _BUILD, "sh", _SOURCE, library, os.urandom(4).hex()])
    return library if os.path.isfile(library) else None
