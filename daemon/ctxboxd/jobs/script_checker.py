"""The script parser holds the interpreter's lock and can't be stopped, so a long script is checked in a worker."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import trio

from ctxboxd.support.errors import Refusal
from ctxboxd.support.workers import WorkerPool

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_LONG_SCRIPT = 1 << 14
_SECONDS = 30


class Checker:
    """Runs a check of a script in a thread or, if the script is long, in a worker with a deadline."""

    def __init__(self) -> None:
        # A hook that is kept waiting steps aside, so each kind of check leaves a worker for the others.
        self.workers = WorkerPool(4, niceness=0, share=2)

    async def run(self, code: str, check: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if len(code) <= _LONG_SCRIPT:
            return await trio.to_thread.run_sync(check, *arguments)
        with trio.move_on_after(_SECONDS):
            return await self.workers.run(check, *arguments, owner=check.__name__)
        raise Refusal(
            f"The script couldn't be checked against the rules in {_SECONDS} s. Split it up, or try again."
        )

    def run_from_thread(self, code: str, check: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if len(code) <= _LONG_SCRIPT:
            return check(*arguments)
        return trio.from_thread.run(lambda: self.run(code, check, *arguments))
