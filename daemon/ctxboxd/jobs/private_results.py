"""Points out a write that the overlay kept private, where the script most likely meant it for the user."""

import os
import re

from ctxboxd.project.caller import Caller
from ctxboxd.support.files import is_within, within_any
from ctxboxd.support.text import printable

_FOR_TOOLS_ALONE = (".cache", ".local/state")
_PUSHED_TO = re.compile(r"(.*\.git)/refs/heads/")


def private_results(caller: Caller, code: str, kept: list[str]) -> list[str]:
    """`kept` is the files and whole folders that the job left. This looks at the disk, so call it from a thread."""
    if not kept:
        return []
    home = os.path.realpath(caller.home)
    starts = "|".join([r"~|\$HOME|\$\{HOME\}", re.escape(caller.home), re.escape(home)])
    endings = re.findall(rf"""(?:{starts})"?(/\.[\w./@+-]*\w)""", code)
    named = [os.path.realpath(home + ending) for ending in list(dict.fromkeys(endings))[:20]]
    # A version manager remakes its shims whenever a shell starts.
    programs = {folder for folder in caller.search_path.split(":") if not folder.endswith("/shims")}
    caches = [f"{home}/{name}" for name in _FOR_TOOLS_ALONE]
    kept = [path for path in kept if not within_any(path, caches)]
    results = [
        *(path for path in named if any(is_within(path, each) or is_within(each, path) for each in kept)),
        *(os.path.dirname(path) for path in kept if os.path.dirname(path) in programs),
        *(found[1] for found in map(_PUSHED_TO.match, kept) if found and os.path.isdir(found[1])),
    ]
    return [
        f"note: only this project's jobs see what was written to {printable(path)}; the user's copy is unchanged"
        for path in results[:1]
    ]
