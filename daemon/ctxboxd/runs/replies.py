"""Replies made from kept runs. These functions run in a thread or a worker process."""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar

from ctxboxd.digest.batch import Item, compose_batch, query_section
from ctxboxd.digest.conversion import decoded, with_rows_as_lines
from ctxboxd.digest.read_calls import Reader, read_call
from ctxboxd.digest.reading import PATTERN_SECONDS, Selection, read_streams
from ctxboxd.digest.reply import Report, compose, encoding_notes
from ctxboxd.digest.request import EarlierRun
from ctxboxd.digest.stream import Stream
from ctxboxd.runs.record import StoredRun
from ctxboxd.runs.store import last_run_of_same_script
from ctxboxd.support.errors import NeedsWorker
from ctxboxd.support.text import clean, head, shorten, size_of, tail

# How large an earlier run may be before comparing with it needs a worker. In a worker there is no limit.
MOST_TO_READ: ContextVar[float] = ContextVar("most_to_read", default=math.inf)


def timer(seconds: float) -> Callable[[], bool]:
    """Counts this thread's own work, so that a busy machine slows a reply but doesn't thin it."""
    deadline = time.thread_time() + seconds
    return lambda: time.thread_time() > deadline


def _readable(kept: StoredRun) -> list[Stream]:
    return [with_rows_as_lines(stream) for stream in kept.streams()]


def report_of(kept: StoredRun, reader: Reader, streams: list[Stream]) -> Report:
    record = kept.record

    def find_earlier() -> EarlierRun | None:
        # What a run didn't reach before it was stopped would seem to be mended.
        earlier = last_run_of_same_script(kept) if record.state in ("exited", "captured") else None
        if earlier is None:
            return None
        if sum(stream.size for stream in earlier.streams()) > MOST_TO_READ.get():
            raise NeedsWorker
        return EarlierRun(earlier.record.id, _readable(earlier))

    stdout, stderr = map(with_rows_as_lines, streams)
    notes = [*record.notes, *record.change_notes(reader)]
    ending = record.id, record.status, record.succeeded
    return Report(*ending, stdout, stderr, notes, reader, kept.script, find_earlier)


def _with_encoding_notes(report: Report) -> Report:
    return report._replace(notes=[*encoding_notes(report), *report.notes])


def _report_as_printed(kept: StoredRun, reader: Reader) -> Report:
    return _with_encoding_notes(report_of(kept, reader, kept.streams()))


def run_reply(
    kept: StoredRun, reader: Reader, intent: str, budget: int, seconds: float
) -> tuple[str, list[str]]:
    """The text, and the notes that it leaves for a command's standard error, so as not to spoil a pipe."""
    report = report_of(kept, reader, kept.streams())
    if reader == "command" and report.succeeded:
        asides = [*encoding_notes(report), *kept.record.change_notes(reader)]
        notes = [note for note in kept.record.notes if note not in kept.asides]
        return compose(report._replace(notes=notes), intent, budget, timer(seconds)), asides
    return compose(_with_encoding_notes(report), intent, budget, timer(seconds)), []


def batch_reply(
    runs: list[tuple[str, StoredRun | str]], reader: Reader, queries: list[str], budget: int, seconds: float
) -> str:
    items = [
        Item(label, run if isinstance(run, str) else _report_as_printed(run, reader)) for label, run in runs
    ]
    return compose_batch(items, queries, budget, timer(seconds))


def search_reply(kept: StoredRun, reader: Reader, queries: list[str], budget: int) -> str:
    report, out_of_time = report_of(kept, reader, kept.streams()), timer(PATTERN_SECONDS)
    share = max(budget // len(queries) - 1, 100)
    return shorten("\n".join(query_section([report], query, share, out_of_time) for query in queries), budget)


def read_reply(kept: StoredRun, stream: str | None, selection: Selection, budget: int) -> str:
    if encoding := selection.encoding:
        streams = [
            decoded(item, encoding) if stream in (None, item.name) else item for item in kept.streams()
        ]
        report = report_of(kept, selection.reader, streams)
    else:
        report = _report_as_printed(kept, selection.reader)
    streams = [item for item in (report.stdout, report.stderr) if stream in (None, item.name)]
    headline = "\n".join([report.headline, *(shorten(note, 300) for note in report.all_notes)])
    return read_streams(report.id, headline, streams, selection, budget)


def cut_streams(kept: StoredRun, limit: int) -> tuple[str, str]:
    """Each stream within `limit`, and a notice: its start and its end, since failures come last."""
    stdout, stderr = _readable(kept)
    return _cut(stdout, kept.record.id, limit), _cut(stderr, kept.record.id, limit)


def _cut(stream: Stream, run_id: str, limit: int) -> str:
    start, end, previous = "", "", 0
    for block in stream.blocks():
        separator = "\n" * (0 < previous < block.first_line)
        start += separator + clean(block.data[: 4 * limit]) if size_of(start) <= limit else ""
        end = tail(end + separator + clean(block.data[-4 * limit :]), limit)
        previous = block.last_line
    newline = "\n" * stream.ends_line
    if size_of(start + newline) <= limit and not stream.lost_bytes and stream.size <= 4 * limit:
        return start + newline
    call = read_call("tool", run_id)
    notice = f"\n[cut: {stream.size:,} bytes, over maxOutputSize; all of it is in {call}]\n"
    room = max(limit - size_of(notice), 0)
    return head(start, room * 3 // 4) + notice + tail(end + newline, room // 4)
