"""Waits for a run to end or to print a pattern, and replies with the output that no caller has been shown yet."""

import dataclasses
import math
import re
import time
from collections.abc import Awaitable, Callable
from itertools import chain
from typing import NamedTuple

import trio
from msgspec.structs import replace

from ctxboxd.config.schema import Settings
from ctxboxd.digest.quoting import excerpt
from ctxboxd.digest.read_calls import Reader
from ctxboxd.digest.reading import compile_pattern, time_limited
from ctxboxd.digest.reply import compose_reply, whole_reply
from ctxboxd.digest.stream import Block, Stream, stream_of
from ctxboxd.runs.record import START, Note, Position, Positions, StoredRun, open_since, read_bytes
from ctxboxd.runs.replies import MAX_BYTES_IN_THREAD, ReplyWorkers, report_of, timer
from ctxboxd.runs.store import RunStore
from ctxboxd.support.text import clean, human_size, printable, shorten

_POLL_SECONDS = 0.02
_DIGEST_SECONDS = 5
_MATCH_BYTES = 300
_MAX_PADDING_LINES = 100_000
# The record of a job's own writes is at most this far behind them.
_RECORD_LAG_SECONDS = 0.6
_MAY_BE_BUFFERED = "nothing has been printed; a program may keep its output in a buffer until it is made to flush it"


class FileChange(NamedTuple):
    # In nanoseconds since the epoch.
    time: int
    name: str


class Wait(NamedTuple):
    until: str | None
    milliseconds: int | None
    budget: int
    intent: str = ""
    # False if the caller will be shown something else in place of the new output.
    is_shown: bool = True
    # Returns notes for the reply to a job that still runs. It is told whether the pattern matched.
    notes_while_running: Callable[[bool], Awaitable[list[Note]]] | None = None
    # Returns the latest change to the project's files after a time, apart from the job's own. It needs a thread.
    latest_change: Callable[[int], FileChange | None] | None = None


class WaitResult(NamedTuple):
    run: StoredRun
    text: str
    # None without a pattern.
    matched: bool | None
    new_bytes: int


class PatternMatch(NamedTuple):
    stream: str
    line: int
    text: str


class _Outdated(NamedTuple):
    """A match that was printed before the latest change of the project's files."""

    match: PatternMatch
    change: FileChange
    # Where the output after that change begins.
    fresh: Positions


