"""Makes replies from stored runs. `ReplyWorkers` runs the functions here in a thread or in a worker process."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import NamedTuple, TypeVar, TypeVarTuple

import trio

from ctxboxd.digest.batch import BatchResult, compose_batch, query_section
from ctxboxd.digest.conversion import decoded, with_rows_as_lines
from ctxboxd.digest.read_calls import Reader, read_call
from ctxboxd.digest.reading import PATTERN_SECONDS, ReadRequest, ReadResult, read_streams
from ctxboxd.digest.reply import RunReport, compose_reply, encoding_notes
from ctxboxd.digest.request import EarlierRun
from ctxboxd.digest.stream import Stream, stream_of
from ctxboxd.runs.record import StoredRun
from ctxboxd.runs.store import last_run_of_same_script
from ctxboxd.support.errors import NeedsWorker
from ctxboxd.support.installation import was_upgraded
from ctxboxd.support.text import clean, head, shorten, size_of, tail
from ctxboxd.support.workers import WorkerPool

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Reading more output than this in one of the daemon's threads would hold the GIL for too long.
MAX_BYTES_IN_THREAD = 1 << 17
# How large an earlier run may be before comparing with it needs a worker. In a worker there is no limit.
_max_compared_bytes: ContextVar[float] = ContextVar("max_compared_bytes", default=math.inf)


class ReplyWorkers:
    """Chooses where a reply is made. Digests and patterns have a pool each, so slow patterns can't delay replies."""

    def __init__(self) -> None:
        self.digests = WorkerPool(min(os.cpu_count() or 1, 4))
        self.patterns = WorkerPool(4, share=3)

    @staticmethod
    def in_this_thread(size: int, make: Callable[[*Arguments], T], *arguments: *Arguments) -> T | None:
        """Makes the reply to `size` bytes of output, or returns None if that needs a worker."""
        if size <= MAX_BYTES_IN_THREAD:
            _max_compared_bytes.set(MAX_BYTES_IN_THREAD)
            with suppress(NeedsWorker):
                return make(*arguments)
        return None

    async def digest(self, owner: str, size: int, make: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Makes the reply to `size` bytes of output. `owner` is the project, which gets a share of the workers."""
        if size <= MAX_BYTES_IN_THREAD:
            reply = await trio.to_thread.run_sync(self.in_this_thread, size, make, *arguments)
            if reply is not None:
                return reply
        # After an upgrade a worker would run the new code, and a finished job must not lose its reply to that.
        if await trio.to_thread.run_sync(was_upgraded):
            return await trio.to_thread.run_sync(make, *arguments)
        # Each kind of reply has its own share, so that a hook's doesn't wait for all of its project's runs.
        return await self.digests.run(make, *arguments, owner=f"{owner} {make.__name__}", size=size)

    async def read(
        self,
        owner: str,
        is_heavy: bool,
        make: Callable[[*Arguments], T],
        *arguments: *Arguments,
        size: int | None = None,
    ) -> T:
        """Makes the reply to a read: in a worker if it has a pattern or much to read, and otherwise in a thread."""
        if is_heavy:
            return await self.patterns.run(make, *arguments, owner=owner, size=size)
        return await trio.to_thread.run_sync(make, *arguments)


def timer(seconds: float) -> Callable[[], bool]:
    """Returns a test of whether time is up. It counts CPU time, so that a busy machine doesn't worsen a digest."""
    deadline = time.thread_time() + seconds
    return lambda: time.thread_time() > deadline


def report_of(run: StoredRun, reader: Reader, streams: list[Stream]) -> RunReport:
    record = run.record

    def find_earlier() -> EarlierRun | None:
        # A stopped run isn't compared, since the failures that it didn't reach would seem to be fixed.
        earlier = last_run_of_same_script(run) if record.state in ("exited", "captured") else None
        if earlier is None:
            return None
        printed = earlier.streams()
        if sum(stream.size for stream in printed) > _max_compared_bytes.get():
            raise NeedsWorker
        return EarlierRun(earlier.record.id, [with_rows_as_lines(stream) for stream in printed])

    stdout, stderr = map(with_rows_as_lines, streams)
    notes = [*record.notes, *map(str, record.change_notes(reader))]
    return RunReport(
        record.id, record.status, record.succeeded, stdout, stderr, notes, reader, run.script, find_earlier
    )


def _report_as_printed(run: StoredRun, reader: Reader) -> RunReport:
    report = report_of(run, reader, run.streams())
    return report._replace(notes=[*encoding_notes(report), *report.notes])


class ReplyText(NamedTuple):
    text: str
    # Notes that are in neither the text nor the run's record. The command line prints them on standard error.
    asides: list[str]
    # How many lines the run printed.
    lines: int


def run_reply(run: StoredRun, reader: Reader, intent: str, budget: int, seconds: float) -> ReplyText:
    """Returns the reply to a run. A success on the command line has no asides in its text, which may be piped."""
    report = report_of(run, reader, run.streams())
    if reader == "command" and report.succeeded:
        asides = [*encoding_notes(report), *map(str, run.record.change_notes(reader))]
        report = report._replace(notes=run.record.notes if run.inline_notes is None else run.inline_notes)
    else:
        asides = []
        report = report._replace(notes=[*encoding_notes(report), *report.notes])
    return ReplyText(
        compose_reply(report, intent, budget, timer(seconds)), asides, report.stdout.lines + report.stderr.lines
    )


def batch_reply(
    runs: list[tuple[str, StoredRun | str]], reader: Reader, queries: list[str], budget: int, seconds: float
) -> str:
    """Returns the reply to a batch. `runs` has each command's label, with its run or the reason why it never ran."""
    items = [
        BatchResult(label, run if isinstance(run, str) else _report_as_printed(run, reader)) for label, run in runs
    ]
    return compose_batch(items, queries, budget, timer(seconds))


def search_reply(run: StoredRun, reader: Reader, queries: list[str], budget: int) -> str:
    """Returns the lines of a run's output that match each query."""
    report = report_of(run, reader, run.streams())
    out_of_time = timer(PATTERN_SECONDS)
    share = max(budget // len(queries) - 1, 100)
    return shorten("\n".join(query_section([report], query, share, out_of_time) for query in queries), budget)


def read_reply(run: StoredRun, stream: str | None, selection: ReadRequest, budget: int) -> ReadResult:
    """Returns the selected lines of one stream of a run, or of both."""
    if encoding := selection.encoding:
        streams = [decoded(item, encoding) if stream in (None, item.name) else item for item in run.streams()]
        report = report_of(run, selection.reader, streams)
    else:
        report = _report_as_printed(run, selection.reader)
    streams = [item for item in (report.stdout, report.stderr) if stream in (None, item.name)]
    headline = "\n".join([report.headline, *(shorten(note, 300) for note in report.all_notes)])
    return read_streams(report.id, headline, streams, selection, budget)


def text_reply(source: str, headline: str, name: str, text: str, selection: ReadRequest, budget: int) -> ReadResult:
    """Returns the selected lines of a text. Its stream is made here, as one can't be sent to a worker."""
    return read_streams(source, headline, [stream_of(name, text.encode())], selection, budget)


def cut_streams(run: StoredRun, limit: int) -> tuple[str, str]:
    """Returns stdout and stderr, each within `limit` bytes. A cut one keeps its end too, since failures come last."""
    stdout, stderr = map(with_rows_as_lines, run.streams())
    return _cut(stdout, run.record.id, limit), _cut(stderr, run.record.id, limit)


def _cut(stream: Stream, run_id: str, limit: int) -> str:
    start = end = ""
    previous_line = 0
    for block in stream.blocks():
        separator = "\n" if 0 < previous_line < block.first_line else ""
        if size_of(start) <= limit:
            start += separator + clean(block.data[: 4 * limit])
        end = tail(end + separator + clean(block.data[-4 * limit :]), limit)
        previous_line = block.last_line
    newline = "\n" if stream.ends_line else ""
    if size_of(start + newline) <= limit and not stream.lost_bytes and stream.size <= 4 * limit:
        return start + newline
    call = read_call("tool", run_id)
    notice = f"\n[cut: {stream.size:,} bytes, over maxOutputSize; all of it is in {call}]\n"
    budget = max(limit - size_of(notice), 0)
    return head(start, budget * 3 // 4) + notice + tail(end + newline, budget // 4)
