"""Composes the reply to a run: its whole output if that fits the budget, and otherwise a digest."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ctxboxd.digest.budget import ByteBudget, size_of_lines
from ctxboxd.digest.conversion import foreign_encoding
from ctxboxd.digest.log.digest import digest_log, rerun_line
from ctxboxd.digest.quoting import LONG_LINE
from ctxboxd.digest.read_calls import Reader, read_call
from ctxboxd.digest.request import Digest, DigestRequest, EarlierRun, Shape
from ctxboxd.digest.severity import severity_of
from ctxboxd.digest.shapes.recognise import recognise
from ctxboxd.digest.shapes.text import Text
from ctxboxd.digest.stream import Block, Stream
from ctxboxd.digest.terms import searched_for, terms_of
from ctxboxd.support.errors import NeedsWorker
from ctxboxd.support.text import clean, counted, human_size, printable, shorten, size_of

log = logging.getLogger(__name__)

# Output up to this size may still fit once it is cleaned, since colours and redraws can be most of it.
_MAX_CLEANED_BYTES = 1 << 18
# A digest's soft limit is this size, or this share of the budget if that is more.
_SOFT_BYTES, _SOFT_SHARE = 4450, 0.54
# If a failed run's output only seems to be a document, this many of its last lines are read as a log too.
_ENDING_LINES = 10
_SHORT_STDERR_BYTES = 2000
_TEST_COUNT = re.compile(r"\d (?:pass|tests?\b|examples?\b)")


class RunReport(NamedTuple):
    """A finished run, with all that its reply is made from."""

    id: str
    # An example is "exit 1 · 2.0 s".
    status: str
    succeeded: bool
    stdout: Stream
    stderr: Stream
    notes: list[str]
    reader: Reader = "tool"
    script: str = ""
    find_earlier: Callable[[], EarlierRun | None] = lambda: None
    # If the streams hold only what is new, the number of lines before that.
    shown_lines: int | None = None

    @property
    def headline(self) -> str:
        """The reply's first line, such as "exit 1 · 2.0 s · 40 lines, 3.1 KB · run:7"."""
        size = self.stdout.size + self.stderr.size
        lines = self.stdout.lines + self.stderr.lines
        noun = "line" if self.shown_lines is None else "new line"
        count = counted(lines - (self.shown_lines or 0), noun)
        return f"{self.status} · {count}, {human_size(size)} · {self.id}"

    @property
    def all_notes(self) -> list[str]:
        notes = [printable(note) for note in self.notes]
        if lost := self.stdout.lost_bytes + self.stderr.lost_bytes:
            notes.insert(0, f"partial: {human_size(lost)} from the middle wasn't kept (limits.outputBytes)")
        return notes

    def read_hint(self, stream: str = "stdout", **arguments: str) -> str:
        """Returns the call that reads this run's stream."""
        return read_call(self.reader, self.id, stream="" if stream == "stdout" else stream, **arguments)


def _small_text(stream: Stream) -> str | None:
    """Returns the stream as a terminal would show it, or None if it is too large to be shown whole."""
    if stream.size > _MAX_CLEANED_BYTES or stream.lost_bytes:
        return None
    text = clean(b"\n".join(block.data for block in stream.blocks()))
    return f"{text}\n" if stream.ends_line else text


def _join(*parts: str) -> str:
    """Joins the parts that aren't empty, each from the start of a line."""
    shown = [part for part in parts if part]
    return "".join([*(part if part.endswith("\n") else f"{part}\n" for part in shown[:-1]), *shown[-1:]])


def _stderr_part(report: RunReport, stderr: str, max_bytes: int) -> str:
    """Returns a successful run's stderr if it fits, and otherwise its worst line or its count of tests."""
    lines = [line.strip() for line in stderr.split("\n") if line.strip()][-500:]
    if len(lines) <= 1 and size_of(stderr) <= max(max_bytes, 200):
        return f"stderr: {lines[0]}" if lines else ""
    if size_of(stderr) <= max_bytes:
        return f"stderr:\n{stderr}"
    worst = max(reversed(lines), key=lambda line: (severity_of(line[:300]), bool(_TEST_COUNT.search(line))), default="")
    such_as = f', such as "{shorten(worst, 160)}"' if worst else ""
    return f"stderr: {counted(report.stderr.lines, 'line')}{such_as} · {report.read_hint('stderr')}"


def whole_reply(report: RunReport, budget: int, with_status: bool) -> str | None:
    """Returns the reply that leaves nothing out, or None if that doesn't fit."""
    stdout, stderr = _small_text(report.stdout), _small_text(report.stderr)
    if stdout is None or stderr is None:
        return None
    if report.succeeded and not with_status:
        free = budget - size_of(_join(stdout, "stderr:\n", *report.all_notes)) - 1
        # With nothing on stdout, what a tool said on stderr is its answer.
        if not stdout.strip() and size_of(stderr) > max(free, 0):
            return None
        max_bytes = min(free, _SHORT_STDERR_BYTES) if stdout.strip() else free
        text = _join(stdout, _stderr_part(report, stderr, max_bytes), *report.all_notes)
    else:
        text = _join(report.headline, stdout, f"stderr:\n{stderr}" if stderr else "", *report.all_notes)
    return text if size_of(text) <= budget else None


