"""What ctxbox keeps on disk beside its runs: how large that is, and what of it can go. Call these from a thread."""

import glob
import math
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ctxboxd.config.scope import TOOL_CACHE, TOOL_STATE
from ctxboxd.project.renames import last_seen
from ctxboxd.project.workspace import key_of

# Each kind of data, and where a project's folder has it.
KINDS = {
    "runs": ("runs",),
    "tool caches": (TOOL_CACHE, TOOL_STATE),
    "copies for comparing": ("copies", "earlier"),
    "index": ("knowledge.db*",),
    "vectors": ("vectors-*",),
    "scripts' files": ("plugin-data",),
}
CACHES = (*KINDS["tool caches"], *KINDS["copies for comparing"])
_USE = ("runs", "log.jsonl", "knowledge.db", "knowledge.db-wal", "edits/log.jsonl", "plugin-data")


class Size(NamedTuple):
    bytes: int
    # False if time ran out, so that it is only a lower bound.
    is_whole: bool = True


def entries(data: str, patterns: Iterable[str]) -> list[str]:
    return [path for pattern in patterns for path in glob.glob(f"{glob.escape(data)}/{pattern}")]


def size_of(paths: Iterable[str], deadline: float = math.inf) -> Size:
    """It follows no link, and counts a file that has several names once."""
    waiting, blocks, seen = [*paths], 0, set[int]()
    while waiting and time.monotonic() < deadline:
        with suppress(OSError):
            status = os.lstat(path := waiting.pop())
            if status.st_nlink == 1 or status.st_ino not in seen:
                blocks += status.st_blocks
            if stat.S_ISDIR(status.st_mode):
                waiting += (f"{path}/{name}" for name in os.listdir(path))
            elif status.st_nlink > 1:
                seen.add(status.st_ino)
    return Size(blocks * 512, not waiting)


def last_use(data: str) -> float:
    """Clearing old runs counts as a use too, which only keeps a project longer."""
    return max(map(os.path.getmtime, entries(data, _USE)), default=0)


def projects_in(projects_dir: str) -> list[str]:
    return entries(projects_dir, ["*"])


def of_deleted_projects(projects_dir: str) -> Iterator[tuple[str, str]]:
    """Gives each one's data and link. If the folder above is gone too, its disk may only be unplugged."""
    for link, project in last_seen(projects_dir):
        above = os.path.dirname(project)
        with suppress(OSError):
            if not os.path.lexists(project) and (os.listdir(above) or not _may_be_a_mount(above)):
                yield f"{projects_dir}/{key_of(project)}", link


def _may_be_a_mount(folder: str) -> bool:
    return folder.startswith(("/mnt", "/media", "/run/media", "/Volumes", "/net"))
