"""Resolves paths. Each run asks about dozens, and for one with no symlink in it a single syscall is enough."""

import errno
import os

from ctxboxd.support.kernel import open_without_links

_ONLY_THE_PATH = getattr(os, "O_PATH", 0)


def real_path(path: str) -> str:
    """Does what os.path.realpath does, but with one syscall for a path that has no symlink in it."""
    if path[:1] == "/" and path[:2] != "//" and "\0" not in path and os.path.normpath(path) == path:
        if (found := open_without_links(-1, path, _ONLY_THE_PATH)) >= 0:
            os.close(found)
        if found >= 0 or found == -errno.ENOENT:
            return path
    return os.path.realpath(path)
