"""Puts paths back as they were. It never follows a link, and never removes a folder that holds anything."""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from ctxboxd.history.backups import copy_content
from ctxboxd.history.change_log import Change
from ctxboxd.history.checksums import is_checksummed
from ctxboxd.history.report import has_same_content
from ctxboxd.history.store import RunChanges
from ctxboxd.support.safe_path import FileState, SafePath

HOLDS_MORE = "the folder holds other files"
_BEHIND_A_LINK = "a link or a file is where its folder was"
_TEMPORARY = ".ctxbox-undo"


def is_folder(state: FileState | None) -> bool:
    return state is not None and stat.S_ISDIR(state.mode)


class Step(NamedTuple):
    """One path to put back."""

    change: Change
    now: FileState | None
    # Where the file is now, if it was only moved and no copy was kept.
    moved_to: str | None = None
    # The run wrote a file that has other names too, so only a write in place restores them all.
    is_shared: bool = False

    @property
    def needs_copy(self) -> bool:
        before = self.change.before
        is_file = before and stat.S_ISREG(before.mode)
        return bool(is_file and not self.moved_to and not has_same_content(before, self.now))


class Restorer:
    """Takes steps in an order that works for any mix of files and folders, and collects those that fail."""

    def __init__(self, run: RunChanges) -> None:
        self._run = run
        self._prepared: dict[str, str] = {}
        self.failures: dict[str, str] = {}

    def prepare(self, steps: list[Step], folder: str) -> None:
        """Writes all of the content into `folder` first, so that a full disk can't stop the steps half way."""
        try:
            for step in steps:
                if step.needs_copy:
                    self._prepared[step.change.path] = copy = f"{folder}/{_TEMPORARY}-{step.change.number}"
                    self._write(step.change, copy)
        except OSError:
            self._discard_prepared()
            raise

    def take(self, steps: list[Step]) -> None:
        steps = sorted(steps, key=lambda step: step.change.path)
        moving = {step.moved_to for step in steps}
        in_the_way = [
            step
            for step in reversed(steps)
            if step.now and (not step.change.before or is_folder(step.now) != is_folder(step.change.before))
        ]
        self._each(self._remove, (step for step in in_the_way if step.change.path not in moving))
        self._each(self._make, (step for step in steps if is_folder(step.change.before)))
        self._each(self._make, (step for step in steps if step.moved_to))
        # A folder that held a moved file is empty only now.
        self._each(self._remove, (step for step in in_the_way if step.change.path in self.failures))
        files = (step for step in steps if step.change.before and not is_folder(step.change.before))
        self._each(
            self._make,
            (step for step in files if not step.moved_to and step.change.path not in self.failures),
        )
        self._discard_prepared()

    def _each(self, action: Callable[[Step], None], steps: Iterable[Step]) -> None:
        for step in steps:
            try:
                action(step)
                self.failures.pop(step.change.path, None)
            except OSError as error:
                reasons = {
                    errno.ENOTEMPTY: HOLDS_MORE,
                    errno.ELOOP: _BEHIND_A_LINK,
                    errno.ENOTDIR: _BEHIND_A_LINK,
                }
                self.failures[step.change.path] = reasons.get(error.errno or 0, error.strerror or str(error))

    @staticmethod
    def _remove(step: Step) -> None:
        with suppress(FileNotFoundError), SafePath(step.change.path) as place:
            place.remove(is_folder(step.now))

    def _make(self, step: Step) -> None:
        path, before = step.change.path, step.change.before
        assert before
        beside = f"{os.path.dirname(path)}/{_TEMPORARY}"
        with SafePath(path, create_folders=True) as place:
            if is_folder(before):
                if not is_folder(place.state()):
                    os.mkdir(
                        place.name, 0o700, dir_fd=place.folder
                    )  # It gets its mode once it has been filled.
                return
            if step.needs_copy and step.is_shared and path not in self._prepared:
                self._write_in_place(step.change, place)
                return
            if step.needs_copy and path not in self._prepared:
                self._write(step.change, beside)
            elif stat.S_ISLNK(before.mode):
                with suppress(FileNotFoundError):
                    os.unlink(_TEMPORARY, dir_fd=place.folder)
                os.symlink(before.detail, _TEMPORARY, dir_fd=place.folder)
            if step.needs_copy or step.moved_to or stat.S_ISLNK(before.mode):
                with SafePath(step.moved_to or self._prepared.get(path, beside)) as source:
                    source.move_to(place)
            if not step.needs_copy and stat.S_ISREG(before.mode):
                place.chmod(before.mode)

    def _write(self, change: Change, path: str) -> None:
        with SafePath(path, create_folders=True) as place, self._kept(change) as source:
            with suppress(FileNotFoundError):
                place.remove()
            try:
                with place.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as target:
                    _fill(target, source, change, self._run.root)
            except OSError:
                place.remove()
                raise

    def _write_in_place(self, change: Change, place: SafePath) -> None:
        with self._kept(change) as source, place.open(os.O_WRONLY) as target:
            if not change.before or os.fstat(target.fileno()).st_ino != change.before.inode:
                raise OSError(errno.EBUSY, "it was replaced during the undo")
            target.truncate()
            _fill(target, source, change, self._run.root)

    def _kept(self, change: Change) -> BinaryIO:
        if not os.access(copy := self._run.copy_of(change), os.R_OK):
            os.chmod(copy, 0o400)
        return open(copy, "rb")

    def _discard_prepared(self) -> None:
        while self._prepared:
            with suppress(OSError), SafePath(self._prepared.popitem()[1]) as place:
                place.remove()


def _fill(target: BinaryIO, source: BinaryIO, change: Change, root: str) -> None:
    assert change.before
    copy_content(source, target)
    os.fchmod(target.fileno(), stat.S_IMODE(change.before.mode))
    # Most files get the present time, so that build tools notice. The rest are known by theirs.
    if not is_checksummed(change.path, change.before, root):
        os.utime(target.fileno(), ns=(change.before.modified, change.before.modified))
