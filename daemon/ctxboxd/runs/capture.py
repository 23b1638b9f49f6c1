"""Writes a run's output to disk as it comes, within limits.outputBytes."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable

import trio

from ctxboxd.config.schema import Limits
from ctxboxd.digest.log.sampling import lines_containing
from ctxboxd.digest.stream import BLOCK_BYTES
from ctxboxd.runs.record import Note, Position, Segment, StoredRun, Tail
from ctxboxd.support.files import inode_of
from ctxboxd.support.masking import StreamMask

_MAX_SEGMENTS = 16
# Lines with these words are kept even when the output around them is dropped.
_FATAL_WORDS = (b"fatal", b"panic")
_MAX_FATAL_LINES = 20
_TAIL_BYTES = 8192
# The time of output is kept to this precision, for this many pieces.
_MARK_NS, _MAX_MARKS = 10_000_000, 2000


class StreamWriter:
    """Writes one stream as a series of segment files, with secrets masked."""

    def __init__(self, capture: "Capture", name: str, secrets: Iterable[str]) -> None:
        self._capture = capture
        self._name = name
        self._mask = StreamMask(secrets)
        self._file: int | None = None
        self._bytes_left_in_segment = 0
        self._line, self._line_start = 1, 0
        # How far the stream had come at each time, oldest first.
        self._marks: deque[tuple[int, Position]] = deque(maxlen=_MAX_MARKS)
        self._fatal_lines_kept = 0
        self._printed_lines = 0
        self._held = b""
        self.segments: list[Segment] = []
        self.size = 0
        # The end of the stream. It is here even if the disk is full.
        self.last_bytes = b""

    async def write(self, data: bytes) -> bytes:
        return await trio.to_thread.run_sync(self.write_now, data, limiter=self._capture.thread_limiter)

    async def flush(self) -> bytes:
        """Writes and returns all that is held or could be the start of a secret. Call it at the stream's end."""
        data = await self.write(b"") if self._held else b""
        if rest := self._mask.flush():
            await trio.to_thread.run_sync(self._store, rest, limiter=self._capture.thread_limiter)
        return data + rest

    def hold(self, data: bytes) -> None:
        """Keeps the data in memory until the next write."""
        self._held += data

    def write_now(self, data: bytes) -> bytes:
        """Writes what is held, and then the data. Returns what the reader may see of that. Call this from a thread."""
        data = self._held + data
        self._held = b""
        if not data or self._capture.must_withhold():
            return b""
        self._store(data := self._mask.feed(data))
        return data

    def position_at(self, moment: int) -> Position:
        """Returns how far the stream is known to have come by a time, in nanoseconds. This needs no thread."""
        return next((position for at, position in reversed(self._marks.copy()) if at < moment), Position())

    def time_of(self, line: int) -> int:
        """Returns when a line was printed or, if that is forgotten, a later time. This needs no thread."""
        marks = self._marks.copy()
        return next((at for at, end in marks if (end.line, end.end > end.line_start) > (line, False)), time.time_ns())

    def finish(self) -> None:
        self._store(self._mask.flush())
        self._close()

    def tail(self) -> Tail:
        """Returns the last whole lines of the stream."""
        whole_lines = self.last_bytes
        if len(whole_lines) == _TAIL_BYTES:
            whole_lines = whole_lines.partition(b"\n")[2] or whole_lines
        return Tail(whole_lines, first_line=self._printed_lines - whole_lines.count(b"\n") + 1)

    def drop_middle(self) -> None:
        """Deletes the middle segment. Each fatal line in it stays, as a segment of its own."""
        segment = self.segments.pop(len(self.segments) // 2)
        with open(segment.path, "rb") as file:
            os.unlink(segment.path)
            offset, line = segment.offset, segment.first_line
            while self._fatal_lines_kept < _MAX_FATAL_LINES and (piece := file.read(BLOCK_BYTES) + file.readline(1000)):
                lowered = piece.lower()
                spans = sorted({span for word in _FATAL_WORDS for span in lines_containing(lowered, word)})
                for start, end in spans[: _MAX_FATAL_LINES - self._fatal_lines_kept]:
                    _, kept = self._create(offset + start, line + piece.count(b"\n", 0, start))
                    os.write(kept, piece[start : end + 1][:2000])
                    os.close(kept)
                    self._fatal_lines_kept += 1
                offset += len(piece)
                line += piece.count(b"\n")

    def _store(self, data: bytes) -> None:
        self.last_bytes = (self.last_bytes + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        self._printed_lines += data.count(b"\n")
        now = time.time_ns()
        try:
            while data and not self._capture.write_error:
                if self._file is None or not self._bytes_left_in_segment:
                    self._begin_segment()
                assert self._file is not None
                written = os.write(self._file, data[: self._bytes_left_in_segment])
                self._line += data.count(b"\n", 0, written)
                if (newline := data.rfind(b"\n", 0, written)) >= 0:
                    self._line_start = self.size + newline + 1
                self._bytes_left_in_segment -= written
                self.size += written
                self._mark(now)
                data = data[written:]
        except OSError as error:
            # On a full disk the job goes on, and its reply says that output was lost.
            self._capture.write_error = error.strerror or str(error)

    def _mark(self, now: int) -> None:
        mark = now, Position(self._line_start, self._line, self.size)
        if len(self._marks) > 1 and now - self._marks[-2][0] < _MARK_NS:
            self._marks[-1] = mark
        else:
            self._marks.append(mark)

    def _begin_segment(self) -> None:
        self._close()
        segment, self._file = self._create(self.size, self._line)
        self.segments.append(segment)
        self._bytes_left_in_segment = self._capture.segment_bytes
        self._capture.enforce_size_limit()

    def _create(self, offset: int, line: int) -> tuple[Segment, int]:
        name = f"{self._name}.{offset}.{line}"
        file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600, dir_fd=self._capture.folder_fd)
        return Segment(offset, line, f"{self._capture.run.folder}/{name}"), file

    def _close(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file = None


class Capture:
    """The output of a run that hasn't ended. Past limits.outputBytes, its middle is dropped."""

    def __init__(self, run: StoredRun, limits: Limits, secrets: tuple[str, ...]) -> None:
        self.run = run
        self.limits = limits
        self.secrets = secrets
        # Files are made through this descriptor. If the data folder is deleted, another run may get the same path.
        self.folder_fd = os.open(run.folder, os.O_RDONLY | os.O_DIRECTORY)
        self.is_deleted = False
        # This is called after each piece of output has been read, since the job may by then have seen a hidden file.
        self.must_withhold: Callable[[], bool] = lambda: False
        self.segment_bytes = max(1, limits.output_bytes // _MAX_SEGMENTS)
        # A job's output never waits for the threads that other calls share.
        self.thread_limiter = trio.CapacityLimiter(1)
        self.write_error = ""
        self.stdout = StreamWriter(self, "stdout", secrets)
        self.stderr = StreamWriter(self, "stderr", secrets)

    @property
    def size(self) -> int:
        return self.stdout.size + self.stderr.size

    def write_held(self) -> None:
        self.stdout.write_now(b"")
        self.stderr.write_now(b"")

    def enforce_size_limit(self) -> None:
        writers = (self.stdout, self.stderr)
        if sum(max(0, len(writer.segments) - 1) for writer in writers) >= _MAX_SEGMENTS:
            max(writers, key=lambda writer: len(writer.segments)).drop_middle()

    def finish(self) -> list[Note]:
        """Closes the files. Returns a warning if output was lost."""
        self.write_held()
        self.stdout.finish()
        self.stderr.finish()
        self.is_deleted = inode_of(self.run.folder) != os.fstat(self.folder_fd).st_ino
        os.close(self.folder_fd)
        if self.is_deleted:
            return [Note("warning", "this run's folder was deleted, so its output is not kept; only the end is shown")]
        if self.write_error:
            lost = f"output past {self.size:,} bytes was not kept ({self.write_error})"
            return [Note("warning", f"{lost}, and only the end is shown. Free some disk space.")]
        return []
