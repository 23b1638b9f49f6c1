"""Words a project's log: its turns, each step with its whole command, and what came of it. No I/O."""

import time
from collections.abc import Iterator, Sequence

from ctxboxd.digest.read_calls import Reader, read_call
from ctxboxd.history.timeline import Timeline, turns_in
from ctxboxd.runs.journal import MAX_COMMAND_CHARS, LogEntry
from ctxboxd.runs.store import run_number
from ctxboxd.support.text import printable

# The width of the time and of the id, with the spaces after each.
_INDENT = " " * 19


class ProjectLog:
    def __init__(self, events: Sequence[LogEntry], timeline: Timeline, root: str) -> None:
        """`events` are all of the project's, and `root` is the checkout that needs no naming."""
        self.events, self._timeline, self._root = events, timeline, root
        self._turns = {id(event) for event in turns_in(events)}

    def lines(self, chosen: Sequence[LogEntry], reader: Reader) -> Iterator[str]:
        """Yields the chosen entries, under a heading for each day and each turn."""
        # A run's own entry may have said already what the sandbox blocked in it.
        said = {each.id: each.detail for each in chosen if each.kind == "ran" and each.id}
        repeats = {
            id(each) for each in chosen if each.kind == "refused" and each.id in said and each.detail in said[each.id]
        }
        chosen_ids = set(map(id, chosen)) - repeats
        day = ""
        # Each session's latest prompt, and the one whose heading was shown last.
        prompts: dict[str, LogEntry] = {}
        latest = heading = None
        for event in self.events:
            if id(event) in self._turns:
                latest = prompts[event.session] = event
            if id(event) not in chosen_ids or event.kind == "prompt":
                continue
            if (today := time.strftime("%A %Y-%m-%d", time.localtime(event.time))) != day:
                yield from ("", today) if day else (today,)
                day, heading = today, None
            prompt = prompts.get(event.session, latest) if event.session else None
            if prompt and prompt is not heading:
                yield f"── {prompt.subject}, the prompt at {time.strftime('%H:%M', time.localtime(prompt.time))}"
            elif heading and not prompt and _is_by_hand(event):
                yield "──"
            heading = prompt or (None if _is_by_hand(event) else heading)
            yield from self._entry(event, heading, reader)

    def _entry(self, event: LogEntry, prompt: LogEntry | None, reader: Reader) -> Iterator[str]:
        kind, _, title = event.subject.partition(": ")
        label = event.id or ("" if event.kind == "ran" else event.kind)
        command = event.command.strip("\n") or title
        if kind == "undo" and event.kind == "ran":
            text, _, detail = event.detail.partition("; ") if event.root else (event.subject, "", event.detail)
        else:
            # An editor's own call needs no prefix under a heading that names the editor.
            is_named = not title or (prompt and prompt.subject == kind)
            text, detail = (command or kind) if is_named else f"{kind}: {command}", event.detail
        first, *more = printable(text.replace("\r\n", "\n").expandtabs(4)).split("\n")
        yield f"{time.strftime('%H:%M:%S', time.localtime(event.time))}  {label:<8} {first}".rstrip()
        yield from (f"{_INDENT}{line}".rstrip() for line in more)
        if len(event.command) >= MAX_COMMAND_CHARS:
            yield f"{_INDENT}… {read_call(reader, event.id, stream='script') if event.id else ''}".rstrip()
        remarks = [detail, self._fate(event)]
        if event.root and event.root != self._root:
            remarks.append(f"in {event.root}")
        if any(remarks):
            yield printable(f"{_INDENT}→ {'; '.join(filter(None, remarks))}").replace("\n", " ")

    def _fate(self, event: LogEntry) -> str:
        step = self._timeline.by_number.get(run_number(event.id) or 0)
        if step is None or (undo := self._timeline.undone_by.get(step.number)) is None:
            return ""
        return f"UNDONE{' IN PART' if self._timeline.rest_of(step) else ''} by {undo.id}"


def _is_by_hand(event: LogEntry) -> bool:
    """Whether it is an undo or a grant, which seldom belongs to the turn above it."""
    return event.kind == "granted" or event.subject.startswith("undo: ")
