"""Finds what the programs on PATH need in order to run. Call these from a thread.

There can be thousands, so a kept result depends on their folders' times, and not on each of them.
"""

import os
import re
from collections.abc import Iterator, Sequence

from ctxboxd.languages.runtime import first_bytes
from ctxboxd.sandbox.home.links import Links, entries_in
from ctxboxd.support import disk, survey
from ctxboxd.support.files import within_any

_PROGRAM_FOLDERS = ("bin", "sbin", "libexec", "shims", "condabin")
# A folder that has one of these is an installation, such as a virtual environment, Conda, a JDK, Go or Homebrew.
_MARKS_OF_AN_INSTALLATION = """pyvenv.cfg conda-meta lib/modules pkg/tool Cellar lib/node_modules lib/rustlib
    lib/googlecloudsdk bin/cache/dart-sdk bin/m2.conf lib/std""".split()
# Any other folder may be someone's project, or hold a login, so only these parts of it are shown.
_PARTS_OF_AN_INSTALLATION = """bin sbin lib lib64 libexec include share man jre node_modules versions version plugins
    installs stdlib""".split()
# It captures the interpreter of a script. pip writes the second form for a path that is long or has a space.
_INTERPRETER = re.compile(rb"""#! ?(?:/bin/sh\n'''exec' ["']?(/.+?)["']? "\$0"|(/\S+))""")
_CODE, _MAX_MODULES = re.compile(r"\.(?:py|[cm]?js|rb|pm|pl|sh|bash|php)$|/(?:lib|node_modules)$"), 40
# Windows's programs can't run in a sandbox, and listing their folders is slow.
_ON_A_WINDOWS_DRIVE = re.compile(r"/mnt/[a-z]/")


def needed_by_programs(search_path: str, closed: Sequence[str], home: str, links: Links) -> Iterator[str]:
    """Yields the folders on PATH, the installations around them, and the same for the programs that they lead to."""
    folders = [path for path in search_path.split(":") if path.startswith("/") and not _ON_A_WINDOWS_DRIVE.match(path)]
    seen = set()
    for spelled in folders:
        if (folder := links.follow(spelled)) is None or folder in seen:
            continue
        seen.add(folder)
        is_closed = within_any(folder, closed)
        if is_closed:
            yield folder
            yield from _installation_around(folder, home, links)
        for program in _programs_used_from(folder, is_closed):
            if not within_any(program, closed) and not within_any(os.path.realpath(program), closed):
                continue
            real = links.follow(program)
            if not real or not os.path.isfile(real) or not os.access(real, os.X_OK):
                continue
            yield real
            if package := re.match(r".*?/node_modules(?=/)", real):
                yield package[0]
            elif os.path.islink(program) and os.path.dirname(real) not in (home, *links.shared):
                yield from _code_beside(real)
            # The interpreter of a virtual environment is a link, whose own folder counts as much as its target's.
            for place in map(os.path.dirname, (program, real)):
                if os.path.basename(place) in _PROGRAM_FOLDERS or _is_an_installation(place):
                    folders.append(place)


def _programs_used_from(folder: str, is_closed: bool) -> Iterator[str]:
    """Yields the target of each link in the folder. In a closed one, it also yields each script's interpreter."""
    survey.note_content(folder)
    for entry in entries_in(folder):
        if entry.is_symlink():
            yield entry.path
        if is_closed and entry.is_file() and os.access(entry.path, os.X_OK):
            yield entry.path
            if script := _INTERPRETER.match(first_bytes(entry.path)):
                yield os.fsdecode(script[1] or script[2])


def _code_beside(script: str) -> list[str]:
    """Returns the modules that a script may load from its own folder."""
    folder = os.path.dirname(script)
    if os.path.basename(folder) in _PROGRAM_FOLDERS or not first_bytes(script).startswith(b"#!"):
        return []
    entries = sorted(entry.path for entry in entries_in(folder) if not entry.name.startswith("."))
    code = (path for path in entries if _CODE.search(path) or os.path.exists(f"{path}/__init__.py"))
    return [*code][:_MAX_MODULES]


def _installation_around(folder: str, home: str, links: Links) -> list[str]:
    prefix = os.path.dirname(folder)
    if os.path.basename(folder) not in _PROGRAM_FOLDERS:
        return []
    if prefix in (home, *links.shared):
        return [f"{prefix}/{name}" for name in ("lib", "lib64", "libexec", "include")]
    if _is_an_installation(prefix):
        return [prefix]
    return [f"{prefix}/{name}" for name in _PARTS_OF_AN_INSTALLATION]


def _is_an_installation(folder: str) -> bool:
    if not any(disk.exists(f"{folder}/{mark}") for mark in _MARKS_OF_AN_INSTALLATION):
        return False
    # `python -m venv .` makes a project look like one.
    return not (disk.exists(f"{folder}/pyvenv.cfg") and disk.exists(f"{folder}/.git"))
