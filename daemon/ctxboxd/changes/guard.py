"""Compares, after a run, the protected paths that the sandbox couldn't lock."""

import hashlib
import logging
import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

from ctxboxd.changes.contents import commands_in, restrictions_in
from ctxboxd.project.workspace import Workspace
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.plan import Plan
from ctxboxd.sandbox.protected import GIT_CONTROLS, protected_in
from ctxboxd.support.files import is_within, parents, read_small, within_any, write_atomically
from ctxboxd.support.text import printable

log = logging.getLogger(__name__)

# Checkouts and packages that editors keep among their settings; they aren't settings.
_NOT_SETTINGS = {"worktrees", "node_modules"}
_MOST_REPORTED = 8


class FileState(Struct, frozen=True):
    """`content` is a link's target, or None for what can't be read."""

    content: bytes | None
    mode: int


Snapshot = dict[str, FileState]


class Guard:
    """Remembers the protected files before a sandbox starts, to put them right after. Use it from a thread."""

    def __init__(self, workspace: Workspace, home: str, plan: Plan, backend: Backend, keep_in: str) -> None:
        self._workspace, self._home, self._plan, self._keep_in = workspace, home, plan, keep_in
        self._locked = {path for path, _ in plan.read_only} if backend.guards_workspace else set()
        self._before = self._snapshot(plan.protected) if backend.confines else None

    def _snapshot(self, paths: Iterable[str]) -> Snapshot:
        return _take_snapshot(set(paths) - self._locked, self._plan.writable)

    def settle(self) -> list[str]:
        """Gives the warnings that the caller must see even if the script succeeded."""
        if self._before is None:
            return []
        plan = self._plan
        after = self._snapshot([*plan.protected, *protected_in(self._workspace, plan.writable, self._home)])
        changes = _settle(self._before, after, plan.protected, plan.writable, self._keep_in)
        for change in changes:
            log.warning("%s", change)
        return [f"warning: {printable(change)}" for change in changes]


def _take_snapshot(paths: Iterable[str], writable: tuple[str, ...]) -> Snapshot:
    """Never follows a link that a script could have made; the link itself is the entry."""
    snapshot: Snapshot = {}
    waiting = []
    for path in paths:
        if os.access(path, os.F_OK, follow_symlinks=False):
            links = [
                above for above in parents(path) if within_any(above, writable) and os.path.islink(above)
            ]
            waiting.append(links[-1] if links else path)
    while waiting:
        path = waiting.pop()
        try:
            mode = os.lstat(path).st_mode
        except OSError:
            continue
        try:
            if stat.S_ISLNK(mode):
                snapshot[path] = FileState(os.fsencode(os.readlink(path)), mode)
            elif not stat.S_ISDIR(mode):
                snapshot[path] = FileState(read_small(path), mode)
            else:
                names = GIT_CONTROLS if path.endswith("/.git") else os.listdir(path)
                kept = (name for name in names if name not in _NOT_SETTINGS and not name.endswith(".sample"))
                waiting += [f"{path}/{name}" for name in kept]
        except OSError:
            snapshot[path] = FileState(None, mode)
    return snapshot


def _would_run_more(path: str, old: FileState | None, new: FileState) -> bool:
    if new.content is None or stat.S_ISLNK(new.mode):
        return True
    was_live = old is not None and not new.mode & ~old.mode & 0o111
    before = commands_in(path, old.content) if was_live and old and old.content else set()
    return bool(commands_in(path, new.content) - before)


def _loses_a_rule(path: str, old: FileState | None, new: FileState | None) -> bool:
    had, has = (restrictions_in(path, entry.content or b"") if entry else set() for entry in (old, new))
    return bool(had - has)


def _settle(
    before: Snapshot, after: Snapshot, announced: Iterable[str], writable: tuple[str, ...], keep_in: str
) -> list[str]:
    """Undo what would run a command, delete nothing, and describe each change.

    A harmless new file is reported only under `announced`, so that `git clone` stays quiet.
    """
    notes: list[str] = []
    announced = tuple(announced)
    for path in sorted(before.keys() | after.keys()):
        old, new = before.get(path), after.get(path)
        if old == new:
            continue
        what = "appeared" if not old else "changed" if new else "was removed"
        note = f"protected file {path} {what} during the run"
        try:
            if old and old.content is not None:
                note += f"; its earlier content is kept in {_keep(path, old.content, keep_in)}"
            runs = new is not None and _would_run_more(path, old, new)
            if runs or _loses_a_rule(path, old, new):
                aside = _move_aside(next(root for root in writable if is_within(path, root)), path, old)
                why = "would run a command" if runs else "drops a deny"
                action = f"it {why}, so it was moved aside to {aside}" if new else "it was put back"
                notes.insert(0, f"{note}; {action}")
                continue
        except OSError as error:
            notes.insert(0, f"{note}; it could not be put right ({error.strerror}), so check it now")
            continue
        if old or within_any(path, announced):
            notes.append(note)
    if len(notes) > _MOST_REPORTED:
        notes[_MOST_REPORTED:] = [f"{len(notes) - _MOST_REPORTED} more protected files changed"]
    return notes


def _keep(path: str, content: bytes, folder: str) -> str:
    os.makedirs(folder, mode=0o700, exist_ok=True)
    copy = f"{folder}/{hashlib.sha256(content).hexdigest()[:12]}-{os.path.basename(path)}"
    write_atomically(copy, content)
    return copy


def _move_aside(root: str, path: str, old: FileState | None) -> str:
    """Works through descriptors, so that another job's link can't steer it out of `root`."""
    *folders, name = os.path.relpath(path, root).split("/")
    aside = f"{name}.ctxbox-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.sample"
    folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for step in folders:
            with suppress(FileExistsError):
                os.mkdir(step, dir_fd=folder)
            folder, left = os.open(step, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder), folder
            os.close(left)
        if not (mode := os.fstat(folder).st_mode) & stat.S_IWUSR:
            os.fchmod(folder, stat.S_IMODE(mode) | stat.S_IWUSR)
        with suppress(FileNotFoundError):
            os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=folder)
        if old and old.content is not None and stat.S_ISLNK(old.mode):
            os.symlink(os.fsdecode(old.content), name, dir_fd=folder)
        elif old and old.content is not None:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(name, flags, stat.S_IMODE(old.mode), dir_fd=folder), "wb") as file:
                file.write(old.content)
    finally:
        os.close(folder)
    return f"{os.path.dirname(path)}/{aside}"
