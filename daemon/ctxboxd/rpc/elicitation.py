"""Shows the user a question through MCP's elicitation, in both of its forms.

Up to revision 2025-11-25 the server sends a request. In 2026-07-28 it can't, so the call returns the question, and the
client repeats the call with the answer. The call's work goes on meanwhile, and the repeated call rejoins it.
"""

import secrets
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any

import trio

from ctxbox.connection import INTERRUPTED
from ctxboxd.editors.events import value_at
from ctxboxd.jobs.asking import Answer, Dialog, Spawn
from ctxboxd.rpc.framing import Message
from ctxboxd.rpc.responses import Json, Sender
from ctxboxd.support.errors import Refusal
from ctxboxd.tools.operation import Progress

_METHOD, _ID_PREFIX = "elicitation/create", "ctxbox-ask-"
_YES, _NO = "allow for this conversation", "deny"
# Some editors accept an empty form by themselves, or preselect the first choice. Neither may count as a yes.
_SCHEMA = {
    "type": "object",
    "properties": {"decision": {"type": "string", "title": "Your decision", "enum": [_NO, _YES]}},
    "required": ["decision"],
}
_MAX_UNCOLLECTED = 64


def shows_forms(capabilities: Any) -> bool:
    """A client that names no mode of elicitation has forms."""
    modes = value_at(capabilities, "elicitation")
    return isinstance(modes, dict) and ("form" in modes or "url" not in modes)


def answer_in(result: Any) -> Answer:
    """A decline isn't remembered as a no, since some editors send one without showing the question."""
    choice = value_at(result, "content", "decision") if value_at(result, "action") == "accept" else None
    return "yes" if choice == _YES else "no" if choice == _NO else "none"


class _OpenQuestion:
    def __init__(self, key: str, message: str) -> None:
        self.key = key
        self.request = {"method": _METHOD, "params": {"message": message, "requestedSchema": _SCHEMA}}
        self.is_shown = False
        self._answer: Answer = "none"
        self._answered = trio.Event()

    def take(self, result: Any) -> None:
        if not self._answered.is_set():
            self._answer = answer_in(result)
            self._answered.set()

    async def answer(self) -> Answer:
        await self._answered.wait()
        return self._answer


class RequestedDialogs:
    """Asks with requests, in the revisions that have a handshake."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._open: dict[str, _OpenQuestion] = {}

    async def show(self, message: str) -> Answer:
        # A bridge outlives its daemon, so a number could let an old dialog answer a new daemon's question.
        question = _OpenQuestion(_ID_PREFIX + secrets.token_hex(8), message)
        self._open[question.key] = question
        try:
            await self._send({"id": question.key, **question.request})
            return await question.answer()
        finally:
            if self._open.pop(question.key, None):
                await self._send({"method": "notifications/cancelled", "params": {"requestId": question.key}})

    def take_response(self, message: Message) -> None:
        if isinstance(message.id, str) and (question := self._open.pop(message.id, None)):
            question.take(message.result)

    async def _send(self, message: Json) -> None:
        # A cancelled send could leave half a line on the wire.
        with trio.CancelScope(shield=True):
            await self._sender.send({"jsonrpc": "2.0", **message})


class ResumableCall:
    """A call whose work runs in a task of its own, so that it goes on while the client shows a question."""

    def __init__(self) -> None:
        self.state = _ID_PREFIX + secrets.token_hex(16)
        self.progress = Progress()
        self.result: Json | None = None
        self._question: _OpenQuestion | None = None
        self._numbers = count()
        self._has_ended = False
        self._work = trio.CancelScope()
        self._changed = trio.Event()

    async def run(self, work: Callable[[Dialog, Progress], Awaitable[Json]]) -> None:
        try:
            with self._work:
                self.result = await work(self._show, self.progress)
        finally:
            self._has_ended = True
            self._changed.set()

    async def next_result(self, responses: Json) -> Json:
        """Takes the answers that a repeated call brings. Returns the call's result, or its next question."""
        if self._question and self._question.is_shown:
            self._question.take(responses.get(self._question.key))
        try:
            while not self._has_ended:
                if (question := self._question) and not question.is_shown:
                    question.is_shown = True
                    requests = {question.key: question.request}
                    return {"resultType": "input_required", "inputRequests": requests, "requestState": self.state}
                if self._changed.is_set():
                    self._changed = trio.Event()
                await self._changed.wait()
        except trio.Cancelled:
            self._work.cancel()
            raise
        if self.result is None:
            raise Refusal(INTERRUPTED)
        return self.result

    async def _show(self, message: str) -> Answer:
        self._question = _OpenQuestion(f"{self.state}/{next(self._numbers)}", message)
        self._changed.set()
        try:
            return await self._question.answer()
        finally:
            self._question = None


class ResumableCalls:
    """One connection's calls that the client may repeat."""

    def __init__(self, spawn: Spawn) -> None:
        self._spawn = spawn
        self._calls: dict[str, ResumableCall] = {}

    def start(self, work: Callable[[Dialog, Progress], Awaitable[Json]]) -> ResumableCall:
        abandoned = [state for state, call in self._calls.items() if call.result is not None]
        for state in abandoned[:-_MAX_UNCOLLECTED]:
            del self._calls[state]
        call = ResumableCall()
        self._calls[call.state] = call
        self._spawn(lambda: call.run(work))
        return call

    def repeated_by(self, state: str | None, responses: Json) -> ResumableCall | None:
        """Returns the call that a request repeats, or None for a new one. A call that has gone is never run again."""
        state = state or next((key.partition("/")[0] for key in responses if key.startswith(_ID_PREFIX)), None)
        if state and state not in self._calls:
            raise Refusal(
                "This repeats a call that has been answered, or that a daemon which has since stopped began. "
                'It may have run, and was not run again. Check its effects with ctx_read(id="log").'
            )
        return self._calls[state] if state else None

    async def next_result(self, call: ResumableCall, responses: Json) -> Json:
        result: Json = {}
        try:
            return (result := await call.next_result(responses))
        finally:
            if "requestState" not in result:
                self._calls.pop(call.state, None)