@dataclasses.dataclass(frozen=True)
class Waiter:
    """Waits on behalf of one call. `data` is its project's folder."""

    runs: RunStore
    workers: ReplyWorkers
    data: str
    settings: Settings
    reader: Reader
    report_progress: Callable[[str], None]

    async def wait(self, run: StoredRun, wait: Wait) -> WaitResult:
        max_timeout = self.settings.max_timeout
        asked = self.settings.default_timeout if wait.milliseconds is None else wait.milliseconds
        seconds = min(asked, max_timeout) / 1000
        match, outdated = await self._wait_for_match(run, wait, trio.current_time() + seconds)
        run = await self._reload(run)
        shown = self.runs.shown(run.folder)

        notes = []
        if run.record.state != "running":
            # The record says how the job ended a moment before its changes and notes are stored.
            await self._poll(run, None, START, math.inf)
            run = await self._reload(run)
        else:
            if wait.notes_while_running:
                notes += await wait.notes_while_running(bool(match))
            if asked > max_timeout and not match:
                notes.append(Note("note", f"wait clamped to {max_timeout} ms (maxTimeout)"))
        was_cut_short = run.record.state in ("running", "timed out")
        if wait.until and not match and was_cut_short and not await trio.to_thread.run_sync(run.printed_bytes):
            notes.append(Note("note", _MAY_BE_BUFFERED))
        run = run._replace(record=replace(run.record, notes=[*run.record.notes, *map(str, notes)]))

        result = await self._describe_result(run, wait.until, match, outdated, seconds, shown)
        size = await trio.to_thread.run_sync(run.printed_bytes) - sum(position.end for position in shown)
        self.report_progress("reading the output")
        text, shown = await self.workers.digest(
            self.data, size, _new_output_reply, run, shown, result, match, self.reader, wait.intent, wait.budget
        )
        if wait.is_shown:
            self.runs.mark_shown(run.folder, shown)
        return WaitResult(run, text, bool(match) if wait.until else None, size)

    async def _reload(self, run: StoredRun) -> StoredRun:
        return await trio.to_thread.run_sync(self.runs.find, self.data, run.record.number)

    async def _wait_for_match(
        self, run: StoredRun, wait: Wait, deadline: float
    ) -> tuple[PatternMatch | None, _Outdated | None]:
        """Returns the first match that counts, if one comes, and the one that was passed over as too old."""
        shown = self.runs.shown(run.folder)
        outdated = await self._find_outdated(run, wait, shown)
        if outdated and time.time() - outdated.change.time / 1e9 < _RECORD_LAG_SECONDS:
            # So young a change may yet turn out to be the job's own.
            settled = min(deadline, trio.current_time() + _RECORD_LAG_SECONDS)
            if match := await self._poll(run, wait.until, outdated.fresh, settled):
                return match, outdated
            if self.runs.capture_while_running(run.folder):
                outdated = await self._find_outdated(run, wait, shown)
        return await self._poll(run, wait.until, outdated.fresh if outdated else shown, deadline), outdated

    async def _find_outdated(self, run: StoredRun, wait: Wait, shown: Positions) -> _Outdated | None:
        """What is printed during a wait is never too old, so only a match that is there already is checked."""
        capture = self.runs.capture_while_running(run.folder)
        if not wait.until or not wait.latest_change or not capture:
            return None
        match, _ = await self._search(run, shown, wait.until, capture.size)
        if not match:
            return None
        printed = (capture.stdout if match.stream == "stdout" else capture.stderr).time_of(match.line)
        if not (change := await trio.to_thread.run_sync(wait.latest_change, printed, abandon_on_cancel=True)):
            return None
        stdout, stderr = capture.stdout.position_at(change.time), capture.stderr.position_at(change.time)
        return _Outdated(match, change, (max(shown[0], stdout), max(shown[1], stderr)))

    async def _poll(
        self, run: StoredRun, until: str | None, positions: Positions, deadline: float
    ) -> PatternMatch | None:
        """Returns the first match after the positions, or None when the run is stored or the time is up."""
        searched_size = 0
        while True:
            began = trio.current_time()
            # The size is taken first, so that the last search sees all that an ended job printed.
            size = self.runs.size_while_running(run.folder)
            if until and size != searched_size:
                match, positions = await self._search(run, positions, until, size)
                if match:
                    return match
                searched_size = size or 0
            if size is None or began >= deadline:
                return None
            self.report_progress(f"{run.record.id} is running, {human_size(size)} of output")
            # The pause grows with the search, so a job that never stops printing doesn't take a whole core.
            pause = max(_POLL_SECONDS, 2 * (trio.current_time() - began))
            await trio.sleep_until(min(deadline, trio.current_time() + pause))

    async def _search(
        self, run: StoredRun, positions: Positions, until: str, size: int | None
    ) -> tuple[PatternMatch | None, Positions]:
        """Searches in a thread if that is sure to be quick. `size` is that of all the output, if it is known."""
        searched = sum(position.line_start for position in positions)
        unread = None if size is None else size - searched
        is_large = unread is None or unread > MAX_BYTES_IN_THREAD
        may_backtrack = bool(re.search(r"[*+?{(]", until))
        is_heavy = is_large or may_backtrack
        return await self.workers.read(
            self.data, is_heavy, _search_new_output, run.folder, positions, until, size=unread
        )

    async def _describe_result(
        self,
        run: StoredRun,
        until: str | None,
        match: PatternMatch | None,
        outdated: _Outdated | None,
        seconds: float,
        shown: Positions,
    ) -> str:
        """Returns what the reply's first line says of the pattern, after the run's status."""
        if not until:
            return ""
        if match:
            return f"matched at {match.stream} line {match.line}"
        if outdated:
            line, name = f"{outdated.match.stream} line {outdated.match.line}", printable(outdated.change.name)
            return f"no new match; {line} matched before the change to {shorten(name, 100)}"
        if shown != START:
            earlier, _ = await self._search(run, START, until, None)
            if earlier:
                return f"no new match; {earlier.stream} line {earlier.line} matched before"
        pattern = shorten(printable(until), 60)
        if run.record.state != "running":
            return f"ended without printing /{pattern}/"
        return f"no /{pattern}/ in {seconds:g} s"


