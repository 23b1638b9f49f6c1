"""Asks the user in their editor, and remembers their answers for the conversation.

`rpc/elicitation.py` shows the questions. This decides which may be asked, and words them.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Literal

import trio

from ctxboxd.config.allowances import danger_of, make_missing
from ctxboxd.config.scope import Scope
from ctxboxd.grants.allowance import Allowance, quoted
from ctxboxd.network.addresses import allowed_hosts
from ctxboxd.policy.decide import RuleApproval
from ctxboxd.policy.outside import mentions_listed
from ctxboxd.runs import journal
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import within_any
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.text import printable

Answer = Literal["yes", "no", "none"]
# Shows a message with the two choices, and waits for the user.
Dialog = Callable[[str], Awaitable[Answer]]
# Starts a task that may outlast its caller, and ends with the connection.
Spawn = Callable[[Callable[[], Awaitable[None]]], None]

_MAX_QUESTIONS_PER_CALL, _MAX_APPROVALS_PER_CALL = 3, 10
# After this many questions in a row without a yes, jobs can ask nothing for a while.
_MAX_WITHOUT_YES, _QUIET_SECONDS = 3, 600
_MAX_SHOWN_CHARS = 2000


class Conversation:
    """What the user has answered in one conversation."""

    def __init__(self, spawn: Spawn) -> None:
        self.spawn = spawn
        self.allowed: list[Allowance] = []
        self.approved: frozenset[RuleApproval] = frozenset()
        self.denied: set[Allowance | RuleApproval] = set()
        self._without_yes, self._quiet_until = 0, 0.0

    @property
    def is_quiet(self) -> bool:
        return trio.current_time() < self._quiet_until

    def count(self, answer: Answer) -> None:
        """Notes the answer to a question that a job caused."""
        self._without_yes = 0 if answer == "yes" else self._without_yes + 1
        if self._without_yes >= _MAX_WITHOUT_YES:
            self._without_yes, self._quiet_until = 0, trio.current_time() + _QUIET_SECONDS

    def allows_host(self, host: str, port: int) -> str | None:
        """Returns the entry that covers it, if the user has allowed one."""
        entries = (value for kind, value in self.allowed if kind == "host")
        return next((entry for entry in entries if allowed_hosts([entry])[0].covers(host, port)), None)


@dataclass
class _Question:
    is_yes: bool = False
    ended: trio.Event = field(default_factory=trio.Event)
    withdrawal: trio.CancelScope = field(default_factory=trio.CancelScope)


class Asker:
    """Asks for one call. Without a `dialog`, or once it is closed, the answer to anything new is no."""

    def __init__(self, conversations: defaultdict[str, Conversation], dialog: Dialog | None) -> None:
        """`conversations` are those of one editor's connection, by the editor's id for each."""
        self._conversations, self._dialog = conversations, dialog
        self.conversation_id, self.conversation = "", conversations[""]
        self._questions: dict[Allowance | RuleApproval, _Question] = {}
        # A call shows one question at a time. Calls don't wait for each other, since the editor may abandon one.
        self._screen = trio.StrictFIFOLock()

    def join(self, conversation: str) -> Conversation:
        """Says which conversation the call belongs to, once that is known."""
        self.conversation_id, self.conversation = conversation, self._conversations[conversation]
        return self.conversation

    @property
    def can_ask(self) -> bool:
        return self._dialog is not None

    def close(self) -> None:
        """Takes down any question that is still open."""
        self._dialog = None
        for question in self._questions.values():
            question.withdrawal.cancel()

    async def allows(
        self,
        allowance: Allowance,
        scope: Scope,
        script: str,
        while_waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> bool:
        """Asks whether jobs may have what a script was refused. The question stays up if this is cancelled."""
        if allowance in self.conversation.allowed:
            return True
        if self.can_ask and allowance not in self._questions and await self._may_ask(allowance, scope):
            message = f"ctxbox blocked a script in {quoted(scope.workspace.root)}.\n\nMay scripts {allowance.action}?"
            self._start(allowance, f"{message}\n\nThe script begins: {quoted(script)}", scope)
        is_open = allowance in self._questions and not self._questions[allowance].ended.is_set()
        with while_waiting() if is_open else nullcontext():
            return await self._answer_to(allowance)

    async def approves(self, approval: RuleApproval, scope: Scope) -> bool:
        """Asks about something that one of the user's `ask` rules covers."""
        rule, subject = approval
        if approval in self.conversation.approved or len(subject) > _MAX_SHOWN_CHARS:
            return False
        if subject.startswith("/") and within_any(subject, await trio.to_thread.run_sync(scope.credential_paths)):
            return False
        lines = mask(subject, secret_values(scope.caller.env)).strip().split("\n")
        shown = "\n".join(f"    {quoted(line)}" for line in lines)
        if mentions_listed(subject, scope.settings.sandbox.outside):
            shown += "\n\nIt has a command of your sandbox.outside, and may run unconfined."
        self._start(approval, f"ctxbox asks because of your rule {quoted(rule)}.\n\nAllow this?\n\n{shown}", scope)
        return await self._answer_to(approval)

    async def _may_ask(self, allowance: Allowance, scope: Scope) -> bool:
        if allowance.kind == "host":
            decision = scope.config.policy.decide_host(allowed_hosts([allowance.value])[0].host)
            if decision.effect == "deny" and decision.rule:
                return False
        return len(allowance.value) < _MAX_SHOWN_CHARS and not await trio.to_thread.run_sync(
            danger_of, allowance, scope
        )

    def _start(self, subject: Allowance | RuleApproval, message: str, scope: Scope) -> None:
        conversation, dialog, is_from_job = self.conversation, self._dialog, isinstance(subject, Allowance)
        asked = sum(isinstance(other, Allowance) == is_from_job for other in self._questions)
        is_too_many = asked >= (_MAX_QUESTIONS_PER_CALL if is_from_job else _MAX_APPROVALS_PER_CALL)
        if dialog is None or is_too_many or subject in self._questions:
            return
        question = self._questions[subject] = _Question()

        async def ask() -> Answer:
            # Another call may have asked the same meanwhile.
            if subject in (*conversation.allowed, *conversation.approved):
                return "yes"
            if subject in conversation.denied or (is_from_job and conversation.is_quiet):
                return "no"
            answer: Answer = "none"
            try:
                with trio.move_on_after(scope.settings.limits.question_timeout / 1000):
                    answer = await dialog(message)
            finally:
                if is_from_job:
                    conversation.count(answer)
            with trio.CancelScope(shield=True):
                return await self._remember(subject, answer, scope)
            return "none"

        async def run() -> None:
            try:
                with question.withdrawal:
                    async with self._screen:
                        question.is_yes = await ask() == "yes"
            finally:
                question.ended.set()

        conversation.spawn(run)

    async def _remember(self, subject: Allowance | RuleApproval, answer: Answer, scope: Scope) -> Answer:
        conversation = self.conversation
        if answer == "no":
            conversation.denied.add(subject)
        if answer != "yes":
            return answer
        with logging_failure("making what the user allowed"):
            if isinstance(subject, Allowance):
                conversation.allowed.append(await trio.to_thread.run_sync(make_missing, subject))
                title = " ".join(subject)
            else:
                conversation.approved |= {subject}
                title = mask(subject.subject, secret_values(scope.caller.env))
            detail = "for one conversation, in the editor"
            await trio.to_thread.run_sync(journal.append, scope.data, "granted", printable(title), detail)
            return "yes"
        return "none"

    async def _answer_to(self, subject: Allowance | RuleApproval) -> bool:
        if question := self._questions.get(subject):
            await question.ended.wait()
        return bool(question and question.is_yes)
