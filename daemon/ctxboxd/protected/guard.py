"""Compares the protected files before and after a run. Call these from a thread."""

import logging
import os
import shlex
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from weakref import WeakSet

from ctxboxd.config.approvals import fingerprint
from ctxboxd.config.scope import Scope
from ctxboxd.protected.judge import DROPS_A_RULE, ProtectedFiles
from ctxboxd.protected.locations import GIT_CONTROLS, protected_in
from ctxboxd.protected.path_rules import Watch
from ctxboxd.protected.protected_writes import Version, version_of
from ctxboxd.sandbox.plan import Plan
from ctxboxd.support.files import inode_of, parents, within_any, write_atomically
from ctxboxd.support.safe_path import SafePath
from ctxboxd.support.text import printable

log = logging.getLogger(__name__)

# Checkouts and packages that editors keep among their settings; they aren't settings.
_NOT_SETTINGS = {"worktrees", "node_modules"}
_MOST_REPORTED = 8
_UNDER_A_RULE = "an Edit rule covers it"
Snapshot = dict[str, Version]


class Guards:
    """The guards of the jobs that are running."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.active: WeakSet[Guard] = WeakSet()


class Guard:
    """Remembers the protected files as they were when a sandbox started."""

    def __init__(
        self, scope: Scope, plan: Plan, watch: Watch, guards: Guards, committed: Callable[[str], bytes | None]
    ) -> None:
        """`committed` gives a file's content in the commit that is checked out."""
        self._scope, self._plan, self._guards, self._committed = scope, plan, guards, committed
        self._files = ProtectedFiles(watch)
        # A locked folder can be large, and the lock holds for as long as the folder is the same one.
        self._locked = {
            (path, inode) for path, inode in plan.read_only if path in watch.locked and os.path.isdir(path)
        }
        with guards.lock:
            self._before = self._snapshot(plan.protected)
            guards.active.add(self)

    def warnings(self) -> list[str]:
        """For a job whose writes were recorded. Any other change is taken to be the user's, and is left alone."""
        return _reported(
            f"warning: protected file {path} changed during the run, and {objection}. The job is not known to have "
            "done it, so it was left; check it if it wasn't you"
            for path, _, objection in self._differences()
            if objection
        )

    def hold_back(self) -> tuple[list[str], bool]:
        """For a job whose writes weren't recorded. Gives the notes, and whether a change had to be held back."""
        notes, warnings = [], []
        with self._guards.lock:
            for path, new, objection in self._differences():
                is_checked_out = (
                    objection and objection != DROPS_A_RULE and new and new[1] == self._committed(path)
                )
                if objection == _UNDER_A_RULE:
                    warnings.append(f"warning: {path} appeared during the run, though {objection}")
                elif objection and not is_checked_out:
                    notes.append(
                        f"held back: {path} changed during the run, and {objection}; {self._put_back(path, new)}"
                    )
        return _reported([*notes, *warnings]), bool(notes)

    def _differences(self) -> Iterator[tuple[str, Version, str]]:
        plan, scope = self._plan, self._scope
        after = self._snapshot(
            {*plan.protected, *protected_in(scope.workspace, plan.writable, scope.caller.home)}
        )
        for path in sorted(self._before.keys() | after.keys()):
            if (old := self._before.get(path)) != (new := after.get(path)):
                is_named_by_rule = self._files.zones.is_uneditable(path)
                objection = _UNDER_A_RULE if is_named_by_rule else self._files.objection(path, old, old, new)
                yield path, new, objection

    def _put_back(self, path: str, new: Version) -> str:
        """Deletes nothing. Gives what the user can do."""
        old, aside = (
            self._before.get(path),
            f"{path}.ctxbox-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.sample",
        )
        try:
            if new:
                remember_held(self._scope.data, new[1])
            _restore(path, aside, old)
        except OSError as error:
            return f"it could not be put right ({error.strerror}), so check it now"
        # Another job's guard may have taken the planted content for the user's.
        for guard in self._guards.active:
            if guard._before.get(path) == new:
                guard._before[path] = old
        if not new:
            return "it was put back. If you removed it, remove it again when no job is running"
        command = f"mv {shlex.quote(aside)} {shlex.quote(path)}"
        return f"it was moved aside. If the user wants it, they can run: {command}"

    def _snapshot(self, paths: Iterable[str]) -> Snapshot:
        """It never follows a link that a script could have made; the link itself is the entry."""
        waiting = []
        for path in paths:
            if os.access(path, os.F_OK, follow_symlinks=False) and (path, inode_of(path)) not in self._locked:
                inside = (above for above in parents(path) if within_any(above, self._plan.writable))
                waiting.append([path, *filter(os.path.islink, inside)][-1])
        snapshot: Snapshot = {}
        for path in waiting:
            try:
                if (version := version_of(path)) and stat.S_ISDIR(version[0]):
                    names = GIT_CONTROLS if path.endswith("/.git") else os.listdir(path)
                    waiting += [
                        f"{path}/{name}"
                        for name in names
                        if name not in _NOT_SETTINGS and not name.endswith(".sample")
                    ]
                elif version:
                    snapshot[path] = version
            except OSError:
                snapshot[path] = (0, b"")  # What can't be read counts as something unknown.
        return snapshot


def _restore(path: str, aside: str, old: Version) -> None:
    with SafePath(os.path.dirname(path), create_folders=True) as folder:
        if (state := folder.state()) and stat.S_ISDIR(state.mode) and not state.mode & stat.S_IWUSR:
            folder.chmod(state.mode | stat.S_IWUSR)
    with SafePath(path, create_folders=True) as place, SafePath(aside) as other:
        with suppress(FileNotFoundError):
            place.move_to(other)
        if old and stat.S_ISLNK(old[0]):
            os.symlink(old[1], place.name, dir_fd=place.folder)
        elif old and stat.S_ISREG(old[0]):
            with place.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                file.write(old[1])
                os.fchmod(file.fileno(), stat.S_IMODE(old[0]))


def _reported(notes: Iterable[str]) -> list[str]:
    notes = [printable(note) for note in notes]
    for note in notes:
        log.warning("%s", note)
    more = len(notes) - _MOST_REPORTED
    return notes if more <= 0 else [*notes[:_MOST_REPORTED], f"warning: {more} more protected files changed"]


def remember_held(data: str, content: bytes) -> None:
    """Another run may have kept this content as a file's earlier one, and undoing that mustn't bring it back."""
    os.makedirs(f"{data}/held", mode=0o700, exist_ok=True)
    write_atomically(f"{data}/held/{fingerprint(content)}", b"")


def was_held(data: str, content: bytes) -> bool:
    return os.path.exists(f"{data}/held/{fingerprint(content)}")
