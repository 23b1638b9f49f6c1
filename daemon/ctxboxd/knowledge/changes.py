"""What must be written to bring a source in step with its files. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

from ctxboxd.knowledge.reader import Stored
from ctxboxd.knowledge.writer import File

_BATCH_BYTES, _BATCH_FILES = 1 << 20, 400


class Changes(NamedTuple):
    # Each is one transaction, after which the source is still incomplete.
    batches: list[list[File]]
    # These go with the mark of completion, so a small source is one transaction in all.
    last: list[File]
    gone: list[str]

    @property
    def file_count(self) -> int:
        return sum(map(len, self.batches)) + len(self.last)


def changes_for(files: list[File], stored: dict[str, Stored], has_same_chunk_size: bool) -> Changes:
    changed = []
    for file in files:
        old = stored.get(file.name)
        if old is None or old.stamp != file.stamp or not has_same_chunk_size:
            changed.append(file._replace(digest=old.digest if old else None))
    gone = sorted(stored.keys() - {file.name for file in files})
    *batches, last = list(_batches(changed)) or [[]]
    # Searches wait for the last batch, and must not wait for one large file among many.
    if sum(file.size for file in last) > 2 * _BATCH_BYTES and len(stored) > 1:
        return Changes([*batches, last], [], gone)
    return Changes(batches, last, gone)


def _batches(files: list[File]) -> Iterator[list[File]]:
    batch: list[File] = []
    size = 0
    for file in files:
        batch.append(file)
        size += file.size
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_FILES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
