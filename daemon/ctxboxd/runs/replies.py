"""Replies made from kept runs. These functions block, and may run in a worker process."""

import time
from collections.abc import Callable

from ctxboxd.digest.batch import Item, compose_batch, query_section
from ctxboxd.digest.reading import Selection
from ctxboxd.digest.reply import compose
from ctxboxd.digest.stream import Stream
from ctxboxd.digest.text import clean, head, shorten, size_of, tail
from ctxboxd.runs.record import Kept
from ctxboxd.workers.patterns import PATTERN_SECONDS, read_streams


def _timer(seconds: float) -> Callable[[], bool]:
    """Counts this thread's own work, so that a busy machine slows a reply but doesn't thin it."""
    deadline = time.thread_time() + seconds
    return lambda: time.thread_time() > deadline


def run_reply(kept: Kept, intent: str, budget: int, seconds: float) -> str:
    return compose(kept.report(), intent, budget, _timer(seconds))


def batch_reply(runs: list[tuple[str, Kept | str]], queries: list[str], budget: int, seconds: float) -> str:
    items = [Item(label, run if isinstance(run, str) else run.report()) for label, run in runs]
    return compose_batch(items, queries, budget, _timer(seconds))


def search_reply(kept: Kept, queries: list[str], budget: int) -> str:
    report, out_of_time = kept.report(), _timer(PATTERN_SECONDS)
    share = max(budget // len(queries) - 1, 100)
    return shorten("\n".join(query_section([report], query, share, out_of_time) for query in queries), budget)


def read_reply(kept: Kept, stream: str | None, selection: Selection, budget: int) -> str:
    report = kept.report()
    streams = [item for item in (report.stdout, report.stderr) if stream in (None, item.name)]
    headline = "\n".join([report.headline, *(shorten(note, 300) for note in report.all_notes)])
    return read_streams(report.id, headline, streams, selection, budget)


def cut_streams(kept: Kept, limit: int) -> tuple[str, str]:
    """Each stream within `limit`, and a notice: its start and its end, since failures come last."""
    report = kept.report()
    return _cut(report.stdout, report.id, limit), _cut(report.stderr, report.id, limit)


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
    notice = f'\n[cut: {stream.size:,} bytes, over maxOutputSize; all of it is in ctx_read(id="{run_id}")]\n'
    room = max(limit - size_of(notice), 0)
    return head(start, room * 3 // 4) + notice + tail(end + newline, room // 4)
