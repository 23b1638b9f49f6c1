"""Holds back a little disk space, so that a step which fills the disk can still be stored, and then undone."""

import os
from contextlib import suppress
from typing import Literal, get_args

from ctxboxd.history.backups import has_disk_space
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import write_atomically

Purpose = Literal["step", "undo"]
_BYTES = 1 << 20


class Reserve:
    """It is a file for each purpose, in ctxbox's data folder. Call its methods from a thread."""

    def __init__(self, data_folder: str) -> None:
        self._folder = data_folder

    def refill(self) -> None:
        with logging_failure("holding disk space in reserve"):
            for path in (f"{self._folder}/reserve-for-{purpose}" for purpose in get_args(Purpose)):
                if not os.path.exists(path) and has_disk_space(self._folder, 2 * _BYTES):
                    # A file system that compresses would store zeros in no space at all.
                    write_atomically(path, os.urandom(_BYTES))

    def release_if_full(self, purpose: Purpose) -> None:
        with suppress(FileNotFoundError):
            if self.is_disk_full():
                os.unlink(f"{self._folder}/reserve-for-{purpose}")

    def is_disk_full(self) -> bool:
        disk = os.statvfs(self._folder)
        return disk.f_bavail * disk.f_frsize < _BYTES // 2 and disk.f_blocks > 0
