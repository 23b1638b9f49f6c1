"""The syscall handler that lets git work beside hidden files, which it could otherwise neither read nor pass over.

In the index that the job reads they are marked skip-worktree, and in its info/exclude they are ignored. A sparse
checkout drops that mark from a file that is present, so they are marked assume-unchanged too.
The marks are taken off again before an index is saved, so the user's own git never sees them.
"""

import os
import re
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from ctxboxd.git import index_file
from ctxboxd.supervisor.handler import Handler, JobContext, Result, Stops
from ctxboxd.supervisor.syscall import Rename, Syscall
from ctxboxd.support import kernel
from ctxboxd.support.safe_path import SafePath


class HiddenFilesSettings(NamedTuple):
    # The checkout's top folder, its index, and its info/exclude.
    top: str
    index_path: str
    exclude_path: str
    hidden: tuple[str, ...]

    @property
    def stops(self) -> Stops:
        return Stops.WRITES | Stops.PLAIN_READS

    def start(self, job: JobContext) -> Handler:
        return HiddenFiles(self)


class HiddenFiles(Handler):
    def __init__(self, settings: HiddenFilesSettings) -> None:
        self._index, self._exclude = settings.index_path, settings.exclude_path
        inside = (path for path in settings.hidden if path.startswith(f"{settings.top}/"))
        # Each is relative to the checkout, and ends in a slash.
        self._prefixes = tuple(os.fsencode(f"{path[len(settings.top) + 1 :]}/") for path in inside)

    def may_answer_read(self, spelling: str) -> bool:
        return spelling.endswith(("index", "exclude"))

    def open_to_read(self, call: Syscall, path: str, flags: int) -> Result:
        if path not in (self._index, self._exclude):
            return None
        content, status = _read(path)
        if path == self._exclude:
            names = (prefix[:-1] for prefix in self._prefixes if b"\n" not in prefix)
            content += b"".join(b"\n/%s\n" % re.sub(rb"[\\*?\[ ]", rb"\\\g<0>", name) for name in names)
        elif hidden := self._hidden_entries(content := self._unsplit(content)):
            content = index_file.with_assuming(content, hidden, is_assumed=True)
            content = index_file.with_skipping(content, hidden, is_skipped=True)
        else:
            return None
        memory = kernel.memory_file(content)
        try:
            # git compares its entries' times with that of the index.
            os.utime(memory, ns=(status.st_atime_ns, status.st_mtime_ns))
            return call.add_descriptor(memory, flags, is_tracked=True)
        finally:
            os.close(memory)

    def rename(self, call: Syscall, rename: Rename) -> None:
        if rename.new == self._index and rename.old == f"{self._index}.lock":
            with suppress(FileNotFoundError):
                self._remove_our_marks(rename.old)

    def _remove_our_marks(self, new_index: str) -> None:
        earlier = self._hidden_entries(self._unsplit(_read(self._index)[0]))
        content, status = _read(new_index)
        hidden = self._hidden_entries(content := self._unsplit(content))
        assumed_by_user = {entry.path for entry in earlier if entry.is_assumed}
        skipped_by_user = {entry.path for entry in earlier if entry.is_skipped}
        assumed = [entry for entry in hidden if entry.is_assumed and entry.path not in assumed_by_user]
        skipped = [entry for entry in hidden if entry.is_skipped and entry.path not in skipped_by_user]
        if assumed or skipped:
            content = index_file.with_assuming(content, assumed, is_assumed=False)
            with SafePath(new_index) as lock, lock.open(os.O_WRONLY | os.O_TRUNC) as file:
                file.write(index_file.with_skipping(content, skipped, is_skipped=False))
                file.flush()
                os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))

    def _unsplit(self, index: bytes) -> bytes:
        """The shared part of a split index is named after its content, so it can't be marked."""

        def read_shared(name: str) -> bytes:
            with suppress(FileNotFoundError):
                return _read(f"{folder}/{name}")[0]
            return b""

        folder = os.path.dirname(self._index)
        is_split = b"link" in index and any(name.startswith("sharedindex.") for name in os.listdir(folder))
        return index_file.unsplit(index, read_shared) if is_split else index

    def _hidden_entries(self, index: bytes) -> list[index_file.IndexEntry]:
        # Entries are sorted by path, so those after the last hidden one needn't be parsed.
        last = max(self._prefixes, default=b"") + b"\xff"
        candidates = takewhile(lambda entry: entry.path < last, index_file.entries(index))
        return [entry for entry in candidates if (entry.path + b"/").startswith(self._prefixes)]


def _read(path: str) -> tuple[bytes, os.stat_result]:
    with SafePath(path) as entry, entry.open() as file:
        return file.read(), os.fstat(file.fileno())
