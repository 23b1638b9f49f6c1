"""Runs the daemon, and logs each look at the disk that goes into a kept result without being noted for it."""

import builtins
import os
import sys

import ctxboxd.assembly  # noqa: F401  # Some modules check at import which functions `os` has.
from ctxboxd.main import main
from ctxboxd.support import survey

# These look at what they have noted under another name, have noted a whole folder instead, or only write.
EXEMPT_FILES = ("support/survey.py", "support/disk.py", "support/safe_path.py", "sandbox/home/programs.py")
EXEMPT_FUNCTIONS = (
    "real_path",
    "first_bytes",
    "_first_usable",
    "_nested_projects",
    "run_in_new",
    "_try",
    "write_atomically",
    "_output_of",
    "private_folders",
)
LOG = os.open(f"{os.environ['CTXBOX_HOME']}/not-noted", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)


def callers():
    frame = sys._getframe(2)
    while frame:
        if frame.f_globals["__name__"].startswith("ctxbox"):
            yield frame
        frame = frame.f_back


def is_noted(active, path, need):
    if path not in active._real_paths:
        return False
    seen = active._seen.get(active._real_paths[path])
    return active._real_paths[path] is None or not need or (seen and (seen.was_read or seen.listing is not None))


def auditing(look, needs_content):
    def audited(path, *arguments, **options):
        active = survey._active.get()
        is_named = isinstance(path, str) and path.startswith("/") and not path.startswith(("/proc/", sys.prefix))
        if active and active.expires and is_named and not is_noted(active, path, needs_content):
            frames = list(callers())
            is_exempt = frames[0].f_code.co_filename.endswith(EXEMPT_FILES)
            if not is_exempt and not any(frame.f_code.co_name in EXEMPT_FUNCTIONS for frame in frames):
                places = (f"{os.path.basename(each.f_code.co_filename)}:{each.f_lineno}" for each in frames[:2])
                os.write(LOG, os.fsencode(f"{path} at {' from '.join(places)}\n"))
        return look(path, *arguments, **options)

    return audited


for name in ("stat", "lstat", "access", "readlink"):
    setattr(os, name, auditing(getattr(os, name), False))
for name in ("open", "listdir", "scandir"):
    setattr(os, name, auditing(getattr(os, name), True))
builtins.open = auditing(builtins.open, True)

if __name__ == "__main__":
    main()
