"""Lets git work beside hidden files, which it could neither read nor pass over.

In the index that the job reads they are marked skip-worktree, and in its info/exclude they are ignored.
The mark is taken off again before an index is saved, so the user's own git never sees it.
"""

import os
import re
from contextlib import suppress
from itertools import takewhile

from ctxboxd.git import index_file
from ctxboxd.supervisor.syscall import Syscall
from ctxboxd.support import kernel
from ctxboxd.support.safe_path import SafePath


def _read(path: str) -> tuple[bytes, os.stat_result]:
    with SafePath(path) as place, place.open() as file:
        return file.read(), os.fstat(file.fileno())


class GitView:
    """One checkout's index and info/exclude, as a job sees them."""

    def __init__(self, top: str, index: str, exclude: str, hidden: tuple[str, ...]) -> None:
        self.index, self._exclude = index, exclude
        self._names = tuple(
            os.fsencode(f"{path[len(top) + 1 :]}/") for path in hidden if path.startswith(f"{top}/")
        )

    def serve(self, call: Syscall, path: str, flags: int) -> int | None:
        """Opens the job's version of the path, if it has one."""
        if path not in (self.index, self._exclude):
            return None
        content, status = _read(path)
        if path == self._exclude:
            patterns = (
                re.sub(rb"[\\*?\[ ]", rb"\\\g<0>", name[:-1]) for name in self._names if b"\n" not in name
            )
            content += b"".join(b"\n/%s\n" % pattern for pattern in patterns)
        elif hidden := self._hidden_entries(content):
            content = index_file.with_skipping(content, hidden, is_skipped=True)
        else:
            return None
        memory = kernel.memory_file(content)
        try:
            # git compares its entries' times with that of the index.
            os.utime(memory, ns=(status.st_atime_ns, status.st_mtime_ns))
            return call.hand_over(memory, flags)
        finally:
            os.close(memory)

    def before_saving(self, lock: str) -> None:
        """`lock` is about to become the index."""
        with suppress(FileNotFoundError):
            users = {entry.path for entry in self._hidden_entries(_read(self.index)[0]) if entry.is_skipped}
            content, status = _read(lock)
            if ours := [
                entry
                for entry in self._hidden_entries(content)
                if entry.is_skipped and entry.path not in users
            ]:
                with SafePath(lock) as place, place.open(os.O_WRONLY | os.O_TRUNC) as file:
                    file.write(index_file.with_skipping(content, ours, is_skipped=False))
                    file.flush()
                    os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))

    def _hidden_entries(self, index: bytes) -> list[index_file.IndexEntry]:
        last = max(self._names, default=b"") + b"\xff"
        early = takewhile(lambda entry: entry.path < last, index_file.entries(index))
        return [entry for entry in early if (entry.path + b"/").startswith(self._names)]
