"""Interpreters that already wait inside their sandbox. Each serves one job, and only in the world it was made for."""

import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from ctxboxd.chores import contained
from ctxboxd.errors import Refusal
from ctxboxd.jobs.process import Process
from ctxboxd.sandbox.plan import Scratch

log = logging.getLogger(__name__)

_IDLE_SECONDS = 300
_START_SECONDS = 10
# A workspace, a language, and `Request.plain`.
Slot = tuple[str, str, bool]


class Standby:
    def __init__(self, process: Process, gate: socket.socket, scratch: Scratch, world: object) -> None:
        self.process = process
        self.scratch = scratch
        # Everything that went into it. A job gets it only if the same would go into a new one.
        self.world = world
        self.is_taken = False
        # What its own start did to protected files, for the reply of the job that follows.
        self.notes: list[str] = []
        self._gate = gate
        self.waiting = trio.CancelScope()

    async def is_ready(self) -> bool:
        with trio.move_on_after(_START_SECONDS), suppress(OSError):
            await trio.lowlevel.wait_readable(self._gate)
            return bool(self._gate.recv(1))
        return False

    def release(self) -> None:
        """Lets it read the script."""
        with suppress(OSError):
            self._gate.send(b"\n")

    def close_gate(self) -> None:
        trio.lowlevel.notify_closing(self._gate)
        self._gate.close()


Make = Callable[[], Awaitable[Standby]]
# Compares the protected files once a standby has been stopped or ended.
Settle = Callable[[Standby], Awaitable[None]]


class Standbys:
    def __init__(self) -> None:
        # Oldest first.
        self._ready: dict[Slot, Standby] = {}
        self._starting: set[Slot] = set()
        self._lock = threading.Lock()
        self._nursery: trio.Nursery | None = None
        self._token = trio.lowlevel.current_trio_token()

    def __len__(self) -> int:
        return len(self._ready)

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            await trio.sleep_forever()

    def take(self, slot: Slot, world: object) -> Standby | None:
        """From any thread. One that doesn't fit is ended. Whoever gets one must close its process and gate."""
        with self._lock:
            if (standby := self._ready.pop(slot, None)) is None:
                return None
            standby.is_taken = standby.world == world and not standby.process.has_ended()
        self._token.run_sync_soon(standby.waiting.cancel)
        return standby if standby.is_taken else None

    def discard_all(self) -> None:
        for slot in list(self._ready):
            self.take(slot, None)

    def replenish(self, slot: Slot, most: int, make: Make, settle: Settle) -> None:
        if self._nursery and most and slot not in self._ready and slot not in self._starting:
            self._starting.add(slot)
            self._nursery.start_soon(contained, self._keep, slot, most, make, settle)

    async def _keep(self, slot: Slot, most: int, make: Make, settle: Settle) -> None:
        try:
            standby = await make()
        except (Refusal, OSError) as error:
            log.warning("no standby for %s: %s", slot[1], error)
            return
        finally:
            self._starting.discard(slot)
        with self._lock:
            self._ready[slot] = standby
            surplus = list(self._ready)[:-most]
        for oldest in surplus:
            self.take(oldest, None)
        is_settled = False
        try:
            with (
                standby.waiting,
                trio.move_on_after(_IDLE_SECONDS),
                suppress(trio.BrokenResourceError, trio.ClosedResourceError),
            ):
                if await standby.is_ready() and not standby.is_taken:
                    # An interpreter's start can run the project's code, which must not go on unwatched.
                    await standby.process.freeze()
                    await settle(standby)
                    is_settled = True
                    await trio.sleep_forever()
        finally:
            with self._lock:
                if self._ready.get(slot) is standby:
                    del self._ready[slot]
            if not standby.is_taken:
                await standby.process.close()
                standby.close_gate()
                if not is_settled:
                    with trio.CancelScope(shield=True):
                        await settle(standby)
