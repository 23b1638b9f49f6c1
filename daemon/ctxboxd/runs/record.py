"""One kept run as it lies on disk: a folder with `run.json` and the segments of its two streams.

A segment is named STREAM.OFFSET.LINE, after its first byte's place in the stream, so the output of
a run that was cut short reads as well as any other. Call these from a thread.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import msgspec

from ctxboxd.digest.read_calls import Reader
from ctxboxd.digest.stream import BLOCK_BYTES, Block, Stream, stream_of, to_blocks
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import read_small, write_atomically
from ctxboxd.support.masking import mask
from ctxboxd.support.text import printable, shorten

FORMAT = 1
# How `Record.changed` begins if the changes could not be found.
UNKNOWN = "unknown"
State = Literal["running", "exited", "timed out", "stopped", "cancelled", "interrupted", "captured"]
_SEGMENT = re.compile(r"(stdout|stderr)\.(\d+)\.(\d+)")
_SIGNALS = {130: "SIGINT", 134: "SIGABRT", 137: "SIGKILL", 139: "SIGSEGV", 141: "SIGPIPE", 143: "SIGTERM"}


class Record(msgspec.Struct, kw_only=True, rename="camel"):
    """What ran and how it ended: the content of run.json."""

    format: int = FORMAT
    number: int
    language: str
    # The label, or the start of the script.
    title: str
    started: float
    background: bool = False
    state: State = "running"
    exit_code: int | None = None
    seconds: float = 0.0
    timeout: int = 0
    notes: list[str] = []
    # Equal for runs of the same script in the same place. Empty for a run that has no such key.
    script_key: str = ""
    # Why the run is a failure whatever its exit code, such as "a change was held back".
    fault: str = ""
    # The files that it changed, in short. Empty if git ignores them all.
    changed: str = ""

    @property
    def id(self) -> str:
        return f"run:{self.number}"

    @property
    def succeeded(self) -> bool:
        return not self.fault and (
            self.state == "captured" or (self.state == "exited" and self.exit_code == 0)
        )

    @property
    def status(self) -> str:
        if self.state == "captured":  # From an editor's own tool, which didn't say how it ended.
            return self.fault or "output of the editor's tool"
        if self.state == "interrupted":
            return "interrupted: the daemon stopped"
        signal = f" ({_SIGNALS[self.exit_code]})" if self.exit_code in _SIGNALS else ""
        words = {
            "exited": f"exit {self.exit_code}{signal}",
            "timed out": f"timed out at {self.timeout} ms, partial output",
        }
        # Not every editor says how long its own tool took.
        duration = f" · {self.seconds:.1f} s" if self.seconds else ""
        return f"{words.get(self.state, self.state)}{self.fault and f', but {self.fault}'}{duration}"

    @property
    def log_detail(self) -> str:
        return "; ".join([self.status, *([f"changed: {self.changed}"] if self.changed else []), *self.notes])[
            :1000
        ]

    def change_notes(self, reader: Reader) -> list[str]:
        undo = f'ctx_undo(id="{self.id}")' if reader == "tool" else f"ctxbox undo {self.id}"
        return (
            [f"changed: {self.changed}{'' if self.changed.startswith(UNKNOWN) else f' · {undo}'}"]
            if self.changed
            else []
        )

    @property
    def summary(self) -> str:
        left = f", {self.timeout / 1000 - self.seconds:.0f} s left" if self.state == "running" else ""
        return f"{self.id}  {self.status}{left}  {self.language}: {self.title}"


def title_of(text: str, secrets: tuple[str, ...]) -> str:
    return shorten(printable(" ".join(mask(text, secrets)[:400].split())), 120)


def script_key(*parts: str | None) -> str:
    """`parts` are the script, and all that says where it ran."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Segment(NamedTuple):
    offset: int
    first_line: int
    path: str
    # The bytes at the file's start that lie before `offset`.
    skipped: int = 0


class Mark(NamedTuple):
    """How far a stream has been read: to `end`, in the line of that number, which starts at `offset`."""

    offset: int = 0
    line: int = 1
    end: int = 0


STREAMS = ("stdout", "stderr")
Marks = tuple[Mark, Mark]
START: Marks = Mark(), Mark()


def save(folder: str, record: Record) -> None:
    write_atomically(f"{folder}/run.json", msgspec.json.encode(record))


class _Versioned(msgspec.Struct):
    format: int


