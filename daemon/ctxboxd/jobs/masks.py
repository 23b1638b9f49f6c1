"""Notices when a hidden file in the workspace is replaced by rename, as editors save. Its mask then comes off."""

import os
from collections.abc import Iterable
from contextlib import suppress

import trio

from ctxboxd.sandbox.plan import Hidden
from ctxboxd.supervisor.client import SandboxProcess
from ctxboxd.support.files import inode_of
from ctxboxd.support.text import printable

_CHECK_SECONDS = 0.1
_MOST_HELD = 64


class Masks:
    """The hidden paths of one job whose masks can come off. Close it at the end."""

    def __init__(self, hidden: Iterable[Hidden]) -> None:
        self.hidden = [item for item in hidden if item.inode]
        # While a file is held open, no new one can get its inode and pass for it.
        self._held: list[int] = []
        for item in self.hidden[:_MOST_HELD]:
            with suppress(OSError):
                self._held.append(os.open(item.path, os.O_PATH))
        self.uncovered: str | None = None

    def is_any_off(self) -> bool:
        """Call this from a thread."""
        replaced = (item.path for item in self.hidden if inode_of(item.path) not in (item.inode, None))
        self.uncovered = self.uncovered or next(replaced, None)
        return self.uncovered is not None

    async def stop_when_off(self, process: SandboxProcess) -> None:
        while not self.uncovered:
            await trio.sleep(_CHECK_SECONDS)
            await trio.to_thread.run_sync(self.is_any_off)
        process.stop()

    @property
    def note(self) -> str:
        return (
            f"stopped: the hidden file {printable(self.uncovered or '')} was replaced, which uncovered it, "
            "so what the job printed from then on is withheld; run it again"
        )

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())
