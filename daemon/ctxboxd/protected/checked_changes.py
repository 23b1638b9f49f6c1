"""Changes protected files in a job's place, once the daemon has judged each change to be harmless.

A job never holds a protected file open for writing. It writes to a draft in memory, and a copy of that is installed.
`protected_writes.py` decides which of the job's syscalls come here.
"""

import errno
import os
import stat
from typing import NamedTuple

from ctxboxd.protected.path_rules import PathRules
from ctxboxd.supervisor.handler import JobContext
from ctxboxd.supervisor.syscall import Move, Syscall
from ctxboxd.support import kernel
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.kernel import os_error
from ctxboxd.support.safe_path import UNREACHABLE, FileState, SafePath, state_of

_MAX_BYTES = 4 << 20
_MAX_DRAFTS, _MAX_HELD_BACK = 200, 50


class Version(NamedTuple):
    """What is at a path. Where there is nothing, None stands in its place."""

    mode: int
    # A file's content, or a symlink's target.
    content: bytes


class JudgeChange(NamedTuple):
    """Asks the daemon whether a job may make one change. The answer is the objection, or "" for none."""

    path: str
    # The version from before this job's changes, which it may always return to.
    original: Version | None
    present: Version | None
    wanted: Version | None


class HeldBack(NamedTuple):
    """A change that was refused."""

    path: str
    reason: str
    # What the job wanted the file to hold.
    content: bytes | None


def version_of(path: str) -> Version | None:
    if (state := state_of(path)) is None:
        return None
    if not stat.S_ISREG(state.mode):
        return Version(state.mode, os.fsencode(state.detail))
    with SafePath(path) as entry, entry.open() as file:
        return Version(state.mode, file.read(_MAX_BYTES + 1))


class Draft:
    """A file in memory that a job writes, and takes for a protected file."""

    def __init__(self, path: str, reader: int, fallback: Version | None, installed: bytes | None) -> None:
        self.path, self.reader = path, reader
        # If the draft is refused, `fallback` is put back, provided that the file still holds what was `installed`.
        self.fallback, self.installed = fallback, installed

    def version(self) -> Version:
        return Version(os.fstat(self.reader).st_mode, os.pread(self.reader, _MAX_BYTES + 1, 0))

    def is_closed(self) -> bool:
        with logging_failure("checking whether a draft is closed"):
            return not kernel.has_writers(self.reader)
        return False