def load(folder: str) -> Record | None:
    if (content := read_small(f"{folder}/run.json")) is None:
        return None
    number = int(os.path.basename(folder))
    try:
        if msgspec.json.decode(content, type=_Versioned).format > FORMAT:
            raise Refusal(
                f"run:{number} was kept by a newer ctxbox. It was left untouched; upgrade to read it."
            )
        return msgspec.json.decode(content, type=Record)
    except (msgspec.MsgspecError, UnicodeDecodeError):
        # A power cut can leave this, and the output beside it is still worth reading.
        note = "warning: this run's record is damaged, so how it ended is unknown"
        started = os.path.getmtime(folder)
        return Record(
            number=number, language="", title="", started=started, state="interrupted", notes=[note]
        )


def segments(folder: str, stream: str) -> list[Segment]:
    names = filter(None, map(_SEGMENT.fullmatch, os.listdir(folder)))
    own = (name for name in names if name[1] == stream)
    return sorted(Segment(int(name[2]), int(name[3]), f"{folder}/{name[0]}") for name in own)


def _pieces(stretch: list[tuple[Segment, int]]) -> Iterator[bytes]:
    for segment, size in stretch:
        try:
            with open(segment.path, "rb", buffering=0) as file:
                file.seek(segment.skipped)
                while size > 0 and (piece := file.read(min(size, BLOCK_BYTES))):
                    size -= len(piece)
                    yield piece
        except FileNotFoundError:
            return  # A running job has just dropped it; what follows would be misnumbered.


def _blocks(stretches: list[list[tuple[Segment, int]]]) -> Iterator[Block]:
    for stretch in stretches:
        yield from to_blocks(_pieces(stretch), stretch[0][0].first_line)


def open_since(folder: str, name: str, mark: Mark) -> tuple[Stream, Mark]:
    """The stream from the mark's line on, as it is now even if its job goes on writing, and the mark at its end.

    It is empty if nothing has been printed since the mark.
    """
    stretches: list[list[tuple[Segment, int]]] = []
    end, kept = mark.offset, 0
    for segment in segments(folder, name):
        try:
            size = os.path.getsize(segment.path)
        except FileNotFoundError:
            continue
        if (skipped := mark.offset - segment.offset) > 0:
            segment, size = Segment(mark.offset, mark.line, segment.path, skipped), size - skipped
        if size <= 0:
            continue
        if not stretches or segment.offset != end:
            stretches.append([])
        stretches[-1].append((segment, size))
        end, kept = segment.offset + size, kept + size
    if end <= mark.end:
        return stream_of(name, b""), mark
    last = stretches[-1][-1]
    at, line_start, line = last[0].offset, last[0].offset, last[0].first_line
    for piece in _pieces([last]):
        line_start = at + piece.rfind(b"\n") + 1 if b"\n" in piece else line_start
        at, line = at + len(piece), line + piece.count(b"\n")
    size, ends_line = end - mark.offset, line_start == end
    stream = Stream(name, partial(_blocks, stretches), size, line - ends_line, ends_line, size - kept)
    return stream, Mark(line_start, line, end)


def read_bytes(folder: str, stream: str, offset: int, most: int) -> tuple[int, bytes]:
    """The next kept bytes from `offset` on, and the offset at which they begin."""
    for segment in segments(folder, stream):
        with open(segment.path, "rb") as file:
            file.seek(max(0, offset - segment.offset))
            if data := file.read(most):
                return max(offset, segment.offset), data
    return offset, b""


class Tail(NamedTuple):
    """The end of a stream, held in memory."""

    data: bytes
    first_line: int


class ChangedFile(msgspec.Struct):
    path: str
    kind: Literal["added", "modified", "deleted"]


class StoredRun(NamedTuple):
    """A run whose output can be read."""

    folder: str
    record: Record
    # Only a run that has just ended has these: the ends of any output that could not be stored, the start
    # of its script, the size of its output, and the files that it changed.
    tails: tuple[Tail, Tail] | None = None
    script: str = ""
    size: int = 0
    changes: Sequence[ChangedFile] = ()
    # Those of its notes that the command line puts on standard error after a success.
    asides: Sequence[str] = ()

    def streams(self) -> list[Stream]:
        """stdout and stderr, as they were printed."""
        if self.tails:
            return [stream_of("stdout", *self.tails[0]), stream_of("stderr", *self.tails[1])]
        return [open_since(self.folder, name, Mark())[0] for name in STREAMS]

    def printed_bytes(self) -> int:
        last = (found[-1] for name in STREAMS if (found := segments(self.folder, name)))
        return sum(segment.offset + os.path.getsize(segment.path) for segment in last)

    def ends(self) -> Marks:
        return open_since(self.folder, "stdout", Mark())[1], open_since(self.folder, "stderr", Mark())[1]
