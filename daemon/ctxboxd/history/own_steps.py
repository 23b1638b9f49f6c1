"""Stores what a checkpoint saw during a call as a step, and notes the call in the log. Call these from a thread."""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ctxboxd.config.scope import Scope
from ctxboxd.git.repository import worktrees_of
from ctxboxd.history.attribution import Observation, ToolCall, net_changes
from ctxboxd.history.change_log import GIT_STATE, head_files
from ctxboxd.history.content import ContentStore
from ctxboxd.history.git_state import state_of_other_worktrees
from ctxboxd.history.losses import loss_line
from ctxboxd.history.report import ChangeSummary, classified, hidden_by, only_grew, summarize, with_hidden
from ctxboxd.history.steps import Change, Step, StepChanges, save_step
from ctxboxd.history.versions import database_files, is_folder, is_regular
from ctxboxd.history.writers import is_being_written
from ctxboxd.policy.decide import Policy
from ctxboxd.runs import journal
from ctxboxd.runs.record import Record, StoredRun, save, title_of
from ctxboxd.runs.store import RunStore
from ctxboxd.support.caches import is_log, looks_like_build_output
from ctxboxd.support.errors import UNREADABLE, logging_failure
from ctxboxd.support.files import is_within, within_any
from ctxboxd.support.kernel import birth_time
from ctxboxd.support.safe_path import UNREACHABLE, FileState, SafePath

_MAX_WRITTEN_REMEMBERED = 5000
# Another checkout whose last call was this many seconds before a call began may still have had one running.
_ACTIVE_SECONDS = 120


class CallEnd(NamedTuple):
    """What an editor says of a call that has ended."""

    # How it ended, such as "exit 1", and how long it ran, if the editor says so.
    status: str = ""
    seconds: float | None = None
    # Whether something that it started runs on.
    is_background: bool = False
    # The run that already holds its output.
    run: StoredRun | None = None
    # The rules where the editor was opened, which may be a subfolder with rules of its own.
    policy: Policy | None = None
    # False for a job whose reply lists all of its changes anyway.
    wants_losses: bool = True


class StoredStep(NamedTuple):
    # "" if nothing changed.
    id: str
    summary: ChangeSummary


def present_heads(changes: Sequence[Change], content: ContentStore) -> dict[str, FileState | None]:
    """Returns HEAD and its branch as they are now, in each repository whose refs or index have changed."""
    git_dirs = {found[1] for change in changes if change.kind == "git" and (found := GIT_STATE.fullmatch(change.path))}
    heads: dict[str, FileState | None] = {}
    for path in (path for git_dir in git_dirs for path in head_files(git_dir)):
        heads[path] = None
        with logging_failure("reading git's HEAD", errnos=UNREACHABLE), SafePath(path) as entry:
            heads[path] = state = entry.state()
            if state and is_regular(state):
                with entry.open() as file:
                    heads[path] = content.add(file, state)[0]
    return heads