# The functions below run in a thread or a worker process.


def _open_new_output(folder: str, positions: Positions) -> tuple[list[Stream], Positions]:
    stdout, stdout_end = open_since(folder, "stdout", positions[0])
    stderr, stderr_end = open_since(folder, "stderr", positions[1])
    return [stdout, stderr], (stdout_end, stderr_end)


def _search_new_output(folder: str, positions: Positions, until: str) -> tuple[PatternMatch | None, Positions]:
    """Returns the first match after the positions, and how far it has read."""
    pattern = compile_pattern(until)[0]
    streams, ends = _open_new_output(folder, positions)
    with time_limited():
        for stream, position in zip(streams, positions, strict=True):
            if match := _first_match(folder, stream, position, pattern):
                return match, ends
    return None, ends


def _first_match(folder: str, stream: Stream, position: Position, pattern: re.Pattern[str]) -> PatternMatch | None:
    # The start of an unfinished line has been searched before, and only a match that goes past it is new.
    _, line_start = read_bytes(folder, stream.name, position.line_start, position.end - position.line_start)
    searched = len(clean(line_start))
    for block in stream.blocks():
        text = clean(block.data)
        is_redrawn = b"\r" in block.data.partition(b"\n")[0][:-1]
        is_continued = searched and block.first_line == position.line and not is_redrawn
        for found in pattern.finditer(text):
            if not is_continued or found.end() > searched:
                line = text[text.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
                number = block.first_line + text.count("\n", 0, found.start())
                shown = shorten(excerpt(line, pattern, _MATCH_BYTES), _MATCH_BYTES)
                return PatternMatch(stream.name, number, shown)
    return None


def _new_output_reply(
    run: StoredRun, shown: Positions, result: str, match: PatternMatch | None, reader: Reader, intent: str, budget: int
) -> tuple[str, Positions]:
    """Returns the output after `shown`, whole or as a digest, and the positions for the next reply."""
    streams, ends = _open_new_output(run.folder, shown)
    streams = [stream if stream.size else stream_of(stream.name, b"") for stream in streams]
    report = report_of(run, reader, streams)
    if result:
        report = report._replace(status=f"{report.status} · {result}")
    if shown != START:
        lines = sum(position.line - 1 for stream, position in zip(streams, shown, strict=True) if stream.size)
        report = report._replace(shown_lines=lines, find_earlier=lambda: None)
    if (text := whole_reply(report, budget, with_status=True)) is not None:
        return text, ends

    matched = [f"matched, {match.stream} line {match.line}: {match.text}"] if match else []
    report = report._replace(
        stdout=_padded(report.stdout, shown[0]),
        stderr=_padded(report.stderr, shown[1]),
        succeeded=report.succeeded or run.record.state == "running",
        notes=[*matched, *report.notes],
    )
    return compose_reply(report, intent, budget, timer(_DIGEST_SECONDS), with_status=True), ends


def _padded(stream: Stream, shown: Position) -> Stream:
    """Puts blank lines in place of those already shown, since the digest needs a stream that starts at line 1."""
    if not stream.size or not 1 < shown.line <= _MAX_PADDING_LINES:
        return stream
    blank = Block(1, b"\n" * (shown.line - 2), shown.line - 1)
    return dataclasses.replace(stream, blocks=lambda: chain([blank], stream.blocks()))
