"""Makes a job's changes to protected files for it, once the daemon has found them harmless.

A job never holds a protected file open for writing. It writes a draft in memory, and a copy of that is put in place.
"""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from ctxboxd.history.change_log import ChangeLog
from ctxboxd.protected.path_rules import Zones
from ctxboxd.supervisor.messages import Held
from ctxboxd.supervisor.syscall import Syscall
from ctxboxd.support import kernel
from ctxboxd.support.safe_path import FileState, SafePath, state_of

# A file's mode and its content or, for a link, its target. None stands for no file.
Version = tuple[int, bytes] | None
# Given a path, its version before this job, its present one and a new one, it gives the objection or "".
Judge = Callable[[str, Version, Version, Version], str]

LARGEST = 4 << 20
_MOST_DRAFTS, _MOST_HELD = 200, 50


class Draft:
    """What a job is writing in place of a protected file."""

    def __init__(self, path: str, reader: int, fallback: Version, placed: bytes | None) -> None:
        self.path, self.reader = path, reader
        # If the draft is refused, `fallback` is put back, provided that the file still holds what it `placed` there.
        self.fallback, self.placed = fallback, placed

    def version(self) -> tuple[int, bytes]:
        return os.fstat(self.reader).st_mode, os.pread(self.reader, LARGEST + 1, 0)

    def is_closed(self) -> bool:
        with suppress(OSError):
            return not kernel.has_writers(self.reader)
        return False


def version_of(path: str) -> Version:
    if (state := state_of(path)) is None:
        return None
    if not stat.S_ISREG(state.mode):
        return state.mode, os.fsencode(state.detail)
    with SafePath(path) as place, place.open() as file:
        return state.mode, file.read(LARGEST + 1)


