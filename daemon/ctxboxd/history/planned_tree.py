"""A checkout as it will be once an undo's decisions so far have been written. Call this from a thread."""

import errno
import io
import os
from contextlib import suppress

from ctxboxd.git.repository import stage_the_same
from ctxboxd.history.content import ContentStore, hash_of
from ctxboxd.history.git_state import is_index
from ctxboxd.history.restore import OpenedFolders
from ctxboxd.history.versions import (
    CHECKSUM_LENGTH,
    HASH_LENGTH,
    Spellings,
    checksum,
    is_bulk,
    is_folder,
    is_regular,
    is_same,
    with_attributes,
)
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.safe_path import NOT_THERE, UNREACHABLE, FileState, SafePath

_MAX_READ_BYTES = 1 << 28


class PlannedTree:
    def __init__(self, root: str, content: ContentStore, spellings: Spellings, folders: OpenedFolders) -> None:
        self._root, self._content, self._spellings, self._folders = root, content, spellings, folders
        self._on_disk: dict[str, FileState | None] = {}
        # What each path is to become.
        self.wanted: dict[str, FileState | None] = {}
        self._wanted_in: dict[str, set[str]] = {}

    def on_disk(self, path: str) -> FileState | None:
        """Returns what is really there, with its hash unless it is bulk or very large. Raises if it can't be seen."""
        if path not in self._on_disk:
            self._on_disk[path] = self._look_at(path)
        return self._on_disk[path]

    def state(self, path: str) -> FileState | None:
        return self.wanted[path] if path in self.wanted else self.on_disk(path)

    def want(self, path: str, state: FileState | None) -> None:
        self.on_disk(path)
        self.wanted[path] = state
        self._wanted_in.setdefault(os.path.dirname(path), set()).add(path)

    def children(self, folder: str) -> list[str]:
        paths = set(self._wanted_in.get(folder, ()))
        if is_folder(self.on_disk(folder)):
            with logging_failure("listing a folder for an undo", errnos=UNREACHABLE), SafePath(folder) as entry:
                paths.update(f"{folder}/{name}" for name in entry.names())
        return [path for path in paths if self.wanted.get(path, True)]

    def read(self, path: str, state: FileState | None, max_bytes: int = _MAX_READ_BYTES) -> bytes | None:
        """Returns the content of a version of the file, from the store or from the disk."""
        if (stored := self._content.read(state, max_bytes)) is not None:
            return stored
        if state and state.size <= max_bytes and state == self._on_disk.get(path):
            with (
                logging_failure("reading a file for an undo", errnos=UNREACHABLE),
                SafePath(path) as entry,
                entry.open() as file,
            ):
                return file.read(max_bytes)
        return None

    def is_same(self, path: str, one: FileState | None, other: FileState | None) -> bool:
        """Whether two versions of a path are the same for all that an undo cares."""
        if not one or not other or not is_regular(one) or one.mode != other.mode:
            return is_same(one, other)
        one, other = sorted((one, other), key=lambda state: len(state.detail))
        if (len(one.detail), len(other.detail), one.size) == (CHECKSUM_LENGTH, HASH_LENGTH, other.size):
            # Only a supervisor's checksum is known of a file that had changed again before its run was imported.
            other = other._replace(detail=checksum(io.BytesIO(self.read(path, other) or b"")))
        if is_same(one, other):
            return True
        return is_index(path) and stage_the_same(self.read(path, one), self.read(path, other), os.path.dirname(path))

    def _look_at(self, path: str) -> FileState | None:
        if path in self._folders.modes:
            return FileState(self._folders.modes[path])
        try:
            with SafePath(path) as entry:
                state = None if self._spellings.is_misspelt(path) else entry.state()
                if not is_bulk(path, self._root):
                    state = with_attributes(entry, state)
                max_bytes = max(self._content.max_file_bytes, 4 << 20)
                if state and is_regular(state) and state.size <= max_bytes and not is_bulk(path, self._root):
                    with suppress(PermissionError), entry.open() as file:
                        return state._replace(detail=hash_of(file))
                return state
        except OSError as error:
            if error.errno not in (*NOT_THERE, errno.EINVAL):
                raise
            return None
