"""Writes a run's output to disk as it comes, within the cap."""

import os
from collections.abc import Callable, Iterable

import trio

from ctxboxd.config.schema import Limits
from ctxboxd.digest.log.sampling import lines_holding
from ctxboxd.digest.stream import BLOCK_BYTES
from ctxboxd.runs.record import Segment, StoredRun, Tail
from ctxboxd.support.files import inode_of
from ctxboxd.support.masking import StreamMask

_SEGMENTS_IN_CAP = 16
_WORTH_SAVING = (b"fatal", b"panic")
_MOST_SAVED = 20
_ENDING_BYTES = 8192


class StreamWriter:
    """Writes one stream as a row of segments, with secrets masked."""

    def __init__(self, capture: "Capture", name: str, secrets: Iterable[str]) -> None:
        self._capture = capture
        self._name = name
        self._mask = StreamMask(secrets)
        self._file: int | None = None
        self._room = 0
        self._line = 1
        self._saved = 0
        self._printed_lines = 0
        self.segments: list[Segment] = []
        self.size = 0
        self.ending = self._held = b""

    async def write(self, data: bytes) -> None:
        await trio.to_thread.run_sync(self.write_now, data, limiter=self._capture.thread)

    def hold(self, data: bytes) -> None:
        self._held += data

    def write_now(self, data: bytes) -> None:
        data, self._held = self._held + data, b""
        if data and not self._capture.must_withhold():
            self._store(self._mask.feed(data))

    def _store(self, data: bytes) -> None:
        """A full disk costs the output, not the job."""
        self.ending = (self.ending + data[-_ENDING_BYTES:])[-_ENDING_BYTES:]
        self._printed_lines += data.count(b"\n")
        try:
            while data and not self._capture.failure:
                if self._file is None or not self._room:
                    self._begin_segment()
                assert self._file is not None
                written = os.write(self._file, data[: self._room])
                self._line += data.count(b"\n", 0, written)
                self._room -= written
                self.size += written
                data = data[written:]
        except OSError as error:
            self._capture.failure = error.strerror or str(error)

    def finish(self) -> None:
        self._store(self._mask.flush())
        self._close()

    def tail(self) -> Tail:
        whole_lines = self.ending
        if len(whole_lines) == _ENDING_BYTES:
            whole_lines = whole_lines.partition(b"\n")[2] or whole_lines
        return Tail(whole_lines, first_line=self._printed_lines - whole_lines.count(b"\n") + 1)

    def _close(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file = None

    def _create(self, offset: int, line: int) -> tuple[Segment, int]:
        name, flags = f"{self._name}.{offset}.{line}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        file = os.open(name, flags, 0o600, dir_fd=self._capture.descriptor)
        return Segment(offset, line, f"{self._capture.kept.folder}/{name}"), file

    def _begin_segment(self) -> None:
        self._close()
        segment, self._file = self._create(self.size, self._line)
        self.segments.append(segment)
        self._room = self._capture.segment_bytes
        self._capture.enforce_cap()

    def drop_middle(self) -> None:
        """A fatal line in the dropped part stays, as a segment of its own."""
        segment = self.segments.pop(len(self.segments) // 2)
        with open(segment.path, "rb") as file:
            os.unlink(segment.path)
            offset, line = segment.offset, segment.first_line
            while self._saved < _MOST_SAVED and (piece := file.read(BLOCK_BYTES) + file.readline(1000)):
                lowered = piece.lower()
                found = sorted({span for word in _WORTH_SAVING for span in lines_holding(lowered, word)})
                for start, end in found[: _MOST_SAVED - self._saved]:
                    _, saved = self._create(offset + start, line + piece.count(b"\n", 0, start))
                    os.write(saved, piece[start : end + 1][:2000])
                    os.close(saved)
                    self._saved += 1
                offset, line = offset + len(piece), line + piece.count(b"\n")


class Capture:
    """A run that is being kept, between `RunStore.begin` and `RunStore.end`."""

    def __init__(self, kept: StoredRun, limits: Limits, secrets: tuple[str, ...]) -> None:
        self.kept, self.limits, self.secrets = kept, limits, secrets
        # If the data folder is deleted meanwhile, the same path may come to be another run's.
        self.descriptor = os.open(kept.folder, os.O_RDONLY | os.O_DIRECTORY)
        self.is_deleted = False
        # Is asked after each piece has been read, since the job may by then have seen a hidden file.
        self.must_withhold: Callable[[], bool] = lambda: False
        self.segment_bytes = max(1, limits.output_bytes // _SEGMENTS_IN_CAP)
        # A job's output never waits for the threads that other calls share.
        self.thread = trio.CapacityLimiter(1)
        # Why output stopped being kept.
        self.failure = ""
        self.stdout = StreamWriter(self, "stdout", secrets)
        self.stderr = StreamWriter(self, "stderr", secrets)

    @property
    def size(self) -> int:
        return self.stdout.size + self.stderr.size

    def write_held(self) -> None:
        self.stdout.write_now(b"")
        self.stderr.write_now(b"")

    def enforce_cap(self) -> None:
        writers = (self.stdout, self.stderr)
        if sum(max(0, len(writer.segments) - 1) for writer in writers) >= _SEGMENTS_IN_CAP:
            max(writers, key=lambda writer: len(writer.segments)).drop_middle()

    def finish(self) -> list[str]:
        """Gives the notes that the reply must carry."""
        self.write_held()
        self.stdout.finish()
        self.stderr.finish()
        self.is_deleted = inode_of(self.kept.folder) != os.fstat(self.descriptor).st_ino
        os.close(self.descriptor)
        if self.is_deleted:
            return [
                "warning: this run's folder was deleted, so its output is not kept; only the end is shown"
            ]
        if self.failure:
            lost = f"output past {self.size:,} bytes was not kept ({self.failure}), and only the end is shown"
            return [f"warning: {lost}. Free some disk space."]
        return []

    def tails(self) -> tuple[Tail, Tail] | None:
        """The ends of the streams, if the disk doesn't have them."""
        return (self.stdout.tail(), self.stderr.tail()) if self.is_deleted or self.failure else None