class CheckedChanges:
    """One run's changes to protected files. Each method does what the job's call would, or raises the call's error."""

    def __init__(self, rules: PathRules, job: JobContext, drafts: dict[int, Draft]) -> None:
        """`drafts` are those that a session's earlier call left open, by inode."""
        self._rules, self._job, self.drafts = rules, job, drafts
        # For each path, its version before this run's changes, and the last that was seen or installed there.
        self._versions: dict[str, tuple[Version | None, Version | None]] = {}
        # git replaces a file by removing it and writing it anew, so a removal may be half of a harmless change.
        # One that has an objection is only pretended. These are the removed versions, each with its objection.
        self._removed: dict[str, tuple[Version | None, str]] = {}
        self._held_back: dict[str, HeldBack] = {}
        # The job isn't told when a draft is refused, so it may go on to rename that file to its real name.
        self._refused_drafts: dict[str, Version] = {}

    def refuse(self, path: str, reason: str, wanted: Version | None = None) -> OSError:
        """Notes a change as held back, and returns the error for the job."""
        if len(self._held_back) < _MAX_HELD_BACK:
            content = wanted.content[:_MAX_BYTES] if wanted and stat.S_ISREG(wanted.mode) else None
            self._held_back[path] = HeldBack(path, reason, content)
        return os_error(errno.EPERM)

    def finish(self) -> list[HeldBack]:
        self.settle_drafts(is_final=True)
        for path, (_, objection) in self._removed.items():
            if objection:
                self.refuse(path, objection)
        return [*self._held_back.values()]

    # Drafts

    def open_draft(self, call: Syscall, path: str, flags: int, mode: int) -> int:
        """Gives the job a draft of the file, and returns its descriptor there."""
        present = version_of(path)
        removed, objection = self._removed.get(path, (None, ""))
        # After a removal that was only pretended, the job must find the file absent.
        seen = None if objection else present
        _check_open(seen, flags)
        if len(self.drafts) + len(self._refused_drafts) >= _MAX_DRAFTS:
            raise os_error(errno.EMFILE)
        mode = seen.mode if seen else stat.S_IFREG | call.with_umask(mode)
        if present is None:
            self._change(path, Version(mode | stat.S_IRUSR, b""))
        self._removed.pop(path, None)
        self._refused_drafts.pop(path, None)
        memory = kernel.memory_file(seen.content if seen and not flags & os.O_TRUNC else b"")
        try:
            reader = os.open(f"/proc/self/fd/{memory}", os.O_RDONLY)
            draft = Draft(path, reader, present or removed, installed=None if present else b"")
            self.drafts[os.fstat(reader).st_ino] = draft
            writer = os.open(f"/proc/self/fd/{memory}", flags & (os.O_ACCMODE | os.O_APPEND))
        finally:
            os.close(memory)
        try:
            os.fchmod(writer, stat.S_IMODE(mode))
            return call.add_descriptor(writer, flags, is_tracked=True)
        except OSError:
            self._discard(draft)
            raise
        finally:
            os.close(writer)

    def install_draft(self, call: Syscall, descriptor: int) -> str | None:
        """Installs a draft that the job closes or stats. Returns the file's path if it now has the draft's content."""
        with logging_failure("installing a draft", errnos=UNREACHABLE):
            status = os.stat(f"/proc/{call.pid}/fd/{descriptor}")
            draft = self.drafts.get(status.st_ino)
            if draft and os.path.samestat(status, os.fstat(draft.reader)):
                wanted = draft.version()
                # A shell closes its first descriptor before it has written anything through the duplicate.
                if wanted.content and not self._objection(draft.path, wanted):
                    self._install(draft.path, wanted)
                    draft.installed = wanted.content
                return draft.path if version_of(draft.path) == wanted else None
        return None

    def settle_drafts(self, path: str | None = None, is_final: bool = False) -> None:
        """Installs or refuses the drafts that the job has closed, and any at `path`, which it is about to use."""
        for draft in list(self.drafts.values()):
            is_done = is_final or draft.is_closed()
            if not is_done and draft.path != path:
                continue
            wanted = draft.version()
            try:
                if objection := self._objection(draft.path, wanted):
                    is_done = True
                    self.refuse(draft.path, objection, wanted)
                    self._refused_drafts[draft.path] = wanted
                    if (present := version_of(draft.path)) and present.content == draft.installed:
                        self._install(draft.path, draft.fallback)
                else:
                    self._install(draft.path, wanted)
                    draft.installed = wanted.content
            except OSError as error:
                self.refuse(draft.path, f"it could not be written ({error.strerror})", wanted)
            if is_done:
                self._discard(draft)

    def take_open_drafts(self) -> dict[int, Draft]:
        """Settles all drafts as they stand, and returns those that a session's next call may write more to."""
        for path in {draft.path for draft in self.drafts.values()}:
            self.settle_drafts(path)
        still_open, self.drafts = self.drafts, {}
        return still_open

    # Other changes

    def truncate(self, path: str, size: int) -> None:
        mode, content = _regular_file(path)
        self._change(path, Version(mode, content[:size].ljust(min(size, _MAX_BYTES + 1), b"\0")))

    def chmod(self, path: str, mode: int) -> None:
        if (state := state_of(path)) and stat.S_ISDIR(state.mode):
            if ~mode & (stat.S_IRUSR | stat.S_IXUSR):
                raise self.refuse(path, "it would make the settings unreadable")
            self._announce_write(path)
            with SafePath(path) as entry:
                entry.chmod(mode)
            return
        self._change(path, Version(stat.S_IFREG | mode & 0o777, _regular_file(path).content))
        for draft in self._drafts_at(path):
            os.fchmod(draft.reader, mode & 0o777)

    def make_folder(self, path: str, mode: int) -> None:
        if state_of(path):
            raise os_error(errno.EEXIST)
        self._announce_write(path)
        with SafePath(path) as entry:
            os.mkdir(entry.name, mode, dir_fd=entry.folder)
        for handler in self._job.handlers:
            handler.made_folder(path)

    def remove_folder(self, path: str) -> None:
        if self._rules.must_stay(path):
            raise os_error(errno.EBUSY)
        self._announce_replacement(path, None)
        with SafePath(path) as entry:
            entry.remove(is_folder=True)

    def remove_file(self, path: str) -> None:
        if (present := version_of(path)) is None or stat.S_ISDIR(present.mode):
            raise os_error(errno.EISDIR if present else errno.ENOENT)
        if self._rules.must_stay(path):
            raise self.refuse(path, "the repository needs it")
        for draft in self._drafts_at(path):
            self._discard(draft)
        self._refused_drafts.pop(path, None)
        objection = self._objection(path, None)
        self._removed[path] = present, objection
        if not objection:
            self._install(path, None)

    def rename_refused_draft(self, old: str, new: str) -> bool:
        """If a draft at `old` was refused, judges it anew under its new name, and returns True."""
        if (wanted := self._refused_drafts.get(old)) is None:
            return False
        if not self._rules.is_protected(new):
            raise os_error(errno.EPERM)
        self._change(new, wanted)
        self._removed.pop(new, None)
        del self._refused_drafts[old]
        self._held_back.pop(old, None)
        if state_of(old):
            self.remove_file(old)
        return True

    def move(self, move: Move, mount_points: set[str]) -> None:
        """Renames a file or a tree. The other handlers must have been told of it."""
        old, new, is_folder = move.source, move.target, stat.S_ISDIR(move.tree[0][1].mode)
        if self._rules.must_stay(old) or (is_folder and self._rules.must_stay(new)):
            raise os_error(errno.EBUSY)
        arriving = self._judged_arrivals(move)
        with SafePath(old) as source, SafePath(new) as target:
            if is_folder or not arriving:
                source.move_to(target)
                # Mounts go along with a folder that is moved.
                mount_points |= {new + path[len(old) :] for path in mount_points if f"{path}/".startswith(f"{old}/")}
            # The job may still have these files open, so only a copy of what was judged may arrive.
            for path, version in arriving.items():
                self._install(path, version, as_new_file=path not in mount_points)
            if arriving and not is_folder:
                source.remove()
        self._removed.pop(new, None)
        for draft in self._drafts_at(old):
            draft.path, draft.fallback = new, self._original(new)

    def _judged_arrivals(self, move: Move) -> dict[str, Version | None]:
        """Returns what the move brings to each protected path, or raises the error that refuses it."""
        arriving = {}
        for suffix, state in move.tree:
            if stat.S_ISDIR(state.mode):
                continue
            source, target = move.source + suffix, move.target + suffix
            was_protected = self._rules.is_protected(source)
            if was_protected and (objection := self._objection(source, None)):
                raise self.refuse(source, objection)
            # A repository that moves as a whole takes its hooks along, and they can do no more than before.
            is_carried_along = was_protected and "/.git/" in suffix
            if self._rules.is_protected(target) and not is_carried_along:
                arriving[target] = version_of(source)
                if objection := self._objection(target, arriving[target]):
                    raise self.refuse(target, objection, arriving[target])
        return arriving

    def _objection(self, path: str, wanted: Version | None) -> str:
        present = version_of(path)
        original, last_seen = self._versions.get(path, (present, present))
        if last_seen != present:
            original = present  # Someone else has changed the file, so their version is the one to measure against.
        self._versions[path] = original, present
        if wanted and len(wanted.content) > _MAX_BYTES:
            return "it is too large to check"
        if wanted == present:
            return ""
        objection: str | None = self._job.ask(JudgeChange(path, original, present, wanted))
        return "the job was ended before it could be checked" if objection is None else objection

    def _change(self, path: str, wanted: Version) -> None:
        if objection := self._objection(path, wanted):
            raise self.refuse(path, objection, wanted)
        self._install(path, wanted)

    def _install(self, path: str, version: Version | None, as_new_file: bool = False) -> None:
        """Writes a version to disk. It writes in place if it can, since a mount that locks the file would come off."""
        if version == version_of(path) and not as_new_file:
            return
        self._announce_write(path)
        with SafePath(path) as entry, SafePath(f"{path}.ctxbox.tmp") as temporary:
            if version is None or not stat.S_ISREG(version.mode):
                self._announce_replacement(path, None)
                entry.remove()
                if version and stat.S_ISLNK(version.mode):
                    self._announce_write(path)
                    os.symlink(version.content, entry.name, dir_fd=entry.folder)
            elif as_new_file:
                _write(temporary, version, os.O_EXCL)
                self._announce_replacement(path, temporary.state())
                temporary.move_to(entry)
            else:
                if (state := entry.state()) and not state.mode & stat.S_IWUSR:
                    entry.chmod(state.mode | stat.S_IWUSR)
                _write(entry, version)
        self._versions[path] = self._original(path), version

    def _original(self, path: str) -> Version | None:
        return self._versions.get(path, (None, None))[0]

    def _drafts_at(self, path: str) -> list[Draft]:
        return [draft for draft in self.drafts.values() if draft.path == path]

    def _discard(self, draft: Draft) -> None:
        del self.drafts[os.fstat(draft.reader).st_ino]
        os.close(draft.reader)

    def _announce_write(self, path: str) -> None:
        for handler in self._job.handlers:
            handler.will_write(path)

    def _announce_replacement(self, path: str, replacement: FileState | None) -> None:
        for handler in self._job.handlers:
            handler.will_replace(path, replacement)


def _check_open(present: Version | None, flags: int) -> None:
    """Raises the error that the kernel would give for opening this for writing."""
    if present is None:
        if not flags & os.O_CREAT:
            raise os_error(errno.ENOENT)
    elif flags & os.O_CREAT and flags & os.O_EXCL:
        raise os_error(errno.EEXIST)
    elif not stat.S_ISREG(present.mode):
        raise os_error(errno.EISDIR if stat.S_ISDIR(present.mode) else errno.ELOOP)
    elif flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC) and not present.mode & stat.S_IWUSR:
        raise os_error(errno.EACCES)


def _regular_file(path: str) -> Version:
    if (present := version_of(path)) is None or not stat.S_ISREG(present.mode):
        raise os_error(errno.EINVAL if present else errno.ENOENT)
    return present


def _write(entry: SafePath, version: Version, flags: int = 0) -> None:
    with entry.open(os.O_WRONLY | os.O_CREAT | flags) as file:
        file.write(version.content)
        file.truncate()
        os.fchmod(file.fileno(), version.mode & 0o777)
