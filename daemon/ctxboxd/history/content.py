"""A project's store of file contents. Each is kept once, in a file that is named after its hash. Use a thread."""

import errno
import hashlib
import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

from ctxboxd.history.backups import NoCopy, has_disk_space
from ctxboxd.history.versions import HASH_LENGTH, UNHASHED_LENGTH, is_regular
from ctxboxd.support.errors import UNREADABLE, logging_failure
from ctxboxd.support.kernel import clone_file
from ctxboxd.support.safe_path import FileState, SafePath

_LOCKED = stat.UF_IMMUTABLE | stat.UF_APPEND | stat.SF_IMMUTABLE | stat.SF_APPEND
_PIECE_BYTES = 1 << 20
# A larger buffer would be mapped afresh for each small file.
_HASHED_BYTES = 1 << 16
_BLOCK_BYTES = 4096
# The store holds this many times limits.undoBytes, for the copy of each checkout and all the steps together.
_STEPS_PER_STORE = 8


def hash_of(file: BinaryIO) -> str:
    digest = hashlib.sha256()
    while piece := file.read(_HASHED_BYTES):
        digest.update(piece)
    return digest.hexdigest()


def unhashed_key(*identity: object) -> str:
    """Returns a key for a file that isn't worth reading, from facts that no other content shares."""
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:UNHASHED_LENGTH]


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


class StoredContent:
    """Reads the store. A version's key is the `detail` of its state."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def path_of(self, key: str) -> str:
        return f"{self.folder}/{key[:2]}/{key[2:]}"

    def has(self, state: FileState | None) -> bool:
        """Whether that version can be made again. Only a regular file needs a copy for that."""
        if not state or not is_regular(state):
            return True
        if len(state.detail) < UNHASHED_LENGTH:
            return False
        path = self.path_of(state.detail)
        if not os.access(path, os.F_OK):  # This is the usual answer for a new file, and an exception is slow.
            return False
        with logging_failure("looking for a copy", UNREADABLE):
            size = os.lstat(path).st_size
            # A process that had a deleted file open may have gone on writing it.
            return size == state.size or (size > state.size and len(state.detail) == UNHASHED_LENGTH)
        return False

    def read(self, state: FileState | None, max_bytes: int = 1 << 28) -> bytes | None:
        """Returns a version's content, which is b"" for no file. Returns None if it is too large or wasn't kept."""
        if not state or not is_regular(state):
            return b""
        if state.size <= max_bytes and self.has(state):
            with logging_failure("reading a copy", UNREADABLE), open(self.path_of(state.detail), "rb") as copy:
                return copy.read()
        return None

    def start_of(self, state: FileState) -> bytes:
        """Returns enough of a version to tell what kind of file it is, or b"" if it wasn't kept."""
        if is_regular(state) and self.has(state):
            with logging_failure("reading a copy", UNREADABLE), open(self.path_of(state.detail), "rb") as copy:
                return copy.read(_BLOCK_BYTES)
        return b""


