"""Decides whose a change is, where only its time and its path are known. No I/O."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from ctxboxd.history.steps import Change
from ctxboxd.history.versions import is_folder, is_same
from ctxboxd.support.files import is_within

_SECOND = 10**9
# A command that was interrupted sends no event. What changes this long after its start is no longer taken to be its
# work, unless its end is reported after all.
_LIKELY_RUN_NS = 120 * _SECOND
# An editor's duration ends a little before its hook is heard.
_DURATION_SLACK_NS = _SECOND // 2
_MAX_SAVED_FILES = 3
_DESTROYING_WORDS = frozenset("rm rmtree -delete clean reset checkout restore stash".split())
_MOVES_A_REF = re.compile(r"\.git/(?:refs/heads/|reftable/)")


class Observation(NamedTuple):
    """A change that has been given to an open call."""

    change: Change
    # When it happened, and when it was noticed, in nanoseconds.
    when: int
    seen: int
    # Whether no call was known to be running then.
    is_idle: bool


@dataclass(eq=False)
class ToolCall:
    """A call of one of an editor's own tools, or a job whose writes can't be recorded, from its start to its end."""

    # This pairs the event before the call with the one after it.
    key: str
    # An edit changes only its `paths`. A command or another server's tool may change anything.
    kind: Literal["edit", "command", "job"]
    editor: str
    # The whole command, or the tool and its files, with secrets masked.
    command: str
    started: int
    paths: Sequence[str] = ()
    session: str = ""
    agent: str = ""
    # Whether its text shows only programs that write nothing.
    only_reads: bool = False
    # The folder of a job's run.
    run_folder: str = ""
    # "beside" means that its agent began another call a moment later, so the two probably run side by side.
    # "passed" means that its agent has moved on, so it was probably denied or cancelled.
    # "ended" means that the checkpoint failed at its end, so it waits for the next one that works.
    state: Literal["running", "beside", "passed", "background", "ended"] = "running"
    # Whether it went ahead before the checkpoint had caught up.
    is_late: bool = False
    # Says what may be missing from its changes.
    gap: str = ""
    has_overlapped: bool = False
    is_logged: bool = False
    observations: dict[str, list[Observation]] = field(default_factory=dict)

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(re.split(r"[^\w.+@-]+", self.command))

    def names(self, path: str, root: str) -> bool:
        """Whether the command has the name of the file, or of a folder above it."""
        return not self.words.isdisjoint(path.removeprefix(f"{root}/").split("/"))

    def edits(self, change: Change) -> bool:
        """Whether the change is to one of this edit's files, or makes or removes a folder above one."""
        if is_folder(change.before) or is_folder(change.after):
            return any(is_within(path, change.path) or is_within(change.path, path) for path in self.paths)
        return any(is_within(change.path, path) for path in self.paths)

    def move(self, old: str, new: str, data: str) -> None:
        """Follows its checkout from one path to another. `data` is where the project's data is now."""

        def moved(path: str) -> str:
            return new + path.removeprefix(old) if is_within(path, old) else path

        self.paths = list(map(moved, self.paths))
        self.run_folder = self.run_folder and f"{data}/runs/{os.path.basename(self.run_folder)}"
        self.observations = {
            moved(path): [each._replace(change=each.change._replace(path=moved(path))) for each in of_path]
            for path, of_path in self.observations.items()
        }

    def has_become(self, later: "ToolCall") -> bool:
        """Codex announces a patch first as a command, and then as an edit, which may have an id of its own."""
        if (self.kind, later.kind) != ("command", "edit") or self.session != later.session or self.observations:
            return False
        tool = later.command.partition(" ")[0]
        return self.key == later.key or f"{tool} <<" in self.command.partition("\n")[0]

    def note_later_call(self, later: "ToolCall", has_ended: bool) -> bool:
        """Takes in that another call has begun or ended. Returns whether that changed this one's state."""
        is_same_agent = (self.session, self.agent) == (later.session, later.agent) and self.started < later.started
        if not is_same_agent or "job" in (self.kind, later.kind) or self.state not in ("running", "beside"):
            return False
        self.state = "beside" if later.started - self.started < _SECOND and not has_ended else "passed"
        return True

    def is_likely_running(self, now: int) -> bool:
        if self.state == "ended":
            return True
        return self.state == "running" and (self.kind == "job" or now - self.started < _LIKELY_RUN_NS)