def compose_reply(
    report: RunReport, intent: str, budget: int, out_of_time: Callable[[], bool], with_status: bool = False
) -> str:
    """Returns the reply in at most `budget` bytes: the whole output if it fits, and otherwise its digest."""
    request = DigestRequest(terms_of(intent), report.succeeded, report.script, out_of_time, report.find_earlier)
    whole = whole_reply(report, budget, with_status)
    try:
        if whole is None:
            return _digest_reply(report, request, budget)
        if report.succeeded:
            return whole
        # A failure that is shown whole also says how it differs from the last run, if there is room.
        since = rerun_line([report.stdout, report.stderr], request, budget - size_of(whole) - 1)
        headline, _, rest = whole.partition("\n")
        return _join(headline, since, rest) if since else whole
    except NeedsWorker:
        raise
    except Exception as error:
        # The job has run, so a bug in reading its output must not cost the caller its status and its id.
        log.exception("could not digest %s", report.id)
        name = type(error).__name__
        warning = f"warning: ctxbox failed to digest this output ({name}); see {report.read_hint()}"
        return whole or shorten(_join(report.headline, warning, *report.all_notes), budget)


def _digest_reply(report: RunReport, request: DigestRequest, budget: int) -> str:
    notes = shorten("\n".join(report.all_notes), budget // 2)
    highest = max(report.stdout.lines, report.stderr.lines) + 25
    longest_hint = f"more: {report.read_hint('stderr', lines=f'{highest}-{highest}')}"
    hard = budget - size_of(_join(report.headline, notes, longest_hint))
    reserve = max(budget - max(_SOFT_BYTES, int(budget * _SOFT_SHARE)), 0)
    soft = max(hard - reserve, hard // 2)
    body = digest(report.stdout, report.stderr, request, ByteBudget(soft, hard))
    hint = f"more: {report.read_hint(body.stream, lines=body.next_range)}"
    return shorten(_join(report.headline, "\n".join(body.lines), notes, hint), budget)


def encoding_notes(report: RunReport) -> list[str]:
    """Says how to read each stream that isn't UTF-8, since a reply shows such bytes as U+FFFD."""
    notes = []
    for stream in (report.stdout, report.stderr):
        if encoding := foreign_encoding(stream):
            call = report.read_hint(stream.name, encoding=encoding)
            notes.append(f"note: {stream.name} isn't UTF-8. If it is {encoding}, read it with {call}")
        elif encoding is not None:
            notes.append(f"note: {stream.name} is binary, not UTF-8 text. Write it to a file, or print it as text")
    return notes


def digest(stdout: Stream, stderr: Stream, request: DigestRequest, budget: ByteBudget) -> Digest:
    """Digests stdout by its shape if it has one, and everything else as a log."""
    # With nothing on stdout, what a tool said on stderr is its answer.
    main, other = (stderr, stdout) if request.succeeded and not stdout.size else (stdout, stderr)
    # A stdout that is small beside stderr is digested with it as a log.
    is_large = main.size > min(other.size, budget.hard) // 2
    shape = recognise(main, not request.succeeded, bool(other.size)) if is_large else None
    if shape is None:
        if stdout.size > LONG_LINE * stdout.lines and not request.terms:
            # Very long lines, as from a minified file, are cut around what the script searched for.
            request = request._replace(terms=searched_for(request.script))
        return digest_log([stdout, stderr], request, budget)
    log_lines = _beside_shape(shape, main, other, request, budget)
    title = ["stderr:"] if main is stderr else []
    budget = budget.minus(size_of_lines(title + log_lines))
    if log_lines and not request.succeeded:
        budget = budget.capped(budget.soft)
    shaped = shape.digest(request, budget)
    return shaped._replace(lines=title + shaped.lines + log_lines, stream=main.name)


def _beside_shape(
    shape: Shape, stdout: Stream, stderr: Stream, request: DigestRequest, budget: ByteBudget
) -> list[str]:
    """Digests stderr, and the lines of stdout that are no part of its shape, as a log."""
    indexes = set(shape.other_lines)
    if isinstance(shape, Text) and not request.succeeded:
        indexes.update(range(max(stdout.lines - _ENDING_LINES, 0), stdout.lines))
    printed = stdout.all_lines or []
    kept = [Block(i + 1, printed[i].encode(), i + 1) for i in sorted(indexes)]
    others = replace(stdout, blocks=lambda: iter(kept), size=sum(len(block.data) + 1 for block in kept))
    if not others.size and not stderr.size:
        return []
    # Why a run failed matters more than what it printed before.
    share = budget.hard // 4 if request.succeeded else budget.hard // 2
    request = request._replace(find_earlier=lambda: None)
    lines = digest_log([others, stderr], request, budget.capped(share)).lines
    return ["--- other lines", *lines] if others.size else lines