class OwnSteps:
    """Stores the checkpointed steps of one project."""

    def __init__(self, runs: RunStore, content: ContentStore, last_used: Callable[[str], float]) -> None:
        """`last_used` returns when a checkout last had a call, on the monotonic clock."""
        self.content = content
        self._runs, self._last_used = runs, last_used
        # The keys of the versions that recent steps wrote.
        self._written: deque[str] = deque(maxlen=_MAX_WRITTEN_REMEMBERED)

    def store(self, scope: Scope, call: ToolCall, observations: list[Observation], end: CallEnd | None) -> StoredStep:
        """`end` is None for a call whose end hasn't been reported."""
        changes = self._changes(scope, call, observations, end)
        # A job's run takes only the changes that are left at its end. Any that had to be stored sooner get their own.
        stored = self._save(scope, call, changes, observations, end) if changes else StoredStep("", ChangeSummary())
        if changes and end and end.wants_losses:
            stored = StoredStep(stored.id, stored.summary._replace(losses=self.losses(scope, call, changes)))
        if call.kind == "job" and call.state != "ended" and (end or not changes):
            return stored
        if end:
            status = "left running in the background" if end.is_background else end.status
        else:
            status = "" if stored.summary.text else "its end wasn't reported"
        remarks = [status, f"changed: {stored.summary.text}" if stored.summary.text else call.gap]
        if changes and call.has_overlapped:
            remarks.append("another call ran at the same time")
        self._log(scope, call, stored.id or (end.run.record.id if end and end.run else ""), remarks)
        return stored

    def losses(self, scope: Scope, call: ToolCall, changes: Sequence[Change]) -> str:
        """Returns what a call destroyed that git couldn't bring back, in words, and remembers what it wrote."""
        losses = loss_line(changes, scope, self.content, call, set(self._written))
        self._written += (change.after.detail for change in changes if change.after)
        subject = "that, or a call beside it," if call.has_overlapped else "that"
        return losses and f"{subject} {losses}"

    def log_failure(self, scope: Scope, call: ToolCall, problem: str) -> None:
        if call.kind != "job":
            self._log(scope, call, "", [f"its changes couldn't be noted ({problem})"])

    def is_running(self, run_folder: str) -> bool:
        return self._runs.size_while_running(run_folder) is not None

    def store_doubtful(self, scope: Scope, call: ToolCall, observations: list[Observation]) -> None:
        """Keeps changes that may well be the user's, so that they can be taken back if they weren't."""
        if changes := self._changes(scope, call, observations, None):
            stored = self._save(scope, call, changes, observations, None, is_doubtful=True)
            if stored.summary.text:
                when = "while it ran in the background" if call.state == "background" else "around that time"
                remark = f"changed {when}, perhaps by the user: {stored.summary.text}"
                self._log(scope, call, stored.id, [remark], observations[-1].seen)

    def _changes(
        self, scope: Scope, call: ToolCall, observations: list[Observation], end: CallEnd | None
    ) -> list[Change]:
        changes = net_changes(observations)
        if foreign := self._others_paths(scope, call, changes):
            changes = [change for change in changes if not within_any(change.path, foreign)]
        changes = classified(changes, scope.workspace.root, scope.caller, self.content, is_checkpointed=True)
        changes = [change for change in changes if not self._is_servers_log(change, call, scope.workspace.root)]
        if all(change.no_copy == "skipped" for change in changes):
            return []
        changes = with_hidden(changes, hidden_by(scope.config.policy))
        if end and end.policy:
            changes = with_hidden(changes, hidden_by(end.policy))
        known_inodes = {change.before.inode for change in changes if change.before}
        return [
            change._replace(doubt="moved in") if _was_moved_in(change, call.started, known_inodes) else change
            for change in changes
        ]

    def _is_servers_log(self, change: Change, call: ToolCall, root: str) -> bool:
        """Whether an ignored file has only grown, and something that outlives the call is still writing it."""
        is_unnamed = change.kind == "precious" and not call.names(os.path.basename(change.path), root)
        is_journal = database_files(change.path)[0] != change.path
        return is_unnamed and not is_journal and only_grew(change, self.content) and is_being_written(change.path)

    def _others_paths(self, scope: Scope, call: ToolCall, changes: list[Change]) -> list[str]:
        """Returns what belongs to the repository's other worktrees, in which other agents may be at work."""
        workspace = scope.workspace
        if not changes or not workspace.git or call.kind == "edit":
            return []
        began = time.monotonic() - (time.time() - call.started / 1e9)
        nested = [
            root
            for root in worktrees_of(workspace.git.common_dir)
            if root != workspace.root and is_within(root, workspace.root) and os.path.lexists(f"{root}/.git")
        ]
        paths = [root for root in nested if self._last_used(root) > began - _ACTIVE_SECONDS]
        made = {change.path for change in changes if not change.before}
        # A worktree that this very step added is its own work.
        if not any(path.endswith("/gitdir") for path in made):
            paths += state_of_other_worktrees(workspace)
        return paths

    def _save(
        self,
        scope: Scope,
        call: ToolCall,
        changes: list[Change],
        observations: list[Observation],
        end: CallEnd | None,
        is_doubtful: bool = False,
    ) -> StoredStep:
        paths = {each.change.path for each in observations}
        meant = [change for change in changes if _is_meant(change, call, scope.workspace.root)]
        step = Step(
            folder=call.run_folder if end or not self.is_running(call.run_folder) else "",
            root=scope.workspace.root,
            started=(observations[0].seen if is_doubtful else call.started) / 1e9,
            ended=max(each.seen for each in observations) / 1e9,
            session=call.session,
            # An edit writes each of its files once, so a second change may be a save during its permission prompt.
            is_exact=call.kind == "edit" and end is not None and len(observations) == len(paths),
            is_doubtful=is_doubtful,
        )
        is_reported = bool(summarize(step, changes, scope, self.content, meant).text)
        step = step._replace(is_reported=is_reported, gap=_gap(call, changes, end))
        summary = summarize(step, changes, scope, self.content, meant)
        if end and end.run:
            save(end.run.folder, replace(end.run.record, changed=summary.text))
            step = step._replace(folder=end.run.folder)
        elif not step.folder:
            title, started = title_of(call.command, ()), call.started / 1e9
            record = Record(number=0, language=call.editor, title=title, started=started, changed=summary.text)
            capture = self._runs.begin(scope.data, record, scope.settings.limits, script=call.command)
            record.state = "captured"
            step = step._replace(folder=self._runs.end(capture, "").folder)
        save_step(step, StepChanges(changes, present_heads(changes, self.content)))
        return StoredStep(step.id, summary)

    @staticmethod
    def _log(scope: Scope, call: ToolCall, run_id: str, remarks: list[str], time_ns: int = 0) -> None:
        subject, detail = f"{call.editor}: {title_of(call.command, ())}", "; ".join(filter(None, remarks))
        when, root = (time_ns or call.started) / 1e9, scope.workspace.root
        journal.write(
            scope.data, journal.LogEntry(when, "ran", subject, detail, run_id, call.command, root, call.session)
        )


def _is_meant(change: Change, call: ToolCall, root: str) -> bool:
    """Whether one of an editor's calls set out to change this ignored file, as in `echo A=1 >> .env`."""
    if change.kind != "precious" or not change.concerns_a_file or call.kind == "job":
        return False
    is_output = is_log(relative := change.path.removeprefix(root)) or looks_like_build_output(relative)
    return call.kind == "edit" or (call.names(os.path.basename(change.path), root) and not is_output)


def _gap(call: ToolCall, changes: Sequence[Change], end: CallEnd | None) -> str:
    if any(each.after and is_folder(each.after) and ~each.after.mode & 0o500 for each in changes):
        return "it closed a folder, so its changes in there may be missing"
    if end is None and call.kind != "job" and call.state != "background":
        return call.gap or "its end wasn't reported, so it may never have run"
    return call.gap


def _was_moved_in(change: Change, started: int, known_inodes: set[int]) -> bool:
    """Whether an added file is older than the step, and has no other name and no earlier one in the checkout."""
    after = change.after
    if change.before or not after or not is_regular(after) or after.inode in known_inodes or change.kind == "git":
        return False
    with logging_failure("looking at an added file", UNREADABLE):
        status = os.lstat(change.path)
        seconds, nanoseconds = birth_time(change.path) or (getattr(status, "st_birthtime", started), 0)
        return status.st_nlink == 1 and seconds * 10**9 + nanoseconds < started
    return False