def owner_of(
    change: Change, calls: Sequence[ToolCall], ending: ToolCall | None, root: str, now: int
) -> tuple[ToolCall | None, bool]:
    """Returns the call that a change goes to, or None if it is the user's, and whether no call was known to run.

    `calls` are those that were open. `ending` is the one whose end has just been reported.
    """
    calls = sorted(calls, key=lambda call: (call.only_reads, call is not ending, -call.started))
    running = [call for call in calls if call is ending or call.is_likely_running(now)]
    if edit := next((call for call in running if call.kind == "edit" and call.edits(change)), None):
        return edit, False
    commands = [call for call in calls if call.kind != "edit"]
    if running := [call for call in running if call.kind != "edit"]:
        if len(commands) == 1:
            return running[0], False
        beside = [call for call in commands if call.state == "beside"]
        writers = [call for call in (*running, *beside) if not call.only_reads] or running
        return next((call for call in writers if call.names(change.path, root)), writers[0]), False
    edits = [call for call in calls if call.kind == "edit" and call.edits(change)]
    # A call that was passed over has most likely been denied.
    return next(iter([*edits, *sorted(commands, key=lambda call: call.state in ("beside", "passed"))]), None), True


def net_changes(observations: Iterable[Observation]) -> list[Change]:
    """Returns each path's change from its first observation to its last."""
    changes: dict[str, Change] = {}
    for change, *_ in observations:
        first = changes.get(change.path, change)
        no_copy = "skipped" if change.no_copy == "skipped" else first.no_copy
        changes[change.path] = first._replace(after=change.after, no_copy=no_copy)
    return [change for change in changes.values() if not is_same(change.before, change.after)]


class Shares(NamedTuple):
    """A call's observations, by how sure it is that they are its work. Those in neither list are the user's."""

    own: list[Observation]
    doubtful: list[Observation]


def shares_at_end(call: ToolCall, root: str, now: int, seconds: float | None) -> Shares:
    """Divides the observations of a call that has ended. `seconds` is how long it ran, if the editor says so.

    The event before a call comes before the editor's permission prompt, during which the user may go on working.
    """
    observations = [each for of_path in call.observations.values() for each in of_path]
    if seconds is None:
        return Shares(observations, [])
    began = now - int(seconds * _SECOND) - _DURATION_SLACK_NS
    early = [each for each in observations if each.when < began]
    # On a busy machine the hook may have been slow, so what doesn't look like the user's work is kept too.
    doubtful = [] if _look_like_saves(early, call, root) else early
    return Shares([each for each in observations if each.when >= began], doubtful)


def shares_without_end(call: ToolCall, root: str, is_at_work: bool = False) -> Shares:
    """Divides the observations of a call that may have been denied or interrupted, or may still be running.

    `is_at_work` says that it is most likely running, beside another agent's call.
    """
    observations = [each for of_path in call.observations.values() for each in of_path]
    if call.kind == "job":
        return Shares(observations, [])
    busy = [each for each in observations if not each.is_idle]
    idle = [each for each in observations if each.is_idle]
    if call.state != "background" and _look_like_saves(idle, call, root):
        idle = []
    if not is_at_work and not _look_like_its_work(busy, call, root):
        return Shares([], sorted([*busy, *idle], key=lambda each: each.seen))
    return Shares(busy, idle)


def _look_like_its_work(observations: list[Observation], call: ToolCall, root: str) -> bool:
    """Whether a call that reported no end has more likely run than been denied, while the user worked on."""
    changes = [change for change in net_changes(observations) if change.concerns_a_file]
    if call.only_reads or _look_like_saves(observations, call, root):
        return False
    if any(_MOVES_A_REF.search(change.path) for change in changes) and "git" not in call.words:
        return False
    is_named = any(call.names(change.path, root) for change in changes)
    is_explained = not call.words.isdisjoint(_DESTROYING_WORDS) and any(change.before for change in changes)
    return is_named or is_explained or call.state == "running"


def _look_like_saves(observations: list[Observation], call: ToolCall, root: str) -> bool:
    """Whether these are a few written files that the call doesn't name, which is what a user's editing leaves."""
    files = [change for change in net_changes(observations) if change.concerns_a_file]
    return len(files) <= _MAX_SAVED_FILES and not any(
        change.after is None or call.names(os.path.basename(change.path), root) for change in files
    )
