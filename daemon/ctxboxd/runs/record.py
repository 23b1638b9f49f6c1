"""One stored run: a folder with `run.json` and the segments of its two streams. Call these from a thread.

A segment is a file named STREAM.OFFSET.LINE, after the position of its first byte in the stream. No index is needed,
so the output of a run that was cut short can be read like any other.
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
from ctxboxd.policy.decide import RuleApproval
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import read_small, write_atomically
from ctxboxd.support.masking import mask
from ctxboxd.support.text import printable, shorten


class Note(NamedTuple):
    """A line that ctxbox adds to a reply. It is shown and stored as "kind: text", or as bare text if it is "plain"."""

    kind: Literal["plain", "note", "warning", "sandbox", "stopped", "held back", "changed"]
    text: str
    # Whether the command line puts it on standard error after a success, so that it doesn't spoil a pipe.
    is_aside: bool = False
    # Set where two hints can say the same thing. A reply has only the first hint on each topic.
    topic: Literal["hidden path"] | None = None
    # The arguments of the `ctxbox` command that the text suggests.
    remedy: tuple[str, ...] = ()
    # Set if the text is about an `ask` rule, which the user could lift for this path.
    approval: RuleApproval | None = None

    def __str__(self) -> str:
        return self.text if self.kind == "plain" else f"{self.kind}: {self.text}"


FORMAT = 1
# In a run's folder: what it changed, and its script if the record's title isn't all of that.
CHANGES_FOLDER, SCRIPT_FILE = "changes", "script"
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
    # In milliseconds. It is 0 if ctxbox set no limit.
    timeout: int = 0
    notes: list[str] = []
    # A hash that is equal for runs of the same script in the same directory, or "".
    script_key: str = ""
    # Why the run is a failure whatever its exit code, such as "a change was held back".
    fault: str = ""
    # A summary of the files that it changed. It is empty if none is worth telling of.
    changed: str = ""
    # If this is false, `changed` says why the changes could not be found.
    changes_known: bool = True

    @property
    def id(self) -> str:
        return f"run:{self.number}"

    @property
    def succeeded(self) -> bool:
        return not self.fault and (self.state == "captured" or (self.state == "exited" and self.exit_code == 0))

    @property
    def status(self) -> str:
        if self.state == "captured":  # From an editor's own tool, which didn't say how it ended.
            return self.fault or "output of the editor's tool"
        if self.state == "interrupted":
            return f"interrupted: {self.fault or 'the daemon stopped'}"
        status: str = self.state
        if self.state == "exited":
            signal = f" ({_SIGNALS[self.exit_code]})" if self.exit_code in _SIGNALS else ""
            status = f"exit {self.exit_code}{signal}"
        elif self.state == "timed out":
            status = f"timed out at {self.timeout} ms, partial output"
        if self.fault:
            status += f", but {self.fault}"
        if self.seconds:  # Not every editor says how long its own tool took.
            status += f" · {self.seconds:.1f} s"
        return status

    @property
    def log_detail(self) -> str:
        """The run's line in `ctxbox log`, after its title."""
        changed = [f"changed: {self.changed}"] if self.changed else []
        return "; ".join([self.status, *changed, *self.notes])[:1000]

    def change_notes(self, reader: Reader) -> list[Note]:
        """Returns a note on what the run changed and how to undo it, if it changed anything."""
        if not self.changed:
            return []
        if not self.changes_known:
            return [Note("changed", self.changed)]
        undo = f'ctx_undo(id="{self.id}")' if reader == "tool" else f"ctxbox undo {self.id}"
        return [Note("changed", f"{self.changed} · {undo}")]

    @property
    def summary(self) -> str:
        has_deadline = self.state == "running" and self.timeout
        left = f", {self.timeout / 1000 - self.seconds:.0f} s left" if has_deadline else ""
        return f"{self.id}  {self.status}{left}  {self.language}: {self.title}"


def title_of(text: str, secrets: tuple[str, ...]) -> str:
    """Returns the start of a script or label as one short line, with secrets masked."""
    return shorten(printable(" ".join(mask(text, secrets)[:400].split())), 120)


def script_key(*parts: str | None) -> str:
    """Returns a hash of a script and of where it ran, by which a rerun finds the run before it."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Segment(NamedTuple):
    """One file of a stream, with the position of its first byte."""

    offset: int
    first_line: int
    path: str
    # The bytes at the file's start that lie before `offset`.
    skipped: int = 0
    # The bytes from `offset` on that it had when its stream was opened.
    size: int = 0


class Position(NamedTuple):
    """How far a stream has been read."""

    # The offset and the number of the line in which reading stopped.
    line_start: int = 0
    line: int = 1
    # The offset after the last byte that was read.
    end: int = 0


STREAMS = ("stdout", "stderr")
# One for each of STREAMS.
Positions = tuple[Position, Position]
START: Positions = Position(), Position()


def save(folder: str, record: Record) -> None:
    write_atomically(f"{folder}/run.json", msgspec.json.encode(record))


class _Versioned(msgspec.Struct):
    format: int


def load(folder: str) -> Record | None:
    """Returns a run's record, or None if there is none. Refuses one that is in a newer format."""
    if (content := read_small(f"{folder}/run.json")) is None:
        return None
    number = int(os.path.basename(folder))
    try:
        if msgspec.json.decode(content, type=_Versioned).format > FORMAT:
            raise Refusal(f"run:{number} was kept by a newer ctxbox. It was left untouched; upgrade to read it.")
        record = msgspec.json.decode(content, type=Record)
    except (msgspec.MsgspecError, UnicodeDecodeError):
        # A power cut can leave this, and the output beside it is still worth reading.
        note = Note("warning", "this run's record is damaged, so how it ended is unknown")
        started = os.path.getmtime(folder)
        return Record(number=number, language="", title="", started=started, state="interrupted", notes=[str(note)])
    # Version 0.1 had no `changesKnown`, and stored these words instead.
    if record.changed.startswith("unknown, since "):
        record.changes_known = False
    return record


