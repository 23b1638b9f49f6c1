"""Counts the bytes that each tool dealt with and the bytes that it returned, by day."""

import logging
import os
import time

import msgspec
import trio

from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import damaged_name, read_small, write_atomically

log = logging.getLogger(__name__)

# Editors cut a tool's output at about this size, so no more than this can have been saved.
EDITOR_OUTPUT_LIMIT = 30_000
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


class Usage:
    """The counts for `ctxbox stats`. They are held in memory, and saved a few seconds after a change."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._changed = trio.Event()
        self.days: dict[str, dict[str, Tally]] = {}
        with logging_failure("reading the usage counts"):
            try:
                self.days = msgspec.json.decode(read_small(path) or b"{}", type=dict[str, dict[str, Tally]])
            except (msgspec.MsgspecError, UnicodeDecodeError):
                os.rename(path, aside := damaged_name(path))
                log.warning("the usage counts could not be read, and were set aside as %s", aside)

    def count(self, tool: str, produced: int, returned: int) -> None:
        """Counts one call. A read or a search produces nothing, so all that it returns reduces the saving."""
        today = self.days.setdefault(time.strftime("%Y-%m-%d"), {})
        today.setdefault(tool, Tally()).add(Tally(1, produced, min(produced, EDITOR_OUTPUT_LIMIT), returned))
        self._changed.set()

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
