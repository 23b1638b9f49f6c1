"""What a run has printed since a caller was last shown it. These functions run in a thread or a worker process."""

import re
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from ctxboxd.digest.excerpts import excerpt
from ctxboxd.digest.read_calls import Reader
from ctxboxd.digest.reading import compile_pattern, time_limited
from ctxboxd.digest.reply import compose, whole_reply
from ctxboxd.digest.stream import Block, Stream, stream_of
from ctxboxd.runs.record import STREAMS, Mark, Marks, StoredRun, open_since, read_bytes
from ctxboxd.runs.replies import report_of, timer
from ctxboxd.support.text import clean, shorten

_MATCH_BYTES, _DIGEST_SECONDS, _MOST_PADDING = 300, 5, 100_000


class Match(NamedTuple):
    stream: str
    line: int
    text: str


def is_quick(pattern: str) -> bool:
    """Without repetition or groups, a pattern can't backtrack for long."""
    return not re.search(r"[*+?{(]", pattern)


def _first_match(folder: str, stream: Stream, mark: Mark, pattern: re.Pattern[str]) -> Match | None:
    # The start of an unfinished line has been searched before, and only a match that goes past it is new.
    searched = len(clean(read_bytes(folder, stream.name, mark.offset, mark.end - mark.offset)[1]))
    for block in stream.blocks():
        text = clean(block.data)
        is_continued = (
            searched and block.first_line == mark.line and b"\r" not in block.data.partition(b"\n")[0][:-1]
        )
        for found in pattern.finditer(text):
            if not is_continued or found.end() > searched:
                line = text[text.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
                number = block.first_line + text.count("\n", 0, found.start())
                return Match(stream.name, number, shorten(excerpt(line, pattern, _MATCH_BYTES), _MATCH_BYTES))
    return None


def search(folder: str, marks: Marks, until: str) -> tuple[Match | None, Marks]:
    """Gives the first match after the marks, and how far it has read."""
    pattern, opened = compile_pattern(until)[0], [*map(open_since, [folder] * 2, STREAMS, marks)]
    with time_limited():
        found = (
            _first_match(folder, stream, mark, pattern)
            for (stream, _), mark in zip(opened, marks, strict=True)
        )
        return next(filter(None, found), None), (opened[0][1], opened[1][1])


def _padded(stream: Stream, mark: Mark) -> Stream:
    """Failures and shapes are found only in a stream that starts at line 1, so what was shown becomes blank lines."""
    if not stream.size or not 1 < mark.line <= _MOST_PADDING:
        return stream
    blank = Block(1, b"\n" * (mark.line - 2), mark.line - 1)
    return replace(stream, blocks=lambda: chain([blank], stream.blocks()))


def news_reply(
    kept: StoredRun, marks: Marks, verdict: str, match: Match | None, reader: Reader, intent: str, budget: int
) -> tuple[str, Marks]:
    """`verdict` says why the wait ended, beside the run's status. It gives the marks for the next reply too."""
    opened = [*map(open_since, [kept.folder] * 2, STREAMS, marks)]
    streams = [stream if stream.size else stream_of(stream.name, b"") for stream, _ in opened]
    report = report_of(kept, reader, streams)
    report = report._replace(status=" · ".join(filter(None, (report.status, verdict))))
    if any(mark.end for mark in marks):
        shown = sum(mark.line - 1 for stream, mark in zip(streams, marks, strict=True) if stream.size)
        report = report._replace(shown_lines=shown, find_earlier=lambda: None)
    if (text := whole_reply(report, budget, with_status=True)) is None:
        report = report._replace(
            stdout=_padded(report.stdout, marks[0]),
            stderr=_padded(report.stderr, marks[1]),
            succeeded=report.succeeded or kept.record.state == "running",
            notes=[
                *([f"matched, {match.stream} line {match.line}: {match.text}"] if match else []),
                *report.notes,
            ],
        )
        text = compose(report, intent, budget, timer(_DIGEST_SECONDS), with_status=True)
    return text, (opened[0][1], opened[1][1])
