"""The daemon's watch over one job's protected files. Call these from a thread.

Where writes are intercepted, it judges each change that the supervisor asks about. Elsewhere it compares the files
before and after the job, and puts back what it would have refused.
"""

import logging
import os
import shlex
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple
from weakref import WeakSet

from ctxboxd.config.approvals import fingerprint
from ctxboxd.config.scope import Scope
from ctxboxd.protected.checked_changes import HeldBack, JudgeChange, Version, version_of
from ctxboxd.protected.git_controls import GIT_CONTROLS
from ctxboxd.protected.judge import Judge, Objection
from ctxboxd.protected.locations import protected_in
from ctxboxd.protected.path_rules import WorkspacePaths
from ctxboxd.runs.record import Note
from ctxboxd.sandbox.plan import Plan
from ctxboxd.support import disk, survey
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import inode_of, parents, within_any, write_atomically
from ctxboxd.support.safe_path import SafePath
from ctxboxd.support.survey import Kept
from ctxboxd.support.text import printable

log = logging.getLogger(__name__)

# Editors keep checkouts and packages in these folders among their settings.
_NOT_SETTINGS = {"worktrees", "node_modules"}
_MAX_HELD_BACK_NAMED, _MAX_CHANGES_NAMED = 5, 8
_UNDER_A_RULE = Objection("an Edit rule covers it")
_UNREADABLE = Version(0, b"")
_MAX_KEPT_SNAPSHOTS = 32

_Snapshot = dict[str, Version | None]


class Verdict(NamedTuple):
    """What a job's reply must say of protected files."""

    notes: Sequence[Note] = ()
    has_held_back: bool = False


