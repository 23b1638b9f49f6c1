"""The syscall handler that takes over each of a job's writes to a protected path, so that it can be judged first."""

import errno
import math
import stat
from typing import NamedTuple

from ctxboxd.protected.checked_changes import CheckedChanges, Draft, HeldBack
from ctxboxd.protected.path_rules import PathRules, WorkspacePaths
from ctxboxd.supervisor.handler import Access, Handler, JobContext, Result, Stops
from ctxboxd.supervisor.syscall import RENAME_NOREPLACE, Rename, Syscall
from ctxboxd.support import kernel
from ctxboxd.support.safe_path import SafePath, state_of

_DRAFT_CHECK_SECONDS = 0.01
_SYMLINK_OBJECTION = "a link there could lead to anything"


class HeldBackChanges(NamedTuple):
    changes: tuple[HeldBack, ...] = ()


class ProtectedWritesSettings(NamedTuple):
    paths: WorkspacePaths

    @property
    def stops(self) -> Stops:
        return Stops.WRITES

    def start(self, job: JobContext) -> Handler:
        return ProtectedWrites(self.paths, job)


class ProtectedWrites(Handler):
    is_for_one_run = True

    def __init__(self, paths: WorkspacePaths, job: JobContext) -> None:
        self._rules, self._job = PathRules(paths), job
        self._mount_points = set(paths.mounted)
        self._changes = CheckedChanges(self._rules, job, {})
        # The drafts that a paused session holds open.
        self._paused_drafts: dict[int, Draft] = {}

    def begin(self, changes_folder: str, max_backup_bytes: int) -> None:
        self._changes, self._paused_drafts = CheckedChanges(self._rules, self._job, self._paused_drafts), {}

    def finish(self, paused: list[int] | None) -> HeldBackChanges:
        if paused is not None:
            self._paused_drafts = self._changes.take_open_drafts()
        held_back = self._changes.finish()
        self._changes = CheckedChanges(self._rules, self._job, {})
        return HeldBackChanges(tuple(held_back))

    def between_syscalls(self, now: float) -> float:
        self.before_syscall()
        return now + _DRAFT_CHECK_SECONDS if self._changes.drafts else math.inf

    def before_syscall(self) -> None:
        """Installs closed drafts, so that the job's next program finds them in place."""
        if self._changes.drafts:
            self._changes.settle_drafts()

    def check_write(self, call: Syscall, path: str, access: Access) -> None:
        if self._changes.drafts:
            self._changes.settle_drafts(path)

    def open_to_write(self, call: Syscall, path: str, flags: int, mode: int, exists: bool | None) -> Result:
        return self._changes.open_draft(call, path, flags, mode) if self._takes_over(call, path) else None

    def close(self, call: Syscall, descriptor: int) -> None:
        self._changes.install_draft(call, descriptor)

    def fstat(self, call: Syscall, descriptor: int, out: int) -> Result:
        """git remembers the status of a file that it has just written, so a draft must give the real file's."""
        if not (path := self._changes.install_draft(call, descriptor)):
            return None
        with SafePath(path) as entry, entry.open() as file:
            call.write(out, kernel.raw_fstat(file.fileno()))
        return 0

    def truncate(self, call: Syscall, path: str, size: int) -> Result:
        if not self._takes_over(call, path):
            return None
        self._changes.truncate(path, size)
        return 0

    def chmod(self, call: Syscall, path: str, mode: int) -> Result:
        if not self._takes_over(call, path):
            return None
        self._changes.chmod(path, mode)
        return 0

    def set_attribute(self, call: Syscall, path: str) -> Result:
        # An access control list can make a hook executable. Programs that are told this fall back to chmod.
        return -errno.EOPNOTSUPP if self._rules.is_protected(path) else None

    def remove(self, call: Syscall, path: str, is_folder: bool) -> Result:
        # The job can't remove a folder that is a mount point in its sandbox, but the supervisor can.
        is_mounted_folder = is_folder and path in self._mount_points and self._rules.is_in_scope(path)
        if not self._takes_over(call, path) and not is_mounted_folder:
            return None
        (self._changes.remove_folder if is_folder else self._changes.remove_file)(path)
        return 0

    def mkdir(self, call: Syscall, path: str, mode: int, exists: bool | None) -> Result:
        if not self._takes_over(call, path):
            return None
        self._changes.make_folder(path, call.with_umask(mode))
        return 0

    def mknod(self, call: Syscall, path: str) -> None:
        if self._takes_over(call, path):
            raise self._changes.refuse(path, "it is not a regular file")

    def symlink(self, call: Syscall, target: str, path: str) -> Result:
        if not self._rules.is_in_scope(path) or self._rules.may_be_symlink(path, target):
            return None
        if state_of(path):
            return -errno.EEXIST
        raise self._changes.refuse(path, _SYMLINK_OBJECTION)

    def link(self, call: Syscall, old: str, new: str) -> Result:
        """A second name would let the job write a protected file unseen. On EXDEV, tools copy instead."""
        rules = self._rules
        if rules.is_protected(old) or rules.is_protected(new):
            return -errno.EXDEV
        if rules.is_in_scope(new) and not rules.may_be_symlink(new, "/"):
            # What is given the second name may itself be a symlink.
            source = state_of(old) if rules.is_in_scope(old) else None
            if not (source and stat.S_ISREG(source.mode)):
                return -errno.EXDEV
        return None

    def rename(self, call: Syscall, rename: Rename) -> Result:
        rules, old, new = self._rules, rename.old, rename.new
        if not (rules.is_in_scope(old) or rules.is_in_scope(new)):
            return None
        is_ours = self._takes_over(call, old) or self._takes_over(call, new) or old in self._mount_points
        if not is_ours and _is_plain_save(rename):
            return None
        can_arrive = not rename.flags or (rename.flags == RENAME_NOREPLACE and not state_of(new))
        if old != new and can_arrive and self._changes.rename_refused_draft(old, new):
            return 0
        if (result := rename.result_without_moving) is not None:
            # Outside the workspace, the job's mounts may show other files than the supervisor sees.
            is_certain = rename.moves[0].tree and rules.is_in_scope(new)
            return result if is_ours or is_certain else None
        is_ours = self._check_tree(rename) or is_ours
        is_inside = rules.is_in_scope(old) and rules.is_in_scope(new)
        if not is_inside or rename.flags & ~RENAME_NOREPLACE:
            if not is_ours:
                return None
            return -errno.EINVAL if is_inside else -errno.EXDEV
        # A folder that holds a locked file is a mount, and the kernel won't rename from one mount to another.
        if not is_ours and self._mount_of(old) == self._mount_of(new):
            return None
        for handler in self._job.handlers:
            handler.will_rename(rename, may_copy=is_ours)
        self._changes.move(rename.moves[0], self._mount_points)
        return 0

    def _check_tree(self, rename: Rename) -> bool:
        """Refuses a rename that brings a symlink where none may be. Returns whether it touches a protected path."""
        rules, is_any_protected = self._rules, False
        for source, target, tree in rename.moves:
            for suffix, state in tree:
                if stat.S_ISLNK(state.mode) and not rules.may_be_symlink(target + suffix, state.detail):
                    raise self._changes.refuse(target + suffix, _SYMLINK_OBJECTION)
                if rules.is_protected(source + suffix) or rules.is_protected(target + suffix):
                    is_any_protected = True
        return is_any_protected

    def _mount_of(self, path: str) -> str:
        return max((mount for mount in self._mount_points if path.startswith(f"{mount}/")), key=len, default="")

    def _takes_over(self, call: Syscall, path: str) -> bool:
        if not self._rules.is_protected(path):
            return False
        call.check_still_waiting()
        return True


def _is_plain_save(rename: Rename) -> bool:
    """Whether a regular file moves within its folder. Most renames are such saves through a temporary file."""
    if rename.flags or rename.old.rpartition("/")[0] != rename.new.rpartition("/")[0]:
        return False
    tree = rename.moves[0].tree
    return bool(tree) and stat.S_ISREG(tree[0][1].mode)