def segments(folder: str, stream: str) -> list[Segment]:
    names = filter(None, map(_SEGMENT.fullmatch, os.listdir(folder)))
    own = (name for name in names if name[1] == stream)
    return sorted(Segment(int(name[2]), int(name[3]), f"{folder}/{name[0]}") for name in own)


def _pieces(stretch: list[Segment]) -> Iterator[bytes]:
    for segment in stretch:
        size = segment.size
        try:
            with open(segment.path, "rb", buffering=0) as file:
                file.seek(segment.skipped)
                while size > 0 and (piece := file.read(min(size, BLOCK_BYTES))):
                    size -= len(piece)
                    yield piece
        except FileNotFoundError:
            return  # A running job has just dropped it; what follows would be misnumbered.


def _blocks(stretches: list[list[Segment]]) -> Iterator[Block]:
    for stretch in stretches:
        yield from to_blocks(_pieces(stretch), stretch[0].first_line)


def _stretches_since(folder: str, name: str, position: Position) -> list[list[Segment]]:
    """Returns the stream from the position's line on, in stretches with no gap inside them."""
    stretches: list[list[Segment]] = []
    end = position.line_start
    for segment in segments(folder, name):
        try:
            size = os.path.getsize(segment.path)
        except FileNotFoundError:
            continue
        if (skipped := position.line_start - segment.offset) > 0:
            segment = Segment(position.line_start, position.line, segment.path, skipped)
            size -= skipped
        if size <= 0:
            continue
        if not stretches or segment.offset != end:
            stretches.append([])
        stretches[-1].append(segment._replace(size=size))
        end = segment.offset + size
    return stretches


def open_since(folder: str, name: str, position: Position) -> tuple[Stream, Position]:
    """Returns the stream from the position's line on, and the position of its end.

    The stream doesn't grow if its job goes on writing. It is empty if nothing has been printed since the position.
    """
    stretches = _stretches_since(folder, name, position)
    last = stretches[-1][-1] if stretches else None
    if last is None or last.offset + last.size <= position.end:
        return stream_of(name, b""), position
    offset, line_start, line = last.offset, last.offset, last.first_line
    for piece in _pieces([last]):
        if b"\n" in piece:
            line_start = offset + piece.rfind(b"\n") + 1
        offset += len(piece)
        line += piece.count(b"\n")
    end = Position(line_start, line, last.offset + last.size)
    size = end.end - position.line_start
    lost_bytes = size - sum(segment.size for stretch in stretches for segment in stretch)
    ends_line = line_start == end.end
    return Stream(name, partial(_blocks, stretches), size, line - 1 if ends_line else line, ends_line, lost_bytes), end


def read_bytes(folder: str, stream: str, offset: int, max_bytes: int) -> tuple[int, bytes]:
    """Returns the offset of the next stored bytes at or after `offset`, and those bytes."""
    for segment in segments(folder, stream):
        with open(segment.path, "rb") as file:
            file.seek(max(0, offset - segment.offset))
            if data := file.read(max_bytes):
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
    folder: str
    record: Record
    # Only a run that has just ended has the other fields: the ends of any output that couldn't be stored, the start
    # of its script, the bytes of its output, and so on.
    tails: tuple[Tail, Tail] | None = None
    script: str = ""
    size: int = 0
    changes: Sequence[ChangedFile] = ()
    # The record's notes without the asides. None means all of them.
    inline_notes: list[str] | None = None

    def streams(self) -> list[Stream]:
        """Returns stdout and stderr, as they were printed."""
        if self.tails:
            return [stream_of("stdout", *self.tails[0]), stream_of("stderr", *self.tails[1])]
        return [open_since(self.folder, name, Position())[0] for name in STREAMS]

    def whole_script(self) -> str:
        """Returns the script or command, with secrets masked. Earlier releases kept only its start."""
        kept = read_small(f"{self.folder}/{SCRIPT_FILE}", 1 << 30)
        return self.record.title if kept is None else kept.decode(errors="replace")

    def printed_bytes(self) -> int:
        last = (found[-1] for name in STREAMS if (found := segments(self.folder, name)))
        return sum(segment.offset + os.path.getsize(segment.path) for segment in last)

    def end_positions(self) -> Positions:
        return open_since(self.folder, "stdout", Position())[1], open_since(self.folder, "stderr", Position())[1]
