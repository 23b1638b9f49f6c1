"""The reply to a finished run."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from ctxboxd.digest.conversion import foreign_encoding
from ctxboxd.digest.digest import digest
from ctxboxd.digest.log.digest import rerun_line
from ctxboxd.digest.read_calls import Reader, read_call
from ctxboxd.digest.request import ByteBudget, DigestRequest, EarlierRun
from ctxboxd.digest.severity import assess
from ctxboxd.digest.stream import Stream
from ctxboxd.digest.terms import terms_of
from ctxboxd.support.errors import NeedsWorker
from ctxboxd.support.text import clean, counted, human_size, printable, shorten, size_of

log = logging.getLogger(__name__)

# Colours and redraws can make output many times longer than what it shows.
_WORTH_CLEANING = 1 << 18
# A failure's reply goes past this size, or past this share of a larger budget, only for strong evidence.
_USUAL_BYTES, _USUAL_SHARE = 4450, 0.54


class Report(NamedTuple):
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
        size, lines = self.stdout.size + self.stderr.size, self.stdout.lines + self.stderr.lines
        count = (
            counted(lines, "line")
            if self.shown_lines is None
            else counted(lines - self.shown_lines, "new line")
        )
        return f"{self.status} · {count}, {human_size(size)} · {self.id}"

    @property
    def all_notes(self) -> list[str]:
        lost = self.stdout.lost_bytes + self.stderr.lost_bytes
        cut = f"partial: {human_size(lost)} from the middle wasn't kept (limits.outputBytes)"
        return [*([cut] if lost else []), *map(printable, self.notes)]

    def read_hint(self, stream: str = "stdout", **arguments: str) -> str:
        return read_call(self.reader, self.id, stream="" if stream == "stdout" else stream, **arguments)


def _small_text(stream: Stream) -> str | None:
    """The stream as printed, if it is small enough to consider showing whole."""
    if stream.size > _WORTH_CLEANING or stream.lost_bytes:
        return None
    return clean(b"\n".join(block.data for block in stream.blocks())) + "\n" * stream.ends_line


def _join(*parts: str) -> str:
    shown = [part for part in parts if part]
    return "".join([*(part if part.endswith("\n") else f"{part}\n" for part in shown[:-1]), *shown[-1:]])


def _stderr_line(report: Report) -> str:
    stderr = report.stderr
    if not stderr.size:
        return ""
    lines = [line.strip() for line in (_small_text(stderr) or "").split("\n") if line.strip()][-500:]
    if len(lines) == 1 and size_of(lines[0]) <= 200:
        return f"stderr: {lines[0]}"
    worst = max(reversed(lines), key=lambda line: assess(line[:300])[0], default="")
    such_as = f', such as "{shorten(worst, 160)}"' if worst else ""
    return f"stderr: {counted(stderr.lines, 'line')}{such_as} · {report.read_hint('stderr')}"


def whole_reply(report: Report, budget: int, with_status: bool = False) -> str | None:
    """The reply that leaves nothing out, if that fits."""
    stdout, stderr = _small_text(report.stdout), _small_text(report.stderr)
    if stdout is None or stderr is None:
        return None
    if report.succeeded and not with_status:
        # With nothing on stdout, what a tool said on stderr is its answer.
        if not stdout.strip() and size_of(stderr) > budget:
            return None
        text = _join(stdout, _stderr_line(report), *report.all_notes)
    else:
        text = _join(report.headline, stdout, stderr and f"stderr:\n{stderr}", *report.all_notes)
    return text if size_of(text) <= budget else None


def compose(
    report: Report, intent: str, budget: int, out_of_time: Callable[[], bool], with_status: bool = False
) -> str:
    """The reply in at most `budget` bytes: the whole output if it fits, and otherwise its digest."""
    question = DigestRequest(
        terms_of(intent), report.succeeded, report.script, out_of_time, report.find_earlier
    )
    whole = whole_reply(report, budget, with_status)
    try:
        if whole is None:
            return _digested(report, question, budget)
        return whole if report.succeeded else _compared(whole, report, question, budget)
    except NeedsWorker:
        raise
    except Exception as error:
        # The job has run, so a bug in reading its output must not cost the caller its status and its id.
        log.exception("could not digest %s", report.id)
        name = type(error).__name__
        warning = f"warning: ctxbox failed to digest this output ({name}); see {report.read_hint()}"
        return whole or shorten(_join(report.headline, warning, *report.all_notes), budget)


def _compared(whole: str, report: Report, question: DigestRequest, budget: int) -> str:
    """Adds to a failure that is shown whole how it differs from the last run, if there is room."""
    since = rerun_line([report.stdout, report.stderr], question, budget - size_of(whole) - 1)
    headline, _, rest = whole.partition("\n")
    return _join(headline, since, rest) if since else whole


def _digested(report: Report, question: DigestRequest, budget: int) -> str:
    notes = shorten("\n".join(report.all_notes), budget // 2)
    most_lines = max(report.stdout.lines, report.stderr.lines) + 25
    longest_hint = f"more: {report.read_hint('stderr', lines=f'{most_lines}-{most_lines}')}"
    most = budget - size_of(_join(report.headline, notes, longest_hint))
    unusual = max(budget - max(_USUAL_BYTES, int(budget * _USUAL_SHARE)), 0)
    room = ByteBudget(max(most - unusual, most // 2), most)
    body = digest(report.stdout, report.stderr, question, room)
    hint = f"more: {report.read_hint(body.stream, lines=body.read_on)}"
    return shorten(_join(report.headline, "\n".join(body.lines), notes, hint), budget)


def encoding_notes(report: Report) -> list[str]:
    """Says how to read each stream that isn't UTF-8, since a reply shows such bytes as U+FFFD."""
    notes = []
    for stream in (report.stdout, report.stderr):
        if encoding := foreign_encoding(stream):
            call = report.read_hint(stream.name, encoding=encoding)
            notes.append(f"note: {stream.name} isn't UTF-8. If it is {encoding}, read it with {call}")
        elif encoding is not None:
            notes.append(
                f"note: {stream.name} is binary, not UTF-8 text. Write it to a file, or print it as text"
            )
    return notes
