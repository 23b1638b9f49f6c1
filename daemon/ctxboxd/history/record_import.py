"""Turns what a supervisor recorded into changes whose content is in the store. Call this from a thread.

A supervisor writes format 1, as `change_log.py` describes. Earlier releases stored runs in that format, so importing
is also their migration.
"""

import errno
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from ctxboxd.history import change_log
from ctxboxd.history.backups import NoCopy, is_intact
from ctxboxd.history.change_log import RecordedChange
from ctxboxd.history.content import ContentStore, hash_of, unhashed_key
from ctxboxd.history.steps import Change, StepChanges, StepReader, read_json, state_from
from ctxboxd.history.versions import HASH_LENGTH, SQLITE_HEADER, checksum, has_same_content, is_bulk, is_regular
from ctxboxd.history.writers import has_writers
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.safe_path import UNREACHABLE, FileState, SafePath

_WAIT_FOR_SUPERVISOR_SECONDS = 20
_LARGE_BYTES, _THREADS = 1 << 18, 4
# A step that adds this many files has them copied after its reply.
MANY_FILES = 100
# Opening a FIFO or a socket that has taken a file's place gives the last two.
_NO_FILE = (*UNREACHABLE, errno.EINVAL, errno.ENXIO)


class Recording(NamedTuple):
    """A supervisor's record. The backups lie in `folder`."""

    folder: str
    root: str
    changes: list[RecordedChange]
    heads: dict[str, FileState | None]
    # False if the user's writes couldn't be told from the job's, as in a run that an earlier release only compared.
    is_exact: bool = True
    # False if the job's end wasn't recorded, so that the files as they are now stand in for how it left them.
    saw_end: bool = True


def read_recording(folder: str, reader: StepReader, is_running: bool = False) -> Recording | None:
    """Returns the record in a run's `changes` folder, or None if there is none that can be read."""
    with suppress(FileNotFoundError), open(f"{folder}/{change_log.UNFINISHED}", "rb") as journal:
        if not is_running:
            _wait_for_writer(journal)
        if not os.path.exists(f"{folder}/{change_log.FINISHED}"):
            return _from_journal(folder, journal.read(), reader)
    return recording_from(read_json(f"{folder}/{change_log.FINISHED}"), folder, reader)


def recording_from(stored: dict[str, Any] | None, folder: str, reader: StepReader) -> Recording | None:
    if stored is None or stored["format"] != change_log.FORMAT:
        return None
    changes = [
        RecordedChange(reader.moved(path), state_from(old), state_from(new), *rest)
        for path, old, new, *rest in stored["changes"]
    ]
    heads = {reader.moved(path): state_from(state) for path, state in stored["heads"].items()}
    return Recording(folder, reader.moved(stored["root"]), changes, heads, stored["isExact"])


def _wait_for_writer(journal: BinaryIO) -> None:
    """A supervisor outlives a killed daemon, and finishes its record."""
    deadline = time.monotonic() + _WAIT_FOR_SUPERVISOR_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(journal, fcntl.LOCK_SH | fcntl.LOCK_NB)
        time.sleep(0.02)


def last_written_by_job(folder: str) -> set[str]:
    """Returns the paths that a running job has written, and nobody else since. It may lack the last moment's."""
    written: set[str] = set()
    with suppress(FileNotFoundError), open(f"{folder}/{change_log.UNFINISHED}", "rb") as journal:
        written = {path for path, _ in chain(*_lines_of(journal.read())[1:])}
    with suppress(FileNotFoundError), open(f"{folder}/{change_log.WRITTEN_BY_OTHERS}", "rb") as others:
        written -= set(json.load(others))
    return written


def _lines_of(journal: bytes) -> list[Any]:
    lines: list[Any] = []
    with suppress(ValueError):  # The last line may have been cut short.
        for line in journal.splitlines():
            lines.append(json.loads(line))
    return lines


def _from_journal(folder: str, content: bytes, reader: StepReader) -> Recording | None:
    if not (lines := _lines_of(content)):
        return None
    header, *batches = lines
    root = reader.moved(header["root"])
    found = (
        change_log.change_since(folder, root, reader.moved(path), state_from(old), number)
        for number, (path, old) in enumerate(chain(*batches))
    )
    return Recording(folder, root, list(filter(None, found)), {}, saw_end=False)


def import_recording(recording: Recording, content: ContentStore, may_put_off: bool = False) -> StepChanges:
    """Puts the backups into the store, and each file as the job left it if it is still so.

    With `may_put_off`, the small files that a job added in great numbers are only hashed. See `copy_added_files`.
    """
    changes, large = [], _import_large_results(recording, content)
    puts_off = may_put_off and sum(not each.before for each in recording.changes) >= MANY_FILES
    for recorded in recording.changes:
        path, before, after = recorded.path, recorded.before, recorded.after
        backup = f"{recording.folder}/{recorded.number}"
        no_copy: NoCopy = ""
        if path in large:
            after = large[path]
        elif after and is_regular(after) and not is_bulk(path, recording.root):
            index = path.endswith("/index") and _import_index(f"{backup}.after", after, content)
            is_put_off = puts_off and not before and _can_wait(path, after, recording.root)
            after = index or _import_present(path, after, content, is_put_off)
        if before and is_regular(before):
            before, no_copy = _import_backup(backup, before, is_bulk(path, recording.root), content)
            no_copy = no_copy and (recorded.no_copy or no_copy)
            if no_copy and has_same_content(recorded.before, recorded.after) and after:
                before = before._replace(detail=after.detail)
        change = Change(path, before, after, "project", False, no_copy)
        if not recording.saw_end:
            change = change._replace(doubt="unseen")
        elif not recorded.is_certain:
            change = change._replace(doubt="shared")
        changes.append(change)
    heads = {path: state and _import_present(path, state, content) for path, state in recording.heads.items()}
    return StepChanges(changes, heads)


