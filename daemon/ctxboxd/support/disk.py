"""The looks at the disk of `os` and `glob`, noted for `support/survey.py`. Call these from a thread.

Code that goes into a kept result must look through these or `support/files.py`, and ruff holds it to that.
"""

import os
from contextlib import suppress
from fnmatch import fnmatch
from glob import glob as plain_glob
from glob import has_magic

from ctxboxd.support import survey


def exists(path: str) -> bool:
    survey.note_path(path)
    return os.path.exists(path)


def lexists(path: str) -> bool:
    survey.note_path(path)
    return os.path.lexists(path)


def is_dir(path: str) -> bool:
    survey.note_path(path)
    return os.path.isdir(path)


def is_file(path: str) -> bool:
    survey.note_path(path)
    return os.path.isfile(path)


def is_link(path: str) -> bool:
    survey.note_path(path)
    return os.path.islink(path)


def read_link(path: str) -> str:
    survey.note_path(path)
    return os.readlink(path)


def is_executable(path: str) -> bool:
    survey.note_status(path)
    return os.access(path, os.X_OK)


def status(path: str) -> os.stat_result:
    """Only its inode, mode and owner are noted. For its times there is `stamp`."""
    survey.note_status(path)
    return os.stat(path)


def entries(folder: str) -> list[os.DirEntry[str]]:
    """Where a link among them leads is not noted."""
    survey.note_listing(folder)
    with os.scandir(folder) as found:
        return list(found)


def names_in(folder: str) -> list[str]:
    survey.note_listing(folder)
    return os.listdir(folder)


def glob(pattern: str, root_dir: str | None = None) -> list[str]:
    steps = pattern.split("/") if survey.is_active() else []
    for count, step in enumerate(steps):
        above = "".join(f"{each}/" for each in steps[:count])
        for folder in plain_glob(above, root_dir=root_dir) if above else [""]:
            folder = os.path.join(root_dir or "", folder)
            if not has_magic(step):
                survey.note_path(os.path.join(folder, step))
                continue
            # The listing covers every match but a link, whose target may come or go.
            with suppress(OSError):
                for link in (each for each in entries(folder) if each.is_symlink() and fnmatch(each.name, step)):
                    survey.note_path(link.path)
    return plain_glob(pattern, root_dir=root_dir)


def make_folders(path: str) -> None:
    """Makes a folder that only its owner can enter, and those above it, unless it is there."""
    if not is_dir(path):
        os.makedirs(path, 0o700, exist_ok=True)