def _fail(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Gatekeeper:
    """Its methods do what the job's call would have done, or raise the error to answer it with."""

    def __init__(self, zones: Zones, ledger: ChangeLog, judge: Judge) -> None:
        self._zones, self._ledger, self._judge = zones, ledger, judge
        self.drafts: dict[int, Draft] = {}
        # For each path, its version before this job's changes, and the last that was put there.
        self._history: dict[str, tuple[Version, Version]] = {}
        # git replaces a file by removing it and writing it anew, so a removal may be half of a harmless change.
        # These are the versions that were removed, with the objection if the removal was only pretended.
        self._removed: dict[str, tuple[Version, str]] = {}
        # Each path whose change was refused, with the reason and the content that the job wanted there.
        self._held: dict[str, tuple[str, bytes | None]] = {}
        # The job isn't told when a draft is refused, so it may go on to give that file its real name.
        self._refused_drafts: dict[str, tuple[int, bytes]] = {}

    def refuse(self, path: str, reason: str, wanted: Version = None) -> OSError:
        if len(self._held) < _MOST_HELD:
            self._held[path] = reason, wanted[1][:LARGEST] if wanted and stat.S_ISREG(wanted[0]) else None
        return _fail(errno.EPERM)

    def open(self, call: Syscall, path: str, flags: int, mode: int) -> int:
        present = version_of(path)
        removed, objection = self._removed.get(path, (None, ""))
        # After a removal that was only pretended, the job must find the file absent.
        seen = None if objection else present
        if seen and flags & os.O_CREAT and flags & os.O_EXCL:
            raise _fail(errno.EEXIST)
        if not seen and not flags & os.O_CREAT:
            raise _fail(errno.ENOENT)
        if seen and not stat.S_ISREG(seen[0]):
            raise _fail(errno.EISDIR if stat.S_ISDIR(seen[0]) else errno.ELOOP)
        if seen and flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC) and not seen[0] & stat.S_IWUSR:
            raise _fail(errno.EACCES)
        if len(self.drafts) + len(self._refused_drafts) >= _MOST_DRAFTS:
            raise _fail(errno.EMFILE)
        mode = seen[0] if seen else stat.S_IFREG | (mode & 0o777 & ~int(call.status("Umask"), 8))
        if present is None:
            self._change(path, (mode | stat.S_IRUSR, b""))
        self._removed.pop(path, None)
        self._refused_drafts.pop(path, None)
        memory = kernel.memory_file(seen[1] if seen and not flags & os.O_TRUNC else b"")
        try:
            reader = os.open(f"/proc/self/fd/{memory}", os.O_RDONLY)
            self.drafts[os.fstat(reader).st_ino] = Draft(
                path, reader, present or removed, None if present else b""
            )
            writer = os.open(f"/proc/self/fd/{memory}", flags & (os.O_ACCMODE | os.O_APPEND))
        finally:
            os.close(memory)
        try:
            os.fchmod(writer, stat.S_IMODE(mode))
            return call.hand_over(writer, flags)
        except OSError:
            os.close(self.drafts.pop(os.fstat(reader).st_ino).reader)
            raise
        finally:
            os.close(writer)

    def put_in_place(self, call: Syscall, descriptor: int) -> str | None:
        """For a draft that the job closes or looks at. Gives the file's path, if that now has the draft's content."""
        with suppress(OSError):
            status = os.stat(f"/proc/{call.pid}/fd/{descriptor}")
            draft = self.drafts.get(status.st_ino)
            if draft and os.path.samestat(status, os.fstat(draft.reader)):
                # A shell closes its first descriptor before it has written anything through the copy.
                if (wanted := draft.version())[1] and not self._objection(draft.path, wanted):
                    self._install(draft.path, wanted)
                    draft.placed = wanted[1]
                return draft.path if version_of(draft.path) == wanted else None
        return None

    def settle_drafts(self, path: str | None = None, are_final: bool = False) -> None:
        """Decides on the drafts that the job has closed, and on any at `path`, which it is about to use."""
        for inode, draft in list(self.drafts.items()):
            is_done = are_final or draft.is_closed()
            if not is_done and draft.path != path:
                continue
            wanted = draft.version()
            try:
                if objection := self._objection(draft.path, wanted):
                    is_done = True
                    self.refuse(draft.path, objection, wanted)
                    self._refused_drafts[draft.path] = wanted
                    if (present := version_of(draft.path)) and present[1] == draft.placed:
                        self._install(draft.path, draft.fallback)
                else:
                    self._install(draft.path, wanted)
                    draft.placed = wanted[1]
            except OSError as error:
                self.refuse(draft.path, f"it could not be written ({error.strerror})", wanted)
            if is_done:
                os.close(self.drafts.pop(inode).reader)

    def truncate(self, path: str, size: int) -> None:
        mode, content = self._regular(path)
        self._change(path, (mode, content[:size].ljust(min(size, LARGEST + 1), b"\0")))

    def chmod(self, path: str, mode: int) -> None:
        if (state := state_of(path)) and stat.S_ISDIR(state.mode):
            if ~mode & (stat.S_IRUSR | stat.S_IXUSR):
                raise self.refuse(path, "it would make the settings unreadable")
            self._ledger.writing(path)
            with SafePath(path) as place:
                place.chmod(mode)
            return
        self._change(path, (stat.S_IFREG | mode & 0o777, self._regular(path)[1]))
        for draft in self._drafts_at(path):
            os.fchmod(draft.reader, mode & 0o777)

    def make_folder(self, call: Syscall, path: str, mode: int) -> None:
        self._ledger.creating(path)
        with SafePath(path) as place:
            os.mkdir(place.name, mode & 0o777 & ~int(call.status("Umask"), 8), dir_fd=place.folder)

    def remove_folder(self, path: str) -> None:
        if self._zones.is_fixed(path):
            raise _fail(errno.EBUSY)
        self._ledger.replacing(path, None)
        with SafePath(path) as place:
            place.remove(is_folder=True)

    def remove(self, path: str) -> None:
        if (present := version_of(path)) is None or stat.S_ISDIR(present[0]):
            raise _fail(errno.EISDIR if present else errno.ENOENT)
        if self._zones.is_fixed(path):
            raise self.refuse(path, "the repository needs it")
        for draft in self._drafts_at(path):
            os.close(self.drafts.pop(os.fstat(draft.reader).st_ino).reader)
        self._refused_drafts.pop(path, None)
        self._removed[path] = present, (objection := self._objection(path, None))
        if not objection:
            self._install(path, None)

    def rename_refused_draft(self, old: str, new: str) -> bool:
        """If `old` lacks what the job wrote there, that is judged anew under its new name, and it gives True."""
        if (wanted := self._refused_drafts.get(old)) is None:
            return False
        if not self._zones.is_protected(new):
            raise _fail(errno.EPERM)
        self._change(new, wanted)
        self._removed.pop(new, None)
        del self._refused_drafts[old]
        self._held.pop(old, None)
        if state_of(old):
            self.remove(old)
        return True

    def rename(self, old: str, new: str, tree: list[tuple[str, FileState]]) -> None:
        """`tree` is all that is at `old`. The ledger has been told already."""
        zones, is_folder = self._zones, stat.S_ISDIR(tree[0][1].mode)
        if zones.is_fixed(old) or (is_folder and zones.is_fixed(new)):
            raise _fail(errno.EBUSY)
        arriving = {}
        for ending, state in tree:
            source, target = old + ending, new + ending
            if stat.S_ISDIR(state.mode) or not (zones.is_protected(source) or zones.is_protected(target)):
                continue
            if zones.is_protected(source) and (objection := self._objection(source, None)):
                raise self.refuse(source, objection)
            # A repository that moves as a whole takes its hooks along, and they are no more than they were.
            is_carried = "/.git/" in ending and zones.is_protected(source)
            if zones.is_protected(target) and not is_carried:
                arriving[target] = version_of(source)
                if objection := self._objection(target, arriving[target]):
                    raise self.refuse(target, objection, arriving[target])
        with SafePath(old) as origin, SafePath(new) as destination:
            if is_folder or not arriving:
                origin.move_to(destination)
                zones.note_move(old, new)
            # The job may still have these files open, so only a copy of what was judged may arrive.
            for target, version in arriving.items():
                self._install(target, version, as_new_file=target not in zones.mounted)
            if arriving and not is_folder:
                origin.remove()
        self._removed.pop(new, None)
        for draft in self._drafts_at(old):
            draft.path, draft.fallback = new, self._history.get(new, (None,))[0]

    def take_open_drafts(self) -> dict[int, Draft]:
        """Puts them in place as they stand, and gives those that a session's next call may write more to."""
        for path in {draft.path for draft in self.drafts.values()}:
            self.settle_drafts(path)
        still_open, self.drafts = self.drafts, {}
        return still_open

    def finish(self) -> list[Held]:
        self.settle_drafts(are_final=True)
        for path, (_, objection) in self._removed.items():
            if objection:
                self.refuse(path, objection)
        return [(path, *rest) for path, rest in self._held.items()]

    def _drafts_at(self, path: str) -> list[Draft]:
        return [draft for draft in self.drafts.values() if draft.path == path]

    def _regular(self, path: str) -> tuple[int, bytes]:
        if (present := version_of(path)) is None or not stat.S_ISREG(present[0]):
            raise _fail(errno.EINVAL if present else errno.ENOENT)
        return present

    def _objection(self, path: str, wanted: Version) -> str:
        present = version_of(path)
        original, installed = self._history.get(path, (present, present))
        # If someone else has changed the file meanwhile, their version is the one to measure against.
        self._history[path] = (original if installed == present else present), present
        if wanted and len(wanted[1]) > LARGEST:
            return "it is too large to check"
        return "" if wanted == present else self._judge(path, self._history[path][0], present, wanted)

    def _change(self, path: str, wanted: Version) -> None:
        if objection := self._objection(path, wanted):
            raise self.refuse(path, objection, wanted)
        self._install(path, wanted)

    def _install(self, path: str, version: Version, as_new_file: bool = False) -> None:
        """A file is written in place where possible, since a mount that locks it would come off a new one."""
        if version == version_of(path) and not as_new_file:
            return
        self._ledger.writing(path, may_create=True)
        with SafePath(path) as place, SafePath(f"{path}.ctxbox.tmp") as beside:
            if version is None or not stat.S_ISREG(version[0]):
                self._ledger.replacing(path, None)
                place.remove()
                if version and stat.S_ISLNK(version[0]):
                    self._ledger.creating(path)
                    os.symlink(version[1], place.name, dir_fd=place.folder)
            else:
                if not as_new_file and (state := place.state()) and not state.mode & stat.S_IWUSR:
                    place.chmod(state.mode | stat.S_IWUSR)
                flags = os.O_WRONLY | os.O_CREAT | (os.O_EXCL if as_new_file else 0)
                with (beside if as_new_file else place).open(flags) as file:
                    file.write(version[1])
                    file.truncate()
                    os.fchmod(file.fileno(), version[0] & 0o777)
                if as_new_file:
                    self._ledger.replacing(path, beside.state())
                    beside.move_to(place)
        self._history[path] = self._history.get(path, (None,))[0], version