class ContentStore(StoredContent):
    """Adds to the store and clears it. Whoever adds must do so inside `pinning`, until a stored step names the key."""

    def __init__(self, folder: str, max_file_bytes: int, make_room: Callable[[int], None]) -> None:
        """`max_file_bytes` is limits.undoBytes. `make_room` is asked to free that many bytes when the store is full."""
        super().__init__(folder)
        self.max_file_bytes, self._make_room = max_file_bytes, make_room
        # The bytes at the last sweep plus those added since, and the latter alone.
        self.used = self.added = 0
        self._can_clone = True
        self._lock = threading.Lock()
        self._pinners = 0
        self._pinned: set[str] = set()

    @property
    def max_bytes(self) -> int:
        return self.max_file_bytes * _STEPS_PER_STORE

    @contextmanager
    def pinning(self) -> Iterator[None]:
        """No sweep removes what is added or checked during the block."""
        with self._lock:
            self._pinners += 1
        try:
            yield
        finally:
            with self._lock:
                self._pinners -= 1
                if not self._pinners:
                    self._pinned.clear()

    def is_intact(self, state: FileState) -> bool:
        """Like `has`, but it reads the copy, which a power cut may have damaged. A damaged one is removed."""
        if not self._pin_if_present(state):
            return False
        if len(state.detail) != HASH_LENGTH:
            return True
        with logging_failure("checking a copy", UNREADABLE), open(self.path_of(state.detail), "rb") as copy:
            if hash_of(copy) == state.detail:
                return True
            os.unlink(self.path_of(state.detail))
        return False

    def add(self, file: BinaryIO, state: FileState, share: float = 1) -> tuple[FileState, NoCopy]:
        """Copies an open file, if the store then stays within that share of its limit.

        Returns the file's state with its key, and the reason if there is no copy.
        """
        if state.size > max(self.max_file_bytes, _PIECE_BYTES):
            return state._replace(detail=""), "too large"
        if state.size <= _PIECE_BYTES:
            content = file.read(state.size)
            while len(content) < state.size and (more := file.read(state.size - len(content))):
                content += more  # An unbuffered file may give less than is asked for.
            key = hashlib.sha256(content).hexdigest()
            state = FileState(state.mode, len(content), state.modified, state.inode, key, state.attributes)
        else:
            content, state = None, state._replace(detail=hash_of(file))
        if self._pin_if_present(state):
            return state, ""
        if problem := self._lack_of_room(state.size, share):
            return state, problem
        try:
            if self._can_clone and (cloned := self._through_draft(state, partial(self._clone, file))):
                return cloned, ""
            if content is not None:
                return self._write(state, content), ""
            return self._through_draft(state, partial(_copy_and_hash, file)) or state, ""
        except OSError as error:
            return state, "disk full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "unreadable"

    def add_bytes(self, content: bytes, mode: int) -> FileState:
        """Stores content that is about to become a file's."""
        state = FileState(mode, len(content), detail=hashlib.sha256(content).hexdigest())
        return state if self._pin_if_present(state) else self._write(state, content)

    def link(self, entry: SafePath, state: FileState, is_last_name: bool = False) -> bool:
        """Keeps a file that nobody will write again as a hard link. Returns whether it could.

        That takes no space, unless `is_last_name` says that the file is about to lose its other name.
        """
        if self._pin_if_present(state):
            return True
        path, link = self.path_of(state.detail), partial(os.link, src_dir_fd=entry.folder, follow_symlinks=False)
        try:
            try:
                link(entry.name, path)
            except (FileNotFoundError, FileExistsError):
                link(entry.name, self._new_path(state.detail))
        except OSError:
            return False  # The store is on another file system, or this one has no hard links.
        status = os.lstat(path)
        if status.st_ino != state.inode or not stat.S_ISREG(status.st_mode):
            os.unlink(path)  # The file was replaced a moment ago.
            return False
        if is_last_name:
            self._note_growth(state.size)
        return True

    def sizes(self) -> dict[str, int]:
        """Returns the bytes that each key takes. One that is also a file of a repository takes none."""
        sizes = {}
        with suppress(FileNotFoundError):
            for prefix in os.listdir(self.folder):
                for entry in os.scandir(f"{self.folder}/{prefix}"):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        sizes[prefix + entry.name] = _on_disk(status.st_size) if status.st_nlink == 1 else 0
        return sizes

    def sweep(self, choose: Callable[[dict[str, int]], dict[str, int]]) -> None:
        """`choose` is given `sizes`, and returns the keys to keep, each with the bytes that count towards the limit."""
        with self.pinning():
            self.added = 0
            sizes = self.sizes()
            kept = choose(sizes)
            for key in sizes.keys() - kept.keys():
                with self._lock, suppress(FileNotFoundError):
                    if key not in self._pinned:
                        os.unlink(self.path_of(key))
            self.used = sum(kept.values()) + self.added

    def _note_growth(self, size: int) -> None:
        self.used += _on_disk(size)
        self.added += _on_disk(size)

    def _pin_if_present(self, state: FileState) -> bool:
        with self._lock:
            self._pinned.add(state.detail)
        return self.has(state)

    def _lack_of_room(self, size: int, share: float) -> NoCopy:
        if size > self.max_file_bytes:
            return "too large"
        limit = self.max_bytes * share - _on_disk(size)
        if self.used > limit >= 0:
            self._make_room(_on_disk(size))
        if self.used > limit:
            return "store full"
        try:
            return "" if has_disk_space(self.folder, size) else "disk full"
        except FileNotFoundError:
            os.makedirs(self.folder, mode=0o700, exist_ok=True)
            return self._lack_of_room(size, share)

    def _new_path(self, key: str) -> str:
        path = self.path_of(key)
        if not os.path.isdir(folder := os.path.dirname(path)):
            os.makedirs(folder, mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(path)  # It was cut short, or another thread is writing the same content.
        return path

    def _write(self, state: FileState, content: bytes) -> FileState:
        """Stores a small file under its final name. Until it is whole, its size shows that it isn't."""
        flags = os.O_WRONLY | os.O_CREAT
        try:
            copy = os.open(self.path_of(state.detail), flags | os.O_EXCL, 0o600)
        except (FileNotFoundError, FileExistsError):
            copy = os.open(self._new_path(state.detail), flags, 0o600)
        try:
            while content:
                content = content[os.write(copy, content) :]
        finally:
            os.close(copy)
        self._note_growth(state.size)
        return state

    def _through_draft(self, state: FileState, fill: Callable[[str, FileState], FileState | None]) -> FileState | None:
        """Has `fill` make a file, and stores that under its own hash, since the original may be changing."""
        draft_key = f"{state.detail[:2]}draft-{threading.get_ident()}"
        with self._lock:
            self._pinned.add(draft_key)
        draft = self._new_path(draft_key)
        try:
            if filled := fill(draft, state):
                self._pin_if_present(filled)
                os.rename(draft, self._new_path(filled.detail))
                self._note_growth(filled.size)
            return filled
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)

    def _clone(self, file: BinaryIO, path: str, state: FileState) -> FileState | None:
        # On macOS the clone of a locked file is locked too, and could then be neither renamed nor removed.
        if getattr(os.fstat(file.fileno()), "st_flags", 0) & _LOCKED:
            return None
        try:
            clone_file(file.fileno(), path)
        except OSError:  # Most file systems can't clone, and each says so with another errno.
            self._can_clone = False
            return None
        with open(path, "rb") as clone:
            return state._replace(detail=hash_of(clone), size=clone.tell())


def _copy_and_hash(source: BinaryIO, path: str, state: FileState) -> FileState:
    source.seek(0)
    digest, size = hashlib.sha256(), 0
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as target:
        while size < state.size and (piece := source.read(min(_PIECE_BYTES, state.size - size))):
            digest.update(piece)
            size += len(piece)
            if piece == bytes(len(piece)):
                target.seek(size)  # A sparse file stays sparse.
            else:
                target.write(piece)
        target.truncate(size)
    return state._replace(size=size, detail=digest.hexdigest())