class ActiveGuards:
    """The guards of the jobs that are running."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.guards: WeakSet[Guard] = WeakSet()
        self.snapshots = Kept[_Snapshot](_MAX_KEPT_SNAPSHOTS)


class Guard:
    """Remembers the protected files as they were when a sandbox started."""

    def __init__(
        self,
        scope: Scope,
        plan: Plan,
        paths: WorkspacePaths,
        active: ActiveGuards,
        committed: Callable[[str], bytes | None],
        is_intercepted: bool,
    ) -> None:
        """`committed` returns a file's content in the commit that is checked out."""
        self._scope, self._plan, self._active, self._committed = scope, plan, active, committed
        self._paths, self._is_intercepted = paths, is_intercepted
        # A folder on a read-only mount isn't read. It can be large, and can't change while its inode is the same.
        self._locked = {(path, inode) for path, inode in plan.read_only if path in paths.locked and disk.is_dir(path)}
        with active.lock:
            self._before = dict(self._present()) if is_intercepted else self._snapshot(plan.protected)
            active.guards.add(self)

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self._paths)

    def answer(self, question: JudgeChange) -> str:
        objection = self._judge.objection(*question)
        return objection.reason if objection else ""

    def after_interception(self, held_back: Sequence[HeldBack], run_folder: str) -> Verdict:
        """Reports what the supervisor refused. Any other change is taken to be the user's, and is left alone."""
        named = held_back[:_MAX_HELD_BACK_NAMED]
        notes = [self._held_back_note(change, f"{run_folder}/held-{number}") for number, change in enumerate(named, 1)]
        if more := len(held_back) - len(named):
            notes.append(Note("held back", f"{more} more changes to protected files"))
        advice = "The job is not known to have done it, so it was left; check it if it wasn't you"
        warnings = [
            Note("warning", f"protected file {path} changed during the run, and {objection.reason}. {advice}")
            for path, new, objection in self._harmful_changes()
            # A new worktree or clone brings the hooks that are committed.
            if not new or self._judge.rules.is_protected(path) or new.content != self._committed(path)
        ]
        return Verdict([*notes, *_logged(warnings)], bool(held_back))

    def put_back_changes(self) -> Verdict:
        """Reverts the harmful changes of a job whose writes weren't intercepted."""
        notes, warnings = [], []
        with self._active.lock:
            for path, new, objection in self._harmful_changes():
                if objection is _UNDER_A_RULE:
                    warnings.append(Note("warning", f"{path} appeared during the run, though {objection.reason}"))
                # A checkout may bring the committed version, unless that drops a deny.
                elif objection.drops_a_deny or not new or new.content != self._committed(path):
                    remedy = self._put_back(path, new)
                    notes.append(Note("held back", f"{path} changed during the run, and {objection.reason}; {remedy}"))
        return Verdict(_logged([*notes, *warnings]), bool(notes))

    def _held_back_note(self, change: HeldBack, copy_prefix: str) -> Note:
        remedy = "The user can make this change in their own terminal"
        if change.content:
            copy = f"{copy_prefix}-{os.path.basename(change.path)[:100]}"
            with logging_failure("keeping a change that was held back"):
                write_atomically(copy, change.content)
                remedy += f"; what the job wrote is in {copy}"
        name = change.path.removeprefix(f"{self._scope.workspace.root}/")
        return Note("held back", printable(f"the change to {name}, as {change.reason}. {remedy}"))

    def _harmful_changes(self) -> Iterator[tuple[str, Version | None, Objection]]:
        after = self._present()
        for path in sorted(self._before.keys() | after.keys()):
            old, new = self._before.get(path), after.get(path)
            if old == new:
                continue
            if self._judge.rules.is_uneditable(path):
                yield path, new, _UNDER_A_RULE
            elif objection := self._judge.objection(path, old, old, new):
                yield path, new, objection

    def _put_back(self, path: str, new: Version | None) -> str:
        """Moves the new version aside and restores the old one. Returns what the user can do."""
        old = self._before.get(path)
        aside = f"{path}.ctxbox-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.sample"
        try:
            if new:
                _remember_held_back(self._scope.data, new.content)
            _restore(path, aside, old)
        except OSError as error:
            return f"it could not be put right ({error.strerror}), so check it now"
        # Another job's guard may have taken the planted content for the user's.
        for guard in self._active.guards:
            if guard._before.get(path) == new:
                guard._before[path] = old
        if not new:
            return "it was put back. If you removed it, remove it again when no job is running"
        return f"it was moved aside. If the user wants it, they can run: mv {shlex.quote(aside)} {shlex.quote(path)}"

    def _present(self) -> _Snapshot:
        """Returns the protected files as they are now."""
        plan, workspace, caller = self._plan, self._scope.workspace, self._scope.caller

        def read() -> _Snapshot:
            protected = protected_in(workspace, plan.writable, caller.home, caller.env)
            return self._snapshot({*plan.protected, *protected.paths})

        # Where this is the only check, the files' times aren't trusted: a write through mmap may not change them yet.
        if not self._is_intercepted:
            return read()
        inputs = workspace, plan.protected, self._locked, caller.env
        return self._active.snapshots.get(plan.writable, read, inputs)

    def _snapshot(self, paths: Iterable[str]) -> _Snapshot:
        """Reads the files at and below the paths. A symlink that a script could have made is itself the entry."""
        pending = []
        for path in paths:
            if disk.lexists(path) and (path, inode_of(path)) not in self._locked:
                writable_parents = (parent for parent in parents(path) if within_any(parent, self._plan.writable))
                pending.append([path, *filter(disk.is_link, writable_parents)][-1])
        snapshot: _Snapshot = {}
        for path in pending:
            (survey.note_status if disk.is_dir(path) else survey.note_content)(path)
            try:
                if (version := version_of(path)) and stat.S_ISDIR(version.mode):
                    names = GIT_CONTROLS if path.endswith("/.git") else disk.names_in(path)
                    settings = (name for name in names if name not in _NOT_SETTINGS and not name.endswith(".sample"))
                    pending += [f"{path}/{name}" for name in settings]
                elif version:
                    snapshot[path] = version
            except OSError:
                snapshot[path] = _UNREADABLE
        return snapshot


def _restore(path: str, aside: str, old: Version | None) -> None:
    with SafePath(os.path.dirname(path), create_folders=True) as folder:
        if (state := folder.state()) and stat.S_ISDIR(state.mode) and not state.mode & stat.S_IWUSR:
            folder.chmod(state.mode | stat.S_IWUSR)
    with SafePath(path, create_folders=True) as entry, SafePath(aside) as other:
        with suppress(FileNotFoundError):
            entry.move_to(other)
        if old and stat.S_ISLNK(old.mode):
            os.symlink(old.content, entry.name, dir_fd=entry.folder)
        elif old and stat.S_ISREG(old.mode):
            with entry.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                file.write(old.content)
                os.fchmod(file.fileno(), stat.S_IMODE(old.mode))


def _logged(notes: list[Note]) -> list[Note]:
    """Logs all of the notes, and returns as many as a reply should have."""
    notes = [note._replace(text=printable(note.text)) for note in notes]
    for note in notes:
        log.warning("%s", note)
    if (more := len(notes) - _MAX_CHANGES_NAMED) > 0:
        return [*notes[:_MAX_CHANGES_NAMED], Note("warning", f"{more} more protected files changed")]
    return notes


def _remember_held_back(data: str, content: bytes) -> None:
    """Records the content's hash so that undo never restores it. Another run may have backed it up."""
    disk.make_folders(f"{data}/held")
    write_atomically(f"{data}/held/{fingerprint(content)}", b"")


def was_held_back(data: str, content: bytes) -> bool:
    return disk.exists(f"{data}/held/{fingerprint(content)}")
