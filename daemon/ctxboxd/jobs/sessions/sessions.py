"""All projects' sessions: their turns, their number, and why each that has gone ended."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

import msgspec
import trio

from ctxboxd.jobs.prepare import Setup
from ctxboxd.jobs.resources import JobResources
from ctxboxd.jobs.sessions.session import Key, Session
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import read_small, write_atomically

log = logging.getLogger(__name__)

_MOST_REMEMBERED = 200
_DAEMON_STOPPED = "the daemon stopped"


class Sessions:
    def __init__(self, shared: JobResources) -> None:
        self._shared = shared
        self._open: dict[Key, Session] = {}
        self._starting: set[Key] = set()
        self._turns: WeakValueDictionary[Key, trio.StrictFIFOLock] = WeakValueDictionary()
        self._one_writer = threading.Lock()
        self._nursery: trio.Nursery | None = None

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            await trio.sleep_forever()

    def turn(self, key: Key) -> trio.StrictFIFOLock:
        """A call holds this from before it is judged until its run is stored."""
        return self._turns.setdefault(key, trio.StrictFIFOLock())

    def get(self, key: Key) -> Session | None:
        return self._open.get(key)

    def of_project(self, data: str) -> list[Session]:
        own = (each for each in self._open.values() if each.setup.request.scope.data == data)
        return [each for each in own if not each.reason and not each.process.has_ended()]

    async def end(self, data: str, is_meant: Callable[[Session], object], reason: str) -> list[Session]:
        for session in (meant := [*filter(is_meant, self.of_project(data))]):
            await session.end(reason)
        return meant

    async def start(self, setup: Setup) -> tuple[Session, str | None]:
        """Gives the new session, and why the last of its name ended, if there was one."""
        assert self._nursery is not None
        session = Session(setup, self._shared)
        self._starting.add(session.key)
        try:
            await self._make_room(setup)
            await self._nursery.start(self._keep, session)
            self._open[session.key] = session
        finally:
            self._starting.discard(session.key)
        # Written now, this is still there if the daemon is killed.
        with trio.CancelScope(shield=True):
            earlier = await trio.to_thread.run_sync(self._swap_reason, session, _DAEMON_STOPPED)
        return session, earlier

    async def _make_room(self, setup: Setup) -> None:
        scope = setup.request.scope
        while len(self._open.keys() | self._starting) > (most := scope.settings.limits.sessions):
            if not (idle := [each for each in self._open.values() if not self.turn(each.key).locked()]):
                raise Refusal(
                    f"{most} sessions are running scripts, the most that limits.sessions allows. Try again shortly."
                )
            # A project gives up a session of its own before it takes another's.
            first = min(idle, key=lambda each: (each.setup.request.scope.data != scope.data, each.last_used))
            await first.end(f"it had been idle longest when a new one went past limits.sessions ({most})")

    async def _keep(self, session: Session, task_status: trio.TaskStatus[None]) -> None:
        try:
            await session.live(task_status)
        except Exception:
            if self._open.get(session.key) is not session:
                raise  # Its caller is still waiting, and is told.
            log.exception("a session failed")
        finally:
            if self._open.get(session.key) is session:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(
                        self._swap_reason, session, session.reason or _DAEMON_STOPPED
                    )
                del self._open[session.key]
            session.ended.set()

    def _swap_reason(self, session: Session, reason: str) -> str | None:
        data, name = session.setup.request.scope.data, "\0".join(map(ascii, session.key))
        path, reasons = f"{data}/sessions.json", dict[str, str]()
        with self._one_writer:
            with suppress(OSError, msgspec.MsgspecError, UnicodeDecodeError):
                reasons = msgspec.json.decode(read_small(path) or b"{}", type=dict[str, str])
            earlier = reasons.pop(name, None)
            with suppress(OSError):
                if os.path.isdir(data):
                    newest = [*reasons.items(), (name, reason)][-_MOST_REMEMBERED:]
                    write_atomically(path, msgspec.json.encode(dict(newest)))
        return earlier
