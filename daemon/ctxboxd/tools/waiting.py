"""Waits for a run to end or to print a pattern, and replies with what is new."""

import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import trio
from msgspec.structs import replace

from ctxboxd.config.scope import Scope
from ctxboxd.runs.new_output import Match, is_quick, news_reply, search
from ctxboxd.runs.record import START, Marks, StoredRun
from ctxboxd.support.text import human_size, printable, shorten
from ctxboxd.tools.operation import Call

_POLL_SECONDS = 0.02
_MOST_FOR_A_THREAD = 1 << 17


class Wait(NamedTuple):
    until: str | None = None
    milliseconds: int | None = None
    intent: str = ""
    # False if the caller will be shown something else in place of the news.
    is_shown: bool = True


class News(NamedTuple):
    kept: StoredRun
    text: str
    # None without a pattern.
    matched: bool | None


def _read_so_far(marks: Marks) -> int:
    return sum(mark.end for mark in marks)


async def _search(
    call: Call, scope: Scope, kept: StoredRun, marks: Marks, until: str, size: int | None
) -> tuple[Match | None, Marks]:
    """`size` is that of all the output, if it is known."""
    is_small = size is not None and size - sum(mark.offset for mark in marks) <= _MOST_FOR_A_THREAD
    return await call.services.replies.read(
        scope.data, not (is_small and is_quick(until)), search, kept.folder, marks, until
    )


async def _watch(
    call: Call, scope: Scope, kept: StoredRun, until: str | None, seconds: float
) -> Match | None:
    runs, deadline = call.services.runs, trio.current_time() + seconds
    marks, searched = runs.shown(kept.folder), 0
    while True:
        # The size is taken first, so that the last search sees all that an ended job printed.
        size, began = runs.size_while_running(kept.folder), trio.current_time()
        if until and size != searched:
            match, marks = await _search(call, scope, kept, marks, until, size)
            if match:
                return match
            searched = size or 0
        if size is None or began >= deadline:
            return None
        call.progress.say(f"{kept.record.id} is running, {human_size(size)} of output")
        # A job that prints without pause doesn't get a whole core for its searches.
        pause = max(_POLL_SECONDS, 2 * (trio.current_time() - began))
        await trio.sleep_until(min(deadline, trio.current_time() + pause))


def _verdict(kept: StoredRun, until: str | None, match: Match | None, seconds: float) -> str:
    if match:
        return f"matched at {match.stream} line {match.line}"
    pattern = shorten(printable(until or ""), 60)
    if kept.record.state != "running":
        return f"ended without printing /{pattern}/" if until else ""
    return f"no /{pattern}/ in {seconds:g} s" if until else ""


async def wait_for(
    call: Call,
    scope: Scope,
    kept: StoredRun,
    wait: Wait,
    budget: int,
    notes: Callable[[bool], Awaitable[list[str]]] | None = None,
) -> News:
    """`notes` is told whether the pattern came, and gives what to add if the job still runs."""
    settings, runs = scope.settings, call.services.runs
    asked = settings.default_timeout if wait.milliseconds is None else wait.milliseconds
    seconds = min(asked, settings.max_timeout) / 1000
    match = await _watch(call, scope, kept, wait.until, seconds)
    kept, marks = await call.find_run(scope, kept.record.id), runs.shown(kept.folder)
    if kept.record.state != "running":
        # Its record says how it ended a moment before its changes and notes are there.
        await _watch(call, scope, kept, None, math.inf)
        kept = await call.find_run(scope, kept.record.id)
    added = [*await notes(bool(match))] if notes and kept.record.state == "running" else []
    verdict = _verdict(kept, wait.until, match, seconds)
    if wait.until and not match and _read_so_far(marks):
        earlier, _ = await _search(call, scope, kept, START, wait.until, None)
        verdict = f"no new match; {earlier.stream} line {earlier.line} matched before" if earlier else verdict
    if asked > settings.max_timeout and kept.record.state == "running" and not match:
        added.append(f"note: wait clamped to {settings.max_timeout} ms (maxTimeout)")
    kept = kept._replace(record=replace(kept.record, notes=[*kept.record.notes, *added]))
    size = await trio.to_thread.run_sync(kept.printed_bytes) - _read_so_far(marks)
    arguments = kept, marks, verdict, match, call.caller.reader, wait.intent, budget
    text, marks = await call.digest(scope, size, news_reply, *arguments)
    if wait.is_shown:
        runs.note_shown(kept.folder, marks)
    return News(kept, text, bool(match) if wait.until else None)
