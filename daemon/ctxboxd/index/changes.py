"""What must be written to bring a source in step with its files. No I/O."""

from typing import NamedTuple

from ctxboxd.index.reader import Stored
from ctxboxd.index.writer import File

_BATCH_BYTES, _BATCH_FILES = 1 << 19, 200


class Changes(NamedTuple):
    # Each is one transaction, after which the source is still incomplete.
    batches: list[list[File]]
    # These go with the mark of completion, so a small source is one transaction in all.
    last: list[File]
    gone: list[str]

    @property
    def file_count(self) -> int:
        return sum(map(len, self.batches)) + len(self.last)


def changes_for(files: list[File], stored: dict[str, Stored], recipe: str) -> Changes:
    batches: list[list[File]] = [[]]
    size = 0
    for file in files:
        old = stored.get(file.name)
        if old and (old.path, old.stamp, old.recipe) == (file.path, file.stamp, recipe):
            continue
        if size >= _BATCH_BYTES or len(batches[-1]) >= _BATCH_FILES:
            batches.append([])
            size = 0
        batches[-1].append(file)
        size += file.size
    # The last batch has one worker to itself, and searches wait for it. So it is only for a small change.
    if len(batches) > 1 or (size > 2 * _BATCH_BYTES and len(stored) > 1):
        batches.append([])
    return Changes(batches[:-1], batches[-1], sorted(stored.keys() - {file.name for file in files}))
