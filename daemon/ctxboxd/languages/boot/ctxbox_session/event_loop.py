"""The session's one event loop. It runs only during a call that needs it, so other calls may run their own."""

import sys
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from .compiling import is_coroutine
from .outbox import add_note

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# The daemon ends a session that hasn't answered two seconds after an interrupt.
_CANCEL_SECONDS = 1


class EventLoop:
    def __init__(self) -> None:
        self._loop: AbstractEventLoop | None = None

    def make_current(self) -> None:
        """Has asyncio.get_event_loop return this loop again, which it doesn't after an asyncio.run."""
        if self._loop and not self._loop.is_closed():
            sys.modules["asyncio"].set_event_loop(self._loop)

    def waiting_frames(self) -> "Iterator[FrameType]":
        """Yields the frames of the tasks that haven't ended."""
        for task in sys.modules["asyncio"].all_tasks(self._loop) if self._loop else ():
            coroutine = task.get_coro()
            while getattr(coroutine, "cr_frame", None):
                yield coroutine.cr_frame
                coroutine = coroutine.cr_await

    def _open(self) -> "AbstractEventLoop":
        import asyncio

        if self._loop is None:
            # An earlier call may have made something on the default loop.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    self._loop = asyncio.get_event_loop()
                except RuntimeError:
                    self._loop = None
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        self.make_current()
        return self._loop

    def run(self, parts: "list[CodeType]", namespace: "dict[str, Any]") -> object:
        """Runs a call's parts as one task, and returns the last one's value. An interrupt cancels only that task."""
        import contextvars

        async def evaluate() -> "tuple[object, BaseException | None, contextvars.Context]":
            try:
                for code in parts:
                    value = await eval(code, namespace) if is_coroutine(code) else eval(code, namespace)
            except BaseException as error:
                return None, error, contextvars.copy_context()
            return value, None, contextvars.copy_context()

        def stop(_: object = None) -> None:
            loop.stop()

        loop = self._open()
        task = loop.create_task(evaluate())
        task.add_done_callback(stop)
        interruption = None
        try:
            while not task.done():
                loop.run_forever()
        except (KeyboardInterrupt, SystemExit) as error:
            interruption = error
            task.cancel()
            deadline = loop.time() + _CANCEL_SECONDS
            timer = loop.call_at(deadline, stop)
            while not task.done() and loop.time() < deadline:
                loop.run_forever()
            timer.cancel()
        finally:
            task.remove_done_callback(stop)
        if interruption and (task.cancelled() or not task.done()):
            if not task.done():
                add_note("the call didn't end when it was cancelled, and goes on whenever a later call awaits")
            raise interruption.with_traceback(None)
        value, failure, context = task.result()
        for variable, setting in context.items():
            variable.set(setting)
        if interruption:
            # The cancellation's traceback has the line at which the script was waiting.
            raise interruption.with_traceback(failure.__traceback__ if failure else None)
        if failure:
            raise failure
        return value
