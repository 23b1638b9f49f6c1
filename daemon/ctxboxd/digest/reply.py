"""The reply to a finished run."""

from collections.abc import Callable
from typing import NamedTuple

from ctxboxd.digest.digest import digest
from ctxboxd.digest.reading import read_call
from ctxboxd.digest.severity import assess
from ctxboxd.digest.stream import Stream
from ctxboxd.digest.text import clean, counted, human_size, printable, shorten, size_of

# Colours and redraws can make output many times longer than what it shows.
_WORTH_CLEANING = 1 << 18


class Report(NamedTuple):
    id: str
    # Such as "exit 1 · 2.0 s".
    status: str
    succeeded: bool
    stdout: Stream
    stderr: Stream
    notes: list[str]

    @property
    def headline(self) -> str:
        size, lines = self.stdout.size + self.stderr.size, self.stdout.lines + self.stderr.lines
        return f"{self.status} · {counted(lines, 'line')}, {human_size(size)} · {self.id}"

    @property
    def all_notes(self) -> list[str]:
        lost = self.stdout.lost_bytes + self.stderr.lost_bytes
        cut = f"partial: {human_size(lost)} from the middle wasn't kept (limits.outputBytes)"
        return [*([cut] if lost else []), *map(printable, self.notes)]


def read_hint(run_id: str, stream: str = "stdout", lines: str = "") -> str:
    return read_call(id=run_id, stream="" if stream == "stdout" else stream, lines=lines)


def small_text(stream: Stream) -> str | None:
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
    lines = [line.strip() for line in (small_text(stderr) or "").split("\n") if line.strip()][-500:]
    if len(lines) == 1 and size_of(lines[0]) <= 200:
        return f"stderr: {lines[0]}"
    worst = max(reversed(lines), key=lambda line: assess(line[:300])[0], default="")
    such_as = f', such as "{shorten(worst, 160)}"' if worst else ""
    return f"stderr: {counted(stderr.lines, 'line')}{such_as} · {read_hint(report.id, 'stderr')}"


def whole_reply(report: Report, budget: int, with_status: bool = False) -> str | None:
    """The reply that leaves nothing out, if that fits."""
    stdout, stderr = small_text(report.stdout), small_text(report.stderr)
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
    if (whole := whole_reply(report, budget, with_status)) is not None:
        return whole
    notes = shorten("\n".join(report.all_notes), budget // 2)
    most_lines = report.stdout.lines + report.stderr.lines
    longest_hint = f"more: {read_hint(report.id, 'stderr', f'{most_lines}0-{most_lines}0-')}"
    room = budget - size_of(_join(report.headline, notes, longest_hint)) - 1
    body = digest([report.stdout, report.stderr], intent, room, out_of_time)
    if body.focus:
        stream, line = body.focus
        hint = read_hint(report.id, stream, f"{max(1, line - 5)}-{line + 25}")
    else:
        hint = read_hint(report.id, "stdout" if report.stdout.size else "stderr")
    return shorten(_join(report.headline, body.text, notes, f"more: {hint}"), budget)
