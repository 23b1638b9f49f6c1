"""The daemon's side of one job's history: it learns what the job changed, for the reply. Call these from a thread."""

import os
from contextlib import AsyncExitStack
from functools import cached_property

from ctxbox.saved import path_of
from ctxboxd.config.scope import Scope, ScopeResolver
from ctxboxd.history.attribution import ToolCall
from ctxboxd.history.checkout import file_time
from ctxboxd.history.file_kinds import FileKinds
from ctxboxd.history.histories import Histories
from ctxboxd.history.own_steps import CallEnd
from ctxboxd.history.recorder import RecorderReport, RecorderSettings, WhichGiveWay
from ctxboxd.history.report import ChangeSummary, names_of
from ctxboxd.history.steps import Change
from ctxboxd.history.versions import database_files
from ctxboxd.runs.record import Note, StoredRun
from ctxboxd.supervisor.handler import Interception
from ctxboxd.support.errors import UNREADABLE, logging_failure
from ctxboxd.support.text import printable

# A job can wait longer for a checkpoint than an editor's hook can.
_CHECKPOINT_SECONDS = 5


class Tracker:
    """Finds what one job changed, from its supervisor's record or else from checkpoints around it."""

    def __init__(
        self,
        histories: Histories,
        scopes: ScopeResolver,
        scope: Scope,
        run: StoredRun,
        interception: Interception | None,
        clean_up: AsyncExitStack,
    ) -> None:
        """Make this just before the job starts. `interception` is None where the workspace is read-only."""
        self._histories, self._scopes, self._scope, self._run = histories, scopes, scope, run
        self._is_intercepted = bool(interception and interception.covers_writes)
        self.notes: list[Note] = []
        # The workspace is held open, so that it can be found if it is renamed.
        self._held: int | None = None
        with logging_failure("holding the workspace open", UNREADABLE):
            self._held = os.open(scope.workspace.root, os.O_RDONLY | os.O_DIRECTORY)
            clean_up.callback(os.close, self._held)
        self._call: ToolCall | None = None
        self._shell_call: ToolCall | None = None
        if interception and not interception.has(RecorderSettings) and scope.settings.sandbox.changes != "off":
            record = run.record
            self._call = ToolCall(run.folder, "job", record.language, record.title, file_time(), run_folder=run.folder)
            histories.checkout(scope).begin(self._call, _CHECKPOINT_SECONDS)
        self._since = 0 if self._call else histories.before_own_writes(scope)

    def stand_for_editors_call(self, command: str) -> None:
        """Makes the step one of the caller's conversation, and has `notes` say what git can't bring back."""
        self._shell_call = self._call or ToolCall("", "job", "shell", command, file_time())
        self._shell_call.session = printable(self._scope.caller.conversation)

    def answer(self, question: WhichGiveWay) -> list[int]:
        return [self._kinds.rank(path) for path in question.paths]

    @cached_property
    def _kinds(self) -> FileKinds:
        return FileKinds(self._scope.workspace.root, self._scope.caller)

    def finish(self, report: RecorderReport) -> ChangeSummary:
        """Stores the job's step, and fills `notes`."""
        if report.refused:
            names = names_of([Change(path, None, None) for path in report.refused], self._scope.workspace.root)
            advice = "The user can delete it themselves, free some disk space, or raise limits.undoBytes"
            self.notes.append(Note("held back", f"the deletion of {names}, as no copy could be kept. {advice}"))
        saves = [(path, copy) for path, copy in report.saves if self._is_users_file(path)]
        if saves:
            names = names_of([Change(path, None, None) for path in dict(saves)], self._scope.workspace.root)
            where = saves[0][1] if len(saves) == 1 else f"{os.path.dirname(saves[0][1])}/saved-*"
            text = f"the run changed what someone else saved during it ({names}). Their version is in {where}"
            self.notes.append(Note("warning", printable(text)))
        if paths := [path for path in report.overwritten if path not in dict(saves) and self._is_users_file(path)]:
            names = names_of([Change(path, None, None) for path in paths], self._scope.workspace.root)
            text = f"the run overwrote or deleted what someone else saved during it ({names}), and no copy was kept"
            self.notes.append(Note("warning", text))
        summary = self._store_step(report)
        if self._shell_call and summary.losses:
            name = self._run.record.id
            undo = f'ctx_undo(id="{name}")' if self._scope.caller.reader == "tool" else f"`ctxbox undo {name}`"
            self.notes.append(Note("plain", f"{summary.losses}. If it was a mistake, use {undo}"))
        return summary

    def _store_step(self, report: RecorderReport) -> ChangeSummary:
        scope = self._present_scope()
        if self._call is None:
            return self._histories.import_run(scope, self._run, self._since, report.unsaved, self._shell_call)
        checkout = self._histories.checkout(scope)
        stored = checkout.end(self._call, CallEnd(wants_losses=bool(self._shell_call))).result()
        if stored and stored.id:
            remark = " · found by comparison, so some may be the user's own edits"
            return stored.summary._replace(text=stored.summary.text and stored.summary.text + remark)
        if stored and not self._call.gap:
            return ChangeSummary()
        why = self._call.gap if stored else f"they couldn't be noted ({checkout.problem})"
        return ChangeSummary(f"unknown, since {why}", is_known=False)

    def _is_users_file(self, path: str) -> bool:
        return self._kinds.kind(path) in ("project", "precious") and database_files(path)[0] == path

    def _present_scope(self) -> Scope:
        root = self._scope.workspace.root if self._held is None else path_of(self._held)
        if root == self._scope.workspace.root or not os.path.isdir(root):
            return self._scope
        if self._is_intercepted:
            text = f"the project was moved to {root} during the run, and its writes there were refused from then on"
            self.notes.append(Note("warning", printable(f"{text}. Run it again from the new place")))
        return self._scopes.at_folder(self._scope, root)