def _import_large_results(recording: Recording, content: ContentStore) -> dict[str, FileState]:
    """Keeps the large files that the job added, several at a time, since the reply waits for their hashes."""
    added = (
        (each.path, each.after)
        for each in recording.changes
        if not each.before and not is_bulk(each.path, recording.root)
    )
    files = {
        path: state
        for path, state in added
        if "/.git/" not in path and state and is_regular(state) and state.size >= _LARGE_BYTES
    }
    # Where room is short, the order decides what is kept.
    if len(files) < 2 or content.used + sum(state.size for state in files.values()) > content.max_bytes:
        return {}
    with ThreadPoolExecutor(_THREADS) as pool:
        kept = pool.map(lambda path: _import_present(path, files[path], content), files)
        return dict(zip(files, kept, strict=True))


def copy_added_files(changes: Iterable[Change], root: str, content: ContentStore) -> None:
    """Copies the added files that `import_recording` has only hashed, if they are still as the step left them.

    Only a diff reads such a copy. An undo goes by the hash, and keeps a file itself before removing it.
    """
    for change in changes:
        after = change.after
        if not change.before and after and len(after.detail) == HASH_LENGTH and _can_wait(change.path, after, root):
            with content.pinning():
                if not content.has(after):
                    _import_present(change.path, after, content)


def _can_wait(path: str, added: FileState, root: str) -> bool:
    return added.size < _LARGE_BYTES and ".git/" not in path and path.startswith(f"{root}/")


def remove_backups(recording: Recording) -> None:
    """Removes what the import has made needless, once the step is stored."""
    for name in os.listdir(recording.folder):
        if name[0].isdigit() or name in (change_log.UNFINISHED, f"{change_log.FINISHED}.tmp"):
            os.unlink(f"{recording.folder}/{name}")


def _import_present(path: str, state: FileState, content: ContentStore, is_put_off: bool = False) -> FileState:
    """Keeps the file at the path if it is still that version. Returns the state, with its key if it has one now."""
    with (
        logging_failure("keeping a run's result", errnos=_NO_FILE),
        SafePath(path) as entry,
        entry.open(buffering=0) as file,
    ):
        now = os.fstat(file.fileno())
        if (now.st_mode, now.st_size, now.st_mtime_ns, now.st_ino) != state[:4]:
            if now.st_size != state.size or not state.detail or _detail_like(state, file) != state.detail:
                return state
        elif is_put_off and not (data := file.read(state.size)).startswith(SQLITE_HEADER) and len(data) == state.size:
            # An undo reads the start of a copy to tell a database, so that one can't wait.
            return state.with_detail(hashlib.sha256(data).hexdigest())
        file.seek(0)
        return content.add(file, state)[0]
    return state


def _detail_like(state: FileState, file: BinaryIO) -> str:
    return hash_of(file) if len(state.detail) == HASH_LENGTH else checksum(file)


def _import_index(copy: str, state: FileState, content: ContentStore) -> FileState | None:
    """A supervisor copies git's index as the job left it, because even `git status` rewrites that."""
    with suppress(FileNotFoundError), open(copy, "rb") as file:
        return content.add(file, state)[0]
    return None


def _import_backup(backup: str, state: FileState, is_bulk: bool, content: ContentStore) -> tuple[FileState, NoCopy]:
    with logging_failure("importing a backup", errnos=UNREACHABLE), SafePath(backup) as entry:
        if (kept := entry.state()) is None:
            return state, "store full"
        if not os.access(backup, os.R_OK):
            os.chmod(backup, 0o400)
        with entry.open(buffering=0) as file:
            # The backup of a deleted file is that very file, which a process may have gone on writing.
            is_the_file = kept.inode == state.inode
            is_written = is_the_file and not is_bulk and has_writers(file)
            if is_the_file:
                state = FileState(state.mode, kept.size, kept.modified, *state[3:])
            # Copying ctxbox's data to another disk may have changed the files' times.
            elif not is_intact(backup, state) and not (state.detail and checksum(file) == state.detail):
                return state, "being written"
            file.seek(0)
            if not is_bulk and os.fstat(file.fileno()).st_nlink > 1:
                # It still has another name, under which it may be written.
                if not (copied := content.add(file, state))[1]:
                    return copied
                file.seek(0)
            is_hashed = not is_bulk and not is_written and state.size <= content.max_file_bytes
            key = hash_of(file) if is_hashed else unhashed_key(state.inode, state.size, state.modified)
            if content.link(entry, kept.with_detail(key), is_last_name=True):
                return state.with_detail(key), ""
            file.seek(0)
            return content.add(file, state)
    return state, "unreadable"
