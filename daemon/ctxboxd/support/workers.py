"""Runs functions in worker processes, so that heavy work never holds up the event loop."""

import os
import pickle
import subprocess
import sys
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, TypeVarTuple, cast
from weakref import WeakValueDictionary

import trio

from ctxboxd.support.errors import Refusal

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_COMMAND = (sys.executable, "-P", "-X", "utf8", "-m", "ctxboxd.support.worker_main")
# Calls are sorted into lanes at these sizes of their input, in bytes. Those of unknown size have a lane too.
_LANE_BYTES = (1 << 15, 1 << 18, 1 << 21, 1 << 24)


class WorkerDied(Refusal):
    """A worker was killed, or could not start."""


@dataclass
class _Worker:
    process: trio.Process
    # Closing this pipe ends the worker, so that it can't outlive the daemon.
    lifeline: int
    idle_since: float = 0

    async def ask(self, request: bytes) -> bytes:
        """Sends a pickled call and returns the pickled result. Each is preceded by its length in 8 bytes."""
        assert self.process.stdin and self.process.stdout
        await self.process.stdin.send_all(len(request).to_bytes(8, "big") + request)
        response = bytearray()
        while len(response) < 8 + int.from_bytes(response[:8], "big"):
            if not (more := await self.process.stdout.receive_some(1 << 20)):
                raise trio.BrokenResourceError
            response += more
        return bytes(response[8:])

    async def end(self) -> None:
        os.close(self.lifeline)
        self.process.kill()
        with trio.CancelScope(shield=True):
            await self.process.wait()
            assert self.process.stdio
            await self.process.stdio.aclose()


class WorkerPool:
    """Starts worker processes on demand. A call waits only for calls of about its own size, which are its lane."""

    def __init__(self, workers: int, niceness: int = 5, idle_seconds: float = 20, share: int = 0) -> None:
        """Each lane has up to `workers`. One owner's calls may hold or await `share`, so that others soon get one."""
        self._max_per_lane, self._max_per_owner = workers, share or workers
        # These are by lane, and by lane and owner.
        self._slots: WeakValueDictionary[object, trio.CapacityLimiter] = WeakValueDictionary()
        self._niceness = niceness
        self._idle_seconds = idle_seconds
        self._idle: list[_Worker] = []
        self._used = trio.Event()

    async def run(
        self, function: Callable[[*Arguments], T], *arguments: *Arguments, owner: str = "", size: int | None = None
    ) -> T:
        """Calls a function in a worker. It must be importable by name. Cancelling the call kills its worker."""
        lane = None if size is None else bisect(_LANE_BYTES, size)
        share = self._slots.setdefault((lane, owner), trio.CapacityLimiter(self._max_per_owner))
        slots = self._slots.setdefault(lane, trio.CapacityLimiter(self._max_per_lane))
        async with share, slots:
            worker = await self._take()
            try:
                response = await worker.ask(pickle.dumps((function, arguments)))
            except BaseException as error:
                await worker.end()
                if isinstance(error, trio.BrokenResourceError):
                    raise WorkerDied("A ctxbox worker died, perhaps for lack of memory. See daemon.log.") from None
                raise
            worker.idle_since = trio.current_time()
            self._idle.append(worker)
            self._used.set()
        result, failure = pickle.loads(response)
        if failure:
            raise failure
        return cast(T, result)

    async def retire_idle(self) -> None:
        """Ends the workers that have been idle for too long. It runs until it is cancelled."""
        while True:
            await self._used.wait()
            await trio.sleep(self._idle_seconds / 4)
            while self._idle and trio.current_time() - self._idle[0].idle_since > self._idle_seconds:
                await self._idle.pop(0).end()
            if not self._idle:
                self._used = trio.Event()

    async def _take(self) -> _Worker:
        """Returns an idle worker, or starts one."""
        while self._idle:
            if (worker := self._idle.pop()).process.poll() is None:
                return worker
            await worker.end()
        read_end, write_end = os.pipe()
        argv = [*_COMMAND, str(read_end), str(self._niceness)]
        try:
            pipe = subprocess.PIPE
            process = await trio.lowlevel.open_process(
                argv, stdin=pipe, stdout=pipe, pass_fds=[read_end], start_new_session=True
            )
        except BaseException:
            os.close(write_end)
            raise
        finally:
            os.close(read_end)
        return _Worker(process, write_end)
