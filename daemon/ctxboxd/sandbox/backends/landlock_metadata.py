"""The syscall handler that confines changes to files' modes, owners, times and attributes, which Landlock ignores.

This is a security boundary. No such call is ever passed on to the kernel, since another thread could change its path
or its descriptor after the check. The supervisor holds the file that it has checked, and changes that one.
"""

import errno
import os
import stat
from typing import NamedTuple

from ctxboxd.supervisor.handler import Handler, JobContext, Result, Stops
from ctxboxd.supervisor.metadata import MetadataChange
from ctxboxd.supervisor.syscall import Syscall, open_too_deep
from ctxboxd.support import kernel
from ctxboxd.support.files import as_prefixes


class LandlockMetadataSettings(NamedTuple):
    # The folders that the job may write beside its temporary one, and what is closed or uneditable in them.
    writable: tuple[str, ...]
    denied: tuple[str, ...]

    @property
    def stops(self) -> Stops:
        return Stops.METADATA

    def start(self, job: JobContext) -> Handler:
        return LandlockMetadata(self, job.scratch)


class LandlockMetadata(Handler):
    def __init__(self, settings: LandlockMetadataSettings, scratch: str) -> None:
        self._writable = as_prefixes((*settings.writable, os.path.realpath(f"{scratch}/tmp")))
        # These are in lower case, because on some disks other capitals name the same file.
        self._denied = as_prefixes(path.lower() for path in settings.denied)
        self._without_capabilities = kernel.WithoutCapabilities()

    def change_metadata(self, call: Syscall, change: MetadataChange, path: str, held: int | None) -> Result:
        if held is not None:
            file = held
        elif path.startswith("/"):
            file = kernel.open_without_links(-1, path, os.O_PATH | os.O_NOFOLLOW)
        else:
            file, path = open_too_deep(call, change.dirfd, call.read_string(change.address))
        if file < 0:
            return file
        try:
            if not self._is_writable(path) and not _has_no_name(path, status := os.fstat(file)):
                # `touch /dev/null` must work, and nothing depends on that file's times.
                is_harmless = change.kind == "times" and path.startswith("/dev/") and stat.S_ISCHR(status.st_mode)
                return 0 if is_harmless else -errno.EACCES
            call.check_still_waiting()
            with self._without_capabilities:
                change.make(file)
            return 0
        finally:
            if held is None:
                os.close(file)

    def _is_writable(self, path: str) -> bool:
        """The innermost folder decides, since a denied one may be above the job's scratch folder and cache."""
        prefix = f"{path}/"
        if not prefix.lower().startswith(self._denied):
            return prefix.startswith(self._writable)
        allowing = max(map(len, filter(prefix.startswith, self._writable)), default=0)
        return allowing > max(map(len, filter(prefix.lower().startswith, self._denied)), default=0)


def _has_no_name(path: str, status: os.stat_result) -> bool:
    return path.startswith(("pipe:[", "socket:[")) or (path.startswith("/memfd:") and not status.st_nlink)
