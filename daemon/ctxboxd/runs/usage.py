"""Counts, by day, the bytes that ctxbox put in conversations and those that an editor would have put there.

Each text is counted once, when it enters a conversation. But a request to a model carries the whole conversation, so
a second count adds that up for every request. There the tool list weighs more, since it is present from the start.
"""

import logging
import os
import time
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
import trio

from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import damaged_name, read_small, write_atomically

log = logging.getLogger(__name__)
K = TypeVar("K")
V = TypeVar("V")

# The rows that are no tool's. The last is the second count, so it is no part of a day's total.
DIGESTS, NOTES, OPENINGS, TOOL_LIST, REQUESTS = "hook", "notes", "openings", "tool list", "requests"
_MAX_REMEMBERED = 1000
_SAVE_SECONDS = 5
_DAYS_KEPT = 400


class Tally(msgspec.Struct):
    """A number of calls, and their sizes in bytes."""

    calls: int = 0
    produced: int = 0
    # What an editor would have put in the context.
    shown: int = 0
    returned: int = 0

    @property
    def saved(self) -> int:
        return self.shown - self.returned

    def add(self, other: "Tally") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


@dataclass
class _Context:
    """What one agent's requests carry."""

    tally: Tally = field(default_factory=Tally)
    tool_list: int = 0


def _recent(known: dict[K, V], key: K, new: V) -> V:
    """Returns the key's value, which is `new` at first. The keys that were used longest ago are forgotten."""
    known[key] = value = known.pop(key, new)
    if len(known) > _MAX_REMEMBERED:
        del known[next(iter(known))]
    return value


class Usage:
    """The counts for `ctxbox stats`. They are held in memory, and saved a few seconds after a change."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._changed = trio.Event()
        # For each conversation, what was counted since its last request; for each of its agents, all before that.
        self._unsent: dict[str, Tally] = {}
        self._contexts: dict[tuple[str, str], _Context] = {}
        # The pids of the editors that started the server as a plain client does, and so have all of its tools.
        self.plain_clients: dict[int, None] = {}
        self.days: dict[str, dict[str, Tally]] = {}
        with logging_failure("reading the usage counts"):
            try:
                self.days = msgspec.json.decode(read_small(path) or b"{}", type=dict[str, dict[str, Tally]])
            except (msgspec.MsgspecError, UnicodeDecodeError):
                os.rename(path, aside := damaged_name(path))
                log.warning("the usage counts could not be read, and were set aside as %s", aside)

    def count(self, row: str, tally: Tally, conversation: str = "") -> None:
        """Counts a text once. A read or a search produces nothing, so all that it returns reduces the saving."""
        self.days.setdefault(time.strftime("%Y-%m-%d"), {}).setdefault(row, Tally()).add(tally)
        if conversation:
            _recent(self._unsent, conversation, Tally()).add(tally)
        self._changed.set()

    def count_request(self, conversation: str, agent: str, tool_list: int) -> None:
        """Counts one request of an agent, with all that it carries. `tool_list` is that list's size in bytes."""
        context = _recent(self._contexts, (conversation, agent), _Context())
        if tool_list > context.tool_list:
            self.count(TOOL_LIST, added := Tally(returned=tool_list - context.tool_list))
            context.tally.add(added)
            context.tool_list = tool_list
        context.tally.add(self._unsent.pop(conversation, Tally()))
        self.count(REQUESTS, Tally(1, 0, context.tally.shown, context.tally.returned))

    def begin_again(self, conversation: str, agent: str) -> None:
        """Notes a compaction, after which requests no longer carry what came before."""
        self._contexts.pop((conversation, agent), None)

    def note_plain_client(self, pid: int) -> None:
        _recent(self.plain_clients, pid, None)

    async def keep_saved(self) -> None:
        while True:
            await self._changed.wait()
            try:
                await trio.sleep(_SAVE_SECONDS)
            finally:
                self._changed = trio.Event()
                content = msgspec.json.encode(dict(sorted(self.days.items())[-_DAYS_KEPT:]))
                with trio.CancelScope(shield=True), logging_failure("saving the usage counts", (FileNotFoundError,)):
                    await trio.to_thread.run_sync(write_atomically, self._path, content)
