"""Decodes the syscalls that only ask about a path, such as stat and access, and answers them for another file."""

import errno
import os
import stat

from ctxboxd.supervisor.syscall import Syscall
from ctxboxd.support.kernel import raw_fstat, raw_statx

# Each call, with the index of its path. In those that have a folder's descriptor, that is the first argument.
WITH_A_FOLDER = dict.fromkeys(("newfstatat", "statx", "faccessat", "faccessat2", "readlinkat"), 1)
LOOKUP_CALLS = {
    **dict.fromkeys(("stat", "lstat", "access", "readlink", "getxattr", "lgetxattr", "listxattr", "llistxattr"), 0),
    **WITH_A_FOLDER,
    "inotify_add_watch": 1,
}


def answer_lookup(call: Syscall, file: int) -> int:
    """Returns the result of one of LOOKUP_CALLS, as if its path led to this regular file."""
    after_path = call.arguments[LOOKUP_CALLS[call.name] + 1 :]
    match call.name:
        case "stat" | "lstat" | "newfstatat":
            call.write(after_path[0], raw_fstat(file))
        case "statx":
            call.write(after_path[2], raw_statx(file, after_path[1]))
        case "access" | "faccessat" | "faccessat2":
            owners_rights = (os.fstat(file).st_mode & stat.S_IRWXU) >> 6
            return -errno.EACCES if after_path[0] & 0o7 & ~owners_rights else 0
        case "readlink" | "readlinkat":
            return -errno.EINVAL
        case "getxattr" | "lgetxattr":
            return -errno.ENODATA
        case "inotify_add_watch":
            return -errno.ENOSPC  # With this error, programs such as `tail -f` go on by polling.
    return 0
