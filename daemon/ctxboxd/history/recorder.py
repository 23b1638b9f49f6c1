"""Finds the files that processes can write without another open, and so without stopping."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress


def _by_descriptor(pid: int) -> Iterator[str]:
    for number in os.listdir(f"/proc/{pid}/fd"):
        # The link's own mode says how the file was opened.
        with suppress(OSError):
            if os.lstat(link := f"/proc/{pid}/fd/{number}").st_mode & stat.S_IWUSR:
                yield os.readlink(link)


def _by_mapping(pid: int) -> Iterator[str]:
    with open(f"/proc/{pid}/maps", "rb") as mappings:
        shared = (line.rstrip(b"\n").split(None, 5) for line in mappings if b" rw-s " in line)
        yield from (os.fsdecode(fields[5]) for fields in shared if len(fields) > 5)


def open_for_writing(pids: Iterable[int]) -> set[str]:
    paths: set[str] = set()
    for pid in pids:
        with suppress(OSError):
            paths.update(_by_descriptor(pid), _by_mapping(pid))
    return paths
